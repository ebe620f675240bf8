"""Comparable intensities for deep images: the shared scale, and the commands that need it."""

import os
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from image_files import RGB, encode_tiff
from rotex_cli import Index
from rotex_cli.imaging.formats import probe
from rotex_cli.imaging.intensity_scale import IntensityScale
from rotex_cli.imaging.loader import ImageLoader, fit_intensity_scale
from rotex_cli.indexing import intensity
from samples import make_texture, save_image
from shell import read_records

pytestmark = pytest.mark.usefixtures("without_workers")
DARK, BRIGHT = make_texture(0, side=512) // 4 + 30, make_texture(2, side=512) // 4 + 160
SCENE = np.hstack([DARK[:384, :96], BRIGHT[:384, 96:384]])
DARK_PATCH, BRIGHT_PATCH = DARK[384:, 384:], BRIGHT[384:, 384:]
Y, X = np.mgrid[:128, :128] / 128
NOMINAL_ENCODINGS = {
    "16-bit": lambda levels: levels.astype("u2") * 257,
    "14-bit": lambda levels: levels.astype("u2") * 64,
    "12-bit": lambda levels: levels.astype("u2") * 16,
    "unit float": lambda levels: levels.astype("f4") / 255,
    "float levels": lambda levels: levels.astype("f8"),
}
ENCODINGS = NOMINAL_ENCODINGS | {
    "offset": lambda levels: levels.astype("u2") * 4 + 30_000,
    "signed": lambda levels: (levels.astype("i2") - 128) * 16,
    "nanometers": lambda levels: (levels.astype("f4") - 100) * 1e-9,
}


def load_intensity(source, scale):
    loader = ImageLoader(full_color=True, intensity_scale=scale)
    return loader.load_image(source).intensity.astype(int)


@pytest.mark.parametrize("name", NOMINAL_ENCODINGS)
def test_nominal_ranges_give_the_levels_of_the_8_bit_copy(name):
    encode = NOMINAL_ENCODINGS[name]
    scale = fit_intensity_scale([encode(DARK_PATCH), encode(BRIGHT_PATCH)])
    for levels in DARK_PATCH, SCENE:
        assert np.abs(load_intensity(encode(levels), scale) - levels).max() <= 1


@pytest.mark.parametrize("name", ["16-bit", "12-bit", "unit float", "float levels"])
def test_deep_query_of_an_8_bit_collection_gets_its_nominal_levels(name):
    for levels in DARK_PATCH // 2, SCENE:
        assert np.abs(load_intensity(ENCODINGS[name](levels), IntensityScale()) - levels).max() <= 1


def test_color_is_on_the_shared_scale_while_gray_is_stretched():
    dim = RGB // 4 + 100
    loader = ImageLoader(color=True, full_color=True, intensity_scale=IntensityScale())
    image, expected = loader.load_image(dim.astype("u2") * 257), loader.load_image(dim)
    np.testing.assert_array_equal(image.rgb, expected.rgb)
    np.testing.assert_array_equal(image.color, expected.color)
    np.testing.assert_array_equal(loader.load_pillow_image(dim.astype("u2") * 257), dim)
    assert np.ptp(image.gray) > 3 * np.ptp(expected.gray)


@given(st.floats(-12, 12), st.floats(-1000, 1000), st.integers(0, 200))
def test_crop_has_the_levels_of_its_scene_for_any_gain_and_offset(log_gain, offset, left):
    scene, dark, bright = ((x + offset) * 10**log_gain for x in (SCENE, DARK_PATCH, BRIGHT_PATCH))
    scale = fit_intensity_scale([dark, bright])
    levels = load_intensity(scene, scale)
    window = np.s_[:64, left : left + 64]
    np.testing.assert_array_equal(load_intensity(scene[window], scale), levels[window])
    assert np.ptp(levels) >= 32 and np.corrcoef(levels.ravel(), SCENE.ravel())[0, 1] > 0.99
    assert IntensityScale.from_json(scale.to_json()) == scale


@pytest.mark.parametrize("gain", [1e-320, 7e305])
def test_extreme_floats_are_left_out_of_the_scale(gain):
    assert fit_intensity_scale([SCENE * gain]) == IntensityScale()


def test_constant_patch_keeps_its_intensity():
    patches = [np.full((32, 32), value, "u2") for value in (500, 3000)]
    scale = fit_intensity_scale(patches)
    assert [load_intensity(patch, scale).mean() for patch in patches] == [31, 187]


def test_hot_pixels_do_not_widen_the_range():
    samples = BRIGHT_PATCH.astype("u2") * 16
    samples[::50, ::50] = 65_535
    levels = load_intensity(samples, fit_intensity_scale([samples]))
    assert np.abs(levels - BRIGHT_PATCH)[samples < 65_535].max() <= 1


def test_tilted_height_maps_share_a_gain_but_not_an_offset():
    texture = make_texture(1, side=128) / 255
    maps = [texture + 90 * X + 1000, 2 * texture - 200 * Y - 50]
    scale = fit_intensity_scale(maps)
    first, second = (load_intensity(heights, scale) for heights in maps)
    assert np.corrcoef(first.ravel(), texture.ravel())[0, 1] > 0.95 and first.std() > 8
    assert second.std() / first.std() == pytest.approx(2, rel=0.1)
    assert second.mean() == pytest.approx(first.mean(), abs=2)


def test_height_maps_with_arbitrary_offsets_keep_their_texture():
    texture = make_texture(1, side=128) / 255
    scale = fit_intensity_scale(texture + 300 * index for index in range(8))
    levels = load_intensity(texture + 1234, scale)
    assert np.corrcoef(levels.ravel(), texture.ravel())[0, 1] > 0.99


def test_shading_that_fits_the_range_is_kept():
    shaded = np.rint(20 + 200 * X).astype("u1") + make_texture(1, side=128) // 16
    images = [ENCODINGS["12-bit"](levels) for levels in (shaded, DARK_PATCH, BRIGHT_PATCH)]
    assert np.abs(load_intensity(images[0], fit_intensity_scale(images)) - shaded).max() <= 1


def test_tilted_query_keeps_its_texture_in_a_level_collection():
    level = BRIGHT_PATCH.astype("f4")
    levels = load_intensity(level + 5000 * X, fit_intensity_scale([level]))
    assert np.corrcoef(levels.ravel(), level.ravel())[0, 1] > 0.95


def test_mixed_depths_and_units_all_keep_their_texture():
    names = "16-bit", "12-bit", "unit float", "nanometers"
    images = [ENCODINGS[name](SCENE) for name in names]
    scale = fit_intensity_scale(images)
    assert all(np.ptp(load_intensity(image, scale)) >= 32 for image in images)


def test_float_copy_of_an_integer_image_uses_the_integer_range():
    dark, bright = (ENCODINGS["offset"](patch) for patch in (DARK_PATCH, BRIGHT_PATCH))
    scale = fit_intensity_scale([dark, bright])
    np.testing.assert_array_equal(load_intensity(dark * 1.0, scale), load_intensity(dark, scale))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm", "jpg"])
def test_header_tells_deep_files_from_8_bit_files(suffix):
    save_image(f"shallow.{suffix}", DARK_PATCH)
    samples = DARK_PATCH.astype("u2") * 16
    if suffix == "jpg":
        Path("deep.jpg").write_bytes(imagecodecs.jpeg8_encode(samples, bitspersample=12))
    else:
        save_image(f"deep.{suffix}", samples)
    with open(f"shallow.{suffix}", "rb") as shallow, open(f"deep.{suffix}", "rb") as deep:
        assert (probe.may_be_deep(shallow), probe.may_be_deep(deep)) == (False, True)


def save_tiff(path, samples):
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    tifffile.imwrite(path, samples)


COMMAND_ENCODINGS = ["12-bit", "unit float", "offset"]


@pytest.mark.parametrize("name", COMMAND_ENCODINGS)
def test_segment_separates_two_phases(name):
    encode = ENCODINGS[name]
    save_tiff("classes/dark/patch.tif", encode(DARK_PATCH))
    save_tiff("classes/bright/patch.tif", encode(BRIGHT_PATCH))
    save_tiff("scene.tif", encode(SCENE))
    Index().update("classes", "regions")
    shares = {
        row["label"]: row["share"] for row in read_records("segment", "scene.tif", "--out", "masks")
    }
    assert [shares["dark"], shares["bright"]] == pytest.approx([0.25, 0.75], abs=0.05)


@pytest.mark.parametrize("name", COMMAND_ENCODINGS)
def test_find_tells_apart_one_texture_at_several_intensities(name):
    noise = np.random.default_rng(0).integers(0, 40, (192, 192), "u1").repeat(2, 0).repeat(2, 1)
    for index in range(4):
        material = noise + 20 + 60 * index
        scene = np.hstack([make_texture(72, index)[:, :128], material[:256, :256]])
        save_tiff(f"scenes/{index}.tif", ENCODINGS[name](scene))
        save_tiff(f"patches/{index}.tif", ENCODINGS[name](material[256:352, 256:352]))
    Index().update("scenes", "regions")
    matches = read_records("find", "patches", "-n", 1)
    assert [match["path"] for match in matches] == [f"scenes/{index}.tif" for index in range(4)]


@pytest.mark.parametrize("name", COMMAND_ENCODINGS)
def test_outliers_localizes_a_small_black_spot(name):
    tiles = list(BRIGHT.reshape(4, 128, 4, 128).swapaxes(1, 2).reshape(16, 128, 128))
    defective = tiles.pop(5).copy()
    defective[60:68, 60:68] = 0
    save_tiff("defective.tif", ENCODINGS[name](defective))
    for index, tile in enumerate(tiles):
        save_tiff(f"references/{index}.tif", ENCODINGS[name](tile))
    Index().update("references", "regions")
    x, y, width, height = read_records("outliers", "defective.tif")[0]["box"]
    assert x < 64 < x + width and y < 64 < y + height and max(width, height) <= 48


def test_query_by_color_matches_a_deep_crop_to_the_file_of_its_intensity():
    for index in range(4):
        save_tiff(f"images/{index}.tif", (RGB // 4 + 60 * index).astype("u2") * 16)
    Index().update("images", "color")
    best = Index().query((RGB[10:, 10:] // 4 + 120).astype("u2") * 16, "color")[0]
    assert best.path == "images/2.tif" and best.distance < 0.1


def read_color_vectors(index_path):

    with h5py.File(index_path) as file:
        return file["methods/color/rows"][:]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_only_deep_files_are_reread_when_the_range_grows(is_interrupted):
    save_image("images/a.png", RGB)
    save_tiff("images/z.tif", RGB.astype("u2") * 3)
    Index().update("images", "color")
    save_tiff("images/b.tif", RGB.astype("u2") * 4)
    assert Index().update().read == 1
    save_tiff("images/c.tif", RGB.astype("u2") * 16)
    if is_interrupted:

        def interrupt(activity, completed_count, _):
            if (activity, completed_count) == ("reading", 1):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            Index().update(progress=interrupt)
    assert Index().update().read == 3 - is_interrupted
    assert Index().update().read == 0
    Index("fresh.h5").update("images", "color")
    np.testing.assert_array_equal(read_color_vectors("rotex.h5"), read_color_vectors("fresh.h5"))


def test_tiff_and_deep_files_of_an_older_decoder_are_reread(monkeypatch):
    save_image("images/a.png", RGB)
    save_image("images/b.png", DARK_PATCH.astype("u2") * 16)
    Path("images/c.tif").write_bytes(encode_tiff(RGB))
    with monkeypatch.context() as patch:
        patch.setattr(intensity, "DECODER_VERSION", 1)
        Index().update("images", "color")
    assert [Index().update().read for _ in range(2)] == [2, 0]
