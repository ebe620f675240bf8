"""The structure of a TIFF: which IFDs are images, and which are their pyramid levels.

Slides, truncated stacks and padding come from tifffile's series. Other files are grouped here,
because its generic series take quadratic time, merge unrelated pages of half the size, and miss
levels whose factor is not a constant 2, 3 or 4.
"""

import json
import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import TRUNCATED_FILE
from rotex_cli.imaging.formats.tiff_samples import SampleReader
from rotex_cli.imaging.limits import check_page_count

SLIDE_KINDS = (
    "svs", "ndpi", "scn", "qpi", "bif", "philips", "trestle", "huron", "mikroscan", "motic", "avs",
    "indica",
)  # fmt: skip
TEXTURE_FORMAT_TAG = 33302  # marks the MIP chain of a renderer's texture
MIN_LEVEL_FACTOR = 1.9
PROBE_SIDE = 96  # pixels of an unflagged level that are compared with the full image
MIN_LEVEL_CORRELATION = 0.4


class Level(NamedTuple):
    """One resolution of an image. It holds no file handle, so it can be cached."""

    ifd_index: tuple[int, ...]  # in the main chain, then among that IFD's SubIFDs
    ifd_offset: int
    size: tuple[int, int]  # (width, height), without padding
    plane: int = 0  # in a truncated stack: one IFD, followed by contiguous planes


class Layout(NamedTuple):
    images: list[list[Level]]  # for each page, its levels; the first is the full resolution
    is_exhaustive: bool = True


class _SampleGrid(NamedTuple):
    width: int
    height: int
    sample_type: str
    band_count: int

    def is_downscaled_from(self, full: _SampleGrid) -> bool:
        """Return whether the samples agree and both sides shrink by one factor, to a pixel."""
        if self[2:] != full[2:] or self[:2] == full[:2]:
            return False
        min_factor = max(full.width / (self.width + 1), full.height / (self.height + 1), 1)
        max_factors = (
            a / (b - 1) if b > 1 else math.inf for a, b in zip(full[:2], self[:2], strict=True)
        )
        return min_factor <= min(max_factors)


def is_slide(tiff: tifffile.TiffFile) -> bool:
    return any(getattr(tiff, f"is_{kind}") for kind in SLIDE_KINDS)


def _get_grid(page: tifffile.TiffPage) -> _SampleGrid:
    tags = page.keyframe
    return _SampleGrid(tags.imagewidth, tags.imagelength, str(tags.dtype), tags.samplesperpixel)


def _make_level(page: tifffile.TiffPage) -> Level:
    return Level(page.treeindex, page.offset, _get_grid(page)[:2])


def _read_slide_layout(tiff: tifffile.TiffFile) -> Layout:
    """Return the largest scan, without the label and macro photographs."""
    scan = max(tiff.series, key=lambda series: series.size)
    full_size = _get_grid(scan.keyframe)[:2]
    images: list[list[Level]] = [[] for _ in scan.pages]
    for series in scan.levels:
        width, height = _get_grid(series.keyframe)[:2]
        if scan.kind == "philips":  # tifffile removes less than one tile of a level's padding
            factor = round(series.mpp[0] / scan.mpp[0])
            width, height = min(width, full_size[0] // factor), min(height, full_size[1] // factor)
        for levels, page in zip(images, series.pages, strict=False):
            levels.append(_make_level(page)._replace(size=(width, height)))
    return Layout(images, is_exhaustive=False)


def _count_planes(tiff: tifffile.TiffFile, page: tifffile.TiffPage) -> int:
    """Return the number of planes that one IFD describes: above 1 in a truncated stack."""
    tags = page.keyframe
    if not (tags.is_contiguous and tags.nbytes):
        return 1
    # A slice that another program saved from a stack keeps the stack's description.
    if tiff.filehandle.size - page.dataoffsets[0] < 2 * tags.nbytes:
        return 1
    if tiff.pages.is_multipage:  # tifffile's series skip the IFDs after a truncated one
        is_truncated = '"truncated": true' in (tags.shaped_description or "")
        return math.prod(json.loads(tags.description)["shape"]) // tags.size if is_truncated else 1
    if tiff.series[0].is_truncated:
        return tiff.series[0].size // tags.size
    # tifffile rejects an ImageJ stack that lacks its last planes; reading them reports that.
    plane_count = (tiff.imagej_metadata or {}).get("images")
    return plane_count if isinstance(plane_count, int) and plane_count > 1 else 1


def _shows_same_image(
    reader: SampleReader, full: tifffile.TiffPage, page: tifffile.TiffPage
) -> bool:
    """Return whether the center of `page` correlates with the center of the larger `full`."""
    size, full_size = np.array(_get_grid(page)[:2]), np.array(_get_grid(full)[:2])
    probe_size = np.minimum(size, PROBE_SIDE)
    corner = (size - probe_size) // 2
    box = np.concatenate([corner, corner + probe_size])
    probes = []
    for source, source_box in (page, box), (full, box * np.tile(full_size, 2) // np.tile(size, 2)):
        samples = reader.read_window(source, tuple(source_box.tolist()))
        gray = Image.fromarray(np.nan_to_num(samples[..., 0].astype(np.float32)))
        probes.append(np.ravel(gray.resize(probe_size.tolist(), Image.Resampling.BOX)))
    if not all(np.ptp(probe) for probe in probes):
        return page.is_tiled and np.array_equal(*probes)
    return bool(np.corrcoef(probes)[0, 1] > MIN_LEVEL_CORRELATION)


def _is_unflagged_level(
    reader: SampleReader,
    full: tifffile.TiffPage,
    previous: tifffile.TiffPage,
    page: tifffile.TiffPage,
) -> bool:
    """Return whether `page`, which is not flagged as reduced, continues the pyramid of `full`."""
    grid, previous_grid = _get_grid(page), _get_grid(previous)
    if not grid.is_downscaled_from(previous_grid):
        return False
    if TEXTURE_FORMAT_TAG in full.keyframe.tags:
        return True
    if max(previous_grid[:2]) + 1 < MIN_LEVEL_FACTOR * max(grid[:2]):
        return False
    is_too_small_to_compare = previous is not full and grid.width * grid.height < 256
    return is_too_small_to_compare or _shows_same_image(reader, previous, page)


def _read_ifds(tiff: tifffile.TiffFile) -> list[tifffile.TiffPage]:
    """Return the main chain's IFDs that hold an image."""
    check_page_count(len(tiff.pages))
    pages = list(tiff.pages)
    # tifffile only logs a next-IFD pointer that it cannot follow.
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    pointer_bytes = tiff.filehandle.read(tiff.tiff.offsetsize)
    pointer = int.from_bytes(pointer_bytes, "little" if tiff.byteorder == "<" else "big")
    if not pages or (pointer and all(page.offset != pointer for page in pages)):
        raise UnreadableImageError(TRUNCATED_FILE)
    return [page for page in pages if page.keyframe.size and not page.keyframe.is_mask] or pages[:1]


def read_sub_ifds(page: tifffile.TiffPage) -> list[tifffile.TiffPage]:
    """Return the SubIFDs that hold an image. One that cannot be parsed is ignored."""
    sub_ifds = []
    for index, offset in enumerate(page.subifds or ()):
        if 8 <= offset < page.parent.filehandle.size:
            page.parent.filehandle.seek(offset)
            try:
                sub_ifds.append(tifffile.TiffPage(page.parent, index=(page.index, index)))
            except tifffile.TiffFileError:
                continue
    return [sub_ifd for sub_ifd in sub_ifds if sub_ifd.size and not sub_ifd.is_mask]


def read_layout(tiff: tifffile.TiffFile, reader: SampleReader) -> Layout:
    """Return the file's images in IFD order, without thumbnails and masks."""
    pages = _read_ifds(tiff)
    if is_slide(tiff):
        return _read_slide_layout(tiff)
    pyramids: list[list[tifffile.TiffPage]] = []
    pyramids_by_grid = defaultdict(list)
    reduced_by_grids = defaultdict(list)  # keyed by (preceding full image's grid, own grid)
    is_exhaustive = True
    for page in pages:
        sub_ifds = read_sub_ifds(page)
        if page.keyframe.is_reduced:
            # TIFF/EP stores a thumbnail in the main chain and the full image in a SubIFD.
            full_pages = [sub_ifd for sub_ifd in sub_ifds if not sub_ifd.is_reduced]
            pyramids += [[full_page] for full_page in full_pages]
            if pyramids and not full_pages:
                reduced_by_grids[_get_grid(pyramids[-1][0]), _get_grid(page)].append(page)
        elif pyramids and _is_unflagged_level(reader, pyramids[-1][0], pyramids[-1][-1], page):
            pyramids[-1].append(page)
        else:
            grid = _get_grid(page)
            levels = [ifd for ifd in sub_ifds if _get_grid(ifd).is_downscaled_from(grid)]
            is_exhaustive &= all(ifd.is_reduced or ifd in levels for ifd in sub_ifds)
            pyramids.append([page, *levels])
            pyramids_by_grid[grid].append(pyramids[-1])
    for (full_grid, grid), reduced_pages in reduced_by_grids.items():
        owners = pyramids_by_grid[full_grid]
        if len(owners) == len(reduced_pages) and grid.is_downscaled_from(full_grid):
            for pyramid, page in zip(owners, reduced_pages, strict=True):
                pyramid.append(page)
    images: list[list[Level]] = []
    for pyramid in pyramids or [pages[:1]]:
        plane_count = _count_planes(tiff, pyramid[0])
        check_page_count(len(images) + plane_count)
        levels = [_make_level(page) for page in pyramid[: None if plane_count == 1 else 1]]
        images += [
            [level._replace(plane=plane) for level in levels] for plane in range(plane_count)
        ]
    return Layout(images, is_exhaustive)
