"""Size and shape of numbered objects.

The definitions are those of scikit-image's `regionprops`. The sums are taken tile by tile, since
`regionprops` needs several bytes for each pixel of an object's bounding box.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from rotex_cli.pipelines.segment.objects import ObjectImage, iter_tiles

# Row and column steps of the test lines in Crofton's formula, in ascending order of angle.
CROFTON_STEPS = np.array([(0, 1), (1, 2), (1, 1), (2, 1), (1, 0), (2, -1), (1, -1), (1, -2)])
MARGIN_PIXELS = 2  # the largest step


class Measurements(NamedTuple):
    """One value for each of N objects, in pixels."""

    areas: NDArray[np.float64]
    major_axes: NDArray[np.float64]  # of the ellipse with the same second moments
    minor_axes: NDArray[np.float64]
    perimeters: NDArray[np.float64]
    centers: NDArray[np.float64]  # (N, 2) x and y; the first pixel spans 0 to 1
    touches_border: NDArray[np.bool]


def _compute_crofton_weights() -> NDArray[np.float64]:
    """Return the length that one crossing of an outline stands for, for each of the steps."""
    angles = np.arctan2(*CROFTON_STEPS.T)
    sectors = (np.roll(angles, -1) - np.roll(angles, 1)) % np.pi / 2
    return np.asarray(sectors / np.hypot(*CROFTON_STEPS.T) / 2)


def measure_objects(objects: ObjectImage, valid: NDArray[np.bool] | None) -> Measurements:
    """Measure objects 1 to N of an (H, W) image.

    `valid` is the mask of the analyzed area, at any resolution. An object that reaches its outline
    or the image's frame touches the border.
    """
    count = int(objects.max(initial=0)) + 1
    sums, perimeters = np.zeros((6, count)), np.zeros(count)
    touches_border, weights = np.zeros(count, bool), _compute_crofton_weights()
    for frame in objects[0], objects[-1], objects[:, 0], objects[:, -1]:
        touches_border[frame] = True
    for outer, inner in iter_tiles(objects.shape, MARGIN_PIXELS):
        padded = np.pad(objects[outer], MARGIN_PIXELS)
        rows, columns = np.nonzero(objects[outer][inner])
        if not len(rows):
            continue
        rows, columns = rows + inner[0].start, columns + inner[1].start
        positions = (rows + MARGIN_PIXELS) * padded.shape[1] + columns + MARGIN_PIXELS
        numbers = padded.take(positions)
        for step, weight in zip(CROFTON_STEPS @ [padded.shape[1], 1], weights, strict=True):
            # Each line leaves an object as often as it enters it.
            exits = numbers[padded.take(positions + step) != numbers]
            perimeters += 2 * weight * np.bincount(exits, minlength=count)
        x, y = columns + (outer[1].start + 0.5), rows + (outer[0].start + 0.5)
        for total, term in zip(sums, (np.ones_like(x), x, y, x * x, x * y, y * y), strict=True):
            total += ndimage.sum_labels(term, numbers, np.arange(count))
        if valid is not None:
            scale_y, scale_x = np.divide(valid.shape, objects.shape)
            points = (y * scale_y).astype(int), (x * scale_x).astype(int)
            touches_border[numbers[~ndimage.binary_erosion(valid, border_value=1)[points]]] = True
    x, y, xx, xy, yy = sums[1:, 1:] / sums[0, 1:]
    covariances = np.array([[xx - x * x, xy - x * y], [xy - x * y, yy - y * y]])
    minor_axes, major_axes = 4 * np.sqrt(np.linalg.eigvalsh(covariances.T).clip(0)).T
    centers = np.column_stack([x, y])
    return Measurements(
        sums[0, 1:], major_axes, minor_axes, perimeters[1:], centers, touches_border[1:]
    )
