"""`find` on real files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from materials import BOUNDARY_X, WIDTH, add_data_bar, make_material, make_two_material_image
from PIL import Image

from rotex_cli import Index
from rotex_cli.database.paths import IndexPaths
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.stages import sketches
from samples import make_tiles, rotate_and_crop, save_image
from shell import read_records, run_expecting_error, run_rotex

SCENES = {"a": ("bark", "maze"), "b": ("ribs", "bricks"), "c": ("pebbles", "bark")}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with `scenes`, and their index `scenes.h5`."""
    path = tmp_path_factory.mktemp("find")
    for name, materials in SCENES.items():
        save_image(path / f"scenes/{name}/scene.png", make_two_material_image(*materials))
    Index(path / "scenes.h5").update(path / "scenes", "regions", jobs=1)
    return path


@given(st.floats(0, 360), st.sampled_from([0.75, 1, 2]))
def test_a_material_is_found_at_any_angle_and_scale(directory, angle, scale):
    patch = cv2.resize(rotate_and_crop(make_material("maze", 2), angle), None, fx=scale, fy=scale)
    (best,) = Index(directory / "scenes.h5").find(patch, 1)
    x, _, width, _ = best.box
    assert best.label == "a" and x + width / 2 > BOUNDARY_X
    assert best.share == pytest.approx(1 - BOUNDARY_X / WIDTH, abs=0.2)


def test_a_small_region_is_found_and_filters_apply(directory):
    command = "find", directory / "scenes/a/scene.png", "--region", "40,80,24,24"
    command += "--index", directory / "scenes.h5"
    rows = read_records(*command, "--report", "find.html")
    assert [*rows[0]] == ["query", "rank", "path", "distance", "label", "box", "share", "page"]
    assert [row["rank"] for row in rows] == [1, 2, 3] and rows[2]["label"] == "b"
    assert Path("find.html").read_text().count("data:image/jpeg") == 4
    assert [row["label"] for row in read_records(*command, "--exclude-self")] == ["c", "b"]
    assert read_records(*command, "--label", "b") == [rows[2] | {"rank": 1}]
    assert run_rotex(*command, "--max-distance", 0.01, status=1).out == ""
    assert "too small" in run_expecting_error(*command, "--region", "0,0,9,40")


def test_color_counts_unless_the_patch_is_gray():
    def tint_bark(sample, gains):
        return (make_material("bark", sample)[:128, :128, None] * np.array(gains)).astype(np.uint8)

    tints = {"red": (1, 0.5, 0.5), "blue": (0.5, 0.65, 1)}
    for name, gains in tints.items():
        save_image(f"tinted/{name}/0.png", tint_bark(0, gains))
    save_image("tinted/other/0.png", make_material("ribs")[:128, :128])
    (index := Index()).update("tinted", "regions")
    assert [index.find(tint_bark(1, gains), 1)[0].label for gains in tints.values()] == list(tints)
    assert index.find(tint_bark(1, (0.65,) * 3), 3)[2].label == "other"


def test_boxes_are_in_the_original_pixels_of_a_reduced_page():
    images = (Image.fromarray(make_two_material_image(*SCENES[name])) for name in "ba")
    first, second = (image.resize((512, 384)) for image in images)
    first.save("stack.tif", save_all=True, append_images=[second])
    (index := Index()).update("stack.tif", "regions", settings={"index.resolution": 192})
    best = index.find("stack.tif#2", region=(380, 100, 100, 100))[0]
    assert (best.path, best.page) == ("stack.tif", 2)
    x, y, width, height = best.box
    assert 1.5 * BOUNDARY_X < x <= 430 <= x + width and y <= 150 <= y + height


def test_a_box_excludes_the_data_bar():
    path = save_image("scan.png", add_data_bar(make_material("bark")[:200]))
    (index := Index()).update(path, "regions")
    _, top, _, height = index.find(make_material("bark", 1))[0].box
    assert 180 <= top + height <= 200


def test_a_shortlist_finds_what_the_exhaustive_search_does(directory, monkeypatch):
    monkeypatch.setattr(sketches, "SHORTLIST_SIZE", 10)
    make_tiles("tiles", range(24))
    (index := Index()).update(["tiles", directory / "scenes"], "regions", jobs=1)
    for name in "maze", "bricks", "pebbles":
        patch = rotate_and_crop(make_material(name, 2), 20)
        (actual,), expected = index.find(patch, 1), index.find(patch, 27)[0]
        assert actual == expected._replace(distance=pytest.approx(expected.distance, abs=1e-4))


def test_an_update_sketches_only_new_images_and_equals_a_fresh_index(monkeypatch, without_workers):
    def update_and_read(path):
        Index(path).update("tiles", "regions", jobs=1)
        with Snapshot(IndexPaths(path)) as snapshot:
            return {key: value[:].tolist() for key, value in snapshot.get_model("sketches").items()}

    monkeypatch.setattr(sketches, "SHORTLIST_SIZE", 2)
    make_tiles("tiles", [1, 2, 4, 6, 7])
    update_and_read("updated.h5")
    Path("tiles/2.png").unlink()
    make_tiles("tiles", [0, 5])
    with mock.patch.object(sketches, "_sketch_images", wraps=sketches._sketch_images) as spy:
        actual = update_and_read("updated.h5")
    assert spy.call_args.args[1].tolist() == [0, 3] and actual == update_and_read("fresh.h5")


def test_a_flat_patch_finds_nothing(directory):
    save_image("flat.png", np.full((64, 64), 90, np.uint8))
    result = run_rotex("find", "flat.png", "--index", directory / "scenes.h5", status=1)
    assert "no texture" in result.err


def test_workers_and_threads_give_the_same_results(directory, eager_workers):
    images = sorted(directory.glob("scenes/*/*"))
    with Index(directory / "scenes.h5") as index, ThreadPoolExecutor(3) as pool:
        expected = index.find(images, jobs=1)
        assert [row for rows in pool.map(index.find, images) for row in rows] == expected
        assert index.find(images, jobs=2) == expected
