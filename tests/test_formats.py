"""Every format but TIFF gives the pixels that a viewer displays."""

import gzip
import struct
import sys
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from image_files import (
    GRAY,
    LUMA,
    PUBLIC_DATA,
    RGB,
    assert_gray_matches,
    compute_correlation,
    decode_srgb,
    encode_digital_micrograph,
    encode_dng,
    encode_dx10_dds,
    encode_exr,
    encode_mrc,
    encode_with_pillow,
)
from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.discovery import list_images
from rotex_cli.imaging.loader import ImageLoader
from samples import make_scene, make_texture, save_image
from shell import read_records, run_rotex

GRAY_12_BIT, RGB_12_BIT = GRAY.astype("u2") * 16, RGB.astype("u2") * 16
LOW_CONTRAST = (GRAY // 8).astype("u2") + 2000  # the top 8 of its 12 bits hold two levels
LINEAR_RGB = decode_srgb(RGB)
OPAQUE = np.ones(GRAY.shape, "f4")


@pytest.mark.parametrize(
    "suffix",
    ["jpg", "JPEG", "png", "tif", "TIFF", "webp", "avif", "bmp", "gif", "ppm", "jp2", "j2k", "ras",
     "tga", "dds"],
)  # fmt: skip
def test_each_format_is_found_and_read(suffix):
    path = f"images/a.{suffix}"
    if suffix == "ras":
        Path("images").mkdir()
        cv2.imwrite(path, RGB[..., ::-1])
    else:
        save_image(path, RGB, **({} if suffix.lower().startswith("tif") else {"quality": 95}))
    assert_gray_matches(path, LUMA, 6)
    assert path in list_images("images")


def test_header_selects_the_decoder_whatever_the_suffix():
    assert_gray_matches(save_image("a.jpg", GRAY, format="PNG"), GRAY, 0)


def encode_layered_exr(prefix, **other_channels):
    color_channels = {prefix + name: LINEAR_RGB[..., band] for band, name in enumerate("RGB")}
    return encode_exr(color_channels | other_channels)


def encode_lossless_jpeg_xl(samples, **options):
    return imagecodecs.jpegxl_encode(samples, lossless=True, effort=1, **options)


EXACT_VARIANTS = {  # name: (encoder, expected gray levels)
    "16-bit gray PNG": (lambda: imagecodecs.png_encode(GRAY_12_BIT), GRAY),
    "16-bit RGB PNG": (lambda: imagecodecs.png_encode(RGB_12_BIT), LUMA),
    "16-bit PGM": (lambda: cv2.imencode(".pgm", GRAY_12_BIT)[1], GRAY),
    "16-bit PPM": (lambda: cv2.imencode(".ppm", RGB_12_BIT[..., ::-1])[1], LUMA),
    "16-bit gray JPEG 2000": (lambda: imagecodecs.jpeg2k_encode(GRAY_12_BIT), GRAY),
    "16-bit RGB JPEG 2000": (lambda: imagecodecs.jpeg2k_encode(RGB_12_BIT), LUMA),
    "JPEG XL": (lambda: encode_lossless_jpeg_xl(RGB), LUMA),
    "JPEG XL container": (lambda: encode_lossless_jpeg_xl(GRAY, usecontainer=True), GRAY),
    "16-bit JPEG XL": (lambda: encode_lossless_jpeg_xl(RGB_12_BIT), LUMA),
    "JPEG XL animation": (lambda: encode_lossless_jpeg_xl(np.stack([RGB, 255 - RGB])), LUMA),
    "EXR": (lambda: imagecodecs.exr_encode(LINEAR_RGB), LUMA),
    "half EXR": (lambda: imagecodecs.exr_encode(LINEAR_RGB.astype("f2")), LUMA),
    "EXR height map": (lambda: encode_exr({"Z": GRAY * np.float32(1e-3) - 7}), GRAY),
    "EXR with depth": (lambda: encode_layered_exr("", A=OPAQUE, Z=OPAQUE * 1e9), LUMA),
    "EXR with unused alpha": (lambda: encode_layered_exr("", A=0 * OPAQUE), LUMA),
    "EXR render layers": (
        lambda: encode_layered_exr("View.Combined.", **{f"View.AO.{c}": OPAQUE for c in "RGB"}),
        LUMA,
    ),
    "Radiance HDR": (lambda: imagecodecs.rgbe_encode(LINEAR_RGB), LUMA),
    "gray TGA": (lambda: encode_with_pillow(GRAY, "TGA"), GRAY),
    "RLE TGA": (lambda: encode_with_pillow(RGB, "TGA", rle=True, orientation=1), LUMA),
    "palette TGA": (lambda: encode_with_pillow(Image.fromarray(GRAY).convert("P"), "TGA"), GRAY),
    "TGA that starts like a PPM": (
        lambda: encode_with_pillow(RGB, "TGA", id_section=bytes(ord("P"))),
        LUMA,
    ),
    "TGA with unused alpha": (lambda: encode_with_pillow(np.dstack([RGB, 0 * GRAY]), "TGA"), LUMA),
    "gray DDS": (lambda: encode_with_pillow(GRAY, "DDS"), GRAY),
    "gray and alpha DDS": (lambda: encode_with_pillow(np.dstack([GRAY, GRAY | 255]), "DDS"), GRAY),
    "BGRA DDS": (lambda: encode_dx10_dds(np.dstack([RGB[..., ::-1], GRAY | 255]), 87), LUMA),
    "16-bit DDS": (lambda: encode_dx10_dds(GRAY_12_BIT, 56), GRAY),
    "half DDS": (lambda: encode_dx10_dds(np.dstack([LINEAR_RGB, OPAQUE]).astype("f2"), 10), LUMA),
}


@pytest.mark.parametrize("name", EXACT_VARIANTS)
def test_variant_matches_its_8_bit_copy(name):
    encode, expected = EXACT_VARIANTS[name]
    assert_gray_matches(bytes(encode()), expected)


def encode_png_with_long_xmp():
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<history/>" * 200_000, zip=True)
    return encode_with_pillow(GRAY, "PNG", pnginfo=text)


def encode_png_with_chunk(chunk):
    png = encode_with_pillow(GRAY, "PNG")
    return png[:33] + chunk + png[33:]


APPROXIMATE_VARIANTS = {
    "12-bit JPEG": lambda: imagecodecs.jpeg8_encode(LOW_CONTRAST, level=100, bitspersample=12),
    "12-bit AVIF": lambda: imagecodecs.avif_encode(
        LOW_CONTRAST, level=100, bitspersample=12, speed=10
    ),
    "color PFM": lambda: b"PF\n128 96\n-1\n" + GRAY[::-1].repeat(3).astype("<f4").tobytes(),
    "JPEG without an end marker": lambda: encode_with_pillow(GRAY, "JPEG", quality=95)[:-2],
    "CMYK JPEG": lambda: encode_with_pillow(
        Image.fromarray(GRAY).convert("CMYK"), "JPEG", quality=98
    ),
    "zeroed EXIF": lambda: encode_with_pillow(GRAY, "PNG", exif=b"Exif\0\0" + bytes(40)),
    "long XMP": encode_png_with_long_xmp,
    "text with a bad checksum": lambda: encode_png_with_chunk(b"\0\0\0\3tEXta\0b" + bytes(4)),
    "DXT1": lambda: encode_with_pillow(np.dstack([GRAY] * 3), "DDS", pixel_format="DXT1"),
}


@pytest.mark.parametrize("name", APPROXIMATE_VARIANTS)
def test_variant_correlates_with_its_8_bit_copy(name):
    min_correlation = 0.97 if name == "DXT1" else 0.99  # four colors per 4 x 4 block
    assert compute_correlation(bytes(APPROXIMATE_VARIANTS[name]())) > min_correlation


@pytest.mark.parametrize(("mode", "suffix"), [("1", "png"), ("P", "gif"), ("CMYK", "jpg")])
def test_color_model_matches_its_rgb_copy(mode, suffix):
    image = Image.fromarray(RGB).convert(mode)
    expected = np.asarray(image.convert("RGB").convert("L"))
    assert_gray_matches(save_image(f"a.{suffix}", image, quality=98), expected, 2)


@pytest.mark.parametrize("x_axis", ["+X", "-X"])
@pytest.mark.parametrize("y_axis", ["+Y", "-Y"])
@pytest.mark.parametrize("is_column_major", [False, True])
def test_radiance_scanline_orders_give_upright_pixels(x_axis, y_axis, is_column_major):
    stored = LINEAR_RGB[:: 1 if y_axis == "-Y" else -1, :: 1 if x_axis == "+X" else -1]
    axes = [f"{y_axis} 96", f"{x_axis} 128"]
    if is_column_major:
        stored, axes = stored.swapaxes(0, 1), axes[::-1]
    scanlines = imagecodecs.rgbe_encode(np.ascontiguousarray(stored)).split(b"\n", 4)[4]
    header = f"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n{' '.join(axes)}\n".encode()
    assert_gray_matches(header + scanlines, LUMA)


def test_unsupported_dds_format_is_not_called_damaged():
    with pytest.raises(UnreadableImageError, match=r"^unsupported variant"):
        ImageLoader().load_image(encode_dx10_dds(GRAY, 103))  # NV12 video


def test_new_formats_are_indexed_and_match_their_png_copies():
    encoders = {
        "exr": lambda rgb: imagecodecs.exr_encode(rgb / np.float32(255)),
        "hdr": lambda rgb: imagecodecs.rgbe_encode(decode_srgb(rgb)),
        "jxl": imagecodecs.jpegxl_encode,
        "dds": lambda rgb: encode_with_pillow(rgb, "DDS"),
        "tga": lambda rgb: encode_with_pillow(rgb, "TGA"),
        "dm4": lambda rgb: encode_digital_micrograph(rgb[..., 0].astype("f4"), 4),
        "mrc": lambda rgb: encode_mrc(rgb[None, ..., 0].astype("i2")),
        "dng": lambda rgb: encode_dng(rgb[..., 0]),
    }
    Path("images").mkdir()
    for style, (suffix, encode) in enumerate(encoders.items()):
        rgb = np.dstack([make_texture(style, side=128)] * 3)
        save_image(f"queries/{suffix}.png", rgb)
        Path(f"images/{suffix}.{suffix}").write_bytes(encode(rgb))
    assert len(run_rotex("index", "images", "-m", "texture", "-j", 1).err.splitlines()) == 1
    matches = read_records("query", "queries", "-n", 1)
    assert [Path(match["path"]).stem for match in matches] == sorted(encoders)


@pytest.mark.parametrize("version", [3, 4])
@pytest.mark.parametrize(
    ("unit", "expected_size"), [("nm", 2.5e-9), ("µm", 2.5e-6), ("1/nm", None)]
)
def test_digital_micrograph_gives_its_image_and_pixel_size(version, unit, expected_size):
    Path("a.dm").write_bytes(encode_digital_micrograph(GRAY_12_BIT, version, 2.5, unit))
    (image,) = ImageLoader().load_pages("a.dm")
    np.testing.assert_array_equal(image.gray, GRAY)
    assert image.pixel_size == (expected_size and pytest.approx(expected_size, abs=0, rel=1e-6))


def test_rgb_digital_micrograph_keeps_its_colors():
    bgra = np.dstack([RGB[..., ::-1], 0 * GRAY]).view("<u4")[..., 0]
    image = ImageLoader(full_color=True).load_image(encode_digital_micrograph(bgra, 3))
    np.testing.assert_array_equal(image.rgb, RGB)


@pytest.mark.parametrize("dtype", ["i1", "i2", "u2", "f2", "f4"])
@pytest.mark.parametrize(("byte_order", "stamp"), [("<", b"MAP "), (">", b"MAP "), ("<", bytes(4))])
def test_mrc_sample_types_and_byte_orders(dtype, byte_order, stamp):
    planes = (GRAY[None].astype(int) - 128 * (dtype != "u2")).astype(dtype)
    assert_gray_matches(encode_mrc(planes, 1, byte_order, stamp), GRAY, 0)


@pytest.mark.parametrize(("angstroms", "expected_size"), [(3.5, 3.5e-10), (1, None), (0, None)])
def test_mrc_pixel_size(angstroms, expected_size):
    # A width of 80 makes the first byte a PPM's "P".
    image = ImageLoader().load_image(encode_mrc(GRAY_12_BIT[None, :, :80], angstroms))
    assert image.pixel_size == (expected_size and pytest.approx(expected_size, abs=0, rel=1e-6))


def test_mrc_with_an_empty_extended_header_keeps_its_pixel_size():
    data = bytearray(encode_mrc(GRAY_12_BIT[None], 3.5))
    data[92:96], data[1024:1024] = struct.pack("<I", 2**17), bytes(2**17)
    image = ImageLoader().load_image(bytes(data))
    np.testing.assert_array_equal(image.gray, GRAY)
    assert image.pixel_size == pytest.approx(3.5e-10, abs=0, rel=1e-6)


@pytest.mark.parametrize("encode", [encode_mrc, lambda stack: encode_digital_micrograph(stack, 4)])
def test_each_plane_of_a_microscopy_stack_is_a_page(encode):
    stack = encode(np.stack([np.roll(GRAY_12_BIT, shift, 1) for shift in range(3)]))
    assert [image.page for image in ImageLoader().load_pages(stack)] == [1, 2, 3]
    np.testing.assert_array_equal(ImageLoader().load_image(stack, 3).gray, np.roll(GRAY, 2, 1))


def test_spectrum_is_refused_without_being_called_damaged():
    with pytest.raises(UnreadableImageError, match="only spectra"):
        ImageLoader().load_image(encode_digital_micrograph(GRAY_12_BIT[0], 3))


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (6, -1)])
@pytest.mark.parametrize("resolution", [1024, 100])
def test_dng_gives_its_upright_sensor_data_and_not_its_thumbnail(
    orientation, quarter_turns, resolution
):
    scene = make_scene(0)
    image = ImageLoader(resolution).load_image(encode_dng(scene, orientation))
    expected = ImageLoader(resolution).load_image(np.rot90(scene, quarter_turns))
    assert image.size == expected.size
    assert np.corrcoef(image.gray.ravel(), expected.gray.ravel())[0, 1] > 0.97


def encode_svg(body):
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 20 10">{body}</svg>'.encode()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_svg_is_rasterized(compress):
    expected = np.full((128, 256), 255)
    expected[:, 64:128] = 0
    assert_gray_matches(compress(encode_svg('<rect x="5" width="5" height="10"/>')), expected, 0)


def test_svg_loads_no_external_file(tmp_path):
    path = save_image(tmp_path / "external.png", GRAY)
    svg = encode_svg(f'<image href="{path}" width="20" height="10"/>')
    assert ImageLoader().load_image(svg).is_flat


def encode_heic():
    import pillow_heif

    pillow_heif.from_pillow(Image.fromarray(RGB)).save("a.heic", quality=95)
    return Path("a.heic").read_bytes()


def test_heic_is_read():
    assert_gray_matches(encode_heic(), LUMA, 6)


@pytest.mark.parametrize(
    ("encode", "module", "extra"),
    [
        (encode_heic, "pillow_heif", "heic"),
        (lambda: encode_svg(""), "resvg_py", "svg"),
        (lambda: encode_dng(GRAY), "rawpy", "raw"),
        (lambda: encode_mrc(GRAY_12_BIT[None]), "rsciio.mrc", "microscopy"),
        (lambda: encode_digital_micrograph(GRAY, 3), "rsciio.digitalmicrograph", "microscopy"),
    ],
)
def test_missing_extra_is_a_transient_error_with_the_install_command(
    monkeypatch, encode, module, extra
):
    source = encode()
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UnreadableImageError, match=rf"pip install.*\[{extra}\]") as error:
        ImageLoader().load_image(source)
    assert error.value.transient


PILLOW_FORMATS = (
    "JPEG",
    "PNG",
    "TIFF",
    "WEBP",
    "BMP",
    "GIF",
    "JPEG2000",
    "PPM",
    "AVIF",
    "TGA",
    "DDS",
)
COMPLETE_FILES = {name: lambda name=name: encode_with_pillow(RGB, name) for name in PILLOW_FORMATS}
COMPLETE_FILES |= {name: EXACT_VARIANTS[name][0] for name in ("EXR", "Radiance HDR", "JPEG XL")}
COMPLETE_FILES |= {
    "MRC": lambda: encode_mrc(np.stack([GRAY_12_BIT] * 3)),
    "DM3": lambda: encode_digital_micrograph(GRAY_12_BIT, 3),
    "DNG": lambda: encode_dng(GRAY),
}


@pytest.mark.parametrize("name", COMPLETE_FILES)
def test_truncated_file_is_refused_without_decoder_output(name, capfd):
    data = bytes(COMPLETE_FILES[name]())
    with pytest.raises(UnreadableImageError) as error:
        ImageLoader().load_image(data[: len(data) // 2])
    assert not error.value.transient and capfd.readouterr().err == ""


def test_bmp_with_unusual_bit_masks():
    words = (RGB.astype("<u4")[::-1] << [4, 12, 20]).sum(2).astype("<u4")
    header = struct.pack("<2s8xIIiiHHI20x", b"BM", 66, 40, 128, 96, 1, 32, 3)
    assert_gray_matches(
        header + struct.pack("<3I", 255 << 4, 255 << 12, 255 << 20) + words.tobytes(), LUMA, 0
    )


@pytest.mark.skipif(not PUBLIC_DATA.is_dir(), reason="the public test images are absent")
def test_public_png_and_orientation_suites():
    for path in (PUBLIC_DATA / "pngsuite").glob("*.png"):
        samples = np.atleast_3d(cv2.imread(str(path), cv2.IMREAD_UNCHANGED)).astype(float)
        gray = ImageLoader().load_image(path).gray
        opaque = np.full(gray.shape, not path.name.startswith(("tbbn0g", "tbwn0g")))  # gray tRNS
        if samples.shape[2] == 4:
            opaque &= samples[..., 3] == samples[..., 3].max()
        is_gray = samples.shape[2] == 1
        luma = samples[..., 0] if is_gray else samples[..., :3] @ [0.114, 0.587, 0.299]
        if opaque.any() and np.ptp(luma[opaque]) > 1:
            assert np.corrcoef(luma[opaque], gray[opaque])[0, 1] > 0.995, path.name
    for path in (PUBLIC_DATA / "exif-orientation").glob("*.jpg"):
        upright_path = path.with_name(path.name.split("_")[0] + "_1.jpg")
        assert_gray_matches(path, ImageLoader().load_image(upright_path).gray, 3)
