"""Formats that Pillow decodes, and their deep variants, which it would truncate to 8 bits."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import TRUNCATED_FILE
from rotex_cli.imaging.formats import pillow
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.limits import check_image_size

AV1_HIGH_BIT_DEPTH = 0x40  # the flag for 10 or 12 bits, in the third byte of an av1C box
PNG_SIGNATURE_BYTES = 8
# Text chunks are kept because they may hold the EXIF orientation.
USED_ANCILLARY_CHUNKS = b"tRNS", b"eXIf", b"acTL", b"fcTL", b"tEXt", b"iTXt", b"zTXt"


def decode_with_opencv(data: bytes) -> NDArray[Any]:
    """Return the (H, W, 3) RGB samples of a PPM or PFM file."""
    import cv2

    samples = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if samples is None:
        raise UnreadableImageError(TRUNCATED_FILE)
    return samples[..., ::-1]


def has_deep_header(format_name: str, header: bytes) -> bool:
    """Return whether a PNG or AVIF header declares more than 8 bits per sample."""
    if format_name == "PNG":
        return header[24:25] == b"\x10"
    box_start = header.find(b"av1C", 0, -3)
    return box_start >= 0 and bool(header[box_start + 6] & AV1_HIGH_BIT_DEPTH)


def _drop_unused_png_chunks(data: bytes) -> bytes:
    """Remove unused and corrupt metadata before the pixels. Viewers skip it; Pillow raises."""
    offset = PNG_SIGNATURE_BYTES
    parts = [memoryview(data)[:offset]]
    while offset + 12 <= len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        if chunk_type == b"IDAT":
            break
        chunk = memoryview(data)[offset : offset + length + 12]
        is_intact = zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk_type[:1].isupper() or (is_intact and chunk_type in USED_ANCILLARY_CHUNKS):
            parts.append(chunk)
        offset += len(chunk)
    return b"".join([*parts, memoryview(data)[offset:]])


def _decode_deep_samples(
    image: ImageFile.ImageFile, header: bytes, file: BinaryIO
) -> NDArray[Any] | None:
    """Return the first frame's samples if Pillow would drop their low bits, otherwise None."""
    if image.format == "PPM" and image.mode == "RGB" and image.tile[0][0] != "raw":
        file.seek(0)
        return decode_with_opencv(file.read())
    if image.format in ("PNG", "AVIF") and has_deep_header(image.format, header):
        codec = image.format.lower()
    elif image.format == "JPEG2000" and image.mode in ("RGB", "RGBA", "LA"):
        codec = "jpeg2k"
    else:
        return None
    import imagecodecs

    file.seek(0)
    options = {"index": 0} if codec == "avif" else {}
    return getattr(imagecodecs, f"{codec}_decode")(file.read(), **options)


def _is_lossy(format_name: str, header: bytes, file: BinaryIO) -> bool:
    if format_name == "JPEG2000":
        import imagecodecs

        file.seek(0)
        return not imagecodecs.jpeg2k_info(file.read())["reversible"]
    return format_name in ("AVIF", "HEIF") or (format_name == "WEBP" and b"VP8L" not in header)


def decode_with_pillow(
    file: BinaryIO, header: bytes, request: DecodeRequest, format_name: str
) -> Iterator[DecodedPage]:
    """Yield the image, then its other frames, composited, if `request.native`."""
    if format_name == "PNG":
        file = io.BytesIO(_drop_unused_png_chunks(file.read()))
    is_lossy = request.native and _is_lossy(format_name, header, file)
    with pillow.override_pillow_limits():
        image = pillow.open_with_plugin(file, format_name)
        frame_count = getattr(image, "n_frames", 1) if request.native else 1
        deep_samples = _decode_deep_samples(image, header, file)
    # Only the first frame of a deep animation is decoded, and pillow-heif returns 8 bits.
    loses_data = frame_count > 1 if deep_samples is not None else image.info.get("bit_depth", 8) > 8
    frame_count = frame_count if deep_samples is None else 1
    first_frame = image.tell()  # a HEIF file's primary image need not be its first
    for frame_index in range(frame_count):
        with pillow.override_pillow_limits():
            if deep_samples is None:
                image.seek(
                    (first_frame + frame_index) % frame_count if frame_index else first_frame
                )
                check_image_size(*image.size)
                image.load()
            orientation = pillow.read_orientation(image)
        yield DecodedPage(
            image if deep_samples is None else deep_samples,
            format_name,
            orientation=orientation,
            frame_index=frame_index,
            frame_count=frame_count,
            is_lossy=is_lossy,
            is_exhaustive=not loses_data,
        )
