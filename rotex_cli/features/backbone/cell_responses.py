"""The filter bank's responses on the cell grid of a frame of any shape.

Sampling a response at every `CELL_SIZE`th pixel folds its spectrum: the blocks of the frame's
spectrum that have the grid's shape are summed. Each filter is nonzero in a small rectangle of a few
blocks, so only those rectangles are multiplied, and one small inverse FFT gives the response.

OpenCV is imported inside functions, so that reading stored descriptors does not load it.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.backbone.filter_bank import (
    BAND_COUNT,
    CELL_SIZE,
    FREQUENCIES,
    NYQUIST,
    ORIENTATION_COUNT,
    compute_gains,
)
from rotex_cli.features.backbone.fourier import compute_full_spectrum

FRAME_ALIGNMENT, MAX_FINELY_ALIGNED_SIDE = 32, 512  # pixels
MIN_GAIN = 0.02  # a filter's rectangles enclose its gains above this
TABLE_SIDE = 97  # samples per axis of a filter's gain table
TABLE_RADIUS = 3  # in center frequencies; gains beyond it are under `MIN_GAIN`
MAX_SMALL_FRAME_AREA = 300_000  # pixels; the filters of a frame take 20 bytes per pixel

type Box = tuple[slice, slice]


class _GainTable(NamedTuple):
    """One filter's gains at evenly spaced frequencies, in cycles per pixel, around the origin."""

    gains: NDArray[np.float32]  # (TABLE_SIDE, TABLE_SIDE)
    step: float
    supports: list[NDArray[np.float64]]  # for each block: [[v start, v stop], [u start, u stop]]


class _SpectralRectangle(NamedTuple):
    """A part of one filter. Its boxes index arrays with interleaved real and imaginary parts."""

    source: Box  # in the frame's spectrum
    target: Box  # in the folded spectrum
    gains: NDArray[np.float32]


def round_frame_side(side: int) -> int:
    """Round up to one of few lengths that have small prime factors, so frames share filters."""
    return side + -side % (FRAME_ALIGNMENT * (2 if side > MAX_FINELY_ALIGNED_SIDE else 1))


def _iterate_supports(
    gains: NDArray[np.float32], frequencies: NDArray[np.float64], step: float
) -> Iterator[NDArray[np.float64]]:
    """Yield the frequency range of the significant `gains` in each block that has any."""
    points = frequencies[np.argwhere(gains > MIN_GAIN)]
    blocks = itertools.pairwise(np.linspace(-NYQUIST, NYQUIST, CELL_SIZE + 1))
    for block in map(np.array, itertools.product(blocks, repeat=2)):
        inside = points[((points >= block[:, 0]) & (points <= block[:, 1])).all(1)]
        if len(inside):
            limits = np.column_stack([inside.min(0) - step / 2, inside.max(0) + step / 2])
            yield limits.clip(block[:, :1], block[:, 1:])


@functools.cache
def _tabulate_gains(band: int) -> list[_GainTable]:
    """Return a table for each orientation. Interpolating it is faster than `compute_gains`."""
    radius = min(NYQUIST, TABLE_RADIUS * FREQUENCIES[band])
    frequencies, step = np.linspace(-radius, radius, TABLE_SIDE, retstep=True)
    return [
        _GainTable(gains, step, [*_iterate_supports(gains, frequencies, step)])
        for gains in compute_gains(band, frequencies[None, None], frequencies[None, :, None])
    ]


def _iterate_rectangles(table: _GainTable, height: int, width: int) -> Iterator[_SpectralRectangle]:
    import cv2

    def make_box(top: int, left: int, rows: int, columns: int) -> Box:
        return slice(top, top + rows), slice(2 * left, 2 * (left + columns))

    x_step, y_step, center = 1 / (width * table.step), 1 / (height * table.step), TABLE_SIDE // 2
    for support in table.supports:
        (top, bottom), (left, right) = (support * [[height], [width]]).tolist()
        top, bottom, left, right = map(math.ceil, (top, bottom, left, right))
        if rows := (bottom - top) * (right > left):
            to_table = [[x_step, 0, center + left * x_step], [0, y_step, center + top * y_step]]
            flags, columns = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, right - left
            gains = cv2.warpAffine(table.gains, np.array(to_table), (columns, rows), flags=flags)
            gains *= 1 / (height * width)
            yield _SpectralRectangle(
                make_box(top % height, left % width, rows, columns),
                make_box(top % (height // CELL_SIZE), left % (width // CELL_SIZE), rows, columns),
                cv2.merge([gains, gains]).reshape(rows, -1),
            )


def _build_band(band: int, height: int, width: int) -> list[list[_SpectralRectangle]]:
    return [[*_iterate_rectangles(table, height, width)] for table in _tabulate_gains(band)]


# Small shapes recur among the levels of different images.
_get_small_band = functools.lru_cache(maxsize=72 * BAND_COUNT)(_build_band)
_get_large_band = functools.lru_cache(maxsize=8 * BAND_COUNT)(_build_band)


def iterate_band_responses(frame: NDArray[np.float32]) -> Iterator[NDArray[np.complex64]]:
    """Yield each band's (ORIENTATION_COUNT, H / CELL_SIZE, W / CELL_SIZE) responses, finest first.

    `frame` has (H, W) intensities, treated as periodic. H and W are multiples of `CELL_SIZE`.
    """
    import cv2  # its FFT takes half of numpy's time

    height, width = frame.shape
    spectrum = compute_full_spectrum(frame).view(np.float32)
    get_band = _get_small_band if frame.size <= MAX_SMALL_FRAME_AREA else _get_large_band
    for band in range(BAND_COUNT):
        planes = np.empty((ORIENTATION_COUNT, height // CELL_SIZE, width // CELL_SIZE, 2), "f4")
        for plane, rectangles in zip(planes, get_band(band, height, width), strict=True):
            folded = plane.reshape(len(plane), -1)
            folded.fill(0)
            for source, target, gains in rectangles:
                cv2.accumulateProduct(spectrum[source], gains, folded[target])
            cv2.idft(plane, plane)
        yield planes.view(np.complex64)[..., 0]
