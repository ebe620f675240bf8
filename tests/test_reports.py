"""The reports, as a real browser shows them."""

import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

import pytest

from samples import make_scene, make_tiles, rotate_and_crop, save_image
from shell import run_rotex

BROWSER = (
    shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
)
MARKUP_NAME = "<img src=x onerror=\"document.title='hit'\"><script>$\\frac$&amp;"
# This page inspects the unmodified report in an iframe.
INSPECTOR_PAGE = """<iframe src="report.html" width="1200" height="900" onload="
const page = this.contentDocument;
page.querySelectorAll('details').forEach(part => part.open = true);
document.querySelector('pre').textContent = JSON.stringify({
  widths: [...page.images].map(image => image.naturalWidth),
  outside: page.querySelectorAll('[src]:not([src^=data]), [href]:not(a)').length,
  links: [...page.links].map(link => link.href),
  scripts: page.scripts.length, title: page.title, text: page.body.innerText,
  overflow: page.documentElement.scrollWidth > 1200})"></iframe><pre></pre>"""

pytestmark = pytest.mark.skipif(not BROWSER, reason="no Chromium is installed")


def inspect_report():
    Path("probe.html").write_text(INSPECTOR_PAGE)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update"
    flags += " disable-sync allow-file-access-from-files dump-dom" + " no-sandbox" * (
        os.geteuid() == 0
    )
    command = [
        BROWSER,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={Path('profile').absolute()}",
    ]
    dom = subprocess.run(
        [*command, Path("probe.html").absolute().as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    ).stdout
    page = json.loads(html.unescape(re.search("<pre>(.*)</pre>", dom, re.DOTALL)[1]))
    assert all(page["widths"]) and not page["overflow"]
    assert (page["outside"], page["scripts"], page["title"]) == (0, 0, "rotex report")
    for link in map(urlsplit, page["links"]):  # links point to the image files
        assert link[:2] == ("file", "") and os.path.isfile(unquote_to_bytes(link.path))
    return page


@pytest.mark.parametrize(
    ("command", "min_image_count", "expected_text"),
    [
        (["query", "data", "missing.png", "--angles"], 4 * 5, "No such file"),
        (
            ["evaluate", "--noise", "20,90", "--rotate", "30", "--scale", "0.8"],
            3 + 4,
            "suits this collection best",
        ),
        (["locate", "data"], 4 + 6 * 2, "rotated 40.0°"),
        (["dupes"], 4, "1 group"),
    ],
)
def test_images_load_and_markup_stays_text(command, min_image_count, expected_text):
    save_image(f"data/{MARKUP_NAME}/{MARKUP_NAME}.png", make_scene(0))
    save_image(f"data/{MARKUP_NAME}/" + os.fsdecode(b"caf\xe9.png"), make_scene(1))
    save_image("data/plain/copy.png", rotate_and_crop(make_scene(0), 40, 150))
    save_image("data/plain/other.png", make_scene(2))
    run_rotex("index", "data", "-m", "texture,tiles")
    run_rotex(*command, "--report", "report.html", status=2 if "missing.png" in command else 0)
    page = inspect_report()
    assert len(page["widths"]) >= min_image_count
    assert MARKUP_NAME in page["text"] and expected_text in page["text"]


def test_a_hundred_classes_fit_on_the_page():
    for label in range(100):
        make_tiles(f"data/class number {label}", [label, label + 100])
    run_rotex("index", "data", "-m", "edge")
    run_rotex("evaluate", "--report", "report.html")
    assert (
        "Most frequent errors" in inspect_report()["text"]
        and os.path.getsize("report.html") < 10**6
    )
