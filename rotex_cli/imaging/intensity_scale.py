"""One mapping from deep samples to 8 bits for a whole collection.

A per-image tone map gives texture the most contrast, but gives a patch and its scene different
levels for the same sample value. Whatever compares intensities between images uses this instead.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from rotex_cli.imaging.bit_depth import ToneMap

RANGE_TOLERANCE = 0.05  # of a range's width: an image may exceed the range by this much
DARK_FRACTION = 1 / 15  # an image is dark if its maximum is below this fraction of the range
MIN_TILT_RATIO = 3  # an image is tilted if its samples span this many times its texture
# Offsets are arbitrary, not intensities of a few phases, if the images fall into this many disjoint
# intervals and the typical image spans less than this fraction of them all.
MIN_OFFSET_COUNT, MAX_OFFSET_TEXTURE_FRACTION = 6, 1 / 32
MAX_MAGNITUDE_RATIO = 4096  # between floating-point images that are taken to share a unit
FLOAT = "float"


class NominalRule(NamedTuple):
    """Which ranges count as nominal: those from 0 to a power of `base`."""

    base: int
    min_coverage: float  # data that span less of the nominal range get a tight range


COLLECTION_RULE = NominalRule(4, 1 / 8)  # 8, 10, 12, 14 or 16 bits; floats in [0, 1]
SINGLE_IMAGE_RULE = NominalRule(16, 1 / 64)  # one image may be a dark or low-contrast patch


class SampleStatistics(NamedTuple):
    """The summary of one deep image from which a scale is fitted."""

    sample_type: str  # a NumPy integer type's name, or `FLOAT`
    low: float  # the extent and mean of the samples, without outliers
    high: float
    mean: float
    texture_span: float  # the width of the extent after a dominant trend is subtracted

    @classmethod
    def from_tone_map(cls, sample_type: str, tone_map: ToneMap) -> Self:
        low, high = tone_map.extent
        if tone_map.trend is None:
            return cls(sample_type, low, high, tone_map.mean, high - low)
        mean = tone_map.mean + float(tone_map.trend[0, 0])  # the constant term is the trend's mean
        return cls(sample_type, low, high, mean, tone_map.high - tone_map.low)

    @property
    def is_tilted(self) -> bool:
        return self.high - self.low > MIN_TILT_RATIO * self.texture_span

    @property
    def magnitude(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def is_representable(self) -> bool:
        """False if range arithmetic would overflow or underflow, as for corrupt float64 data."""
        return self.magnitude == 0 or 1e-100 < self.magnitude < 1e100


class SampleRange(NamedTuple):
    """The sample values that map to levels 0 and 255."""

    low: float
    high: float
    gamma: float = 1  # below 1 where dark and bright images are mixed, as 12-bit with 16-bit data
    is_relative: bool = False  # relative to each image's trend or mean, as for tilted height maps

    @property
    def width(self) -> float:
        return self.high - self.low

    def contains_image(self, image: SampleStatistics) -> bool:
        """Return whether the image is mapped with neither clipping nor loss of all its levels."""
        margin = RANGE_TOLERANCE * self.width
        is_inside = self.low - margin <= image.low and image.high <= self.high + margin
        if self.is_relative:
            is_inside = image.texture_span <= self.width
        return is_inside and self.shares_unit(image)

    def resolves_image(self, image: SampleStatistics) -> bool:
        """Return whether the range contains the image, and does not leave it dark."""
        is_dark = self.low == 0 and image.high < self.high * DARK_FRACTION ** (1 / self.gamma)
        return self.contains_image(image) and not is_dark

    def count_suited(self, images: Sequence[SampleStatistics]) -> tuple[int, int]:
        """Return how many images the range contains, and how many it resolves."""
        return sum(map(self.contains_image, images)), sum(map(self.resolves_image, images))

    def shares_unit(self, image: SampleStatistics) -> bool:
        """Return False for an image so far from the range that its values mean something else."""
        if image.sample_type == FLOAT and 0 < image.magnitude * MAX_MAGNITUDE_RATIO < self.width:
            return False
        if self.is_relative or image.is_tilted:
            return image.texture_span < MAX_MAGNITUDE_RATIO * self.width
        return self.low - self.width <= image.mean <= self.high + self.width


def _fit_absolute_range(images: Sequence[SampleStatistics], rule: NominalRule) -> SampleRange:
    """Return the nominal range of the data if they span enough of it, otherwise a tight range.

    A nominal range gives the levels of an 8-bit copy, and rarely changes as files are added.
    """
    low, high = min(image.low for image in images), max(image.high for image in images)
    if high > 0 and low >= -RANGE_TOLERANCE * high:
        full_scale = float(rule.base) ** math.ceil(
            math.log(high / (1 + RANGE_TOLERANCE), rule.base)
        )
        if images[0].sample_type != FLOAT:
            full_scale = max(4, full_scale) - 1
        if high - low >= rule.min_coverage * full_scale or high == low:
            dark_count = sum(image.high < DARK_FRACTION * full_scale for image in images)
            return SampleRange(0, full_scale, 0.5 if 4 * dark_count >= len(images) else 1)
    margin = (high - low) / 2 or abs(high) or 1  # headroom for defects and later images
    return SampleRange(low - margin, high + margin)


def _has_arbitrary_offsets(images: Sequence[SampleStatistics]) -> bool:
    """Return whether one absolute range would leave the images' textures without levels."""
    interval_count, top = 0, -math.inf
    for image in sorted(images, key=lambda image: image.low):
        interval_count += image.low > top
        top = max(top, image.high)
    typical_span = float(np.median([image.high - image.low for image in images]))
    max_span = MAX_OFFSET_TEXTURE_FRACTION * (top - min(image.low for image in images))
    return interval_count >= MIN_OFFSET_COUNT and 0 < typical_span < max_span


def _fit_range(images: Sequence[SampleStatistics], rule: NominalRule) -> SampleRange:
    """Fit a range to images of one sample type."""
    magnitudes = [i.magnitude for i in images if i.magnitude] or [0]
    typical_magnitude = float(np.quantile(magnitudes, 0.5, method="lower"))
    if images[0].sample_type == FLOAT:
        images = [i for i in images if i.magnitude <= MAX_MAGNITUDE_RATIO * typical_magnitude]
    untilted_images = [image for image in images if not image.is_tilted]
    if 2 * len(untilted_images) >= len(images) and not _has_arbitrary_offsets(untilted_images):
        return _fit_absolute_range(untilted_images, rule)
    radius = 2 * float(np.median([i.texture_span for i in images if i.texture_span]))
    return SampleRange(-radius, radius, is_relative=True)


@dataclass(frozen=True)
class IntensityScale:
    """A `SampleRange` for each sample type of a collection.

    An image that no range suits gets the range that would be fitted to it alone.
    """

    ranges: tuple[tuple[str, SampleRange], ...] = ()  # sorted by sample type

    @classmethod
    def from_json(cls, record: Mapping[str, Mapping[str, Any]]) -> Self:
        return cls(tuple((name, SampleRange(**fields)) for name, fields in sorted(record.items())))

    def to_json(self) -> dict[str, dict[str, Any]]:
        return {name: sample_range._asdict() for name, sample_range in self.ranges}

    def suits_image(self, image: SampleStatistics) -> bool:
        """Return False if adding `image` to the collection may call for another range."""
        sample_range = dict(self.ranges).get(image.sample_type)
        return sample_range is not None and sample_range.resolves_image(image)

    def refit_ranges(self, images: Iterable[SampleStatistics]) -> Self:
        """Return a scale for `images`. A range changes only if a new one suits them better."""
        images_by_type = defaultdict(list)
        for image in images:
            images_by_type[image.sample_type].append(image)
        ranges = dict(self.ranges)
        for sample_type, group in images_by_type.items():
            fitted = _fit_range(group, COLLECTION_RULE)
            stored = ranges.get(sample_type)
            if stored is None or fitted.count_suited(group) > stored.count_suited(group):
                ranges[sample_type] = fitted
        return type(self)(tuple(sorted(ranges.items())))

    def _select_range(self, image: SampleStatistics) -> SampleRange:
        ranges = dict(self.ranges)
        if (own := ranges.pop(image.sample_type, None)) and own.shares_unit(image):
            return own
        for other in ranges.values():  # such as a float array that holds a uint16 file's values
            if other.contains_image(image) and image.magnitude >= other.width / 64:
                return other
        return _fit_range([image], SINGLE_IMAGE_RULE)

    def adapt_tone_map(self, sample_type: str, tone_map: ToneMap) -> ToneMap:
        """Return the image's own `tone_map`, changed to give levels on this scale."""
        image = SampleStatistics.from_tone_map(sample_type, tone_map)
        sample_range = self._select_range(image)
        low, high, gamma, is_relative = sample_range
        if is_relative:
            shift = tone_map.mean
        elif image.is_tilted and not sample_range.contains_image(image):
            shift = tone_map.mean - (low + high) / 2  # subtract the trend, and center the texture
        else:  # a trend that fits the range is intensity, such as shading or a large bright phase
            return ToneMap(low, high, image.mean, (image.low, image.high), gamma=gamma)
        return dataclasses.replace(tone_map, low=low + shift, high=high + shift, gamma=gamma)
