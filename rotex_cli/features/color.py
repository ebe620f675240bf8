"""The `color` method: a histogram that ranks alone, and moments that are fused with other methods.

The int8 descriptor holds the square roots of the histogram, eight moments, and the colorfulness.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_gaussian_weights
from rotex_cli.features import metrics
from rotex_cli.features.base import (
    ConditionalDistanceFunction,
    Descriptors,
    DistanceFunction,
    Method,
    Model,
)
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

INT8_MAX = 127
MOMENT_COUNT = 8
HISTOGRAM, MOMENTS, COLORFULNESS = slice(-MOMENT_COUNT - 1), slice(-MOMENT_COUNT - 1, -1), -1

# Opponent axes: red against green, blue against yellow, and lightness.
RGB_TO_OPPONENT = np.array([[1, -1, 0], [-0.5, -0.5, 1], [1 / 3, 1 / 3, 1 / 3]], np.float32)
RGB_TO_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
SAMPLES_PER_SIDE = 32  # along the shorter side
CENTER_SIGMA = 0.25  # of the Gaussian pixel weight, as a fraction of each side
MIN_PIXEL_WEIGHT = 0.03  # added to that Gaussian
FOREGROUND_RAMP = 8, 40  # gray levels from the background, over which a pixel's weight rises to 1
COLORFULNESS_RAMP = 1, 4  # mean chroma in gray levels, over which colorfulness rises to 1

CHROMA_BIN_KNEE = 0.2  # most materials have muted colors, so bins are densest below this chroma
CHROMA_BIN_GAIN = 0.6  # maps the strongest chroma to the outermost bin

LOG_OFFSET = 16  # gray levels added before the logarithm, to suppress noise in shadows
LOG_OPPONENT_GAINS = np.array([[0.55], [0.55], [0.3]], np.float32)
VARIANCE_FLOOR = 3e-5  # about the variance of rounding and JPEG noise
MEAN_CHROMA_KNEE, MEAN_CHROMA_GAIN = 0.5, 14
MOMENT_QUANTIZATION_SCALE = 12  # stored units per unit of a moment
MOMENT_DISTANCE_SCALE = 1 / 8  # gives the chroma distance about the range of a cosine distance
MOMENT_POOLING_WEIGHT = 2  # relative to the histogram, in `pool_descriptors`
UPPER_TRIANGLE = np.triu_indices(3)
FROBENIUS_WEIGHTS = np.where(np.equal(*UPPER_TRIANGLE), 1, math.sqrt(2))

CHROMA_EXPONENT = 0.32  # of the chroma distance in the fused distance
DISTANCE_FLOOR = 0.05  # added to both distances, so that a zero in one does not cancel the other


def _compute_ramp(values: NDArray[np.float32], start: float, stop: float) -> NDArray[np.float32]:
    return ((values - start) / (stop - start)).clip(0, 1)


@functools.lru_cache(maxsize=64)
def _build_center_weights(height: int, width: int) -> NDArray[np.float32]:
    y, x = ((np.arange(side) + 0.5) / side - 0.5 for side in (height, width))
    return compute_gaussian_weights(np.hypot(y[:, None], x), CENTER_SIGMA) + np.float32(
        MIN_PIXEL_WEIGHT
    )


def _sample_pixels(image: MaskedImage) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return (3, N) RGB samples, and (N,) weights that sum to 1 and vanish outside the mask."""
    assert image.color is not None
    color, mask = image.color, image.resize_mask_to(image.color)
    if mask is not None:
        box = np.ix_(mask.any(1), mask.any(0))
        color, mask = color[box], mask[box]
    step = max(1, min(color.shape[:2]) // SAMPLES_PER_SIDE) if image.background is None else 1
    color = color[::step, ::step]
    pixels = color.reshape(-1, 3).T.astype(np.float32, order="C")
    if image.background is None:
        weights = _build_center_weights(*color.shape[:2]).ravel()
    else:  # only the foreground counts, wherever it lies in the frame
        weights = _compute_ramp(np.abs(RGB_TO_LUMA @ pixels - image.background), *FOREGROUND_RAMP)
    if mask is not None:
        weights = weights * mask[::step, ::step].ravel()
    weights = weights + np.float32(1e-9)  # a constant image is all background
    return pixels, weights / weights.sum()


def _assign_bins_linearly(positions: NDArray[np.float32], bin_count: int) -> NDArray[np.float32]:
    """Return (..., bin_count, N) interpolation weights for (..., N) positions in [0, 1]."""
    centers = np.arange(bin_count, dtype=np.float32)[:, None]
    return np.maximum(1 - np.abs(positions.clip(0, 1)[..., None, :] * (bin_count - 1) - centers), 0)


def _compute_histogram(
    opponents: NDArray[np.float32], weights: NDArray[np.float32], chroma_bins: int, luma_bins: int
) -> NDArray[np.float32]:
    """Return the flattened (chroma_bins, chroma_bins, luma_bins) trilinear histogram."""
    chroma = opponents[:2]
    positions = 0.5 + CHROMA_BIN_GAIN * chroma / (np.abs(chroma) + CHROMA_BIN_KNEE)
    red, blue = _assign_bins_linearly(positions, chroma_bins)
    lightness = _assign_bins_linearly(opponents[2], luma_bins) * weights
    return (red @ (blue[:, None] * lightness).reshape(chroma_bins * luma_bins, -1).T).ravel()


def _compute_moments(
    pixels: NDArray[np.float32], chroma: NDArray[np.float32], weights: NDArray[np.float32]
) -> NDArray[np.float64]:
    """Return the mean chroma (2 values) and the color covariance (6), for Euclidean comparison.

    The covariance C is that of the opponents of log(R, G, B). The illuminant and the exposure
    multiply each channel, which leaves C unchanged. It is stored as the matrix logarithm of
    I + C / `VARIANCE_FLOOR`, which gives the log-Euclidean distance between covariances.
    """
    log_opponents = (LOG_OPPONENT_GAINS * RGB_TO_OPPONENT) @ np.log(pixels + LOG_OFFSET)
    log_opponents -= (log_opponents @ weights)[:, None]
    eigenvalues, axes = np.linalg.eigh((log_opponents * weights) @ log_opponents.T)
    log_covariance = (axes * np.log1p(eigenvalues.clip(0) / VARIANCE_FLOOR)) @ axes.T
    mean_chroma = MEAN_CHROMA_GAIN * ((chroma / (np.abs(chroma) + MEAN_CHROMA_KNEE)) @ weights)
    return np.concatenate([mean_chroma, FROBENIUS_WEIGHTS * log_covariance[UPPER_TRIANGLE]])


def _decode_histograms(descriptors: Descriptors) -> NDArray[np.float32]:
    squares = np.square(descriptors[:, HISTOGRAM], dtype=np.float32)
    return squares / squares.sum(1, keepdims=True)


@dataclass(frozen=True)
class Color(Method):
    name = "color"
    version = 3
    metrics = ("intersection", "euclidean", "cosine")
    metric_restriction = "its features are histograms"
    required_channels = ("color",)

    hues: int = declare_setting(7, 2, 16)  # bins along each of the two chroma axes
    tones: int = declare_setting(3, 2, 16)  # bins of lightness

    def extract(self, image: MaskedImage) -> Descriptors:
        pixels, weights = _sample_pixels(image)
        opponents = (RGB_TO_OPPONENT / 255) @ pixels
        chroma = opponents[:2]
        mean_chroma = 255 * np.abs(chroma).sum(0, keepdims=True) @ weights
        parts = [
            INT8_MAX * np.sqrt(_compute_histogram(opponents, weights, self.hues, self.tones)),
            MOMENT_QUANTIZATION_SCALE * _compute_moments(pixels, chroma, weights),
            INT8_MAX * _compute_ramp(mean_chroma, *COLORFULNESS_RAMP),
        ]
        return np.rint(np.concatenate(parts)).clip(-INT8_MAX, INT8_MAX).astype(np.int8)[None]

    def make_distance_function(
        self, queries: Sequence[Descriptors], model: Model, metric: str
    ) -> DistanceFunction:
        """Compare histograms; by default by their intersection (Swain and Ballard)."""
        measure_distances = metrics.METRICS[metric](_decode_histograms(np.concatenate(queries)))
        return lambda descriptors, counts: measure_distances(_decode_histograms(descriptors))

    def compute_lower_bound(self, distances: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return an element-wise lower bound of the fused distance, over all colors."""
        texture_factor = (distances + DISTANCE_FLOOR) ** (1 - CHROMA_EXPONENT)
        return texture_factor * DISTANCE_FLOOR**CHROMA_EXPONENT - 1.001 * DISTANCE_FLOOR

    def make_fusion_function(
        self, queries: Sequence[Descriptors], other_weight: float = 1
    ) -> ConditionalDistanceFunction:
        """Return a function that fuses chroma into other methods' (queries, images) distances d.

        The result is a weighted geometric mean with the distance c between the moments:

            (d + DISTANCE_FLOOR) ** (1 - s) * (c + DISTANCE_FLOOR) ** s - DISTANCE_FLOOR

        The exponent s is `CHROMA_EXPONENT` / sqrt(other_weight), times the colorfulness of both
        images, so it is 0 if either is gray. `other_weight` is the total weight of those methods.
        """
        stacked = np.concatenate(queries)
        measure_squared_distances = metrics.make_squared_distance(stacked[:, MOMENTS], np.float32)
        exponent_scale = np.float32(CHROMA_EXPONENT / other_weight**0.5 / INT8_MAX**2)
        query_exponents = stacked[:, [COLORFULNESS]] * exponent_scale

        def fuse_distances(
            descriptors: Descriptors, counts: NDArray, distances: NDArray
        ) -> NDArray:
            if not (query_exponents.any() and descriptors[:, COLORFULNESS].any()):
                return distances
            # Computed as an increment, so that d is preserved exactly where s is 0.
            shifted = np.minimum(distances, np.float32(1e30)) + np.float32(DISTANCE_FLOOR)
            increment = np.sqrt(measure_squared_distances(descriptors[:, MOMENTS]))
            increment *= MOMENT_DISTANCE_SCALE / MOMENT_QUANTIZATION_SCALE
            increment += DISTANCE_FLOOR
            increment /= shifted
            np.log(increment, out=increment)
            increment *= query_exponents * descriptors[:, COLORFULNESS]
            np.exp(increment, out=increment)
            increment -= 1
            increment *= shifted
            return np.maximum(distances + increment, 0, out=increment)

        return fuse_distances

    def compute_presence(self, descriptors: Descriptors, counts: NDArray) -> NDArray[np.float32]:
        """Return each image's colorfulness, from 0 (gray) to 1."""
        return descriptors[:, COLORFULNESS] / np.float32(INT8_MAX)

    def pool_descriptors(self, descriptors: Descriptors, counts: NDArray) -> NDArray[np.float32]:
        """Return (images, bins + 8) vectors: the square-rooted histogram, then the moments."""
        scales = np.full(descriptors.shape[1], 1 / INT8_MAX, np.float32)
        scales[MOMENTS] = MOMENT_POOLING_WEIGHT * MOMENT_DISTANCE_SCALE / MOMENT_QUANTIZATION_SCALE
        return descriptors[:, :COLORFULNESS] * scales[:COLORFULNESS]
