"""Rectangular crops inside a mask, for methods that cannot process a mask."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.imaging.masking.field_of_view import compute_convex_hull

type Box = tuple[slice, slice]  # rows, columns

CELLS_PER_SIDE = 64  # of the grid on which an inscribed box is chosen
MIN_RECTANGLE_COVERAGE = 0.9  # of its minimum-area rectangle, for a mask to count as rectangular
MIN_RECTANGLE_SIDE_PIXELS = 16


def compute_bounding_box(mask: NDArray[np.bool_]) -> Box:
    """Return the bounding box of a non-empty (H, W) mask."""
    rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
    return slice(int(rows[0]), int(rows[-1]) + 1), slice(int(columns[0]), int(columns[-1]) + 1)


def find_inscribed_box(mask: NDArray[np.bool_]) -> Box:
    """Return the largest axis-aligned box of grid cells inside a non-empty (H, W) mask."""
    rows, columns = compute_bounding_box(mask)
    mask = mask[rows, columns]
    if mask.all():
        return rows, columns
    cell_ys, cell_xs = (np.arange(0, side, side // CELLS_PER_SIDE + 1) for side in mask.shape)
    cells = np.logical_and.reduceat(np.logical_and.reduceat(mask, cell_ys, 0), cell_xs, 1)
    if not cells.any():
        return rows, columns
    # For each pair of top and bottom rows, find the runs of columns without an invalid cell.
    invalid_counts = np.vstack([np.zeros(len(cell_xs), np.int8), (~cells).cumsum(0, np.int8)])
    tops, bottoms = np.triu_indices(len(invalid_counts), 1)
    stops = np.arange(1, len(cell_xs) + 1, dtype=np.int8)
    has_invalid = invalid_counts[tops] != invalid_counts[bottoms]
    run_lengths = stops - np.maximum.accumulate(has_invalid * stops, axis=1)
    best = np.argmax(run_lengths.max(1) * (bottoms - tops))
    right = int(run_lengths[best].argmax()) + 1
    left = right - run_lengths[best].max()
    y = rows.start + np.append(cell_ys, len(mask))[[tops[best], bottoms[best]]]
    x = columns.start + np.append(cell_xs, mask.shape[1])[[left, right]]
    return slice(*y.tolist()), slice(*x.tolist())


def rectify_rotated_rectangle(
    gray: NDArray[np.uint8], mask: NDArray[np.bool_]
) -> NDArray[np.uint8] | None:
    """Resample the content of a rotated rectangular `mask` to be axis-aligned.

    Return None if the (H, W) mask is not a rectangle.
    """
    hull = compute_convex_hull(mask) + 0.5 + 0.5j  # Pillow's coordinates of pixel centers
    if len(hull) < 3:
        return None
    # The minimum-area rectangle is parallel to a side of the hull. Rotate by at most 45 degrees.
    directions = np.exp(1j * np.angle((np.roll(hull, -1) - hull) ** 4) / 4)
    rotated = hull / directions[:, None]
    best = np.argmin(np.ptp(rotated.real, 1) * np.ptp(rotated.imag, 1))
    x, y, x_axis = rotated[best].real, rotated[best].imag, directions[best]
    size = int(np.ptp(x)) - 2, int(np.ptp(y)) - 2
    if min(size) < MIN_RECTANGLE_SIDE_PIXELS:
        return None
    if np.count_nonzero(mask) < MIN_RECTANGLE_COVERAGE * size[0] * size[1]:
        return None
    y_axis, origin = 1j * x_axis, complex(x.min() + 1, y.min() + 1) * x_axis
    matrix = x_axis.real, y_axis.real, origin.real, x_axis.imag, y_axis.imag, origin.imag
    pixels, valid = (
        np.asarray(Image.fromarray(array).transform(size, Image.Transform.AFFINE, matrix, resample))
        for array, resample in [(gray, Image.Resampling.BICUBIC), (mask, Image.Resampling.NEAREST)]
    )
    return pixels[find_inscribed_box(valid)]
