"""Native samples as float32 channels that are comparable between two files."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.imaging.native import NativePage
from rotex_cli.pipelines.dupes.comparison.jpeg import JpegCodec

type Channels = NDArray[np.float32]  # (C, H, W): luma, then any chroma, other bands and alpha
STATISTICS_PIXELS = 2**16  # sampled to estimate a property of a whole image
RANGE_QUANTILES = 0.001, 0.999  # the value range of a deep image excludes hot pixels
MIN_CHROMA = 4  # 8-bit levels; an image with less is gray
TYPICAL_QUANTIZATION_STEP = 23  # that of JPEG quality 80
MAX_HIDDEN_ALPHA = 0.1  # color under a lower opacity is invisible
RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]], np.float32
)
YCBCR_TO_RGB = np.linalg.inv(RGB_TO_YCBCR)


class Window(NamedTuple):
    """A rectangle of pixels; `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    def expand_within(self, margin: int, size: tuple[int, int]) -> Window:
        """Grow by `margin` pixels and clip to an image of `size`, keeping at least one pixel."""
        left, top = np.clip(np.subtract(self[:2], margin), 0, np.subtract(size, 1)).tolist()
        right, bottom = np.clip(np.add(self[2:], margin), (left + 1, top + 1), size).tolist()
        return Window(left, top, right, bottom)


class Prediction(NamedTuple):
    """One window of the candidate and the model's prediction of it."""

    window: Window
    actual: Channels
    expected: Channels
    is_inside: NDArray[np.bool_]  # (H, W): within the reference's frame, and not on its edge


def split_into_windows(size: tuple[int, int], side: int) -> list[Window]:
    """Cover an image of `size` with square windows, in raster order."""
    return [
        Window(left, top, min(left + side, size[0]), min(top + side, size[1]))
        for top in range(0, size[1], side)
        for left in range(0, size[0], side)
    ]


def _get_full_scale(samples: NDArray, bit_depth: int) -> float:
    return 1.0 if samples.dtype.kind == "f" else 2.0 ** max(bit_depth, 8) - 1


@dataclass(frozen=True, eq=False)
class NativeImage:
    """One decoded page or frame, and the properties that decide which of two is the original."""

    page: NativePage
    jpeg: JpegCodec | None = None

    @property
    def size(self) -> tuple[int, int]:
        return self.page.samples.shape[1], len(self.page.samples)

    @property
    def band_count(self) -> int:
        return self.page.samples.shape[2]

    @property
    def full_scale(self) -> float:
        """The sample value of nominal white."""
        return _get_full_scale(self.page.samples, self.page.bit_depth)

    @property
    def sparse_slices(self) -> tuple[slice, slice]:
        """Selects about `STATISTICS_PIXELS` evenly spaced pixels."""
        stride = math.ceil(math.sqrt(math.prod(self.size) / STATISTICS_PIXELS))
        return slice(None, None, stride), slice(None, None, stride)

    @functools.cached_property
    def effective_bit_depth(self) -> int:
        """The stored bit depth, or that of a narrower type if the samples were widened from it."""
        samples = self.page.samples
        if samples.itemsize == 1:
            return 8
        levels = np.unique(samples[self.sparse_slices])
        if len(levels) <= 2**8 and len(np.unique(samples)) <= 2**8:
            return 8
        return self.page.bit_depth

    @functools.cached_property
    def has_color(self) -> bool:
        if self.band_count != 3:
            return self.band_count > 1
        sparse = np.nan_to_num(self.page.samples[self.sparse_slices].astype(np.float32))
        white = 255 if self.page.samples.itemsize == 1 else np.ptp(sparse)
        return bool(np.abs(sparse @ RGB_TO_YCBCR[1:].T).max() > MIN_CHROMA / 255 * white)

    @functools.cached_property
    def has_transparency(self) -> bool:
        alpha = self.page.alpha
        return alpha is not None and bool(alpha.min() < _get_full_scale(alpha, self.page.bit_depth))

    @functools.cached_property
    def has_hidden_color(self) -> bool:
        """Whether invisible pixels hold data, as in a texture that packs a mask into alpha."""
        if not self.has_transparency or self.page.is_lossy:
            return False
        alpha = self.read_alpha(self.sparse_slices)
        is_hidden = cv2.erode((alpha < MAX_HIDDEN_ALPHA).astype(np.uint8), np.ones((9, 9))) > 0
        hidden = self.page.samples[self.sparse_slices][is_hidden]
        return bool((hidden != hidden[:1]).any())

    @property
    def compression_level(self) -> float:
        """0 if lossless; otherwise the mean luma quantization step, where it is known."""
        if self.jpeg:
            return float(self.jpeg.tables[0].mean())
        return TYPICAL_QUANTIZATION_STEP * self.page.is_lossy

    def has_same_samples(self, other: NativeImage) -> bool:
        arrays = (self.page.samples, other.page.samples), (self.page.alpha, other.page.alpha)
        return self.page.bit_depth == other.page.bit_depth and all(
            np.array_equal(*a) for a in arrays
        )

    def read_alpha(self, index: tuple) -> NDArray[np.float32]:
        """Return the opacity, from 0 to 1, of the pixels that `index` selects."""
        alpha = self.page.alpha
        if alpha is None:
            return np.ones(self.page.samples[index].shape[:-1], np.float32)
        return alpha[index].astype(np.float32) / _get_full_scale(alpha, self.page.bit_depth)


@dataclass(frozen=True)
class ChannelLayout:
    """The channels and units in which a candidate copy is compared with a reference.

    One unit is an 8-bit level, or 1/255 of the value range of a deeper candidate. Both images go
    through the same mapping, so a difference of exposure is preserved.
    """

    band_count: int
    has_alpha: bool
    black: float  # the fraction of full scale that maps to 0
    gain: float  # units per full scale
    quantization_step: float  # units
    background: NDArray | None = None  # (bands,): the color under transparent pixels

    @classmethod
    def from_images(cls, candidate: NativeImage, reference: NativeImage) -> ChannelLayout:
        samples, black, gain = candidate.page.samples, 0.0, 255.0
        if samples.dtype != np.uint8:
            sparse = samples[candidate.sparse_slices].astype(float) / candidate.full_scale
            if len(finite := sparse[np.isfinite(sparse)]):
                black, white = np.quantile(finite, RANGE_QUANTILES).tolist()
                gain = 255 / (white - black or float(np.ptp(finite)) or 1)
        step = max(
            gain / image.full_scale if image.page.samples.dtype.kind != "f" else 0
            for image in (candidate, reference)
        )
        layout = cls(
            band_count=max(candidate.band_count, reference.band_count),
            has_alpha=candidate.has_transparency,
            black=black,
            gain=gain,
            quantization_step=max(step, 1e-3),  # float32 arithmetic resolves no less
        )
        if layout.has_alpha and not candidate.has_hidden_color:
            return layout.with_gray_background(128)  # on which both dark and light shapes show
        return layout

    def with_gray_background(self, intensity: float) -> ChannelLayout:
        pixel = np.full((1, 1, self.band_count), intensity)
        return replace(self, background=self.convert_from_bands(pixel).ravel())

    def read_channels(self, image: NativeImage, index: tuple) -> Channels:
        """Convert the pixels of `image` that the (rows, columns) `index` selects.

        Non-finite samples become -255, so that missing data differs from any value in range.
        """
        samples = image.page.samples[index]
        if samples.dtype == np.uint8 and (self.black, self.gain) == (0, 255):
            values = samples.astype(np.float32)
        else:
            scaled = (samples / np.float64(image.full_scale) - self.black) * self.gain
            values = np.where(np.isfinite(scaled), scaled.clip(-1e9, 1e9), -255).astype(np.float32)
        values = np.broadcast_to(values, (*values.shape[:-1], self.band_count))
        channels = self.convert_from_bands(values)
        if self.background is not None and image.has_transparency:
            alpha = image.read_alpha(index)
            channels = channels * alpha + self.background[:, None, None] * (1 - alpha)
        if self.has_alpha:
            return np.concatenate([channels, [255 * image.read_alpha(index)]])
        return channels

    def convert_from_bands(self, values: NDArray) -> Channels:
        """Convert (H, W, bands) values to channels: RGB becomes YCbCr."""
        planes = np.moveaxis(values, -1, 0).astype(np.float32, order="C")
        return np.tensordot(RGB_TO_YCBCR, planes, 1) if self.band_count == 3 else planes

    def convert_to_bands(self, channels: Channels) -> NDArray[np.float32]:
        """Invert `convert_from_bands`."""
        planes = np.tensordot(YCBCR_TO_RGB, channels, 1) if self.band_count == 3 else channels
        return np.moveaxis(planes, 0, -1)
