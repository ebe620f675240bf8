"""Header-only tests, which tell an update the files that are worth decoding."""

from typing import BinaryIO

from rotex_cli.imaging.formats import jpeg, read_header
from rotex_cli.imaging.formats.common import has_deep_header

EIGHT_BIT_FORMATS = "GIF", "WEBP", "BMP", "SUN", "TGA", "SVG", "HEIF"
JPEG_PROBE_BYTES = 2**17  # beyond a full EXIF segment


def may_be_deep(file: BinaryIO) -> bool:
    """Return False if the header shows that the first image has at most 8 bits per sample."""
    format_name, header = read_header(file)
    match format_name:
        case "JPEG":
            return jpeg.parse_frame_header(file.read(JPEG_PROBE_BYTES)).bit_depth > 8
        case "PNG" | "AVIF":
            return has_deep_header(format_name, header)
        case "PPM":
            return header[1:2] not in b"14" and header.split()[3] != b"255"
        case "TIFF":
            from rotex_cli.imaging.formats import tiff

            with tiff.open_tiff(file) as tiff_file:
                first = tiff_file.pages.first
                is_8_bit = first.dtype in ("uint8", "bool") and not first.is_reduced
                return not is_8_bit or tiff.is_camera_raw(tiff_file, header)
    return format_name not in EIGHT_BIT_FORMATS


def is_tiff_or_deep(file: BinaryIO) -> bool:
    """Return whether decoder version 1 may have given other pages or levels for this file."""
    return read_header(file)[0] == "TIFF" or may_be_deep(file)
