"""Per-image tone mapping of deep samples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from image_files import GRAY, assert_gray_matches, compute_correlation, encode_tiff
from rotex_cli.imaging.loader import ImageLoader
from samples import make_texture

TEXTURE = make_texture(1)[:128, :160]
Y, X = np.mgrid[:128, :160] / 160
DEEP_COPIES = {
    "16-bit": GRAY.astype("u2") * 257,
    "12 bits in 16": GRAY.astype("u2") * 16,
    "10 bits with an offset": GRAY.astype("u2") * 4 + 30_000,
    "big-endian": (GRAY.astype("u2") * 200).astype(">u2"),
    "signed": (GRAY.astype("i2") - 128) * 256,
    "signed 8-bit": (GRAY.astype("i2") - 128).astype("i1"),
    "32-bit": GRAY.astype("u4") * 2**24,
    "nanometers": GRAY.astype("f4") * 1e-9,
    "float64": GRAY * 1e-3 - 1e6,
}


@pytest.mark.parametrize("name", DEEP_COPIES)
@pytest.mark.parametrize(
    "options", [{}, {"compression": "lzw"}, {"tile": (32, 32), "bigtiff": True}]
)
def test_deep_tiff_and_array_match_their_8_bit_copy(name, options):
    assert_gray_matches(encode_tiff(DEEP_COPIES[name], **options), GRAY)
    assert_gray_matches(DEEP_COPIES[name], GRAY)


def assert_contrast_kept(samples, expected, selection):
    """Check that the selected pixels have most of the levels, and show `expected`."""
    gray = ImageLoader().load_image(encode_tiff(samples)).gray[selection]
    assert np.ptp(gray) > 128
    assert np.corrcoef(gray.ravel(), expected[selection].ravel())[0, 1] > 0.99


@pytest.mark.parametrize("side", [1, 30])
@pytest.mark.parametrize("value", [np.nan, np.inf, -9999, -3.4e38, 1e30])
def test_holes_do_not_reduce_the_contrast(value, side):
    samples = GRAY.astype("f4") / 255
    samples[:side, 40 : 40 + side] = value
    assert_contrast_kept(samples, GRAY, np.s_[30:])


@pytest.mark.parametrize("fraction", [0.0002, 0.005])
def test_hot_pixels_do_not_reduce_the_contrast(fraction):
    is_hot = np.random.default_rng(0).random(TEXTURE.shape) < fraction
    samples = np.where(is_hot, 60_000, TEXTURE + np.uint16(100)).astype("u2")
    assert_contrast_kept(samples, TEXTURE, ~is_hot)


def test_white_caption_does_not_reduce_the_contrast_of_12_bit_data():
    caption = Image.new("L", (GRAY.shape[1], 14))
    ImageDraw.Draw(caption).text((1, 1), "HV 15 kV, 5000 x", 255)
    ImageDraw.Draw(caption).line((0, 12, 40, 12), 255)
    samples = GRAY.astype("u2") * 16
    samples[-14:] = np.asarray(caption).astype("u2") * 257
    assert_contrast_kept(samples, GRAY, np.s_[:-14])


@given(st.floats(-300, 300), st.floats(-300, 300), st.floats(-300, 300))
def test_slope_or_curvature_is_subtracted(x_slope, y_slope, curvature):
    trend = (100 + abs(x_slope)) * X + y_slope * Y + curvature * ((X - 0.5) ** 2 + Y**2)
    heights = (TEXTURE / TEXTURE.std() + trend).astype("f4")
    assert compute_correlation(heights, TEXTURE) > 0.95
    assert ImageLoader().load_image(heights).gray.std() > 20


def test_bright_object_on_noise_is_not_clipped():
    y, x = np.ogrid[-64:64, -64:64]
    noise = np.random.default_rng(0).normal(400, 20, (128, 128))
    samples = (9e4 * np.exp(-(x * x + y * y) / 18) + noise).clip(0, 65535).astype("u2")
    assert_gray_matches(encode_tiff(samples), (samples >> 8).astype("u1"), 2)


@pytest.mark.parametrize("label_count", [2, 3])
@pytest.mark.parametrize("dtype", ["u1", "u2", "i4"])
def test_label_image_is_stretched(label_count, dtype):
    labels = (TEXTURE.astype(int) * label_count // 256).astype(dtype)
    image = ImageLoader().load_image(encode_tiff(labels))
    assert not image.is_flat
    assert np.abs(image.gray - labels * (255 / (label_count - 1))).max() <= 0.5


@pytest.mark.parametrize(
    "noise", [np.zeros((128, 128)), np.eye(128), np.random.default_rng(0).normal(size=(128, 128))]
)
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_one_level_of_noise_is_flat(noise, dtype):
    assert ImageLoader().load_image(encode_tiff(np.rint(100 + noise).astype(dtype))).is_flat
    assert not ImageLoader().load_image(encode_tiff((100 + GRAY // 12).astype(dtype))).is_flat
