"""Pooling feature maps over a grid of windows, one block at a time to bound the memory."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_gaussian_weights
from rotex_cli.features.backbone.banded_matrix import BandedMatrix
from rotex_cli.features.backbone.filter_bank import CELL_SIZE
from rotex_cli.features.regions.feature_maps import FeatureLevel

BLOCK_SIZE = 768  # pixels: the maximum side, excluding margins
BLOCK_MARGIN = 64  # pixels around a block that its filters and windows may read
BLOCK_ALIGNMENT = 32  # pixels; a multiple of every window stride
MIN_COVERAGE = 1e-6  # added to denominators
type Box = tuple[slice, slice]


def compute_box_weights(centers: NDArray, side: float, cell_count: int) -> NDArray[np.float32]:
    """Return (windows, cell_count) weights of box windows along one axis. Lengths are in cells."""
    starts, centers = np.arange(cell_count), centers[:, None]
    overlaps = np.minimum(starts + 1, centers + side / 2) - np.maximum(starts, centers - side / 2)
    overlaps = overlaps.clip(0)
    return (overlaps / overlaps.sum(1, keepdims=True)).astype(np.float32)


@functools.lru_cache(maxsize=256)
def _build_gaussian_weights(cell_count: int, stride: int, sigma: float) -> NDArray[np.float32]:
    centers = np.minimum(np.arange(0, cell_count, stride) + stride / 2, cell_count)
    weights = compute_gaussian_weights(np.arange(cell_count) + 0.5 - centers[:, None], sigma)
    return weights / weights.sum(1, keepdims=True)


def _sum_column_groups(values: NDArray[np.float32], step: int) -> NDArray[np.float32]:
    return np.add.reduceat(values, np.arange(0, values.shape[1], step), axis=1)


@dataclass(frozen=True)
class Windows:
    """A grid of separable windows on a level. Each row of weights sums to 1."""

    level: FeatureLevel
    row_weights: NDArray[np.float32]  # (rows of windows, rows of cells)
    column_weights: NDArray[np.float32]  # (columns of windows, columns of cells)

    @classmethod
    def from_gaussian(cls, level: FeatureLevel, stride: int, sigma: float) -> Self:
        """Center one Gaussian window on each `stride` x `stride` cells. `sigma` is in cells."""
        return cls(level, *(_build_gaussian_weights(n, stride, sigma) for n in level.grid_shape))

    @functools.cached_property
    def coverage(self) -> NDArray[np.float32]:
        """(rows, columns): the fraction of each window that is inside the mask."""
        if self.level.valid_cells is None:
            return np.ones((len(self.row_weights), len(self.column_weights)), np.float32)
        return self.row_weights @ self.level.valid_cells @ self.column_weights.T

    def compute_means(self, maps: NDArray[np.float32]) -> NDArray[np.float32]:
        """Average (channels, cell rows, cell columns) maps inside the mask, per window.

        The result is (rows, columns, channels).
        """
        valid = self.level.valid_cells
        sums = self.row_weights @ (maps if valid is None else maps * valid) @ self.column_weights.T
        means = sums if valid is None else sums / (self.coverage + MIN_COVERAGE)
        return means.transpose(1, 2, 0)

    def compute_point_means(self, maps: Sequence[NDArray[np.float32]]) -> list[NDArray[np.float32]]:
        """Average each of several (cell rows, point columns, channels) maps inside the mask.

        Each result is (rows, columns, channels).
        """
        step, valid = self.level.column_step, self.level.valid_cells
        vertical = BandedMatrix.from_dense(self.row_weights)
        horizontal = BandedMatrix.from_dense(_sum_column_groups(self.column_weights, step))

        def sum_windows(values: NDArray[np.float32]) -> NDArray[np.float32]:
            columns = horizontal @ values
            return (vertical @ columns.reshape(len(values), -1)).reshape(-1, *columns.shape[1:])

        if valid is None:
            return [sum_windows(values) for values in maps]
        valid = _sum_column_groups(valid, step)[..., None]
        # A window with no valid cell takes the unmasked mean.
        valid += MIN_COVERAGE
        return [sum_windows(values * valid) / sum_windows(valid) for values in maps]


class Pooling(NamedTuple):
    """A kind of Gaussian window, and the function that describes it."""

    measure: Callable[[Windows], NDArray[np.float32]]
    stride: int  # cells
    sigma: float  # cells


class Grid(NamedTuple):
    """The pooled values of all windows of a level."""

    values: NDArray[np.float32]  # (rows, columns, channels)
    coverage: NDArray[np.float32]  # (rows, columns)
    step: NDArray[np.float64]  # between windows, as fractions of the image's width and height

    @property
    def valid(self) -> NDArray[np.bool]:
        """(rows, columns): whether each window lies mostly inside the mask."""
        return self.coverage >= self.coverage.max() / 2

    def normalize_boxes(self, boxes: NDArray) -> NDArray[np.float64]:
        """Convert (N, 4) left, top, right and bottom edges from windows to fractions of the image,
        clipped to the bounding box of the valid windows."""
        valid = self.valid
        x, y = np.flatnonzero(valid.any(0)), np.flatnonzero(valid.any(1))
        corners = boxes.reshape(-1, 2).clip((x[0], y[0]), (x[-1] + 1, y[-1] + 1))
        return (corners * self.step).reshape(boxes.shape)


def _split_axis(length: int) -> Iterator[tuple[slice, slice, slice]]:
    count = math.ceil(length / BLOCK_SIZE)
    side = math.ceil(length / (count * BLOCK_ALIGNMENT)) * BLOCK_ALIGNMENT
    padded_side = side + BLOCK_MARGIN * min(2, count - 1)
    max_offset = max(0, math.ceil((length - padded_side) / BLOCK_ALIGNMENT) * BLOCK_ALIGNMENT)
    for start in range(0, length, side):
        stop, offset = min(length, start + side), min(max(0, start - BLOCK_MARGIN), max_offset)
        padded = slice(offset, min(length, offset + padded_side))
        yield slice(start, stop), padded, slice(start - offset, stop - offset)


def split_into_blocks(height: int, width: int) -> Iterator[tuple[Box, Box, Box]]:
    """Yield each block's box, that box with margins, and the first box relative to the second.

    Margins shift inward at the image border, so that all blocks share one cached set of filters.
    """
    for y, x in itertools.product(_split_axis(height), _split_axis(width)):
        yield (y[0], x[0]), (y[1], x[1]), (y[2], x[2])


def _convert_box_to_windows(box: Box, stride: int) -> Box:
    pixels = stride * CELL_SIZE
    rows, columns = (slice(span.start // pixels, math.ceil(span.stop / pixels)) for span in box)
    return rows, columns


def pool_level(level: FeatureLevel, poolings: Sequence[Pooling]) -> list[Grid]:
    """Return one grid per pooling, filtering `level` only once."""
    height, width = level.gray.shape
    grids: dict[Pooling, Grid] = {}
    for box, padded_box, inner_box in split_into_blocks(height, width):
        block = level.crop_level(padded_box)
        for pooling in poolings:
            windows = Windows.from_gaussian(block, pooling.stride, pooling.sigma)
            values = pooling.measure(windows)
            if pooling not in grids:
                shape = [math.ceil(count / pooling.stride) for count in level.grid_shape]
                grids[pooling] = Grid(
                    np.empty((*shape, values.shape[2]), np.float32),
                    np.empty(shape, np.float32),
                    pooling.stride * CELL_SIZE / np.array([width, height]),
                )
            target = _convert_box_to_windows(box, pooling.stride)
            source = _convert_box_to_windows(inner_box, pooling.stride)
            grids[pooling].values[target] = values[source]
            grids[pooling].coverage[target] = windows.coverage[source]
    return [grids[pooling] for pooling in poolings]
