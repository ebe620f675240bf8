"""Antialiased sampling of an image on a rotated, scaled or projective grid."""

import math
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.registration.transform import Points, Transform, make_rectangle

MAX_WARP_SIDE = 2**15 - 8  # pixels; OpenCV warps no image with a side over 32,766
LEVEL_BIAS_OCTAVES = 0.4  # a grid up to this much finer than a pyramid level still samples it
MIN_GRID_SIDE = 12
MIN_STRIP_SIDE = 24  # the grid of a long strip is refined until its shorter side reaches this


class Grid(NamedTuple):
    """A raster of sample points on an image."""

    to_image: Transform  # from grid coordinates to image coordinates
    width: int
    height: int

    def map_through(self, transform: Transform) -> Grid:
        """Return the corresponding grid on the image that `transform` maps to."""
        return Grid(self.to_image.compose_with(transform), self.width, self.height)

    @property
    def center(self) -> complex:
        return complex(self.width, self.height) / 2

    @property
    def step(self) -> float:
        """The spacing of the samples, in image pixels."""
        return self.to_image.compute_scale(self.center)


def build_grid(polygon: Points, side: int, min_step: float) -> Grid | None:
    """Return an axis-aligned grid of about `side` x `side` samples on `polygon`'s bounding box.

    The grid is smaller if its step would be under `min_step`, and `None` if that leaves a side
    under `MIN_GRID_SIDE`.
    """
    if len(polygon) < 3:
        return None
    left, top = int(polygon.real.min()), int(polygon.imag.min())
    width, height = polygon.real.max() - left, polygon.imag.max() - top
    step = max(min_step, min(math.sqrt(width * height) / side, min(width, height) / MIN_STRIP_SIDE))
    column_count, row_count = int(width / step + 1e-3), int(height / step + 1e-3)
    if min(column_count, row_count) < MIN_GRID_SIDE:
        return None
    return Grid(Transform.from_affine(step, 0, complex(left, top)), column_count, row_count)


def _warp_image(
    image: NDArray, matrix: NDArray, width: int, height: int, fill_value: int | None
) -> NDArray:
    """Interpolate `image` at the pixel indices that the (3, 3) `matrix` gives for each output.

    Past `MAX_WARP_SIDE`, the output is split in halves and the input is cropped to each.
    """
    if max(image.shape[:2]) > MAX_WARP_SIDE:
        corners = Transform(matrix)(make_rectangle(width, height))
        start, stop = (
            np.clip([bound(corners.real) + pad, bound(corners.imag) + pad], 0, image.shape[1::-1])
            for bound, pad in ((np.min, -2), (np.max, 3))
        )
        left, top = np.minimum(start, np.subtract(image.shape[1::-1], 1)).astype(int)
        image = image[top : max(top + 1, int(stop[1])), left : max(left + 1, int(stop[0]))]
        matrix = Transform.from_affine(1, 0, -complex(left, top)).matrix @ matrix
    if max(*image.shape[:2], width, height) > MAX_WARP_SIDE and width * height > 1:
        is_wide = width > height
        first_size = (width // 2, height) if is_wide else (width, height // 2)
        second_size = (width - width // 2, height) if is_wide else (width, height - height // 2)
        shift = Transform.from_affine(1, 0, first_size[0] if is_wide else 1j * first_size[1])
        halves = (
            _warp_image(image, matrix, *first_size, fill_value),
            _warp_image(image, matrix @ shift.matrix, *second_size, fill_value),
        )
        return np.concatenate(halves, int(is_wide))
    image, flags = image[:MAX_WARP_SIDE, :MAX_WARP_SIDE], cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    border = (cv2.BORDER_REPLICATE,) if fill_value is None else (cv2.BORDER_CONSTANT, fill_value)
    if matrix[2, 0] or matrix[2, 1]:
        return cv2.warpPerspective(image, matrix, (width, height), None, flags, *border)
    return cv2.warpAffine(image, matrix[:2] / matrix[2, 2], (width, height), None, flags, *border)


class Pyramid:
    """A lazily built Gaussian pyramid. Calling it with a grid returns float32 samples, (H, W).

    Samples outside the image are `fill_value`, or the nearest pixel if that is `None`.
    """

    def __init__(self, pixels: NDArray, fill_value: int | None = None) -> None:
        self._levels, self._fill_value = [pixels], fill_value

    def __call__(self, grid: Grid) -> NDArray[np.float32]:
        level = max(0, int(math.log2(grid.step) + LEVEL_BIAS_OCTAVES))
        while len(self._levels) <= level and min(self._levels[-1].shape[:2]) > 1:
            self._levels.append(cv2.pyrDown(self._levels[-1]))
        level = min(level, len(self._levels) - 1)
        # Pixel indices to coordinates and back. `pyrDown` keeps the even pixels in position.
        scale = 0.5**level
        to_indices = np.array([[scale, 0, -scale / 2], [0, scale, -scale / 2], [0, 0, 1]])
        matrix = to_indices @ grid.to_image.matrix @ [[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]]
        pixels = _warp_image(self._levels[level], matrix, grid.width, grid.height, self._fill_value)
        return pixels.astype(np.float32)
