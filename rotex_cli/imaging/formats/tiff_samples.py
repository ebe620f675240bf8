"""Reading a window of one TIFF page.

tifffile decodes most compressions. libtiff, through imagecodecs, decodes fax, old-style JPEG,
LogLuv and subsampled YCbCr.
"""

import functools
import io
import itertools
import mmap
import struct
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import TRUNCATED_FILE
from rotex_cli.imaging.formats.pillow import ORIENTATION_TAG
from rotex_cli.imaging.limits import check_image_size
from rotex_cli.imaging.region import Box

GDAL_NODATA_TAG = 42113
READ_BUFFER_BYTES = 2**24
LIBTIFF_COMPRESSIONS = (
    COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4, COMPRESSION.CCIRLEW,
    COMPRESSION.SGILOG, COMPRESSION.SGILOG24, COMPRESSION.PIXARLOG,
)  # fmt: skip
LIBTIFF_RGB_COMPRESSIONS = COMPRESSION.OJPEG, COMPRESSION.THUNDERSCAN, COMPRESSION.NEXT


def is_decoded_as_rgb(tags: tifffile.TiffPage) -> bool:
    """Return whether libtiff's RGBA interface decodes the page, applying its color model."""
    is_subsampled = tags.photometric == PHOTOMETRIC.YCBCR and tags.is_subsampled
    return tags.compression in LIBTIFF_RGB_COMPRESSIONS or (
        is_subsampled and tags.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS
    )


def get_pixel_bytes(tags: tifffile.TiffPage) -> int:
    return tags.samplesperpixel * -(-int(np.max(tags.bitspersample)) // 8)


def read_nodata(tags: tifffile.TiffPage) -> np.generic | None:
    """Return GDAL_NODATA in the page's sample type, or None if no sample can equal it.

    `TiffPage.nodata` is 0 for a valid value such as the int16 maximum or the float32 minimum.
    """
    try:
        value = float(str(tags.tags.valueof(GDAL_NODATA_TAG)).replace(",", "."))
        if tags.dtype.kind != "f":
            return tags.dtype.type(int(value)) if value.is_integer() else None
    except ValueError, OverflowError:
        return None
    limit = float(np.finfo(tags.dtype).max)
    # Writers round the type's extreme values to as few as six digits.
    is_extreme = abs(abs(value) / limit - 1) < 1e-5
    return tags.dtype.type(
        np.copysign(limit, value) if is_extreme else np.clip(value, -limit, limit)
    )


def exceeds_file(page: tifffile.TiffPage) -> bool:
    """Return whether any of the page's samples lie beyond the end of the file."""
    ends = np.add(page.dataoffsets, page.databytecounts)
    if ends.size and page.keyframe.is_final:  # some writers overstate the last strip's byte count
        ends = np.add(page.dataoffsets[:1], page.keyframe.nbytes)
    return bool((ends > page.parent.filehandle.size).any())


def _check_page(page: tifffile.TiffPage) -> None:
    tags = page.keyframe
    if tags.imagedepth > 1 or tags.dtype is None or tags.dtype.kind not in "buif":
        raise UnreadableImageError(
            "TIFF pages with volumetric, complex or mixed samples are unsupported; "
            "export the image as 2-D pages of real numbers"
        )
    if not page.dataoffsets or exceeds_file(page):
        raise UnreadableImageError(TRUNCATED_FILE)


def _read_rows(page: tifffile.TiffPage, box: Box) -> NDArray[Any]:
    """Read a window of an uncompressed, contiguous page as (planes, H, W, bands)."""
    tags, handle = page.keyframe, page.parent.filehandle
    left, top, right, bottom = box
    plane_count, _, height, width, band_count = tags.shaped
    dtype = tags.dtype.newbyteorder(page.parent.byteorder)
    window = np.empty((plane_count, bottom - top, right - left, band_count), tags.dtype)
    for plane, row in itertools.product(range(plane_count), range(top, bottom)):
        pixel_index = (plane * height + row) * width + left
        handle.seek(page.dataoffsets[0] + pixel_index * band_count * dtype.itemsize)
        row_samples = np.frombuffer(handle.read(window[0, 0].nbytes), dtype)
        window[plane, row - top] = row_samples.reshape(-1, band_count)
    return window


def _read_segments(page: tifffile.TiffPage, box: Box, fill_value: Any) -> NDArray[Any]:
    """Decode only the tiles or strips that intersect `box`, as (planes, H, W, bands)."""
    tags = page.keyframe
    left, top, right, bottom = box
    plane_count, _, height, width, band_count = tags.shaped
    tile_width, tile_height = tags.tilewidth or width, tags.tilelength or tags.rowsperstrip
    check_image_size(tile_width, tile_height, get_pixel_bytes(tags))
    grid_shape = plane_count, -(-height // tile_height), -(-width // tile_width)
    rows = range(top // tile_height, -(-bottom // tile_height))
    columns = range(left // tile_width, -(-right // tile_width))
    indices = np.ravel_multi_index(np.ix_(range(plane_count), rows, columns), grid_shape)
    indices = indices[indices < len(page.dataoffsets)].tolist()
    shape = plane_count, bottom - top, right - left, band_count
    window = np.full(shape, fill_value or 0, tags.dtype)
    for data, index in page.parent.filehandle.read_segments(
        [page.dataoffsets[index] for index in indices],
        [page.databytecounts[index] for index in indices],
        indices,
        buffersize=READ_BUFFER_BYTES,
    ):
        segment, (plane, _, y, x, _), _ = tags.decode(
            data, index, jpegtables=page.jpegtables, jpegheader=tags.jpegheader
        )
        if segment is not None:
            part = segment[0, max(0, top - y) : bottom - y, max(0, left - x) : right - x]
            target = window[plane, max(0, y - top) :, max(0, x - left) :]
            target[: part.shape[0], : part.shape[1]] = part
    return window


class SampleReader:
    """Reads pages of one open TIFF."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def read_window(self, page: tifffile.TiffPage, box: Box) -> NDArray[Any]:
        """Return the (H, W, bands) samples within `box`, before any color conversion."""
        tags = page.keyframe
        left, top, right, bottom = box
        check_image_size(right - left, bottom - top, get_pixel_bytes(tags))
        _check_page(page)
        if tags.compression != COMPRESSION.NONE or np.any(np.mod(tags.bitspersample, 8)):
            import imagecodecs  # noqa: F401  (tifffile would report an ImportError as bad data)
        if tags.compression in LIBTIFF_COMPRESSIONS or is_decoded_as_rgb(tags):
            return self._decode_with_libtiff(page)[top:bottom, left:right]
        if tags.compression not in tifffile.TIFF.DECOMPRESSORS:
            name = getattr(tags.compression, "name", tags.compression)
            raise UnreadableImageError(
                f"TIFF compression {name} is unsupported; save the file with LZW or Deflate"
            )
        nodata = read_nodata(tags)  # also the value of a sparse file's absent tiles
        if box == (0, 0, tags.imagewidth, tags.imagelength):
            planes = page.asarray(
                squeeze=False, maxworkers=1, buffersize=READ_BUFFER_BYTES, fillvalue=nodata
            )[:, 0]
        elif tags.is_final and tags.dtype != bool:
            planes = _read_rows(page, box)
        else:
            planes = _read_segments(page, box, nodata)
        return np.moveaxis(planes, 0, -1).reshape(bottom - top, right - left, -1)

    @functools.cached_property
    def _private_copy(self) -> mmap.mmap | bytearray:
        """The file's bytes, writable without affecting the file."""
        if isinstance(self._file, io.BufferedReader):
            return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._file.seek(0)
        return bytearray(self._file.read())

    def _decode_with_libtiff(self, page: tifffile.TiffPage) -> NDArray[Any]:
        import imagecodecs

        tags, tiff_format, data = page.keyframe, page.parent.tiff, self._private_copy
        check_image_size(tags.imagewidth, tags.imagelength, max(4, 2 * get_pixel_bytes(tags)))
        # Pointing the header at this IFD avoids a walk along the chain for every page.
        struct.pack_into(tiff_format.offsetformat, data, tiff_format.offsetsize, page.offset)
        if not is_decoded_as_rgb(tags):
            return np.atleast_3d(imagecodecs.tiff_decode(data))
        if tag := tags.tags.get(ORIENTATION_TAG):  # libtiff would apply its flips only
            struct.pack_into(f"{tiff_format.byteorder}H", data, tag.valueoffset, 1)
        return imagecodecs.tiff_decode(data, asrgb=True)[..., :3]
