"""Decoder selection. The file's header determines the decoder; its name is ignored."""

import importlib
import io
import logging
from collections.abc import Iterator
from typing import BinaryIO

from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.formats.signatures import HEADER_BYTES, detect_format

# Raise this when a file would decode differently, and make `probe` select the affected files.
DECODER_VERSION = 2

# Format -> "module:function". Modules are imported on first use. A decoder takes
# (file, header, request) and yields the pages; or an animation's frames if `request.native`.
MULTI_PAGE_DECODERS = {
    "TIFF": "tiff:decode_tiff",
    "DM": "microscopy:decode_digital_micrograph",
    "MRC": "microscopy:decode_mrc",
}
DECODERS = MULTI_PAGE_DECODERS | {
    "JPEG": "jpeg:decode_jpeg",
    "SVG": "svg:decode_svg",
    "RAW": "camera_raw:decode_camera_raw",
    "EXR": "high_dynamic_range:decode_exr",
    "HDR": "high_dynamic_range:decode_radiance",
    "PFM": "high_dynamic_range:decode_pfm",
    "JXL": "jpeg_xl:decode_jpeg_xl",
    "DDS": "bitmaps:decode_dds",
    "BMP": "bitmaps:decode_bmp",
    "TGA": "bitmaps:decode_tga",
}

# Without a handler, logging would print these libraries' warnings about valid files to stderr.
for _library in "tifffile", "imagecodecs":
    logging.getLogger(_library).addHandler(logging.NullHandler())


def read_header(file: BinaryIO) -> tuple[str, bytes]:
    """Return the file's format and its first `HEADER_BYTES` bytes, and rewind it."""
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    header = file.read(HEADER_BYTES)
    file.seek(0)
    return detect_format(header, file_size), header


def decode_pages(file: BinaryIO, request: DecodeRequest) -> Iterator[DecodedPage]:
    """Yield the requested pages of a seekable file. Each is valid until the next is requested."""
    format_name, header = read_header(file)
    if format_name not in MULTI_PAGE_DECODERS:
        request.select_pages(1)
    if format_name in DECODERS:
        module, function = DECODERS[format_name].split(":")
        decode = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        pages = decode(file, header, request)
    else:
        from rotex_cli.imaging.formats.common import decode_with_pillow

        pages = decode_with_pillow(file, header, request, format_name)
    for page in pages:
        yield page
        if request.page is not None:
            return
