"""TIFF: color models, pages, pyramids, regions, no-data values and pixel sizes."""

import io
import itertools
import struct
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, ImageOps

from image_files import (
    GRAY,
    LUMA,
    PUBLIC_DATA,
    RGB,
    assert_gray_matches,
    compute_correlation,
    decode_srgb,
    encode_tiff,
    encode_tiff_pages,
    encode_with_pillow,
)
from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.formats.page import DecodeRequest
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.imaging.sources import decode_source
from rotex_cli.reports.thumbnails import make_thumbnail
from samples import make_scene, make_texture, save_image
from shell import read_records, run_rotex

RGB_12_BIT, GRAY_16_BIT = RGB.astype("u2") * 16, GRAY.astype("u2") * 257
CMYK = np.asarray(Image.fromarray(RGB).convert("CMYK"))
MULTIBAND = {"photometric": "minisblack", "planarconfig": "contig"}
REDUCED, TILED = {"subfiletype": 1}, {"tile": (64, 64)}
SVS = {"description": "Aperio Image Library v12.0.0\n|AppMag = 20|MPP = 0.499"}
COLOR_MODELS = {  # name: (samples, options, expected gray levels)
    "deep RGB": (RGB_12_BIT, {}, LUMA),
    "planar": (RGB_12_BIT.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": 2}, LUMA),
    "five bands": (np.dstack([GRAY_16_BIT] * 5), MULTIBAND, GRAY),
    "four bands": (np.dstack([GRAY] * 4), MULTIBAND, GRAY),
    "white is zero": (255 - GRAY, {"photometric": "miniswhite"}, GRAY),
    "white is zero, deep": (4080 - RGB_12_BIT[..., 0], {"photometric": "miniswhite"}, GRAY),
    "white is zero, 1-bit": (GRAY < 128, {"photometric": "miniswhite"}, (GRAY >= 128) * 255),
    "CMYK": (CMYK, {"photometric": "separated"}, LUMA),
    "CMYK, deep": (CMYK.astype("u2") * 257, {"photometric": "separated"}, LUMA),
    "2-bit RGB": (
        np.dstack([GRAY >> 6] * 3),
        {"bitspersample": 2, "photometric": "rgb"},
        (GRAY >> 6) * 85,
    ),
    "4-bit RGB": (
        np.dstack([GRAY >> 4] * 3),
        {"bitspersample": 4, "photometric": "rgb"},
        (GRAY >> 4) * 17,
    ),
    "CMYK with alpha": (
        np.dstack([RGB * 0, GRAY | 255, 255 - GRAY]),
        {"photometric": "separated", "extrasamples": [2]},
        GRAY,
    ),
    "deep palette": (
        GRAY.astype("u2") + 2000,
        {"photometric": "palette", "colormap": np.tile(np.arange(65536, dtype="u2"), (3, 1))},
        GRAY,
    ),
}


def downscale_by(samples, factor):
    return np.asarray(Image.fromarray(samples).reduce(factor))


def list_page_sizes(source):
    return [image.size for image in ImageLoader().load_pages(source)]


@pytest.mark.parametrize("name", COLOR_MODELS)
def test_color_model_matches_its_8_bit_copy(name):
    samples, options, expected = COLOR_MODELS[name]
    assert_gray_matches(encode_tiff(samples, **options), expected)


@pytest.mark.parametrize(
    ("mode", "compression"),
    [("1", "raw"), ("1", "group3"), ("1", "group4"), ("1", "tiff_ccitt"), ("P", "raw"),
     ("YCbCr", "raw"), ("YCbCr", "jpeg"), ("RGB", "jpeg")],
)  # fmt: skip
def test_pillow_tiff_matches_its_rgb_copy(mode, compression):
    image = Image.fromarray(RGB).convert(mode)
    options = {"quality": 98} if compression == "jpeg" else {}
    data = encode_with_pillow(image, "TIFF", compression=compression, **options)
    expected = np.asarray(image.convert("RGB").convert("L"))
    assert_gray_matches(data, expected, 2)
    assert_gray_matches(data, expected[30:70, 9:60], 2, region=(9, 30, 51, 40))


def test_lab_matches_its_rgb_copy():
    profiles = ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB")
    transform = ImageCms.buildTransform(*profiles, "RGB", "LAB")
    lab = ImageCms.applyTransform(Image.fromarray(RGB), transform)
    assert_gray_matches(encode_with_pillow(lab, "TIFF"), LUMA, 2)


def test_palette_with_alpha():
    image = Image.merge("PA", [Image.new("P", (128, 96)), Image.fromarray(255 - GRAY)])
    assert compute_correlation(encode_with_pillow(image, "TIFF")) > 0.99


@pytest.mark.parametrize("compression", [34676, 34677], ids=["SGILOG", "SGILOG24"])
def test_logluv_matches_its_srgb_copy(compression):
    cv2.imwrite("a.tif", decode_srgb(RGB)[..., ::-1], [cv2.IMWRITE_TIFF_COMPRESSION, compression])
    assert compute_correlation("a.tif", LUMA) > 0.98


def overwrite_tag(data, name, value):
    with tifffile.TiffFile(buffer := io.BytesIO(data), mode="r+") as tiff:
        tiff.pages.first.tags[name].overwrite(value)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "encode",
    [
        lambda: overwrite_tag(encode_tiff(GRAY), "Compression", 34661),  # JBIG
        lambda: overwrite_tag(encode_tiff(GRAY), "Compression", 51234),
        lambda: encode_tiff(GRAY.astype("c8")),
        lambda: encode_tiff(np.stack([GRAY] * 5), volumetric=True),
    ],
)
def test_unsupported_variant_is_not_called_damaged(encode):
    with pytest.raises(UnreadableImageError, match="unsupported") as error:
        ImageLoader().load_image(encode())
    assert "damaged" not in str(error.value)


def test_overstated_byte_count_and_circular_ifd_chain_are_tolerated():
    assert_gray_matches(overwrite_tag(encode_tiff(GRAY), "StripByteCounts", 99_999), GRAY, 0)
    data = bytearray(encode_tiff(GRAY))
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        struct.pack_into("<I", data, tiff.pages.next_page_offset, tiff.pages.first.offset)
    assert list_page_sizes(bytes(data)) == [(128, 96)]


def test_each_page_is_indexed_but_not_thumbnails():
    first, second = make_texture(0), make_texture(72)
    pages = (first, {}), (first[::4, ::4], REDUCED), (second, {})
    Path("stack.tif").write_bytes(encode_tiff_pages(*pages))
    run_rotex("index", "stack.tif", save_image("single.tif", make_texture(1)))
    matches = read_records("query", save_image("query.png", second))
    assert (matches[0]["path"], matches[0]["page"]) == ("stack.tif", 2)
    assert {match["page"] for match in matches} == {1, 2, None} and len(matches) == 3
    self_matches = read_records("query", "stack.tif", "-n", "1")
    expected = [("stack.tif#1", 1), ("stack.tif#2", 2)]
    assert [(match["query"], match["page"]) for match in self_matches] == expected


STACK = np.stack([np.roll(GRAY, shift, 1) for shift in range(9)])
STACK_OPTIONS = {"photometric": "minisblack", "metadata": {}}
STACK_ENCODERS = {
    "truncated": lambda: encode_tiff(STACK, truncate=True, **STACK_OPTIONS),
    "truncated ImageJ": lambda: encode_tiff(STACK, imagej=True, truncate=True),
    "two truncated series": lambda: encode_tiff_pages(
        *((part, {"truncate": True} | STACK_OPTIONS) for part in (STACK[:4], STACK[4:]))
    ),
    "OME": lambda: encode_tiff(STACK, ome=True),
    "ScanImage": lambda: encode_tiff_pages(
        *((plane.astype("i2"), {"description": "state.configPath=''"}) for plane in STACK)
    ),
}


@pytest.mark.parametrize("name", STACK_ENCODERS)
def test_every_plane_of_a_stack_is_a_page(name):
    Path("stack.tif").write_bytes(STACK_ENCODERS[name]())
    images = list(ImageLoader().load_pages("stack.tif"))
    assert [image.page for image in images] == list(range(1, 10))
    np.testing.assert_array_equal([image.gray for image in images], STACK)
    crop = ImageLoader(region=(0, 0, 50, 40)).load_image("stack.tif", 9)
    np.testing.assert_array_equal(crop.gray, STACK[8, :40, :50])


@pytest.mark.parametrize("options", [{"imagej": True}, {}])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_slice_that_keeps_its_stacks_description_is_one_page(options, compression):
    first_slice = Image.open(io.BytesIO(encode_tiff(STACK, **options)))
    description = first_slice.tag_v2[270]
    data = encode_with_pillow(first_slice, "TIFF", compression=compression, description=description)
    assert list_page_sizes(data) == [(128, 96)]


@pytest.mark.parametrize(
    "options", [{"compression": "zlib"}, {"truncate": True}, {"imagej": True, "truncate": True}]
)
def test_stack_without_its_last_pages_is_refused(options):
    data = encode_tiff(STACK, **options)
    with pytest.raises(UnreadableImageError):
        list_page_sizes(data[: len(data) // 2])


def test_thumbnail_decodes_one_page_of_a_stack(monkeypatch):
    tifffile.imwrite("stack.tif", np.stack([GRAY] * 50), photometric="minisblack")
    decoded_indices, original_asarray = [], tifffile.TiffPage.asarray

    def record_page(page, **options):
        decoded_indices.append(page.index)
        return original_asarray(page, **options)

    monkeypatch.setattr(tifffile.TiffPage, "asarray", record_page)
    assert make_thumbnail("stack.tif", 31) and decoded_indices == [30]


def test_each_fax_page_is_decoded_without_walking_the_ifd_chain(monkeypatch):
    bitmaps = STACK > 128
    first, *others = map(Image.fromarray, bitmaps)
    save_image("fax.tif", first, save_all=True, append_images=others, compression="group4")
    original_bytes = Path("fax.tif").read_bytes()
    first_ifd_offsets, original_decode = [], imagecodecs.tiff_decode

    def record_first_ifd(data):  # it takes no page index
        first_ifd_offsets.append(struct.unpack_from("<I", data, 4)[0])
        return original_decode(data)

    monkeypatch.setattr(imagecodecs, "tiff_decode", record_first_ifd)
    grays = [image.gray for image in ImageLoader().load_pages("fax.tif")]
    np.testing.assert_array_equal(grays, bitmaps * 255)
    with tifffile.TiffFile("fax.tif") as tiff:
        assert first_ifd_offsets == [page.offset for page in tiff.pages]
    assert Path("fax.tif").read_bytes() == original_bytes


SCENE = make_scene(0, 601, 443)


def list_levels(factors, options, image=SCENE):
    return [(downscale_by(image, factor), options) for factor in factors]


PYRAMIDS = {
    "flagged": lambda: [(SCENE, {}), *list_levels([2, 4, 8], REDUCED)],
    "irregular factors": lambda: [(SCENE, {}), *list_levels([4, 32], REDUCED)],
    "unflagged": lambda: list_levels([1, 2, 4, 8, 16, 32, 64, 128], {}),
    "unflagged, decimated": lambda: [(SCENE[::step, ::step], TILED) for step in (1, 4, 16)],
    "SubIFDs": lambda: [(SCENE, {"subifds": 2}), *list_levels([2, 4], REDUCED)],
    "MIP chain": lambda: list_levels(
        2 ** np.arange(11), TILED | {"extratags": [(33302, "s", 0, "Plain Texture")]}
    ),
    "SVS": lambda: list_levels([1, 16, 4], TILED | SVS),
}


@pytest.mark.parametrize("name", PYRAMIDS)
def test_pyramid_is_one_image_read_from_the_smallest_sufficient_level(name):
    data = encode_tiff_pages(*PYRAMIDS[name]())
    (page,) = decode_source(data, DecodeRequest(min_short_side=100))
    assert (page.pixels.shape[:2], page.full_size, page.number) == ((111, 151), (601, 443), None)
    expected = ImageLoader(100).load_image(SCENE).gray
    assert_gray_matches(data, expected, 12 if "decimated" in name else 3, resolution=100)
    assert_gray_matches(data, SCENE, 0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_each_page_of_a_pyramidal_stack_gets_its_own_levels(order):
    scenes = SCENE, 255 - SCENE
    ifds = [ifd for scene in scenes for ifd in [(scene, {}), *list_levels([4], REDUCED, scene)]]
    data = encode_tiff_pages(*(ifds[index] for index in order))
    for page, scene in zip(decode_source(data, DecodeRequest(100)), scenes, strict=True):
        np.testing.assert_array_equal(page.pixels[..., 0], downscale_by(scene, 4))


@pytest.mark.parametrize("options", [{}, TILED])
def test_unrelated_pages_of_half_the_size_are_not_levels(options):
    pages = [(make_texture(style, side=256 >> style), options) for style in range(3)]
    assert list_page_sizes(encode_tiff_pages(*pages)) == [(256, 256), (128, 128), (64, 64)]


def test_full_image_in_the_sub_ifd_of_a_thumbnail_is_read():
    assert_gray_matches(encode_tiff_pages((GRAY, REDUCED | {"subifds": 1}), (SCENE, {})), SCENE, 0)


def test_level_with_a_fractional_factor_spans_the_full_image():
    level, expected = (
        np.asarray(Image.fromarray(SCENE).resize(size, Image.Resampling.LANCZOS))
        for size in ((240, 177), (136, 100))
    )
    data = encode_tiff_pages((SCENE, {}), (level, REDUCED))
    assert_gray_matches(data, expected, resolution=100)


@pytest.mark.parametrize("padded_side", [256, 384])
def test_padding_of_a_philips_level_is_removed(padded_side):
    level = make_scene(1, 192, 192)
    spacings = "".join(
        '<DataObject ObjectType="PixelDataRepresentation">'
        f'<Attribute Name="DICOM_PIXEL_SPACING">"{spacing}" "{spacing}"</Attribute></DataObject>'
        for spacing in (0.00025, 0.001)
    )
    description = f'<DataObject ObjectType="DPUfsImport"><Array>{spacings}</Array></DataObject>'
    options = {"tile": (128, 128), "software": "Philips DP v1.0"}
    data = encode_tiff_pages(
        (level.repeat(4, 0).repeat(4, 1), options | {"description": description}),
        (np.pad(level, (0, padded_side - 192), constant_values=255), options | REDUCED),
    )
    image = ImageLoader(192).load_image(data)
    assert image.size == (768, 768) and image.pixel_size == pytest.approx(0.25e-6)
    assert np.abs(image.gray.astype(int) - level).mean() < 1


def write_large_pyramid(path, layout, factors=(1, 4, 16)):
    """Write a 20,480-pixel pyramid that repeats one 512-pixel tile, and return that tile."""
    tile = make_texture(side=32).repeat(16, 0).repeat(16, 1)
    base_options = {"ome": {"subifds": len(factors) - 1}, "svs": SVS | {"metadata": None}}.get(
        layout, {"metadata": None}
    )
    level_options = base_options if layout == "svs" else REDUCED | {"metadata": None}
    with tifffile.TiffWriter(path, ome=layout == "ome") as writer:
        for factor in factors:
            side = 20_480 // factor
            encoded = zlib.compress(np.tile(tile[::factor, ::factor], (factor, factor)).tobytes())
            writer.write(
                itertools.repeat(encoded, (-(-side // 512)) ** 2),
                shape=(side, side),
                dtype="u1",
                tile=(512, 512),
                compression="zlib",
                **(base_options if factor == 1 else level_options),
            )
    return tile


@pytest.mark.parametrize("layout", ["ome", "generic", "svs"])
def test_pyramid_over_the_pixel_limit_is_read_from_a_level_or_by_region(layout):
    tile = write_large_pyramid("slide.tif", layout)
    (image,) = ImageLoader(1280).load_pages("slide.tif")
    assert image.size == (20_480, 20_480)
    assert np.corrcoef(image.gray.ravel(), np.tile(tile[::16, ::16], (40, 40)).ravel())[0, 1] > 0.99
    expected = np.roll(tile, (-7, -100), (0, 1))
    assert_gray_matches("slide.tif", expected, 0, region=(2148, 2055, 512, 512))
    (page,) = decode_source("slide.tif", DecodeRequest(512, region=(0, 0, "50%", "50%")))
    assert (page.pixels.shape[:2], page.full_size) == ((640, 640), (10_240, 10_240))


def test_pyramid_whose_only_sufficient_level_is_over_the_limit_uses_the_next():
    write_large_pyramid("slide.tif", "generic", (1, 32))
    assert ImageLoader().load_image("slide.tif").gray.shape == (1024, 1024)


SEGMENT_LAYOUTS = [
    {},
    {"byteorder": ">", "planarconfig": "separate"},
    {"rowsperstrip": 7, "compression": "lzw", "predictor": True},
    {"tile": (32, 48)},
    {"tile": (16, 16), "compression": "zlib", "planarconfig": "separate"},
]


@settings(max_examples=60)
@given(
    st.sampled_from(SEGMENT_LAYOUTS),
    st.integers(1, 8),
    st.tuples(*[st.integers(0, 47)] * 2, *[st.integers(1, 48)] * 2),
)
def test_region_equals_the_crop_of_the_upright_image(options, orientation, region):
    stored = Image.fromarray(RGB)
    stored.getexif()[274] = orientation
    samples = RGB.transpose(2, 0, 1) if "planarconfig" in options else RGB
    data = encode_tiff(
        samples, photometric="rgb", extratags=[(274, "H", 1, orientation)], **options
    )
    x, y, width, height = region
    expected = np.asarray(ImageOps.exif_transpose(stored))[y : y + height, x : x + width]
    rgb = ImageLoader(region=region, full_color=True).load_image(data).rgb
    np.testing.assert_array_equal(rgb, expected)


def test_region_decodes_only_its_own_tiles():
    data = bytearray(encode_tiff(SCENE, compression="zlib", **TILED))
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        for offset in np.delete(tiff.pages.first.dataoffsets, [11, 12]):
            data[offset : offset + 8] = bytes(8)
    assert_gray_matches(bytes(data), SCENE[64:128, 70:192], 0, region=(70, 64, 122, 64))
    with pytest.raises(UnreadableImageError, match="damaged"):
        ImageLoader().load_image(bytes(data))


@pytest.mark.parametrize(
    ("nodata", "text"),
    [
        (np.float32(-9999), "-9999"),
        (np.finfo("f4").min, "-3.4028234663852886e+38"),
        (np.finfo("f4").min, "-3.40282e+38"),
        (np.float32(-0.1), "-0,1"),
        (np.float32("nan"), "nan"),
        (np.finfo("f8").min, "-1.7976931348623157e+308"),
        (np.int16(32767), "32767"),
        (np.int16(-32768), "-32768.0"),
        (np.uint16(0), "0"),
        (np.int32(2**31 - 1), "2147483647"),
    ],
)
def test_nodata_pixels_take_the_mean_level(nodata, text):
    is_missing = np.random.default_rng(0).random((6, 8)).repeat(16, 0).repeat(16, 1) < 0.2
    heights = np.where(is_missing, nodata, GRAY.astype(nodata.dtype) + 500)
    gray = ImageLoader().load_image(encode_tiff(heights, extratags=[(42113, "s", 0, text)])).gray
    assert np.abs(gray[~is_missing].astype(int) - GRAY[~is_missing]).mean() < 3
    assert np.abs(gray[is_missing] - gray[~is_missing].mean()).max() < 4


def test_nodata_value_outside_the_sample_type_marks_nothing():
    tags = [(42113, "s", 0, "-9999")]
    assert_gray_matches(encode_tiff(GRAY_16_BIT, extratags=tags), GRAY, 0)


def test_8_bit_nodata_pixels_take_the_mean_level():
    samples = GRAY // 2
    samples[20:50, 30:60] = 255
    gray = ImageLoader().load_image(encode_tiff(samples, extratags=[(42113, "s", 0, "255")])).gray
    np.testing.assert_array_equal(
        gray, np.where(samples == 255, int(samples[samples < 255].mean()), samples)
    )


FEI_TAG = (34682, "s", 0, "[Scan]\r\nPixelWidth=2.5e-009\r\n", True)
ZEISS_TAG = (34118, "s", 0, "0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 7.5 nm\r\n", True)
CALIBRATIONS = {
    "FEI": ({"extratags": [FEI_TAG]}, 2.5e-9),
    "Zeiss": ({"extratags": [ZEISS_TAG]}, 7.5e-9),
    "ImageJ": ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}}, 0.25e-6),
    "OME": ({"ome": True, "metadata": {"PhysicalSizeX": 30, "PhysicalSizeXUnit": "nm"}}, 30e-9),
    "SVS": (SVS | TILED | {"metadata": None}, 0.499e-6),
    "print resolution": ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
    "print resolution in OME": ({"ome": True, "metadata": {"PhysicalSizeX": 25400 / 300}}, None),
    "uncalibrated ImageJ": ({"imagej": True}, None),
}


@pytest.mark.parametrize("name", CALIBRATIONS)
def test_pixel_size(name):
    options, meters = CALIBRATIONS[name]
    pixel_size = ImageLoader().load_image(encode_tiff(GRAY, **options)).pixel_size
    assert pixel_size == (meters and pytest.approx(meters, rel=1e-6, abs=0))


@pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public test images are absent")
def test_public_files_are_read_and_the_fax_is_exact():
    paths = list((PUBLIC_DATA / "formats").iterdir())
    assert paths and not any(ImageLoader().load_image(path).is_flat for path in paths)
    with Image.open(fax_path := PUBLIC_DATA / "formats/testfax4.tiff") as fax:
        assert_gray_matches(fax_path, np.asarray(fax.convert("L")), 0, resolution=8192)
