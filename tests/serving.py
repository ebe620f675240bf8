"""Running `rotex serve` and driving its page. In CI, ROTEX_SERVED_BY is a wheel's `rotex`."""

import contextlib
import http.client
import io
import json
import os
import re
import shlex
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from shell import COMMAND, SCRIPTS, read_records

MARKUP = "<img src=x onerror=\"document.title='hit'\">&amp;"
DISPATCH_FILES = """([type, files]) => {
  const data = new DataTransfer();
  for (const [name, bytes] of files) data.items.add(new File([new Uint8Array(bytes)], name));
  const options = { dataTransfer: data, clipboardData: data, bubbles: true, cancelable: true };
  document.body.dispatchEvent(new (type === "drop" ? DragEvent : ClipboardEvent)(type, options));
}"""


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Server:
    def __init__(self, process, directory):
        self.process, self.directory = process, Path(directory).absolute()
        self.url = process.stdout.readline().removesuffix("\n")
        match = re.fullmatch(r"http://127\.0\.0\.1:(\d+)/\?token=([\w-]{20,})", self.url)
        assert match, process.stderr.read()
        self.port, self.token = int(match[1]), match[2]
        self.auth_headers = {"Authorization": f"Bearer {self.token}"}

    def open_connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def send_request(self, path, body=None, headers=None):
        """`headers` replace the token's."""
        headers = self.auth_headers if headers is None else headers
        with self.open_connection() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())

    def fetch_json(self, path, body=None):
        response = self.send_request(path, body)
        assert response.status == 200, response.body
        return response.json

    def find_image(self, path_suffix, page=None):
        """Return the metadata of an indexed image."""
        images = (row["image"] for row in self.fetch_json("/view/info")["rows"])
        return next(i for i in images if i["path"].endswith(path_suffix) and i["page"] == page)

    def read_records(self, command, *arguments, **options):
        """Run a command line in the server's directory."""
        return read_records(*shlex.split(command), *arguments, cwd=self.directory, **options)


@contextlib.contextmanager
def start_server(directory=".", **environment):
    """The server must print only its URL, and exit cleanly."""
    command = [os.environ.get("ROTEX_SERVED_BY", COMMAND), "serve", "--port", "0"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | environment, **options
    ) as process:
        try:
            yield Server(process, directory)
        finally:
            process.terminate()
        stdout, stderr = process.communicate(timeout=60)
        assert (stdout, process.returncode) == ("", 143)
        assert "Traceback" not in stderr and "rotex: warning: unexpected" not in stderr, stderr


def encode_png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def run_in_shell(command):
    """Run a copied command in the working directory, and return its TSV rows."""
    environment = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", command], env=environment, text=True)
    return [line.split("\t") for line in output.splitlines()]


def get_card(page, path_suffix):
    return page.locator(f'.card[title$="{path_suffix}"]')


def open_card(page, path_suffix):
    get_card(page, path_suffix).locator(".thumbnail").click()


def expect_cards(page, paths, directory=""):
    """Wait until the page shows exactly these paths, or these records' paths, in order."""
    cards = page.locator(".card")
    expect(cards).to_have_count(len(paths))
    for position, path in enumerate(paths):
        path = os.path.abspath(Path(directory, path["path"] if isinstance(path, dict) else path))
        title = os.fsencode(path).decode(errors="backslashreplace")
        expect(cards.nth(position)).to_have_attribute("title", title)


def read_outlines(locator):
    """Return the corners of each outline within `locator`."""
    polygons = locator.locator("polygon").evaluate_all("p => p.map(x => x.getAttribute('points'))")
    return [[list(map(float, point.split(","))) for point in text.split()] for text in polygons]


def read_boxes(locator):
    return [
        [x, y, right - x, bottom - y] for (x, y), _, (right, bottom), _ in read_outlines(locator)
    ]


def drag_mouse(page, locator, start, end):
    """Drag between two points, given as fractions of the element's width and height."""
    box = locator.bounding_box()
    start, end = (
        (box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end)
    )
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def send_files(page, files, event_type="drop"):
    """Drop or paste `files`, a mapping from name to content, once the page is listening."""
    expect(page.locator("nav a").first).to_be_visible()
    page.evaluate(
        DISPATCH_FILES, [event_type, [[name, list(data)] for name, data in files.items()]]
    )


def click_copy_button(page, name):
    """Return what the button puts on the clipboard."""
    page.evaluate("document.getElementById('toast').textContent = ''")
    page.get_by_role("button", name=name, exact=True).click()
    expect(page.locator("#toast")).to_contain_text("Copied the")
    return page.evaluate("navigator.clipboard.readText()")


def click_download(page, text):
    """Save the download in the working directory, under the name that the page suggests."""
    with page.expect_download() as event:
        page.get_by_text(text).click()
    event.value.save_as(path := Path(event.value.suggested_filename))
    return path


def add_filter(page, name, text):
    page.locator(f"#{name}").press_sequentially(f"{text}\n")
    expect(page.locator(".chip", has_text=text)).to_be_visible()


def measure_pane_correlation(page):
    """Return the correlation of the pixels at the centers of the viewer's two panes."""
    expect(page.locator(".stage")).to_have_count(2)
    page.evaluate("Promise.all([...document.querySelectorAll('.layer img')].map(i => i.decode()))")
    crops = []
    for stage in page.locator(".stage").all():
        pixels = np.asarray(Image.open(io.BytesIO(stage.screenshot())).convert("L"))
        top, left = (length // 2 - 90 for length in pixels.shape)
        crops.append(pixels[top : top + 180, left : left + 180].ravel())
    return np.corrcoef(crops)[0, 1]
