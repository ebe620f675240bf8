"""BMP, DDS and TGA: by Pillow, except for the layouts that it lacks or decodes in pure Python."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import TRUNCATED_FILE
from rotex_cli.imaging.formats.common import decode_with_pillow
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.limits import check_image_size

BMP_BITFIELDS, BMP_ALPHA_BITFIELDS = 3, 6  # compression codes
DDS_ALPHA_FLAG, DDS_FOURCC_FLAG, DDS_RGB_FLAG, DDS_LUMINANCE_FLAG = 0x1, 0x4, 0x40, 0x20000
DDS_HEADER_BYTES, DX10_HEADER_BYTES = 128, 20
DXGI_BC6H_FORMATS = 95, 96
RGBA, BGRA, BGRX, GRAY = (4, [0, 1, 2, 3]), (4, [2, 1, 0, 3]), (4, [2, 1, 0]), (1, [0])
# Uncompressed formats: (sample type, (stored band count, the bands to read)).
DXGI_LAYOUTS = {
    2: ("<f4", RGBA), 6: ("<f4", (3, [0, 1, 2])), 10: ("<f2", RGBA), 11: ("<u2", RGBA),
    41: ("<f4", GRAY), 54: ("<f2", GRAY), 56: ("<u2", GRAY), 61: ("u1", GRAY),
    87: ("u1", BGRA), 88: ("u1", BGRX), 91: ("u1", BGRA), 93: ("u1", BGRX),
}  # fmt: skip
DXGI_FORMAT_BY_FOURCC = {36: 11, 111: 54, 113: 10, 114: 41, 116: 2}  # Direct3D 9 codes


def _view_pixels(
    data: bytes, offset: int, size: tuple[int, int], dtype: str, band_count: int, row_bytes: int = 0
) -> NDArray[Any]:
    """Return an (H, W, band_count) view of uncompressed rows, `row_bytes` apart if padded."""
    width, height = size
    item_bytes = np.dtype(dtype).itemsize
    pixel_bytes = item_bytes * band_count
    check_image_size(width, height, pixel_bytes)
    strides = row_bytes or width * pixel_bytes, pixel_bytes, item_bytes
    if len(data) < offset + (height - 1) * strides[0] + width * pixel_bytes:
        raise UnreadableImageError(TRUNCATED_FILE)
    return np.ndarray((height, width, band_count), dtype, data, offset, strides)


def _unpack_bit_fields(pixel_bytes: NDArray[np.uint8], masks: Sequence[int]) -> NDArray[Any]:
    """Extract one band per bit mask from (H, W, bytes) little-endian pixels, at full scale."""
    words = np.zeros(pixel_bytes.shape[:2], "<u4")
    words[..., None].view(np.uint8)[..., : pixel_bytes.shape[2]] = pixel_bytes
    dtype = np.uint8 if max(mask.bit_count() for mask in masks) < 16 else np.uint16
    samples = np.empty((*words.shape, len(masks)), dtype)
    for band, mask in enumerate(masks):
        samples[..., band] = (words & mask) * np.float32(np.iinfo(dtype).max / (mask or 1)) + 0.5
    return samples


def _drop_unused_alpha(page: DecodedPage) -> DecodedPage:
    """Writers of these formats leave the alpha band at zero when they do not use it."""
    pixels = page.pixels
    if isinstance(pixels, Image.Image):
        if pixels.mode in ("RGBA", "LA") and pixels.getchannel("A").getbbox() is None:
            return page._replace(pixels=pixels.convert(pixels.mode[:-1]))
    elif pixels.shape[2] in (2, 4) and not pixels[..., -1].any():
        return page._replace(pixels=pixels[..., :-1])
    return page


def decode_bmp(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    if int.from_bytes(header[30:34], "little") not in (BMP_BITFIELDS, BMP_ALPHA_BITFIELDS) or (
        header[14] < 40  # OS/2 header, which has no compression field
    ):
        yield from decode_with_pillow(file, header, request, "BMP")
        return
    offset, header_bytes, width, height, _, bits = struct.unpack_from("<IIiiHH", header, 10)
    has_alpha = header_bytes >= 56 or header[30] == BMP_ALPHA_BITFIELDS
    masks = struct.unpack_from("<4I" if has_alpha else "<3I", header, 54)
    row_bytes = (width * bits + 31) // 32 * 4
    rows = _view_pixels(file.read(), offset, (width, abs(height)), "u1", bits // 8, row_bytes)
    samples = _unpack_bit_fields(rows[::-1] if height > 0 else rows, masks)
    yield _drop_unused_alpha(DecodedPage(samples, "BMP"))


def decode_tga(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    return map(_drop_unused_alpha, decode_with_pillow(file, header, request, "TGA"))


def decode_dds(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    """Yield the largest MIP level of the first face or slice."""
    height, width = struct.unpack_from("<2I", header, 12)
    flags, fourcc, bits, *masks, _, cube_or_volume_flags = struct.unpack_from("<9I", header, 80)
    offset, dxgi_format, array_size = DDS_HEADER_BYTES, None, 1
    if flags & DDS_FOURCC_FLAG:
        dxgi_format = DXGI_FORMAT_BY_FOURCC.get(fourcc)
        if header[84:88] == b"DX10":
            dxgi_format, _, _, array_size = struct.unpack_from("<4I", header, offset)
            offset += DX10_HEADER_BYTES
    if flags & (DDS_RGB_FLAG | DDS_LUMINANCE_FLAG):
        color_masks = masks[: 3 if flags & DDS_RGB_FLAG else 1]
        alpha_masks = masks[3:] if flags & DDS_ALPHA_FLAG else []
        rows = _view_pixels(file.read(), offset, (width, height), "u1", bits // 8)
        # Some writers give a luminance mask that lies outside the pixel's bits.
        color_masks = color_masks if color_masks[0] >> bits == 0 else [0xFF]
        alpha_masks = [0xFF00 if mask >> bits else mask for mask in alpha_masks]
        page = DecodedPage(_unpack_bit_fields(rows, color_masks + alpha_masks), "DDS")
    elif dxgi_format in DXGI_LAYOUTS:
        dtype, (band_count, bands) = DXGI_LAYOUTS[dxgi_format]
        samples = _view_pixels(file.read(), offset, (width, height), dtype, band_count)[..., bands]
        page = DecodedPage(samples, "DDS", is_linear=samples.dtype.kind == "f" and band_count > 1)
    elif dxgi_format in DXGI_BC6H_FORMATS:  # Pillow would clip the half floats to 8 bits
        import imagecodecs

        check_image_size(width, height, 6)
        samples = imagecodecs.dds_decode(file.read()).reshape(-1, height, width, 3)[0]
        page = DecodedPage(samples, "DDS", is_linear=True, is_lossy=True)
    else:
        page = next(decode_with_pillow(file, header, request, "DDS"))._replace(is_lossy=True)
    is_single_surface = not cube_or_volume_flags and array_size <= 1
    yield _drop_unused_alpha(page)._replace(is_exhaustive=is_single_surface)
