"""The loader: orientation, regions, transparency, downscaling, sources, limits and errors."""

import struct
import sys
import tempfile
import threading
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, ImageFilter, ImageOps

from image_files import GRAY, RGB, assert_gray_matches, encode_tiff, encode_with_pillow
from rotex_cli import Index, RotexError
from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging import frame
from rotex_cli.imaging.loader import ImageLoader
from samples import make_logo, make_scene, make_texture, save_image
from shell import read_records, run_expecting_error, run_rotex


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "tif", "png", "webp"])
def test_exif_orientation_gives_upright_pixels_and_regions(orientation, suffix):
    stored = Image.fromarray(GRAY)
    exif = stored.getexif()
    exif[0x0112] = orientation
    upright = np.asarray(ImageOps.exif_transpose(stored))
    options = {} if suffix == "tif" else {"quality": 98}
    path = save_image(f"a.{suffix}", stored, exif=exif, **options)
    assert_gray_matches(path, upright, 2)
    assert ImageLoader().load_image(path).size == upright.shape[::-1]
    assert_gray_matches(path, upright[20:60, 10:60], 2, region=(10, 20, 50, 40))


def test_region_equals_a_cropped_file_and_must_lie_inside(in_indexed_directory, tmp_path):
    texture = make_texture()
    full_path = save_image(tmp_path / "full.png", texture)
    crop_path = save_image(tmp_path / "crop.png", texture[30:170, 20:150])
    region_matches = Index().query(full_path, region=(20, 30, 130, 140))
    assert [row[1:] for row in region_matches] == [row[1:] for row in Index().query(crop_path)]
    assert_gray_matches(full_path, texture[10:74, 64:192], 0, region=("25%", 10, "50%", "25%"))
    message = run_expecting_error("query", full_path, "--region", "200,0,100,100")
    assert "not inside the 256 x 256 image" in message


def test_light_foreground_with_a_dark_outline_is_composited_onto_white():
    icon = Image.new("RGBA", (64, 64))
    ImageDraw.Draw(icon).circle((32, 32), 28, "ivory", "black", 2)
    assert ImageLoader().load_image(save_image("icon.png", icon)).gray[0, 0] == 255


@pytest.mark.parametrize("color", ["black", "white"])
@pytest.mark.parametrize("size", [(300, 400), (520, 220)])
def test_padding_is_masked_around_a_scene_but_not_around_a_flat_shape(color, size):
    padded = ImageOps.pad(Image.fromarray(make_scene(0)), size, color=color)
    crop = ImageLoader().load_image(save_image("padded.jpg", padded, quality=95)).valid_crop
    assert np.abs(np.subtract(crop.shape, (220, 300))).max() <= 4
    shape = ImageOps.pad(Image.new("L", (300, 220), 90), size, color=color)
    assert ImageLoader().load_image(save_image("shape.png", shape)).valid_crop.shape == size[::-1]


@pytest.mark.parametrize("foreground", [0, 255])
@pytest.mark.parametrize(
    "kind",
    ["RGBA.png", "LA.png", "P.png", "RGBA.tif", "LA.tif", "RGBA.webp", "RGBA.tga", "RGBA.dds",
     "deep", "premultiplied", "EXR", "JPEG XL"],
)  # fmt: skip
def test_shape_in_the_alpha_band_matches_its_composited_copy(foreground, kind):
    alpha = make_logo(0)
    rgba = np.dstack([np.full((128, 128, 3), foreground, np.uint8), alpha])
    premultiplied = np.minimum(rgba, alpha[..., None])
    encoders = {
        "deep": lambda: imagecodecs.png_encode(rgba.astype("u2") * 257),
        "premultiplied": lambda: encode_tiff(premultiplied, extrasamples=["assocalpha"]),
        "EXR": lambda: imagecodecs.exr_encode(premultiplied / np.float32(255)),
        "JPEG XL": lambda: imagecodecs.jpegxl_encode(rgba, lossless=True),
    }
    if kind in encoders:
        source = bytes(encoders[kind]())
    else:
        source = save_image(kind, Image.fromarray(rgba).convert(kind.split(".")[0]))
    assert_gray_matches(source, alpha if foreground else 255 - alpha, 1)


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "mpo"])
def test_animation_gives_its_first_frame(suffix):
    second_frame = Image.fromarray(255 - GRAY)
    path = save_image(f"a.{suffix}", GRAY, save_all=True, append_images=[second_frame], quality=98)
    assert len(list(ImageLoader().load_pages(path))) == 1
    assert_gray_matches(path, GRAY, 2)


@pytest.mark.parametrize(
    "source",
    [GRAY, encode_with_pillow(GRAY, "PNG"), encode_tiff(GRAY)],
    ids=["array", "PNG", "TIFF"],
)
@pytest.mark.parametrize("page", [0, 7])
def test_missing_page_of_a_single_image_is_an_error(source, page):
    assert ImageLoader().load_image(source, 1).page is None
    with pytest.raises(UnreadableImageError, match=f"no page {page}"):
        list(ImageLoader().load_pages(source, page))


def test_locate_and_query_both_refuse_a_missing_page(in_indexed_directory):
    for command in "query", "locate":
        assert "no page 7" in run_expecting_error(command, "images/maze/2.png#7")


def test_flat_and_tiny_images_are_indexed_and_match_nothing():
    for name, (height, width) in {"dot": (1, 1), "small": (32, 32), "strip": (20, 5000)}.items():
        save_image(f"images/{name}.png", np.tile(make_texture(), (1, 20))[:height, :width])
    save_image("images/flat.png", np.full((128, 128), 90, np.uint8))
    run_rotex("index", "images", "-m", "all")
    assert read_records("info")[0]["textureless"] == 2
    paths = {match["path"] for match in read_records("query", "images/small.png")}
    assert paths == {"images/small.png", "images/strip.png"}
    result = run_rotex("query", "images/flat.png", status=1)
    assert result.out == "" and "no texture" in result.err


def test_200_megapixel_jpeg_is_downscaled_while_decoding():
    large = Image.fromarray(GRAY).resize((16_384, 12_288), Image.Resampling.NEAREST)
    image = ImageLoader(96).load_image(save_image("large.jpg", large, quality=50))
    assert image.size == (16_384, 12_288)
    assert np.abs(image.gray.astype(int) - GRAY).mean() < 5


@settings(max_examples=40)
@given(st.integers(128, 400), st.sampled_from(["png", "jpg"]))
def test_downscaling_approximates_lanczos_resampling(side, suffix):
    image = Image.fromarray(make_scene(0, 603, 402)).filter(ImageFilter.GaussianBlur(1))
    gray = ImageLoader(side).load_image(save_image(f"a.{suffix}", image, quality=95)).gray
    expected = image.resize((round(side * 603 / 402), side), Image.Resampling.LANCZOS)
    assert np.abs(gray.astype(int) - expected).mean() < 1.7


def test_header_over_the_limit_is_refused_before_decoding():
    png = bytearray(encode_with_pillow(GRAY, "PNG"))
    png[16:24] = struct.pack(">II", 50_000, 50_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    tifffile.imwrite("huge.tif", shape=(30_000, 30_000), dtype="u1")
    dds, tga = (bytearray(encode_with_pillow(RGB, name)) for name in ("DDS", "TGA"))
    dds[12:20], tga[12:16] = struct.pack("<II", 50_000, 50_000), struct.pack("<HH", 50_000, 50_000)
    for source in bytes(png), "huge.tif", bytes(dds), bytes(tga):
        with pytest.raises(UnreadableImageError, match="400 megapixels"):
            ImageLoader().load_image(source)


def classify_failure(loader, source):
    """Return whether the error calls the file damaged, and whether it is transient."""
    with pytest.raises(UnreadableImageError) as error:
        loader.load_image(source)
    return "damaged" in str(error.value), error.value.transient


def test_only_a_decoder_error_marks_a_file_as_damaged(monkeypatch):
    png = encode_with_pillow(make_texture(), "PNG")
    assert classify_failure(ImageLoader(), png[:-2000]) == (True, False)
    assert classify_failure(ImageLoader(region=(0, 0, 999, 9)), png) == (False, True)
    assert classify_failure(ImageLoader(), "absent.png") == (False, True)
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert classify_failure(ImageLoader(128), png) == (False, True)
    monkeypatch.setattr(frame, "fit_tone_map", lambda samples: 1 / 0)
    assert classify_failure(ImageLoader(), encode_tiff(GRAY.astype("u2"))) == (False, True)


@pytest.mark.parametrize("shape", [(40, 128, 128), (200, 64, 64), (4, 64, 64, 3)])
def test_batch_of_images_is_refused_with_a_remedy(in_indexed_directory, shape):
    with pytest.raises(RotexError, match="pass a list"):
        Index().query(np.resize(GRAY, shape))


def test_open_temporary_file_is_a_valid_source(in_indexed_directory):
    with tempfile.NamedTemporaryFile() as file:
        Image.open("images/maze/2.png").save(file, "PNG")
        assert Index().query(file)[0].path == "images/maze/2.png"


def test_threads_decode_concurrently(monkeypatch):
    barrier, original_load = threading.Barrier(2, timeout=30), ImageFile.ImageFile.load

    def load_after_barrier(image):
        if image.tile:
            barrier.wait()  # times out unless both threads are inside the decoder
        return original_load(image)

    sources = [encode_with_pillow(GRAY, name) for name in ("PNG", "JPEG")]
    monkeypatch.setattr(ImageFile.ImageFile, "load", load_after_barrier)
    with ThreadPoolExecutor(2) as pool:
        sizes = [image.size for image in pool.map(ImageLoader().load_image, sources)]
    assert sizes == [(128, 96)] * 2


def test_threads_restore_pillows_limit_and_the_warning_filters():
    path = save_image("texture.png", make_texture(side=400))
    original_settings = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            list(pool.map(ImageLoader().load_image, [path] * 8))
            assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == original_settings
