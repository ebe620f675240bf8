"""Normalization of a foreground object, such as a logo, for position, size and polarity."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.features.texture.statistics import CROP_SIZE
from rotex_cli.imaging.masking.background import compute_absolute_difference

GYRATION_RADIUS_PIXELS = 30  # of the object in its normalized crop
MAX_SCALE = 8
BACKGROUND_NOISE_LEVELS = 8
MAX_CROP_SPAN = 4  # in shorter image sides; a larger crop indicates a strip, not an object
WHITE_LEVEL = 255


class ForegroundObject(NamedTuple):
    contrast: NDArray[np.uint8]  # (H, W) absolute difference from the background
    centroid: NDArray[np.float64]  # y, x in pixels
    deviations: NDArray[np.float64]  # standard deviations along y and x, in pixels

    @property
    def scale(self) -> float:
        """The factor that maps sqrt(var y + var x) to `GYRATION_RADIUS_PIXELS`."""
        radius = max(math.hypot(*self.deviations), GYRATION_RADIUS_PIXELS / MAX_SCALE)
        return GYRATION_RADIUS_PIXELS / radius

    def render_normalized_crop(self) -> NDArray[np.uint8]:
        """Return a (CROP_SIZE, CROP_SIZE) crop of the object: centered, scaled, dark on white."""
        half_side = CROP_SIZE / 2 / self.scale
        radius = math.ceil(half_side) + 2
        canvas = Image.new("L", (2 * radius, 2 * radius), WHITE_LEVEL)
        top, left = radius - self.centroid.astype(int)
        canvas.paste(Image.fromarray(WHITE_LEVEL - self.contrast), (int(left), int(top)))
        y, x = radius + self.centroid % 1
        box = x - half_side, y - half_side, x + half_side, y + half_side
        return np.asarray(canvas.resize((CROP_SIZE, CROP_SIZE), Image.Resampling.LANCZOS, box, 2))


def detect_foreground(gray: NDArray[np.uint8], background: int | None) -> ForegroundObject | None:
    """Locate the object on the constant `background` of (H, W) `gray` by its image moments."""
    if background is None:
        return None
    contrast = compute_absolute_difference(gray, background)
    mass = (contrast - BACKGROUND_NOISE_LEVELS) * (contrast > BACKGROUND_NOISE_LEVELS)
    if not mass.any():
        return None
    centroid, deviations = np.empty((2, 2))
    for axis, length in enumerate(gray.shape):
        weights, coordinates = mass.sum(1 - axis, dtype=float), np.arange(length) + 0.5
        weights /= weights.sum()
        centroid[axis] = weights @ coordinates
        deviations[axis] = math.sqrt(weights @ (coordinates - centroid[axis]) ** 2)
    foreground = ForegroundObject(contrast, centroid, deviations)
    return foreground if CROP_SIZE / foreground.scale <= MAX_CROP_SPAN * min(gray.shape) else None
