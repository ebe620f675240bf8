"""The crops that represent an image at each pyramid level, and their weights.

Positions and weights are continuous in the image size: a crop or a level that a few more rows would
add starts at a weight near zero. Trimming an image therefore barely changes its distances.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from rotex_cli.features.backbone.banded_matrix import LANCZOS_LOBES, resample_lanczos
from rotex_cli.features.backbone.filter_bank import TAPER_WIDTH, compute_taper
from rotex_cli.features.texture.statistics import CROP_SIZE
from rotex_cli.imaging.intensity import is_flat

MIN_LEVEL_SIDE = 96  # pixels: the shorter side at which a downscaled level has weight 0
LEVEL_RAMP_OCTAVES = 0.15  # above `MIN_LEVEL_SIDE`, over which the weight rises to 1
MAX_SPAN = 1.6 * CROP_SIZE  # pixels: the side of the largest square that one crop represents
SPLIT_RAMP = 1.5, 1.7  # lengths, in spans, over which one crop separates into two
CENTER_RAMP = 2.3, 2.8  # shorter sides, in crops, over which a center crop gains its weight
CENTER_WEIGHT = 3.0  # relative to the other crops: the subject is usually in the center
MIN_COVERAGE = 0.25  # the fraction of a crop that must lie inside the mask
MIN_FILTER_SCALE = 0.4  # smaller scales start from 2 x 2 means, which are cheaper


class Crop(NamedTuple):
    pixels: NDArray[np.uint8]  # at most `CROP_SIZE` a side
    weight: float = 1.0
    coverage: NDArray[np.float32] | None = None  # from 0 outside the mask to 1 well inside it


class PyramidLevel(NamedTuple):
    number: int  # the image is downscaled by 2 ** (number / steps_per_octave)
    weight: float  # in (0, 1]
    crops: list[Crop]


def _compute_ramp(value: float, start: float, stop: float) -> float:
    return min(1.0, max(0.0, (value - start) / (stop - start)))


def _choose_grid_shape(height: float, width: float, span: float, max_count: int) -> tuple[int, int]:
    """Return the rows and columns of crops: one per `span`, or `max_count` evenly distributed."""
    rows, columns = (max(1, math.ceil(side / span + 1 - SPLIT_RAMP[0])) for side in (height, width))
    while rows * columns > max_count:
        if columns == 1 or (rows > 1 and height / rows < width / columns):
            rows = min(rows - 1, max_count)
        else:
            columns = min(columns - 1, max_count)
    return rows, columns


def _compute_centers(length: float, span: float, count: int) -> list[float]:
    """Center `count` crops in equal intervals of an axis, without crossing its ends."""
    radius = max(0, min(length / 2 - length / count / 2, (length - CROP_SIZE) / 2))
    radius *= _compute_ramp(length / span, *SPLIT_RAMP)
    return [length / 2 + radius * (2 * n - count + 1) / max(1, count - 1) for n in range(count)]


def compute_crop_layout(
    height: float, width: float, max_count: int
) -> list[tuple[float, float, float]]:
    """Return the center y, center x and weight of each crop on a level of this size.

    A crop represents a square of the level's shorter side, up to `MAX_SPAN`; coarser levels cover
    the rest of that square. There are at most `max_count` crops, plus one in the center.
    """
    span = max(CROP_SIZE, min(height, width, MAX_SPAN))
    rows, columns = _choose_grid_shape(height, width, span, max_count)
    axes = _compute_centers(height, span, rows), _compute_centers(width, span, columns)
    layout = [(y, x, 1.0) for y, x in itertools.product(*axes)]
    center_weight = CENTER_WEIGHT * _compute_ramp(min(height, width) / CROP_SIZE, *CENTER_RAMP)
    if center_weight and rows * columns % 2 == 0:
        layout.append((height / 2, width / 2, center_weight))
    return layout


def _resize_pixels(
    pixels: NDArray[np.uint8], shape: tuple[int, int], box: tuple[float, float, float, float]
) -> NDArray[np.uint8]:
    """Resize `box` (left, top, right, bottom) to `shape`, converting only the pixels it needs."""
    margin = math.ceil(LANCZOS_LOBES / MIN_FILTER_SCALE)
    left, top = (max(0, int(edge) - margin) for edge in box[:2])
    source = pixels[top : math.ceil(box[3]) + margin, left : math.ceil(box[2]) + margin]
    box = box[0] - left, box[1] - top, box[2] - left, box[3] - top
    return resample_lanczos(source.astype(np.float32), shape, box).astype(np.uint8)


def _resize_mask(
    mask: NDArray[np.uint8], shape: tuple[int, int], box: tuple[float, float, float, float]
) -> NDArray[np.uint8]:
    return np.asarray(Image.fromarray(mask).resize(shape[::-1], Image.Resampling.BILINEAR, box))


class _CropSampler:
    """Extracts crops of a rescaled image, without rescaling the rest of it."""

    def __init__(self, pixels: NDArray[np.uint8], is_mask: bool = False) -> None:
        self._octaves = [pixels]
        self._resize = _resize_mask if is_mask else _resize_pixels

    def _get_octave(self, octave: int) -> NDArray[np.uint8]:
        while len(self._octaves) <= octave:
            self._octaves.append(np.asarray(Image.fromarray(self._octaves[-1]).reduce(2)))
        return self._octaves[octave]

    def extract_crop(self, y: float, x: float, scale: float) -> NDArray[np.uint8]:
        """Return the crop centered on (y, x), in pixels of the image rescaled by `scale`."""
        height, width = (min(CROP_SIZE, int(side * scale)) for side in self._octaves[0].shape)
        top, left = max(0, y - height / 2), max(0, x - width / 2)
        if scale == 1:
            return self._octaves[0][round(top) :, round(left) :][:height, :width]
        octave = max(0, math.ceil(math.log2(MIN_FILTER_SCALE / scale)))
        source, scale = self._get_octave(octave), scale * 2**octave
        right = min(source.shape[1], (left + width) / scale)
        bottom = min(source.shape[0], (top + height) / scale)
        return self._resize(source, (height, width), (left / scale, top / scale, right, bottom))


def _apply_mask(crop: Crop, mask: NDArray[np.uint8]) -> Crop | None:
    """Taper `crop` toward the edge of `mask` (255 inside). Return None if too little is left."""
    if mask.min() == 255:
        return crop
    blurred = np.asarray(Image.fromarray(mask).filter(ImageFilter.BoxBlur(TAPER_WIDTH)), np.float32)
    coverage = compute_taper(TAPER_WIDTH * (blurred / 127.5 - 1)) * (mask == 255)
    fraction = float(coverage.mean())
    if fraction < MIN_COVERAGE or is_flat(crop.pixels[coverage > 0]):
        return None
    return Crop(crop.pixels, crop.weight * _compute_ramp(fraction, MIN_COVERAGE, 1), coverage)


def _plan_levels(short_side: int, steps_per_octave: int) -> Iterator[tuple[int, float]]:
    """Yield the number and the weight of each level, finest first."""

    def compute_weight(number: int) -> float:
        octaves = math.log2(short_side / MIN_LEVEL_SIDE) - number / steps_per_octave
        return _compute_ramp(octaves, 0, LEVEL_RAMP_OCTAVES)

    if compute_weight(1):
        yield -1, compute_weight(1)
    yield 0, 1.0
    for number in itertools.takewhile(compute_weight, itertools.count(1)):
        yield number, compute_weight(number)


def build_pyramid(
    gray: NDArray[np.uint8], mask: NDArray[np.bool] | None, steps_per_octave: int, max_crops: int
) -> list[PyramidLevel]:
    """Return the longest run of consecutive levels that have texture, finest first.

    An image of about one crop has one level. A larger one has a level for each downscale to about
    one crop, and level -1, an upscale of its center, for matching close-ups.
    """
    sampler = _CropSampler(gray)
    mask_sampler = None if mask is None else _CropSampler(mask * np.uint8(255), is_mask=True)
    levels = []
    for number, level_weight in _plan_levels(min(gray.shape), steps_per_octave):
        scale, crops = 2 ** (-number / steps_per_octave), []
        height, width = (side * scale for side in gray.shape)
        for y, x, weight in compute_crop_layout(height, width, 1 if number < 0 else max_crops):
            crop: Crop | None = Crop(sampler.extract_crop(y, x, scale), weight)
            if crop and mask_sampler:
                crop = _apply_mask(crop, mask_sampler.extract_crop(y, x, scale))
            if crop and not is_flat(crop.pixels):
                crops.append(crop)
        levels.append(PyramidLevel(number, level_weight, crops))
    runs = itertools.groupby(levels, lambda level: bool(level.crops))
    return max((list(run) for has_texture, run in runs if has_texture), key=len, default=[])
