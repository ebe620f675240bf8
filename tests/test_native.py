"""Reading every page and frame at native depth."""

import imagecodecs
import numpy as np
import pytest
from PIL import Image, ImageOps

from image_files import GRAY, RGB, encode_dng, encode_exr, encode_tiff, encode_with_pillow
from rotex_cli.imaging.native import read_native_pages

FRAMES = [np.dstack([np.roll(GRAY, shift, 1)] * 3) for shift in range(3)]
RGBA_16_BIT = np.random.default_rng(0).integers(0, 2**16, (20, 30, 4), "u2")


@pytest.mark.parametrize("format_name", ["GIF", "WEBP", "PNG", "TIFF", "JXL"])
def test_every_frame_is_exact(format_name):
    if format_name == "JXL":
        data = bytes(imagecodecs.jpegxl_encode(np.stack(FRAMES), lossless=True, effort=1))
    else:
        first, *others = map(Image.fromarray, FRAMES)
        options = {"save_all": True, "append_images": others, "lossless": True}
        data = encode_with_pillow(first, format_name, **options)
    pages = list(read_native_pages(data))
    np.testing.assert_array_equal([page.samples for page in pages], FRAMES)
    assert [(page.frame_index, page.frame_count) for page in pages] == [(0, 3), (1, 3), (2, 3)]
    assert [page.page for page in pages] == ([1, 2, 3] if format_name == "TIFF" else [None] * 3)
    assert all(page.is_exhaustive and not page.is_lossy for page in pages)
    (first_page,) = read_native_pages(data, 1)
    np.testing.assert_array_equal(first_page.samples, FRAMES[0])


@pytest.mark.parametrize("encode", [imagecodecs.png_encode, imagecodecs.jpeg2k_encode, encode_tiff])
def test_low_bits_and_alpha_are_kept(encode):
    (page,) = read_native_pages(bytes(encode(RGBA_16_BIT)))
    np.testing.assert_array_equal(np.dstack([page.samples, page.alpha]), RGBA_16_BIT)
    assert (page.bit_depth, page.is_lossy) == (16, False)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_samples_are_upright(orientation):
    stored = Image.fromarray(RGB)
    stored.getexif()[274] = orientation
    (page,) = read_native_pages(encode_with_pillow(stored, "PNG", exif=stored.getexif()))
    np.testing.assert_array_equal(page.samples, ImageOps.exif_transpose(stored))


@pytest.mark.parametrize("format_name", ["JPEG", "WEBP", "AVIF"])
def test_lossy_codecs_are_reported(format_name):
    (page,) = read_native_pages(encode_with_pillow(RGB, format_name))
    assert (page.format, page.is_lossy, page.samples.shape) == (format_name, True, RGB.shape)


@pytest.mark.parametrize(
    "encode",
    [
        lambda: encode_dng(GRAY),
        lambda: encode_exr(dict.fromkeys("RGBZ", GRAY)),
        lambda: imagecodecs.exr_encode(np.stack(FRAMES).astype("f4")),
        lambda: encode_with_pillow(
            RGB, "MPO", save_all=True, append_images=[Image.new("L", (9, 9))]
        ),
    ],
    ids=["RAW", "EXR layers", "EXR parts", "MPO"],
)
def test_file_with_undecoded_image_data_is_not_exhaustive(encode):
    assert not next(read_native_pages(bytes(encode()))).is_exhaustive
