"""JPEG: 8-bit by Pillow, which can downscale while decoding; deep or lossless by imagecodecs."""

import io
import math
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from PIL import Image

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import TRUNCATED_FILE
from rotex_cli.imaging.formats import pillow
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.limits import check_image_size

START_OF_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
LOSSLESS_MARKER, APP1_MARKER, APP2_MARKER = 0xC3, 0xE1, 0xE2
END_OF_IMAGE = b"\xff\xd9"
SCAN_PADDING = b"\x55" * 4096  # arbitrary bits that a decoder accepts as entropy-coded data


class FrameHeader(NamedTuple):
    marker: int
    bit_depth: int
    size: tuple[int, int]
    exif: bytes
    is_multi_picture: bool
    end_offset: int


def parse_frame_header(data: bytes) -> FrameHeader:
    """Parse the segments up to the main image's start of frame, skipping embedded thumbnails."""
    offset, exif, is_multi_picture = 2, b"", False
    while 0 <= (offset := data.find(b"\xff", offset)) <= len(data) - 10:
        marker, length, bit_depth, height, width = struct.unpack_from(">BHBHH", data, offset + 1)
        if marker in START_OF_FRAME_MARKERS:
            size = width, height
            return FrameHeader(marker, bit_depth, size, exif, is_multi_picture, offset + length)
        if marker == APP1_MARKER and data.startswith(b"Exif", offset + 4):
            exif = exif or data[offset + 4 : offset + 2 + length]
        is_multi_picture |= marker == APP2_MARKER and data.startswith(b"MPF\0", offset + 4)
        offset += 1 if marker in (0, 0xFF) else 2 + length
    raise UnreadableImageError(TRUNCATED_FILE)


def _decode_scan(data: bytes, header: FrameHeader, request: DecodeRequest) -> DecodedPage:
    if header.bit_depth != 8 or header.marker == LOSSLESS_MARKER:
        import imagecodecs

        exif_holder = Image.Image()
        exif_holder.info["exif"] = header.exif
        orientation = pillow.read_orientation(exif_holder)
        return DecodedPage(imagecodecs.jpeg8_decode(data), "JPEG", orientation=orientation)
    image = pillow.open_with_plugin(io.BytesIO(data), "JPEG")
    scale = 1.0
    if request.min_short_side and request.region is None:
        scale = min(1, request.min_short_side / min(header.size))
    is_rgb = image.info.get("adobe_transform") == 0 or image.layer[0][0] == ord("R")  # type: ignore[attr-defined]
    # The Y band of "YCbCr" equals "L", so the gray levels do not depend on `request.color`.
    mode = None if is_rgb or request.native else "YCbCr" if request.color else "L"
    image.draft(mode, (math.ceil(image.width * scale), math.ceil(image.height * scale)))
    image.load()
    return DecodedPage(image, "JPEG", header.size, pillow.read_orientation(image))


def decode_jpeg(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    data = file.read()
    frame_header = parse_frame_header(data)
    check_image_size(*frame_header.size)
    with pillow.override_pillow_limits():
        if data.rfind(END_OF_IMAGE, frame_header.end_offset) >= 0:
            page = _decode_scan(data, frame_header, request)
        else:
            # Some cameras omit the end marker. The scan is complete if padding does not change it.
            page, padded_page = (
                _decode_scan(data + padding + END_OF_IMAGE, frame_header, request)
                for padding in (b"", SCAN_PADDING)
            )
            if page.pixels.tobytes() != padded_page.pixels.tobytes():
                raise UnreadableImageError(TRUNCATED_FILE)
    yield page._replace(
        bit_depth=frame_header.bit_depth,
        is_lossy=frame_header.marker != LOSSLESS_MARKER,
        is_exhaustive=not frame_header.is_multi_picture,
    )
