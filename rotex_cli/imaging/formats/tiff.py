"""TIFF decoding: for each requested page, choose a pyramid level and read the requested region."""

import io
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import TRUNCATED_FILE
from rotex_cli.imaging.formats import calibration, tiff_layout
from rotex_cli.imaging.formats.camera_raw import decode_camera_raw
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.formats.pillow import ORIENTATION_TAG
from rotex_cli.imaging.formats.tiff_color import apply_color_model
from rotex_cli.imaging.formats.tiff_layout import Layout, Level
from rotex_cli.imaging.formats.tiff_samples import SampleReader, exceeds_file
from rotex_cli.imaging.limits import MAX_PIXELS, MAX_SIDE
from rotex_cli.imaging.orientation import resolve_stored_region
from rotex_cli.imaging.region import Box

RAW_COLOR_MODELS = PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW
RAW_COMPRESSIONS = 32767, 32769, 32770, 32772, 34713, 65535  # Sony, Epson, Samsung, Nikon, Pentax
RAW_HEADER_STAMPS = b"CR\2", b"IIII", b"MMMM"  # at offset 8: Canon CR2 and Phase One
LOSSLESS_IMAGE_COMPRESSIONS = (COMPRESSION.PNG,)

# The last file's layout: the pages of a stack are often requested one at a time.
_layout_cache: dict[tuple[object, ...], Layout] = {}


def open_tiff(file: BinaryIO) -> tifffile.TiffFile:
    """Open one file by itself, without extrapolated IFDs or a dataset's companion files."""
    disabled_kinds = dict.fromkeys(["is_scanimage", "is_mmstack", "is_ndtiff"], False)
    return tifffile.TiffFile(file, name="", _multifile=False, **disabled_kinds)


def _list_leading_ifds(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """Return the first IFD and its SubIFDs, where a RAW file describes its sensor data."""
    return [tiff.pages.first, *tiff_layout.read_sub_ifds(tiff.pages.first)] if tiff.pages else []


def is_camera_raw(tiff: tifffile.TiffFile, header: bytes) -> bool:
    return header[8:].startswith(RAW_HEADER_STAMPS) or any(
        ifd.is_dng or ifd.photometric in RAW_COLOR_MODELS or ifd.compression in RAW_COMPRESSIONS
        for ifd in _list_leading_ifds(tiff)
    )


def _read_cached_layout(file: BinaryIO, tiff: tifffile.TiffFile, reader: SampleReader) -> Layout:
    if not isinstance(file, io.BufferedReader) or tiff_layout.is_slide(tiff):
        return tiff_layout.read_layout(tiff, reader)
    status = os.fstat(file.fileno())
    # The name is in the key because a network drive may report inode 0 for every file.
    key = file.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    if (layout := _layout_cache.get(key)) is None:
        _layout_cache.clear()
        layout = _layout_cache[key] = tiff_layout.read_layout(tiff, reader)
    return layout


def _load_ifd(tiff: tifffile.TiffFile, level: Level) -> tifffile.TiffPage:
    if level.ifd_offset == tiff.pages.first.offset and not level.plane:
        return tiff.pages.first
    if (tiff.is_lsm or tiff_layout.is_slide(tiff)) and len(level.ifd_index) == 1:
        return tiff.pages[level.ifd_index[0]]  # tifffile has corrected the IFDs that it holds
    tiff.filehandle.seek(level.ifd_offset)
    page = tifffile.TiffPage(tiff, index=level.ifd_index)
    page.dataoffsets = tuple(offset + level.plane * page.nbytes for offset in page.dataoffsets)
    return page


def _read_orientation(tags: tifffile.TiffPage) -> int:
    value = tags.tags.valueof(ORIENTATION_TAG, 1)
    code = value[0] if isinstance(value, bytes | tuple) and value else value
    return int(code) if isinstance(code, int) else 1


def _select_level(
    levels: Sequence[Level], box: Box, min_short_side: int | None
) -> tuple[Level, Box]:
    """Return the level to read, and `box` in its pixels.

    That is the smallest level in which the box's short side is at least `min_short_side`; or,
    if that one exceeds the size limits, the largest level that does not.
    """
    selected = levels[0], box
    if not min_short_side or min(box[2] - box[0], box[3] - box[1]) <= min_short_side:
        return selected
    for level in sorted(levels[1:], key=lambda level: level.size, reverse=True):
        scales = [
            side / full_side for side, full_side in zip(level.size, levels[0].size, strict=True)
        ]
        left, top, right, bottom = (
            round(edge * scale) for edge, scale in zip(box, scales * 2, strict=True)
        )
        width, height = selected[1][2] - selected[1][0], selected[1][3] - selected[1][1]
        exceeds_limits = width * height > MAX_PIXELS or max(width, height) > MAX_SIDE
        if exceeds_limits or min(right - left, bottom - top) >= min_short_side:
            selected = level, (left, top, right, bottom)
    return selected


def _decode_image(
    tiff: tifffile.TiffFile, reader: SampleReader, levels: Sequence[Level], request: DecodeRequest
) -> DecodedPage:
    page = _load_ifd(tiff, levels[0])
    orientation = _read_orientation(page.keyframe)
    box = 0, 0, *levels[0].size
    if request.region is not None:
        box = resolve_stored_region(request.region, levels[0].size, orientation)
    level, level_box = _select_level(levels, box, request.min_short_side)
    page = page if level is levels[0] else _load_ifd(tiff, level)
    compression = page.keyframe.compression
    return apply_color_model(reader.read_window(page, level_box), page.keyframe)._replace(
        size=(box[2] - box[0], box[3] - box[1]),
        orientation=orientation,
        is_cropped=request.region is not None,
        is_lossy=compression in tifffile.TIFF.IMAGE_COMPRESSIONS
        and compression not in LOSSLESS_IMAGE_COMPRESSIONS,
    )


def decode_tiff(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    with open_tiff(file) as tiff:
        if is_camera_raw(tiff, header):
            request.select_pages(1)
            # LibRaw would also print this to stderr. Other makers' byte counts are unreliable.
            if tiff.is_dng and any(map(exceeds_file, _list_leading_ifds(tiff))):
                raise UnreadableImageError(TRUNCATED_FILE)
            yield from decode_camera_raw(file, header, request)
            return
        reader = SampleReader(file)
        images, is_exhaustive = _read_cached_layout(file, tiff, reader)
        pixel_size = calibration.read_pixel_size(tiff, tiff_layout.is_slide(tiff))
        for index in request.select_pages(len(images)):
            page = _decode_image(tiff, reader, images[index], request)
            yield page.assign_page_number(index, len(images))._replace(
                pixel_size=pixel_size, is_exhaustive=is_exhaustive and page.is_exhaustive
            )
