"""Classification by texture: a regularized linear discriminant on material descriptors.

Each example is represented by its mean descriptor, its prototype. Distances to the prototypes are
Mahalanobis distances, under the within-example covariance shrunk toward an isotropic one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.backbone.filter_bank import CELL_SIZE
from rotex_cli.features.metrics import compute_squared_distances
from rotex_cli.features.regions.feature_maps import FeatureLevel
from rotex_cli.features.regions.material_descriptors import (
    CONTRAST_CENTER,
    CONTRAST_FLOOR,
    CONTRAST_WEIGHT,
    LAB_COLUMNS,
    QUANTIZATION_SCALE,
    TEXTURE_COLUMNS,
    scale_lab,
)
from rotex_cli.features.regions.method import SMALL_POOLING
from rotex_cli.features.regions.windows import Windows
from rotex_cli.pipelines.segment.boundaries import BoundaryRefiner
from rotex_cli.pipelines.segment.pixel_features import blur_map, downsample_map, upsample_map

WINDOW_STRIDE_PIXELS = SMALL_POOLING.stride * CELL_SIZE
PRIOR_DEVIATION = 7.0  # quantized units
TEMPERATURE = 6.0  # of the softmax over squared Mahalanobis distances
PROBABILITY_SIGMA, NEIGHBORHOOD_SIGMA = 2.0, 3.0  # windows
NEIGHBORHOOD_STRIDE = 2  # windows
NOISE_AMPLITUDE = 1.0  # intensity levels; fainter texture hardly counts toward rejection

# A neighborhood farther than this from every prototype is unknown. A mixture of classes resembles
# none of them, so the limit rises with the mixing, by a bounded amount.
REJECTION_DISTANCE, MIXING_SLOPE, MAX_MIXING_ALLOWANCE = 0.68, 7.0, 0.45
# A class is present if some neighborhood is this near to it,
PRESENCE_DISTANCE = 0.62
# or if it forms grains: this fraction of the area, with this mixing and this color distance.
MIN_GRAIN_SHARE, MIN_GRAIN_MIXING, MAX_GRAIN_COLOR_DISTANCE = 0.005, 0.03, 0.06


class TextureExample(NamedTuple):
    """The descriptors of N windows on one material."""

    label: int
    vectors: NDArray[np.floating]  # (N, D)
    weights: NDArray[np.floating]  # (N,)


class TextureMaps(NamedTuple):
    """The material descriptors of a level, on a grid of windows."""

    level: FeatureLevel
    vectors: NDArray[np.float32]  # (rows, columns, D)
    coverage: NDArray[np.float32]  # (rows, columns): the fraction of each window within the mask
    neighborhoods: NDArray[np.float32]  # smoothed `vectors`, at every `NEIGHBORHOOD_STRIDE` windows


def _blur_masked(
    planes: NDArray[np.float32], coverage: NDArray[np.float32], sigma: float, stride: int = 1
) -> NDArray[np.float32]:
    """Return the normalized convolution of (K, h, w) `planes`, at every `stride` points."""
    weighted = [*(planes * coverage), coverage]
    sums = np.array([blur_map(downsample_map(plane, stride), sigma / stride) for plane in weighted])
    return np.asarray(sums[:-1] / (sums[-1] + np.float32(1e-6)))


def compute_texture_maps(level: FeatureLevel) -> TextureMaps:
    windows = Windows.from_gaussian(level, SMALL_POOLING.stride, SMALL_POOLING.sigma)
    vectors = SMALL_POOLING.measure(windows)
    planes = np.ascontiguousarray(vectors.transpose(2, 0, 1))
    smoothed = _blur_masked(planes, windows.coverage, NEIGHBORHOOD_SIGMA, NEIGHBORHOOD_STRIDE)
    return TextureMaps(level, vectors, windows.coverage, smoothed.transpose(1, 2, 0))


def _attenuate_noise(vectors: NDArray[np.float32]) -> NDArray[np.float32]:
    """Shrink the texture part of low-contrast descriptors, so that flat areas are all alike."""
    log_contrast = vectors[..., -1:] / (QUANTIZATION_SCALE * CONTRAST_WEIGHT)
    amplitude = (np.exp(log_contrast) * CONTRAST_CENTER - CONTRAST_FLOOR).clip(0)
    result = vectors.copy()
    result[..., TEXTURE_COLUMNS] *= amplitude / np.hypot(amplitude, NOISE_AMPLITUDE)
    return result


def _compute_probabilities(
    distances: NDArray[np.float32], coverage: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return smoothed class probabilities, from (K, rows, columns) squared `distances`."""
    scores = np.exp(np.maximum((distances.min(0) - distances) / TEMPERATURE, -20))  # no denormals
    return _blur_masked(scores / scores.sum(0), coverage, PROBABILITY_SIGMA) + np.float32(1e-9)


def _upsample_argmax(
    probabilities: NDArray[np.float32], labels: NDArray[np.uint8], shape: tuple[int, ...]
) -> NDArray[np.uint8]:
    """Return the most probable of (K,) `labels` at each pixel, from probabilities on cells."""
    result, best = np.zeros((2, *np.multiply(probabilities.shape[1:], CELL_SIZE)), np.uint8)
    for label, plane in zip(labels, probabilities, strict=True):
        levels = upsample_map(cv2.convertScaleAbs(plane, alpha=255), CELL_SIZE, best.shape)
        cv2.copyTo(np.full_like(result, label), cv2.compare(levels, best, cv2.CMP_GE), result)
        cv2.max(best, levels, best)
    return np.asarray(result[: shape[0], : shape[1]])


@dataclass(frozen=True)
class TextureModel:
    prototypes: NDArray[np.float32]  # (P, D)
    labels: NDArray[np.uint8]  # (P,) in ascending order
    whitening: NDArray[np.float32]  # (D, D)
    tolerance: float = 1  # scales the distances for presence and rejection

    @classmethod
    def fit(cls, examples: Sequence[TextureExample], tolerance: float = 1) -> Self:
        examples = sorted(examples, key=lambda example: example.label)
        prototypes = [np.average(vectors, 0, weights) for _, vectors, weights in examples]
        covariances = [np.cov(vectors.T, aweights=w, ddof=0) for _, vectors, w in examples]
        variances, axes = np.linalg.eigh(np.mean(covariances, axis=0))
        return cls(
            np.array(prototypes, np.float32),
            np.array([example.label for example in examples], np.uint8),
            (axes / np.sqrt(variances + PRIOR_DEVIATION**2)).astype(np.float32),
            tolerance,
        )

    def select_labels(self, labels: Sequence[int]) -> Self:
        """Return the model of those of its classes that are among `labels`."""
        is_selected = np.isin(self.labels, labels)
        return replace(
            self, prototypes=self.prototypes[is_selected], labels=self.labels[is_selected]
        )

    def compute_separation(self) -> float:
        """Return the largest distance between the mean prototypes of two classes."""
        prototypes = _attenuate_noise(self.prototypes) / QUANTIZATION_SCALE
        means = np.array([prototypes[self.labels == n].mean(0) for n in np.unique(self.labels)])
        return float(np.linalg.norm(means[:, None] - means, axis=2).max())

    def _compute_min_distances(
        self, prototypes: NDArray[np.float32], vectors: NDArray[np.float32]
    ) -> NDArray[np.float32]:
        """Return (K, rows, columns) squared distances to each class's nearest prototype."""
        points = vectors.reshape(-1, vectors.shape[2])
        distances = compute_squared_distances(prototypes, points)
        offsets = np.unique(self.labels, return_index=True)[1]
        if len(offsets) < len(prototypes):
            distances = np.array([rows.min(0) for rows in np.split(distances, offsets[1:])])
        return np.maximum(distances, 0, out=distances).reshape(-1, *vectors.shape[:2])

    def _has_class_color(
        self, label: int, lab: NDArray[np.float32], weights: NDArray[np.float32]
    ) -> bool:
        """Return whether the weighted mean of (3, h, w) `lab` is near a prototype of `label`."""
        color = scale_lab(np.tensordot(lab, weights) / weights.sum())
        expected = self.prototypes[self.labels == label, LAB_COLUMNS] / QUANTIZATION_SCALE
        return bool(np.linalg.norm(expected - color, axis=1).min() <= MAX_GRAIN_COLOR_DISTANCE)

    def predict_labels(self, maps: TextureMaps) -> tuple[NDArray[np.uint8], NDArray[np.bool]]:
        """Return the (H, W) most probable labels, and the mask of pixels that are like no class.

        The boundary between two materials often resembles a third. So a class competes only if it
        is clearly present somewhere, or forms grains of its own distinct color.
        """
        level, labels, shape = maps.level, np.unique(self.labels), maps.level.gray.shape
        distances = self._compute_min_distances(
            self.prototypes @ self.whitening, maps.vectors @ self.whitening
        )
        neighborhood_distances = np.sqrt(
            self._compute_min_distances(
                *map(_attenuate_noise, (self.prototypes, maps.neighborhoods))
            )
        ) / np.float32(QUANTIZATION_SCALE * self.tolerance)
        is_near = neighborhood_distances.min(0) <= PRESENCE_DISTANCE
        is_near &= downsample_map(maps.coverage, NEIGHBORHOOD_STRIDE) > 0
        is_present = np.bincount(neighborhood_distances.argmin(0)[is_near], None, len(labels)) > 0
        areas = np.bincount(distances.argmin(0).ravel(), maps.coverage.ravel(), len(labels))
        candidates = np.flatnonzero(is_present | (areas > MIN_GRAIN_SHARE * areas.sum()))
        refiner = BoundaryRefiner(level.lab, level.valid_cells)
        if len(candidates) > is_present.sum():
            initial = _compute_probabilities(distances[candidates], maps.coverage)
            planes, mixing = refiner.refine_coarsely(initial)
            lab = level.lab[:, :: SMALL_POOLING.stride, :: SMALL_POOLING.stride]
            for index, plane in zip(candidates, planes, strict=True):
                is_present[index] = is_present[index] or (
                    plane.mean() > MIN_GRAIN_SHARE
                    and np.vdot(mixing, plane) > MIN_GRAIN_MIXING * plane.sum()
                    and self._has_class_color(labels[index], lab, plane)
                )
        if not is_present.any():
            return np.full(shape, labels[areas.argmax()]), np.ones(shape, bool)
        initial = _compute_probabilities(distances[is_present], maps.coverage)
        planes, mixing = refiner.refine_coarsely(initial)
        nearest = neighborhood_distances[is_present].min(0)
        excess = upsample_map(nearest, NEIGHBORHOOD_STRIDE, mixing.shape) - REJECTION_DISTANCE
        excess -= np.minimum(MIXING_SLOPE * mixing, MAX_MIXING_ALLOWANCE)
        is_unknown = upsample_map(excess, WINDOW_STRIDE_PIXELS, shape) > 0
        planes = refiner.refine_finely(planes)
        return _upsample_argmax(planes, labels[is_present], shape), is_unknown
