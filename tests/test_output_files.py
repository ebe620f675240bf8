"""Output files are complete or absent, and a failed write keeps the previous file."""

import os
import resource
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo

from rotex_cli import Index
from rotex_cli.errors import OutputError
from rotex_cli.files import open_replacement
from rotex_cli.pipelines import image_outputs
from samples import make_collection
from shell import run_rotex

QUERY = "images/bark/0.png"


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outputs")
    make_collection(directory / "images", 2)
    Index(directory / "rotex.h5").update(directory / "images", ["texture", "regions"], jobs=1)
    return directory


def run_with_size_limit(byte_limit, *arguments):
    """Run rotex with RLIMIT_FSIZE, which simulates a full disk, and expect status 2."""
    limits = byte_limit, byte_limit
    return run_rotex(
        *arguments, status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    )


@pytest.mark.parametrize(
    ("arguments", "output"),
    [
        (["export", "--out"], "vectors.npz"),
        (["query", QUERY, "--report"], "report.html"),
        (["segment", QUERY, "--jobs", 1, "--out"], ""),
        (["outliers", QUERY, "--jobs", 1, "--out"], ""),
    ],
)
def test_a_write_that_fails_in_its_last_bytes_keeps_the_previous_file(
    collection, tmp_path, monkeypatch, arguments, output
):
    monkeypatch.chdir(collection)
    run_rotex(*arguments, tmp_path / output)
    (path,) = tmp_path.iterdir()
    expected = path.read_bytes()
    result = run_with_size_limit(len(expected) - 5, *arguments, tmp_path / output)
    assert "cannot write" in result.err
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == expected
    run_rotex(*arguments, tmp_path / output)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("raised", "expected"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, OutputError)]
)
def test_an_interrupted_first_write_leaves_no_file(raised, expected):
    with pytest.raises(expected), open_replacement("output") as file:
        file.write(b"partial")
        raise raised
    assert os.listdir() == []


def test_a_replacement_follows_a_link_and_keeps_the_permissions():
    Path("target").write_bytes(b"old")
    os.chmod("target", 0o640)
    os.symlink("target", "link")
    with open_replacement("link") as file:
        file.write(b"new")
    assert Path("link").is_symlink() and Path("target").read_bytes() == b"new"
    assert os.stat("target").st_mode & 0o777 == 0o640


def test_a_heat_map_is_compressed_and_readable_by_pillow():
    scores = cv2.GaussianBlur(np.random.default_rng(0).random((32, 512), "f4"), None, 1)
    heat_map = image_outputs.quantize_heat_map(exact := cv2.resize(scores, (4096, 256)))
    image_outputs.save_signed_image("a.heat.tif", heat_map)
    assert os.path.getsize("a.heat.tif") < heat_map.nbytes / 6
    with Image.open("a.heat.tif") as image:
        np.testing.assert_allclose(np.asarray(image), exact, atol=0.004)
    assert image_outputs.find_available_path("", "a", "heat.tif") == "a.heat.tif"


@pytest.mark.parametrize(("command", "field"), [("segment", "mask"), ("outliers", "heatmap")])
def test_only_an_unedited_output_is_replaced(collection, command, field):
    def write_output():
        rows = getattr(Index(collection / "rotex.h5"), command)(collection / QUERY, "out")
        return getattr(rows[0], field)

    first = write_output()
    assert write_output() == first
    with Image.open(first) as image:  # an editor that keeps the metadata changes one pixel
        (text := PngInfo()).add_text("Software", image.info.get("Software", ""))
        edited, software = image.copy(), image.getexif().get(ExifTags.Base.Software, "")
    edited.putpixel((0, 0), 7)
    edited.save(first, pnginfo=text, software=software)
    expected = Path(first).read_bytes()
    second = write_output()
    assert second != first and write_output() == second and Path(first).read_bytes() == expected
