"""The mask excludes what was added around an image, and none of its content."""

import base64
import dataclasses
import io
import os

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy.spatial import ConvexHull

from rotex_cli.evaluation.perturbations import Perturbation
from rotex_cli.features import registry
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.imaging.masking import ValidRegion, borders, field_of_view, rectangles
from rotex_cli.reports.thumbnails import make_thumbnail
from samples import make_logo, make_scene, make_texture, save_image
from shell import ROOT, read_records, run_rotex

DATA_DIRECTORY = ROOT.parent / "shared" / "data"
CLASSICAL_METHODS = "gabor", "edge", "csar", "hmm1", "hmm2", "vq", "zernike", "jain", "invariants"
RADII = np.hypot(*(np.mgrid[:256, :256] - 127.5))
DISK = RADII < 120
styles, surround_intensities = st.sampled_from([0, 1, 72]), st.sampled_from([0, 255])


def make_midtone_texture(style=0, sample=0):
    """Return a texture that contains neither black nor white."""
    return make_texture(style, sample) // 2 + 64


def encode_and_load(pixels, file_format="PNG"):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer := io.BytesIO(), file_format, quality=90)
    return ImageLoader(color=True).load_image(buffer.getvalue())


def make_data_bar(intensity, text="15.0 kV  x2,500  10 um", height=36):
    bar = Image.new("L", (256, height), intensity)
    ImageDraw.Draw(bar).text((8, 8), text, 255 * (intensity < 128), ImageFont.load_default(14))
    return np.asarray(bar)


def add_eyepiece(pixels, intensity=6):
    surround = np.random.default_rng(0).normal(intensity, 1.5, DISK.shape).clip(0)
    return np.where(DISK, pixels, surround).astype(np.uint8)


def assert_mask_matches(image, expected):
    assert image.mask[~expected].mean() < 0.02 and image.mask[expected].mean() > 0.9


@pytest.mark.parametrize("file_format", ["PNG", "JPEG"])
@pytest.mark.parametrize("intensity", [0, 40, 255])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_data_bar_is_masked_on_any_side(file_format, intensity, quarter_turns):
    pixels = np.vstack([make_midtone_texture(), make_data_bar(intensity)])
    expected = np.indices(pixels.shape)[0] < 256
    image = encode_and_load(np.rot90(pixels, quarter_turns), file_format)
    assert_mask_matches(image, np.rot90(expected, quarter_turns))


def test_text_only_removes_a_data_bar_and_keeps_blank_bands():
    padded = np.pad(make_midtone_texture(), [(30, 30), (0, 0)])
    pixels = np.vstack([padded, make_data_bar(255)])
    assert len(pixels[borders.find_content_box(pixels)]) == pytest.approx(256, abs=4)
    assert len(pixels[borders.find_content_box(pixels, text_only=True)]) == pytest.approx(
        316, abs=4
    )


@given(
    styles, surround_intensities, st.floats(4, 86), st.booleans(), st.sampled_from(["PNG", "JPEG"])
)
def test_corners_of_a_rotated_image_are_masked(style, intensity, angle, expand, file_format):
    original = Image.fromarray(make_midtone_texture(style))
    rotated = original.rotate(angle, Image.Resampling.BICUBIC, expand, fillcolor=intensity)
    expected = np.asarray(Image.new("1", original.size, 1).rotate(angle, expand=expand))
    assert_mask_matches(encode_and_load(rotated, file_format), expected)


@given(st.floats(-40, 40))
def test_rectification_recovers_a_rotated_rectangle(angle):
    original = cv2.GaussianBlur(make_midtone_texture()[:140], (0, 0), 2)
    rotated, mask = (
        np.asarray(Image.fromarray(pixels).rotate(angle, Image.Resampling.BICUBIC, expand=True))
        for pixels in (original, np.full_like(original, 255))
    )
    rectified = rectangles.rectify_rotated_rectangle(rotated, mask == 255)
    assert rectified.size > 0.85 * original.size
    assert cv2.matchTemplate(original, rectified, cv2.TM_CCOEFF_NORMED).max() > 0.95


@given(styles, st.integers(0, 20))
def test_circular_field_is_detected_in_a_noisy_surround(style, intensity):
    assert_mask_matches(encode_and_load(add_eyepiece(make_midtone_texture(style), intensity)), DISK)


def test_circular_field_and_data_bar_are_masked_together():
    pixels = np.vstack([add_eyepiece(make_midtone_texture()), make_data_bar(255)])
    assert_mask_matches(encode_and_load(pixels), np.pad(DISK, [(0, 36), (0, 0)]))


def test_alpha_channel_masks_any_shape():
    ring = DISK & (RADII > 30)
    pixels = np.dstack([make_midtone_texture(), ring * np.uint8(255)])
    assert_mask_matches(encode_and_load(pixels), ring)


def make_night_sky():
    skyline = 100 + 25 * np.sin(np.arange(256) / 17) + 10 * np.sin(np.arange(256) / 5)
    stars = (np.random.default_rng(0).random((256, 256)) < 0.002) * np.uint8(255)
    return np.where(np.arange(256)[:, None] < skyline, stars, make_midtone_texture())


def make_logo_with_name():
    badge = np.pad(np.full((120, 200), 70, np.uint8), [(0, 0), (28, 28)], constant_values=255)
    return np.vstack([badge, make_data_bar(255, "THE EXAMPLE COMPANY")])


UNMASKED_IMAGES = {
    "starry sky": make_night_sky,
    "black sky over a level horizon": lambda: np.pad(make_midtone_texture(), [(80, 0), (0, 0)]),
    "stripes": lambda: make_midtone_texture() * (np.arange(256)[:, None] // 28 % 2).astype("u1"),
    "scene": lambda: make_scene(0),
    "logo above its name": make_logo_with_name,
    "constant disk": lambda: DISK * np.uint8(200),
}


@pytest.mark.parametrize("name", UNMASKED_IMAGES)
def test_content_is_not_masked(name):
    assert encode_and_load(UNMASKED_IMAGES[name]()).mask is None


@given(st.integers(0, 50), surround_intensities, st.sampled_from([0, 30]))
def test_logo_background_is_detected_with_any_margin(seed, background, margin):
    logo = Image.fromarray(make_logo(seed))
    pixels = np.asarray(ImageOps.expand(logo.crop(logo.getbbox()), margin))
    image = encode_and_load(255 - pixels if background else pixels)
    assert image.mask is None and image.background == background


@pytest.mark.parametrize("name", CLASSICAL_METHODS)
@pytest.mark.parametrize("surround", ["data bar", "eyepiece"])
def test_classical_methods_ignore_masked_pixels(name, surround):
    if surround == "data bar":
        image = encode_and_load(np.vstack([make_midtone_texture(), make_data_bar(0)]))
    else:
        image = encode_and_load(add_eyepiece(make_midtone_texture()))
    gray = np.where(image.mask, image.gray, np.resize(make_texture(2), image.gray.shape))
    modified = dataclasses.replace(image, gray=gray, extent=ValidRegion(image.mask))
    method = registry.create_method(name)
    np.testing.assert_array_equal(method.extract(modified), method.extract(image))


def test_circular_query_matches_its_material_before_other_circular_fields():
    for style in 0, 1, 72:
        save_image(f"images/square-{style}.png", make_midtone_texture(style))
    save_image("images/round-1.png", add_eyepiece(make_midtone_texture(1, 1)))
    run_rotex("index", "images")
    query = save_image("query.png", add_eyepiece(make_midtone_texture(0, 1)))
    for method in "texture", "gabor", "edge", "vq":
        best_match = read_records("query", query, "-m", method)[0]
        assert best_match["path"] == "images/square-0.png", method


def test_default_query_of_a_masked_image_imports_neither_opencv_nor_scipy():
    save_image("images/a.png", make_midtone_texture())
    run_rotex("index", "images", "-m", "texture,color")
    rotated = Image.fromarray(make_midtone_texture()).rotate(30, expand=True)
    query = save_image("query.png", np.asarray(rotated))
    imports = run_rotex("query", query, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).err
    assert "ImageDraw" in imports and "cv2" not in imports and "scipy" not in imports


@pytest.mark.parametrize(
    "perturbation", [Perturbation("noise", 50), Perturbation("rotate", 180)], ids=str
)
def test_perturbation_transforms_the_mask(perturbation):
    image = encode_and_load(np.vstack([make_midtone_texture(), make_data_bar(0)]))
    expected = image.mask if perturbation.kind == "noise" else image.mask[::-1, ::-1]
    assert np.mean(perturbation(image, 0).mask == expected) > 0.99


def test_thumbnail_is_shaded_only_outside_the_mask():
    pixels = np.vstack([make_midtone_texture(), make_data_bar(0, height=64)])
    data_url = make_thumbnail(save_image("a.png", pixels))
    thumbnail = np.asarray(
        Image.open(io.BytesIO(base64.b64decode(data_url.partition(",")[2]))), int
    )
    blue_excess = (thumbnail[..., 2] - thumbnail[..., 0]).mean(1)
    assert np.abs(blue_excess[:140]).max() < 3 and blue_excess[165:].min() > 20


@given(st.integers(0, 2**16))
def test_convex_hull_and_inscribed_box_of_any_polygon(seed):
    canvas = Image.new("L", (60, 50))
    ImageDraw.Draw(canvas).polygon(np.random.default_rng(seed).uniform(0, 50, 14).tolist(), 1)
    mask = np.asarray(canvas) > 0
    signed_area = field_of_view.compute_polygon_area(field_of_view.compute_convex_hull(mask))
    assert signed_area == pytest.approx(ConvexHull(np.argwhere(mask)).volume)
    assert mask[rectangles.find_inscribed_box(mask)].all()


@pytest.mark.skipif(not DATA_DIRECTORY.is_dir(), reason="the public image sets are absent")
def test_real_data_bars_are_masked_and_real_textures_are_not():
    for path in DATA_DIRECTORY.glob("micrographs/steel-*"):
        mask = ImageLoader().load_image(path).mask
        bar_height = round(0.065 * len(mask))
        assert mask[: -bar_height - 6].all() and not mask[-bar_height:].any(), path.name
    steel_paths = sorted(DATA_DIRECTORY.glob("sets/steel/*/*"))[::4]
    for path in [*DATA_DIRECTORY.glob("brodatz/*.png"), *steel_paths]:
        assert ImageLoader().load_image(path).mask is None, path.name
