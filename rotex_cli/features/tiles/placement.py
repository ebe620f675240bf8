"""The positions of tiles on a level, as (N, 2) top and left edges in cells.

A descriptor tolerates a shift of about a tenth of the tile's diameter, so two views of a scene must
place their tiles on the same content. Most tiles therefore lie on keypoints. A grid fills the gaps.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.backbone.filter_bank import CELL_SIZE
from rotex_cli.features.tiles.embedding import CELLS_PER_TILE, MAX_OVERHANG_CELLS

CENTER_OFFSET_CELLS = (CELLS_PER_TILE - 1) / 2  # from a tile's corner to its center
KEYPOINT_SIGMA = 6.0  # pixels of the level
BLUR_TAPS = 19  # three sigmas on each side, at half resolution
SUPPRESSION_RADIUS = 12  # pixels, within which a keypoint has the strongest response
MIN_HESSIAN_RESPONSE = 1e-4
MIN_GRID_DISTANCE = 20  # pixels from a grid tile to any keypoint, along either axis
DENSE_STRIDE_CELLS, DENSE_EXTENT_CELLS = 2, 12

# At half resolution, dilating by a square and then a diamond approximates that by a disc of
# `SUPPRESSION_RADIUS`, in a third of the time.
_OCTAGON_FACTORS = np.ones((9, 9), "u1"), (abs(np.mgrid[-2:3, -2:3]).sum(0) <= 2).view("u1")


def _compute_max_corner(shape: tuple[int, ...]) -> list[int]:
    """Return the corner of the tile that touches the bottom and right borders."""
    return [math.ceil(side / CELL_SIZE) - CELLS_PER_TILE for side in shape]


def _build_grid(tops: NDArray, lefts: NDArray) -> NDArray[np.float64]:
    corners = np.empty((len(tops), len(lefts), 2))
    corners[..., 0], corners[..., 1] = tops[:, None], lefts
    return corners.reshape(-1, 2)


def detect_keypoints(level: NDArray[np.float32]) -> NDArray[np.float64]:
    """Return the tiles centered on blobs and saddles, strongest first.

    These are the local maxima of the Hessian determinant, |Lxx Lyy - Lxy^2|, where L is `level`
    blurred by `KEYPOINT_SIGMA`. They are detected at half resolution, which is half a cell.
    """
    import cv2

    blurred = cv2.GaussianBlur(cv2.pyrDown(level), (BLUR_TAPS, BLUR_TAPS), KEYPOINT_SIGMA / 2)
    xx, yy, xy = (cv2.Sobel(blurred, -1, *orders) for orders in ((2, 0), (0, 2), (1, 1)))
    response = cv2.absdiff(xx * yy, xy * xy)
    peaks = np.flatnonzero(response >= functools.reduce(cv2.dilate, _OCTAGON_FACTORS, response))
    strengths = response.take(peaks)
    order = np.argsort(-strengths, kind="stable")
    peaks = peaks[order[strengths[order] > MIN_HESSIAN_RESPONSE]]
    corners = np.column_stack(np.divmod(peaks, response.shape[1])) / 2 - CENTER_OFFSET_CELLS
    limits = np.add(_compute_max_corner(level.shape), MAX_OVERHANG_CELLS)
    corners = corners[((corners >= -MAX_OVERHANG_CELLS) & (corners <= limits)).all(1)]
    return corners[: level.size // (2 * SUPPRESSION_RADIUS**2)]  # periodic patterns have ties


def place_gap_tiles(shape: tuple[int, ...], keypoints: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the tiles of a half-overlapping, edge-to-edge grid that have no keypoint nearby."""
    axes, is_near = [], []
    for max_corner, coordinates in zip(_compute_max_corner(shape), keypoints.T, strict=True):
        interval_count = math.ceil(max_corner / (CELLS_PER_TILE // 2))
        axes.append(np.rint(np.arange(interval_count + 1) * max_corner / max(1, interval_count)))
        distances = np.abs(axes[-1] - coordinates[:, None])
        is_near.append((distances <= MIN_GRID_DISTANCE / CELL_SIZE).astype(np.float32))
    keypoint_counts = is_near[0].T @ is_near[1]
    return _build_grid(*axes)[keypoint_counts.ravel() == 0]


def place_dense_tiles(shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return a fine grid around the center, so that one of its tiles falls on a stored tile."""
    axes = []
    for max_corner in _compute_max_corner(shape):
        extent = min(max_corner + 2 * MAX_OVERHANG_CELLS, DENSE_EXTENT_CELLS)
        extent -= extent % DENSE_STRIDE_CELLS
        axes.append(np.arange(0, extent + 1, DENSE_STRIDE_CELLS) + (max_corner - extent) // 2)
    return _build_grid(*axes)
