"""Separable linear filters with position-dependent weights: resampling and window pooling."""

import functools
import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

ROWS_PER_BLOCK = 16  # fewer rows multiply fewer zeros; more rows make fewer BLAS calls
LANCZOS_LOBES = 3
LANCZOS_TABLE_RESOLUTION = 2048  # entries per lobe


class BandedMatrix(NamedTuple):
    """A matrix whose nonzero entries lie near the diagonal, stored as dense blocks of rows."""

    row_count: int
    blocks: list[tuple[slice, slice, NDArray[np.float32]]]  # rows, columns, entries

    @classmethod
    def from_dense(cls, matrix: NDArray[np.float32]) -> Self:
        is_nonzero, blocks = matrix != 0, []
        starts, stops = is_nonzero.argmax(1), matrix.shape[1] - is_nonzero[:, ::-1].argmax(1)
        for row in range(0, len(matrix), ROWS_PER_BLOCK):
            rows = slice(row, row + ROWS_PER_BLOCK)
            columns = slice(min(starts[rows].tolist()), max(stops[rows].tolist()))
            blocks.append((rows, columns, matrix[rows, columns]))
        return cls(len(matrix), blocks)

    def __matmul__(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Multiply (..., columns, K) `values`, giving (..., row_count, K)."""
        product = np.empty((*values.shape[:-2], self.row_count, values.shape[-1]), np.float32)
        for rows, columns, entries in self.blocks:
            np.matmul(entries, values[..., columns, :], out=product[..., rows, :])
        return product

    def apply_to_rows(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return `values @ self.T`, for (K, columns) `values`."""
        product = np.empty((len(values), self.row_count), np.float32)
        for rows, columns, entries in self.blocks:
            np.matmul(values[:, columns], entries.T, out=product[:, rows])
        return product


@functools.cache
def _tabulate_lanczos() -> NDArray[np.float32]:
    """Return the kernel from 0 to `LANCZOS_LOBES`, at the midpoints of the table's intervals."""
    offsets = (np.arange(LANCZOS_LOBES * LANCZOS_TABLE_RESOLUTION) + 0.5) / LANCZOS_TABLE_RESOLUTION
    return np.append(np.sinc(offsets) * np.sinc(offsets / LANCZOS_LOBES), 0).astype(np.float32)


@functools.lru_cache(maxsize=256)
def build_lanczos_matrix(length: int, start: float, stop: float, count: int) -> BandedMatrix:
    """Resample the interval [start, stop) of an axis of `length` pixels to `count` pixels.

    The weights are those of Pillow's antialiased Lanczos filter, which takes three times as long.
    """
    step = (stop - start) / count
    stretch = max(1, step)
    radius = LANCZOS_LOBES * stretch
    width = min(length, math.ceil((ROWS_PER_BLOCK - 1) * step + 2 * radius) + 1)
    outputs = np.arange(count + -count % ROWS_PER_BLOCK).clip(max=count - 1)
    centers = (start - 0.5 + (outputs + 0.5) * step).reshape(-1, ROWS_PER_BLOCK, 1)
    firsts = np.ceil(centers[:, :1] - radius).clip(0, length - width)
    offsets = np.abs((centers - firsts).astype(np.float32) - np.arange(width, dtype=np.float32))
    offsets *= LANCZOS_TABLE_RESOLUTION / stretch
    entries = _tabulate_lanczos().take(offsets.astype(np.intp), mode="clip")
    entries /= entries @ np.ones((width, 1), np.float32)
    corners = zip(range(0, count, ROWS_PER_BLOCK), firsts.astype(int).ravel().tolist(), strict=True)
    blocks = [
        (slice(row, row + ROWS_PER_BLOCK), slice(column, column + width), block[: count - row])
        for (row, column), block in zip(corners, entries, strict=True)
    ]
    return BandedMatrix(count, blocks)


def resample_lanczos(
    pixels: NDArray[np.float32],
    shape: tuple[int, int],
    box: tuple[float, float, float, float] | None = None,
) -> NDArray[np.float32]:
    """Resize (H, W) intensities, and round the result to integers in [0, 255].

    Rounding keeps constant areas and axis-aligned stripes free of floating-point noise.

    Args:
        pixels: The source image.
        shape: The height and width of the result.
        box: The left, top, right and bottom edges of the source area; the whole image by default.
    """
    height, width = pixels.shape
    left, top, right, bottom = box or (0, 0, width, height)
    horizontal = build_lanczos_matrix(width, left, right, shape[1])
    vertical = build_lanczos_matrix(height, top, bottom, shape[0])
    resized = horizontal.apply_to_rows(vertical @ pixels)
    return np.rint(resized, out=resized).clip(0, 255, out=resized)
