"""`rotex serve` as programs use it."""

import io
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import anyio
import numpy as np
import psutil
import pytest
from PIL import Image
from starlette.exceptions import HTTPException

from rotex_cli import Index
from rotex_cli.cli.main import rotex as command_group
from rotex_cli.web.images import MAX_CACHED_UPLOADS, MAX_UPLOAD_BYTES
from rotex_cli.web.jobs import JobCache
from rotex_cli.web.requests import COMMANDS, get_command_parsers
from samples import make_scene, make_texture, make_tile, make_tiles, rotate_and_crop, save_image
from serving import encode_png, run_in_shell, start_server
from shell import COMMAND, run_expecting_error, run_rotex

TILE = encode_png(make_tile(0))


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("query", "query"),
        ("query?n=3&method=texture+edge&angles", "query -n 3 -m texture+edge --angles"),
        (
            "query?label=ribs&label=maze&region=0,0,50%25,99&same-scale=1&expand=0",
            "query --label ribs --label maze --region 0,0,50%,99 --same-scale",
        ),
        ("query?under=images/bark&expand=true", "query --under images/bark --expand"),
        ("classify", "classify"),
        ("locate?n=2", "locate -n 2"),
        ("find?n=3", "find -n 3"),
        ("outliers?threshold=0.5&area=frame", "outliers --threshold 0.5 --area frame"),
    ],
)
def test_image_rows_equal_the_command(server, path, command):
    image = encode_png(rotate_and_crop(make_scene(0), 70, 140))
    expected = [list(row.items()) for row in server.read_records(command, "-", stdin=image)]
    actual = [list(row.items()) for row in server.fetch_json(f"/api/{path}", image)]
    assert expected and actual == expected


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ("dupes?similar", "dupes --similar"),
        ("dupes?redundant", "dupes --redundant"),
        ("group?k=4", "group -k 4"),
        ("outliers?label=bark", "outliers --label bark"),
        ("classify?audit=1", "classify --audit"),
        ("info", "info"),
    ],
)
def test_collection_rows_equal_the_command(server, path, command):
    expected = server.read_records(command)
    assert expected and server.fetch_json(f"/api/{path}") == expected


def post_form(server, path, **files):
    boundary = "7f3c9a1e5b"
    header = f'--{boundary}\r\nContent-Disposition: form-data; name="{{}}"; filename="f"\r\n\r\n'
    body = b"".join(header.format(name).encode() + data + b"\r\n" for name, data in files.items())
    headers = server.auth_headers | {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    return server.send_request(path, body + f"--{boundary}--\r\n".encode(), headers)


def test_segment_rows_and_masks_equal_the_command(server):
    image = encode_png(np.hstack([make_texture(0, 7), make_texture(2, 7)]))
    scribbles = np.zeros((256, 512), np.uint8)
    scribbles[60:66, 20:230], scribbles[160:166, 280:490] = 1, 2
    scribbles_path = Path(save_image("scribbles.png", scribbles)).absolute()
    for parameters, options, files in [
        ("label=bark&label=ribs", "--label bark --label ribs", {}),
        (
            "names=a,b&objects=b&pixel_size=2um",
            f"--names a,b --objects b --pixel-size 2um --scribbles {scribbles_path}",
            {"scribbles": scribbles_path.read_bytes()},
        ),
    ]:
        expected = server.read_records(f"segment - {options} --out", Path.cwd(), stdin=image)
        rows = post_form(server, f"/api/segment?{parameters}", image=image, **files).json
        assert expected and rows == [row | {"mask": None} for row in expected]
        png = post_form(server, f"/api/segment?{parameters}&format=png", image=image, **files).body
        expected_mask = Image.open(server.directory / expected[0]["mask"])
        np.testing.assert_array_equal(Image.open(io.BytesIO(png)), expected_mask)
        assert files or server.fetch_json(f"/api/segment?{parameters}", image) == rows
    assert "'labels'" in post_form(server, "/api/segment", image=image, labels=image).json["error"]


@pytest.mark.parametrize("command", COMMANDS)
def test_parameters_are_the_options_that_name_no_file(command):
    excluded = {"--format", "--null", "--blank-line", "--jobs", "--check", "--fail", "--index"}
    excluded |= {"--from-file", "--report", "--out", "--against", "--move-to", "--link-into"}
    excluded |= {"--calibrate", "--scribbles"}
    options = {max(option.opts, key=len) for option in command_group.commands[command].params}
    names = {name.lstrip("-").replace("-", "_") for name in options - excluded if name[0] == "-"}
    assert names == get_command_parsers(command).keys()


def test_csv_equals_the_command(server):
    expected = run_rotex("query", "-", "--format", "csv", stdin=TILE, cwd=server.directory).stdout
    assert server.send_request("/api/query?format=csv", TILE).body == expected


def test_copied_command_gives_the_same_rows_in_another_directory(server):
    first, second = server.find_image("=caf\\xe9.png"), server.find_image("stack.tif", 2)
    parameters = f"image={first['id']}&image={second['id']}&combine=1&n=3&under=images/scenes"
    view = server.fetch_json(f"/view/query?{parameters}&exclude_self=1")
    actual = [(os.path.abspath(row[2]), float(row[3])) for row in run_in_shell(view["command"])]
    assert len(actual) == 3
    assert actual == [(row["image"]["path"], row["distance"]) for row in view["rows"]]


def test_every_route_needs_the_token_and_a_loopback_host(server):
    paths = "/ /api/info /view/info /overview /images/0 /static/x/main.js /uploads /nothing"
    for path in paths.split():
        assert server.send_request(path, headers={}).status == 401
        assert server.send_request(f"{path}?token=%C3%A9", headers={}).status == 401
        assert server.send_request(path, headers={"Authorization": "Bearer wrong"}).status == 401
    home = f"/?token={server.token}"
    for host, status in ("example.com", 403), ("127.0.0.1.example.com", 403), ("localhost:9", 200):
        assert server.send_request(home, headers={"Host": host}).status == status
    headers = server.send_request(home, headers={}).headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"] and "Set-Cookie" not in headers
    sockets = psutil.Process(server.process.pid).net_connections()
    assert [s.laddr.ip for s in sockets if s.status == "LISTEN"] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("path", "body", "status", "expected"),
    [
        ("/api/query", b"no image", 422, "image"),
        ("/api/query", encode_png(make_texture())[:900], 422, "damaged"),
        ("/uploads?name=notes.txt", b"no image", 422, "notes.txt"),
        ("/api/query", b"", 400, "needs an image"),
        ("/api/segment", b"", 400, "needs an image"),
        ("/api/dupes", TILE, 400, "takes no image"),
        ("/api/query?n=0", TILE, 400, "n cannot be '0'"),
        ("/api/query?n=1&n=2", TILE, 400, "twice"),
        ("/api/query?max_distance=nan", TILE, 400, "a number"),
        ("/api/query?report=x.html", TILE, 400, "unknown parameter"),
        ("/api/segment?out=masks", TILE, 400, "unknown parameter"),
        ("/api/dupes?move_to=trash", None, 400, "unknown parameter"),
        ("/api/query?region=1,2", TILE, 400, "not a region"),
        ("/api/query?region=0,0,900,900", TILE, 422, "not inside"),
        ("/api/query?method=gabor", TILE, 400, "`rotex index -m gabor`"),
        ("/api/query?metric=far", TILE, 400, "far"),
        ("/api/query?label=barc", TILE, 400, "did you mean 'bark'"),
        ("/api/query?under=%00", TILE, 400, "under cannot be"),
        ("/api/group?method=gabor", None, 400, "`rotex index -m gabor`"),
        ("/api/classify?audit&region=0,0,50,50", None, 400, "region"),
        ("/api/index", b"", 404, "unknown command"),
        ("/view/query?image=images/bark/0.png", None, 404, "no such image"),
        ("/images/999", None, 404, "no such image"),
        ("/images/0?side=99999", None, 400, "side cannot be"),
        ("/images/0/heat?threshold=-1", None, 400, "threshold cannot be"),
        ("/images/0/segmentation", b'{"strokes": [{}]}', 400, "not valid"),
        ("/images/0/segmentation", b'{"strokes": []}', 400, "fewer than two classes"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("/") else "",
)
def test_invalid_request_gets_its_cause(server, path, body, status, expected):
    response = server.send_request(path, body)
    assert response.status == status and expected in response.json["error"]


def test_oversized_upload_is_rejected_and_the_server_continues(server):
    with server.open_connection() as connection:  # from the header alone
        headers = server.auth_headers | {"Content-Length": MAX_UPLOAD_BYTES + 1}
        connection.request("POST", "/api/query", headers=headers)
        assert connection.getresponse().status == 413
    chunks = (bytes(2**20) for _ in range((MAX_UPLOAD_BYTES >> 20) + 20))  # no Content-Length
    response = server.send_request(
        "/api/query", chunks, server.auth_headers | {"Connection": "close"}
    )
    assert response.status == 413 and "128 MiB" in response.json["error"]
    assert len(server.fetch_json("/api/query", TILE)) == 5


def test_only_the_latest_uploads_are_cached(server):
    ids = [
        server.fetch_json("/uploads", encode_png(make_tile(0)[:9] + offset))["id"]
        for offset in range(MAX_CACHED_UPLOADS + 1)
    ]
    assert [server.send_request(f"/images/{image_id}").status for image_id in ids[:2]] == [404, 200]


def test_each_page_of_a_16_bit_stack_is_rendered_with_full_contrast(server):
    for page, seed in (1, 3), (2, 4):
        image_id = server.find_image("stack.tif", page)["id"]
        body = server.send_request(f"/images/{image_id}?side=2000").body
        pixels = np.asarray(Image.open(io.BytesIO(body)).convert("L"))
        assert np.corrcoef(pixels.ravel(), make_scene(seed).ravel())[0, 1] > 0.99
        assert np.ptp(pixels) > 200


def test_every_label_and_directory_can_be_browsed_by_its_displayed_name(server):
    overview = server.fetch_json("/overview")
    assert len(overview["labels"]) == 7 and len(overview["directories"]) == 8
    for parameter, key in ("label", "labels"), ("under", "directories"):
        for name, count in overview[key]:
            assert server.fetch_json(f"/view/info?{parameter}={quote(name)}")["total"] == count


def test_jobs_run_serially_report_progress_and_can_be_canceled():
    started, resumed = threading.Event(), threading.Event()

    def run_job(progress):
        progress("comparing", 1, 2)
        started.set()
        resumed.wait(60)
        progress("comparing", 2, 2)
        return ["row"]

    cache = JobCache()
    first = cache.get_or_start("first", 1, run_job)
    assert started.wait(60) and not anyio.run(first.wait_until_finished, 0)
    assert first.progress == {"activity": "comparing", "done": 1, "total": 2}
    second = cache.get_or_start("second", 1, run_job)
    assert "waiting" in second.progress["activity"]
    cache.cancel_job("first")
    resumed.set()
    with pytest.raises(HTTPException, match="stopped"):
        anyio.run(first.wait_until_finished)
    assert anyio.run(second.wait_until_finished) and second.results == ["row"]
    assert cache.get_or_start("second", 1, run_job) is second is cache.find_job("second", second.id)
    assert cache.get_or_start("second", 2, run_job) is not second
    assert anyio.run(cache.get_or_start("first", 1, run_job).wait_until_finished)


def test_twenty_clients_get_consistent_results_during_an_update():
    make_tiles("images", range(10, 30))
    run_rotex("index", "images", "-m", "texture")
    images = [encode_png(make_tile(number)) for number in range(10, 30)]

    def query_directly():
        return [[(m.path, m.distance) for m in Index().query(image, n=30)] for image in images]

    def query_server(image):
        return [
            (row["path"], row["distance"]) for row in server.fetch_json("/api/query?n=30", image)
        ]

    def query_until_updated(image):
        rankings = []
        while not rankings or update.poll() is None:
            rankings.append(query_server(image))
        return [*rankings, query_server(image)]

    old_rankings = query_directly()
    with start_server() as server, ThreadPoolExecutor(20) as pool:
        kept, removed = server.find_image("/20.png"), server.find_image("/29.png")
        query_server(images[0])
        initial_bytes = psutil.Process(server.process.pid).memory_info().rss
        make_tiles("images", range(5))
        os.remove("images/29.png")
        with subprocess.Popen([COMMAND, "index", "-j1"]) as update:
            responses = list(pool.map(query_until_updated, images))
        assert psutil.Process(server.process.pid).memory_info().rss < initial_bytes + 150 * 2**20
        for rankings, old, new in zip(responses, old_rankings, query_directly(), strict=True):
            for ranking in rankings:  # a checkpoint contains part of the change
                assert {*old} & {*new} <= {*ranking} <= {*old, *new}
                assert ranking == sorted(ranking, key=lambda match: match[1])
            assert rankings[-1] == new != old
        # An old ID resolves to the same image at its new position, and never to another.
        moved = server.fetch_json(f"/images/{kept['id']}/metadata")
        assert moved["path"] == kept["path"] and moved["id"] != kept["id"]
        assert server.send_request(f"/images/{removed['id']}").status == 404


def test_server_writes_nothing_and_survives_deleted_files():
    image = Path(save_image("images/a.png", make_scene(0))).read_bytes()
    run_rotex("index", "images", "-m", "texture")
    modification_times = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    with start_server(ROTEX_TOKEN="a-token-of-my-own-choosing") as server:
        assert server.token == "a-token-of-my-own-choosing"
        server.fetch_json("/uploads", image)
        server.fetch_json("/api/query", image)
        assert server.send_request("/api/dupes").status == 400  # it does not add `tiles`
        dark, bright = np.quantile(pixels := make_scene(0), [0.1, 0.9])
        scribbles = encode_png(np.select([pixels < dark, pixels > bright], [1, 2]).astype("u1"))
        assert post_form(server, "/api/segment", image=image, scribbles=scribbles).status == 200
        assert modification_times == {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
        assert "try --port 0" in run_expecting_error("serve", "--port", server.port)
        shutil.rmtree("images")
        assert "No such file" in server.send_request("/images/0").json["error"]
        os.rename("rotex.h5", "moved.h5")
        assert "there is no index" in server.send_request("/overview").json["error"]
        assert "there is no index" in run_expecting_error("serve", "--port", "0")
        os.rename("moved.h5", "rotex.h5")
        assert server.fetch_json("/overview")["image_count"] == 1
    assert "ROTEX_TOKEN" in run_expecting_error("serve", env=os.environ | {"ROTEX_TOKEN": "short"})
