"""`segment` with classes from an index of patches."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from materials import (
    BOUNDARY_X,
    HEIGHT,
    WIDTH,
    add_data_bar,
    draw_disks,
    make_material,
    make_two_material_image,
    read_pixels,
    render_particles,
)
from PIL import Image

from rotex_cli import Index
from rotex_cli.pipelines.segment import blocks
from samples import rotate_and_crop, save_image
from shell import read_records, run_expecting_error


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with a patch each of bark, maze and ribs, and their index `patches.h5`."""
    path = tmp_path_factory.mktemp("segment")
    for name in "bark", "maze", "ribs":
        save_image(path / f"patches/{name}/0.png", rotate_and_crop(make_material(name, 1), 33))
    Index(path / "patches.h5").update(path / "patches", "regions", jobs=1)
    return path


def index_patches(**patches):
    for name, pixels in patches.items():
        save_image(f"patches/{name}/0.png", pixels)
    (index := Index()).update("patches", "regions", jobs=1)
    return index


def get_shares(rows):
    return {row.label: row.share for row in rows}


def test_each_class_is_mapped_and_an_unknown_material_gets_a_null_row(directory):
    save_image("a.png", make_two_material_image("bark", "maze"))
    save_image("b.png", make_two_material_image("ribs", "bricks"))
    command = "segment", "a.png", "b.png", "--out", "masks", "--index", directory / "patches.h5"
    rows = read_records(*command, "--report", "masks.html")
    bark, maze, ribs = (row for row in rows if row["label"])
    assert [*bark] == ["query", "label", "share", "mask", "value", "area", "unit"]
    assert [row["label"] for row in (bark, maze, ribs)] == ["bark", "maze", "ribs"]
    assert bark["mask"] == maze["mask"] != ribs["mask"]
    assert (rows[-1]["label"], rows[-1]["value"]) == (None, 0)
    assert rows[-1]["share"] == pytest.approx(1 - ribs["share"])
    is_left = np.broadcast_to(np.arange(WIDTH) < BOUNDARY_X, (HEIGHT, WIDTH))
    for left, right_value in (bark, maze["value"]), (ribs, 0):
        mask = read_pixels(left["mask"])
        assert (mask == np.where(is_left, left["value"], right_value)).mean() > 0.88
        assert (left["area"], left["unit"]) == ((mask == left["value"]).sum(), "px")
        assert left["share"] == pytest.approx(left["area"] / mask.size, abs=1e-5)
    with Image.open(bark["mask"]) as image:
        assert image.mode == "P"
    assert Path("masks.html").read_text().count("data:image/jpeg") == 4


def test_the_status_is_1_if_no_class_is_found(directory):
    save_image("a.png", make_material("bricks"))
    index = "--index", directory / "patches.h5"
    (row,) = read_records("segment", "a.png", "--out", "masks", *index, status=1)
    assert (row["label"], row["share"]) == (None, 1)


def test_the_scale_of_the_patches_is_kept_across_blocks(directory, monkeypatch):
    (index := Index()).update(directory / "patches", "regions", settings={"index.resolution": 128})
    monkeypatch.setattr(blocks, "MAX_UNSPLIT_PIXELS", 96)
    monkeypatch.setattr(blocks, "MAX_CORE_PIXELS", 96)
    bark, maze, *_ = index.segment(make_two_material_image("bark", "maze"), "masks")
    assert (bark.label, maze.label) == ("bark", "maze")
    assert (read_pixels(bark.mask)[:, : BOUNDARY_X - 16] == bark.value).mean() > 0.97


def test_stored_descriptors_suffice_after_the_patch_files_are_deleted():
    index = index_patches(bark=make_material("bark", 1), maze=make_material("maze", 1))
    shutil.rmtree("patches")
    shares = get_shares(index.segment(make_two_material_image("bark", "maze")))
    assert shares["bark"] == pytest.approx(BOUNDARY_X / WIDTH, abs=0.05)


def test_a_high_contrast_class_does_not_spill_over_a_flat_one():
    flat = np.random.default_rng(0).normal(30, 2, (256, 256)).astype(np.uint8)
    textured = make_material("pebbles") // 2 + 110
    index = index_patches(flat=flat[:64, :64], textured=textured[:96, :96])
    disks = draw_disks([(70, 80, 32), (170, 170, 32), (200, 50, 32)], flat.shape) > 0.5
    shares = get_shares(index.segment(np.where(disks, textured, flat)))
    assert shares == pytest.approx({"textured": disks.mean(), "flat": 1 - disks.mean()}, abs=0.01)


@pytest.mark.parametrize("patch_side", [12, 64])
def test_particles_of_10_pixels_are_found_from_flat_patches(patch_side):
    coverage = draw_disks([(x, y, 5) for x in range(20, 250, 31) for y in range(20, 190, 37)])
    index = index_patches(
        particle=np.full((patch_side, patch_side), 60, np.uint8),
        background=render_particles(np.zeros((patch_side, patch_side))),
    )
    result = index.segment_image(render_particles(coverage, seed=1), objects="particle")
    assert len(result.objects) == 40
    expected = {"particle": coverage.mean(), "background": 1 - coverage.mean()}
    assert get_shares(result.segments) == pytest.approx(expected, rel=0.04)


def test_flat_classes_of_similar_intensity_are_separated_with_no_halo():
    levels = {"a": 20, "b": 100, "c": 112, "d": 240}
    index = index_patches(**{name: np.full((48, 48), v, np.uint8) for name, v in levels.items()})
    expected = np.array([[1, 4, 2], [3, 2, 3]]).repeat(60, 0).repeat(60, 1)
    pixels = render_particles(np.array([0, *levels.values()])[expected], 0, 1, noise=2)
    assert (index.segment_image(pixels).mask == expected).mean() > 0.995


@pytest.mark.parametrize("shape", ["disk", "layer"])
@pytest.mark.parametrize("has_data_bar", [False, True])
def test_a_labelled_background_is_not_masked_but_a_data_bar_is(shape, has_data_bar):
    grain = make_material("bark") // 2 + 100
    index = index_patches(grain=grain[:128, :128], resin=np.full((128, 128), 40, np.uint8))
    is_grain = draw_disks([(128, 128, 80)], grain.shape) > 0.5
    if shape == "layer":
        is_grain = np.abs(np.indices(grain.shape)[0] - 127.5) < 64
    pixels = np.where(is_grain, grain, 40).astype(np.uint8)
    shares = get_shares(index.segment(add_data_bar(pixels) if has_data_bar else pixels))
    expected = {"grain": is_grain.mean(), "resin": 1 - is_grain.mean()}
    assert shares == pytest.approx(expected, abs=0.015)


def test_an_unlabelled_surround_a_data_bar_and_the_outside_of_a_region_are_masked(directory):
    index = Index(directory / "patches.h5")
    field = np.where(draw_disks([(128, 128, 100)], (256, 256)) > 0.5, make_material("bark"), 0)
    assert index.segment(field)[0].share > 0.97
    bark, *_ = index.segment(add_data_bar(make_material("bark")[:200]), "masks")
    assert bark.share > 0.97 and not read_pixels(bark.mask)[200:].any()
    pixels = make_two_material_image("bark", "maze")
    maze, *_ = index.segment(pixels, "masks", region=(176, 0, 80, "100%"))
    assert maze.label == "maze" and maze.share > 0.95 and not read_pixels(maze.mask)[:, :176].any()


def test_errors_name_the_missing_labels_and_the_unusable_directory(directory):
    (Index("unlabelled.h5")).update(save_image("a.png", make_material("bark")), "regions")
    command = "segment", "a.png", "--out", "masks", "--index"
    assert "labelled images" in run_expecting_error(*command, "unlabelled.h5")
    Path("masks").write_text("a file")
    assert "cannot make" in run_expecting_error(*command, directory / "patches.h5")
