"""`locate`, on crops with known poses."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageFilter, ImageOps

from benchmarks.transforms import (
    compute_angle_error,
    make_rotated_crop,
    make_tilted_crop,
    paste_in_perspective,
)
from rotex_cli import Index
from rotex_cli.registration import initial_estimates
from rotex_cli.retrieval import inverted_file
from samples import make_logo, make_scene, make_texture, save_image
from shell import read_records, run_rotex


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    directory = tmp_path_factory.mktemp("album")
    for seed in range(8):
        save_image(directory / f"scene{seed}.png", make_scene(seed))
        save_image(directory / f"logo{seed}.png", 255 - make_logo(seed))
    Index(directory / "rotex.h5").update(directory, "tiles")
    return directory


@given(st.integers(0, 999), st.booleans(), st.sampled_from([0, 20]))
def test_rotated_crop_gives_its_source_and_pose(collection, seed, mirrored, noise):
    source = Image.fromarray(make_scene(seed % 8))
    crop = make_rotated_crop(
        source, np.random.default_rng(seed), scales=(0.85, 1.8), mirrored=mirrored, noise=noise
    )
    (location,) = Index(collection / "rotex.h5").locate(crop.pixels)
    assert (Path(location.path).stem, location.mirrored) == (f"scene{seed % 8}", mirrored)
    assert not location.perspective
    assert compute_angle_error(
        location.angle, crop.angle
    ) < 0.5 and location.scale == pytest.approx(crop.scale, rel=0.01)
    np.testing.assert_allclose(
        [location.center, np.mean(location.corners, 0)], [crop.center] * 2, atol=0.5
    )


def test_fields_and_exit_status(collection, monkeypatch):
    unrelated = save_image(os.path.abspath("unrelated.png"), make_scene(99)[:128, :128])
    monkeypatch.chdir(collection)
    (location,) = read_records("locate", "scene3.png", "--region", "40,30,150,120")
    assert list(location) == [
        "query",
        "rank",
        "path",
        "angle",
        "scale",
        "mirrored",
        "center",
        "corners",
        "confidence",
        "page",
        "perspective",
        "query_corners",
    ]
    np.testing.assert_allclose(
        location["corners"], [[40, 30], [190, 30], [190, 150], [40, 150]], atol=0.2
    )
    np.testing.assert_allclose(location["query_corners"][::2], [[-40, -30], [260, 190]], atol=0.5)
    assert run_rotex("locate", unrelated, status=1).out == ""
    assert run_rotex("locate", "scene1.png", "none.png", status=2).out.count("\n") == 1


@pytest.mark.parametrize(("angle", "scale"), [(20, 1), (135, 0.6), (260, 2)])
def test_rotated_and_scaled_logo_is_located(collection, angle, scale):
    side = round(128 * scale)
    logo = Image.fromarray(255 - make_logo(5)).resize((side, side), Image.Resampling.LANCZOS)
    (location,) = Index(collection / "rotex.h5").locate(
        np.asarray(logo.rotate(angle, Image.Resampling.BICUBIC, fillcolor=255))
    )
    assert location.path.endswith("logo5.png") and compute_angle_error(location.angle, angle) < 1


def test_coordinates_are_upright_file_pixels():
    upright = Image.fromarray(make_scene(1, 600, 440)).resize(
        (3000, 2200), Image.Resampling.BICUBIC
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    Index().update(
        save_image("large.jpg", upright.rotate(90, expand=True), exif=exif, quality=90), "tiles"
    )
    crop = make_rotated_crop(upright, np.random.default_rng(0), side=600)
    (location,) = Index().locate(crop.pixels)
    assert compute_angle_error(
        location.angle, crop.angle
    ) < 0.3 and location.scale == pytest.approx(1, abs=0.01)
    np.testing.assert_allclose(location.center, crop.center, atol=1.5)


def test_workers_preserve_query_order(collection, eager_workers):
    crops = [make_scene(number % 8)[number : number + 128, 50:178] for number in range(40)]
    locations = Index(collection / "rotex.h5").locate(crops, jobs=2)
    assert [Path(row.path).stem for row in locations] == [f"scene{n % 8}" for n in range(40)]
    np.testing.assert_allclose([row.center[1] for row in locations], np.arange(40) + 64, atol=0.3)


def test_missing_source_is_reported_and_skipped():
    for name in "ab":
        save_image(f"data/{name}.png", make_scene(0))
    run_rotex("index", "data", "-m", "tiles")
    os.remove("data/a.png")
    process = run_rotex("locate", "data/b.png", "--format", "paths")
    assert process.out == "data/b.png\n" and "data/a.png: No such file" in process.err


def test_padded_copy_has_corners_outside_its_source():
    wide = Image.fromarray(make_scene(3, 480, 200))
    Index().update(save_image("data/wide.png", wide), "tiles")
    (location,) = Index().locate(ImageOps.pad(wide, (360, 640), centering=(0.5, 0.1)))
    assert location.scale == pytest.approx(0.75, abs=0.01)
    np.testing.assert_allclose(location.corners[0], (0, -49 / 0.75), atol=1)


@given(st.integers(0, 999))
def test_tilted_crop_is_located_through_the_inverted_file(collection, seed):
    source, rng = Image.fromarray(make_scene(seed % 8)), np.random.default_rng(seed)
    crop = make_tilted_crop(source, rng, scales=(1.2, 1.5), tilts=(10, 40))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inverted_file, "MAX_EXACT_ROWS", 0)
        (location,) = Index(collection / "rotex.h5").locate(crop.pixels)
    assert Path(location.path).stem == f"scene{seed % 8}" and location.perspective
    assert compute_angle_error(location.angle, crop.angle) < 1
    np.testing.assert_allclose(location.center, crop.center, atol=0.5)


def test_view_with_other_lighting_and_focus_is_located(collection):
    crop = make_tilted_crop(
        Image.fromarray(make_scene(4)), np.random.default_rng(1), 200, (1.7, 1.8), (20, 25)
    )
    blurred = np.asarray(Image.fromarray(crop.pixels).filter(ImageFilter.GaussianBlur(2.5)))
    darkened = 255 * (blurred / 255) ** 1.6 * np.linspace(0.35, 1, 200)
    (location,) = Index(collection / "rotex.h5").locate(darkened.astype(np.uint8))
    np.testing.assert_allclose(location.center, crop.center, atol=1)


def test_keypoints_are_the_fallback_for_tile_estimates(collection, monkeypatch):
    monkeypatch.setattr(initial_estimates, "estimate_from_tiles", lambda *_: ())
    crop = make_rotated_crop(Image.fromarray(make_scene(2)), np.random.default_rng(0))
    (location,) = Index(collection / "rotex.h5").locate(crop.pixels)
    np.testing.assert_allclose(location.center, crop.center, atol=0.5)


def test_each_image_in_a_cluttered_query_is_a_row(collection):
    scene, rng = Image.fromarray(make_scene(99, 700, 500)), np.random.default_rng(0)
    expected_matches = [
        (
            f"scene{seed}",
            paste_in_perspective(scene, Image.fromarray(make_scene(seed)), center, 220, rng),
        )
        for seed, center in [(1, (150, 150)), (6, (350, 350)), (1, (550, 150))]
    ]
    index = Index(collection / "rotex.h5")
    locations = sorted(index.locate(scene), key=lambda row: np.mean(row.query_corners, 0)[0])
    for row, (name, corners) in zip(locations, expected_matches, strict=True):
        assert Path(row.path).stem == name
        np.testing.assert_allclose(row.query_corners, corners, atol=1.5)
    assert len(index.locate(scene, n=2)) == 2


def test_each_occurrence_of_a_repeated_part_is_a_row():
    scene, part = make_scene(7, 520, 400) // 3 + 80, make_scene(8)[40:168, 60:188]
    corners = [(20, 30), (200, 240), (370, 50)]
    for quadrant, (x, y) in enumerate(corners):
        scene[y : y + 128, x : x + 128] = np.rot90(part, quadrant)
    Index().update(save_image("scene.png", scene), "tiles")
    locations = sorted(row.center for row in Index().locate(part))
    np.testing.assert_allclose(locations, np.add(corners, 64), atol=0.5)


def test_transparent_images_are_matched_by_their_masks():
    disk = (np.hypot(*(np.mgrid[:180, :180] - 89.5)) < 88).astype(np.uint8)
    transparent = np.dstack([make_scene(3)[20:200, 50:230] * disk, disk * 255])
    Index().update(
        [save_image("whole.png", make_scene(3)), save_image("transparent.png", transparent)],
        "tiles",
    )
    (location,) = Index().locate("transparent.png", under="whole.png")
    np.testing.assert_allclose(location.center, (140, 110), atol=0.5)
    scene = Image.fromarray(make_scene(98, 400, 300))
    corners = paste_in_perspective(
        scene, Image.open("transparent.png"), (230, 140), 200, np.random.default_rng(0)
    )
    (location,) = Index().locate(scene, under="transparent.png")
    np.testing.assert_allclose(location.query_corners, corners, atol=2)


def test_periodic_texture_matches_only_at_the_true_position():
    weaves = {style: make_texture(style, 0, 400) for style in (1, 2, 57, 83)}
    Index().update([save_image(f"{style}.png", w[:, :260]) for style, w in weaves.items()], "tiles")
    for weave in weaves.values():
        (location,) = Index().locate(weave[100:228, 70:198])
        np.testing.assert_allclose(location.center, (134, 164), atol=0.5)
        assert Index().locate(weave[100:228, 270:398]) == []


def test_crop_is_located_in_a_strip_beyond_the_opencv_size_limit():
    noise = np.random.default_rng(0).integers(0, 255, (16, 6800), np.uint8)
    strip = np.asarray(Image.fromarray(noise).resize((34_000, 80), Image.Resampling.BICUBIC))
    Index().update(save_image("strip.png", strip), "tiles")
    (location,) = Index().locate(strip[:, 33_500:33_700])
    np.testing.assert_allclose(location.center, (33_600, 40), atol=0.5)
    (location,) = Index().locate("strip.png")
    np.testing.assert_allclose(location.corners[2], (34_000, 80), atol=1)


def test_threads_share_one_open_index(collection):
    crops = [make_scene(number)[40:168, 50:178] for number in range(8)]
    with Index(collection / "rotex.h5") as index, ThreadPoolExecutor(4) as pool:
        copies = pool.submit(index.dupes)
        concurrent = [row for rows in pool.map(index.locate, crops) for row in rows]
        steps = []
        assert concurrent == index.locate(crops, progress=lambda *step: steps.append(step))
        assert len(concurrent) == 8 and steps[-1] == ("locating", 8, 8) and copies.result() == []


def test_twelve_occurrences_give_twelve_rows_in_both_directions():
    scene, part = make_scene(7, 640, 480) // 3 + 80, make_scene(8)[40:168, 60:188]
    positions = [(x, y) for x in range(10, 500, 158) for y in range(10, 340, 161)]
    for quadrant, (x, y) in enumerate(positions):
        scene[y : y + 128, x : x + 128] = np.rot90(part, quadrant)
    Index().update([save_image("scene.png", scene), save_image("part.png", part)], "tiles")
    in_index = [location.center for location in Index().locate(part, 20, under="scene.png")]
    in_scene = [np.mean(f.query_corners, 0) for f in Index().locate(scene, 20, under="part.png")]
    for centers in in_index, in_scene:
        assert sorted(map(tuple, np.rint(centers) - 64)) == positions


def test_logo_is_located_on_another_background(collection):
    card = np.full((170, 170), 190, np.uint8)
    card[21:149, 21:149] -= (make_logo(3) * 0.6).astype(np.uint8)
    scene = Image.fromarray(make_scene(97, 400, 300))
    corners = paste_in_perspective(
        scene, Image.fromarray(card), (200, 150), 220, np.random.default_rng(0)
    )
    (location,) = Index(collection / "rotex.h5").locate(scene)
    assert location.path.endswith("logo3.png")
    np.testing.assert_allclose(np.mean(location.query_corners, 0), corners.mean(0), atol=3)


def test_small_rotated_thumbnail_is_located(collection):
    rotated = (
        Image.fromarray(make_scene(5)).rotate(25, Image.Resampling.BICUBIC).crop((70, 30, 230, 190))
    )
    (location,) = Index(collection / "rotex.h5").locate(rotated.reduce(4))
    assert location.path.endswith("scene5.png") and compute_angle_error(location.angle, 25) < 1


@pytest.mark.parametrize("shape", [(1, 1), (1, 100_000), (100_000, 3), (20, 5000), (13, 13)])
def test_degenerate_shapes_raise_no_error(shape):
    pixels = np.random.default_rng(0).integers(0, 255, shape, np.uint8)
    Index().update([save_image("a.png", pixels), save_image("b.tif", pixels)], "tiles", jobs=1)
    rows = [*Index().locate(pixels), *Index().dupes()]
    assert len(rows) == (4 if min(shape) >= 20 else 0)


def test_logo_is_located_directly_on_a_textured_surface(collection):
    surface, foreground = (
        Image.fromarray(make_texture(1, 0, 400)),
        np.dstack([np.full_like(make_logo(6), 40), make_logo(6)]),
    )
    corners = paste_in_perspective(
        surface, Image.fromarray(foreground), (210, 190), 260, np.random.default_rng(0)
    )
    (location,) = Index(collection / "rotex.h5").locate(surface)
    assert location.path.endswith("logo6.png")
    np.testing.assert_allclose(np.mean(location.query_corners, 0), corners.mean(0), atol=3)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_workers_never_answer_from_another_version_of_the_index(eager_workers, is_deleted):
    Index().update(save_image("old.png", make_scene(0)), "tiles", jobs=1)
    Index("new.h5").update(save_image("new.png", make_scene(0)), "tiles", jobs=1)
    crops = [make_scene(0)[top : top + 128, 50:178] for top in range(6)]

    def replace_index(_, done_count, __):
        if done_count == 1:
            os.replace(*(("rotex.h5", "new.h5") if is_deleted else ("new.h5", "rotex.h5")))

    locations = Index().locate(crops, jobs=2, progress=replace_index)
    assert [location.path for location in locations] == ["old.png"] * len(crops)
