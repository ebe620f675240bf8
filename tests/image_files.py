"""Encoders for the image tests, including minimal writers for formats that no library writes."""

import io
import struct

import numpy as np
import tifffile
from PIL import Image

from rotex_cli.imaging.loader import ImageLoader
from samples import make_texture
from shell import ROOT

GRAY = make_texture(1)[:96, :128].copy()
GRAY[0, :2] = 0, 255  # so that stretching is the identity
RGB = np.dstack([GRAY, make_texture(2)[:96, :128], GRAY[::-1]])
LUMA = np.asarray(Image.fromarray(RGB).convert("L"))
PUBLIC_DATA = ROOT.parent / "shared" / "data"
DM_TAG_TYPES = {"int16": 2, "uint16": 4, "uint32": 5, "float32": 6, "uint8": 10}
DM_IMAGE_TYPES = {"int16": 1, "float32": 2, "uint8": 6, "uint16": 10, "uint32": 23}  # 23: BGRA
MRC_MODES = {"i1": 0, "i2": 1, "f4": 2, "u2": 6, "f2": 12}


def assert_gray_matches(source, expected, tolerance=0.6, **options):
    """Check the shape and the mean absolute error of the loaded gray levels."""
    gray = ImageLoader(**options).load_image(source).gray
    assert gray.shape == expected.shape
    assert np.abs(gray.astype(int) - expected).mean() <= tolerance


def compute_correlation(source, expected=GRAY):
    return np.corrcoef(ImageLoader().load_image(source).gray.ravel(), expected.ravel())[0, 1]


def decode_srgb(levels):
    """Return the linear float32 light of 8-bit sRGB levels."""
    values = levels / np.float32(255)
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def encode_tiff(samples, **options):
    tifffile.imwrite(buffer := io.BytesIO(), samples, **options)
    return buffer.getvalue()


def encode_tiff_pages(*pages, **writer_options):
    """Each page is (samples, options for `TiffWriter.write`)."""
    with tifffile.TiffWriter(buffer := io.BytesIO(), **writer_options) as writer:
        for samples, options in pages:
            writer.write(samples, **{"metadata": None} | options)
    return buffer.getvalue()


def encode_with_pillow(image, format_name, **options):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(buffer := io.BytesIO(), format_name, **options)
    return buffer.getvalue()


def encode_exr(channels):
    """Return an uncompressed OpenEXR file of named (H, W) float32 channels."""
    names = sorted(channels)
    height, width = channels[names[0]].shape
    channel_list = b"".join(name.encode() + struct.pack("<x4I", 2, 0, 1, 1) for name in names)
    window = struct.pack("<4i", 0, 0, width - 1, height - 1)
    attributes = {
        b"channels\0chlist": channel_list + b"\0",
        b"compression\0compression": b"\0",
        b"dataWindow\0box2i": window,
        b"displayWindow\0box2i": window,
        b"lineOrder\0lineOrder": b"\0",
        b"pixelAspectRatio\0float": struct.pack("<f", 1),
        b"screenWindowCenter\0v2f": bytes(8),
        b"screenWindowWidth\0float": struct.pack("<f", 1),
    }
    fields = (key + struct.pack("<xI", len(value)) + value for key, value in attributes.items())
    header = b"v/1\1\2\0\0\0" + b"".join(fields) + b"\0"
    rows = np.stack([channels[name] for name in names], 1).astype("<f4")
    blocks = [struct.pack("<iI", y, row.nbytes) + row.tobytes() for y, row in enumerate(rows)]
    offsets = len(header) + 8 * height + len(blocks[0]) * np.arange(height, dtype="<u8")
    return header + offsets.tobytes() + b"".join(blocks)


def encode_dx10_dds(samples, dxgi_format):
    height, width = samples.shape[:2]
    header = struct.pack("<4s4I56x2I4s40x", b"DDS ", 124, 0x1007, height, width, 32, 4, b"DX10")
    return header + struct.pack("<5I", dxgi_format, 3, 0, 1, 0) + samples.tobytes()


def encode_mrc(planes, angstroms_per_pixel=1, byte_order="<", stamp=b"MAP "):
    """Return an MRC file of (planes, H, W) samples."""
    sides = planes.shape[::-1]
    header = bytearray(1024)
    mode, cell = MRC_MODES[planes.dtype.str[1:]], np.multiply(sides, angstroms_per_pixel)
    struct.pack_into(f"{byte_order}4i12x3i3f", header, 0, *sides, mode, *sides, *cell)
    struct.pack_into(f"{byte_order}3i2f", header, 64, 1, 2, 3, planes.min(), planes.max())
    header[208:212] = stamp
    return bytes(header) + planes.astype(planes.dtype.newbyteorder(byte_order)).tobytes()


def encode_digital_micrograph(samples, version, scale=1.0, unit=""):
    """Return a DM3 or DM4 file with a thumbnail and one image. uint32 samples are BGRA pixels."""
    size_code = "Q" if version == 4 else "I"

    def encode_group(group):
        entries = group.items() if isinstance(group, dict) else [("", value) for value in group]
        body = b"".join(encode_entry(name, value) for name, value in entries)
        return struct.pack(f">2x{size_code}", len(group)) + body

    def encode_entry(name, value):
        if is_group := isinstance(value, dict | list):
            body = encode_group(value)
        else:
            tag_type = DM_TAG_TYPES[value.dtype.name]
            definition = [20, tag_type, value.size] if value.ndim else [tag_type]
            counts = struct.pack(f">{len(definition) + 1}{size_code}", len(definition), *definition)
            body = b"%%%%" + counts + value.tobytes()
        label = struct.pack(">BH", 20 if is_group else 21, len(name)) + name.encode()
        return label + struct.pack(">Q", len(body)) * (version == 4) + body

    def describe_image(pixels):
        units = np.array([*map(ord, unit)], "u2")
        calibration = {"Origin": np.float32(0), "Scale": np.float32(scale), "Units": units}
        image_data = {
            "Calibrations": {"Brightness": calibration, "Dimension": [calibration] * pixels.ndim},
            "Data": pixels,
            "DataType": np.uint32(DM_IMAGE_TYPES[pixels.dtype.name]),
            "Dimensions": [np.uint32(side) for side in pixels.shape[::-1]],
        }
        return {"ImageData": image_data, "ImageTags": {}}

    images = [describe_image(np.zeros((8, 8), "u1")), describe_image(samples)]
    root = encode_group({"ImageList": images, "Thumbnails": [{"ImageIndex": np.uint32(0)}]})
    return struct.pack(f">I{size_code}I", version, len(root), 1) + root + bytes(8)


def encode_dng(gray, orientation=1):
    """Return a DNG whose Bayer mosaic shows `gray`, after an unrelated thumbnail."""
    camera_tags = [
        (274, "H", 1, orientation),
        (50706, "B", 4, (1, 4, 0, 0)),  # DNGVersion
        (50708, "s", 0, "Test camera"),
        (50728, "2I", 3, (1, 1) * 3),  # AsShotNeutral
    ]
    mosaic_tags = [(33421, "H", 2, (2, 2)), (33422, "B", 4, (0, 1, 1, 2)), (50717, "I", 1, 4095)]
    return encode_tiff_pages(
        (RGB[:32, :48], {"subfiletype": 1, "subifds": 1, "extratags": camera_tags}),
        ((decode_srgb(gray) * 4095).astype("u2"), {"photometric": "cfa", "extratags": mosaic_tags}),
    )
