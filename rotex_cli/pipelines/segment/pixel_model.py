"""Classification at pixel scale: ridge regression on pixel features and radial basis functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.segment import edges
from rotex_cli.pipelines.segment.pixel_features import (
    CONTEXT_COUNT,
    ENERGY_COUNT,
    STRIDE,
    blur_map,
    blur_widely,
    compute_pixel_features,
    dilate_map,
    erode_mask,
)

SAMPLE_COUNT = 600  # for each class of an example, from its marked and again from its grown points
GROWTH_RADIUS = 60  # grid steps
MIN_OBJECT_CONTRAST = 0.3  # of an unmarked object, as a fraction of that of the marked ones
EDGE_BAND_WIDTH = 11  # grid steps
MAX_CENTERS_PER_CLASS, MAX_CENTERS = 12, 48
KERNEL_WIDTH = 5.0  # squared distance between standardized features
ENERGY_SCALE = 1.5  # standardizes the logarithms of energies
POSTERIOR_SOFTENING = 0.1  # variance added, as a fraction of the closest means' squared distance
SUFFICIENT_SEPARATION = 8  # standard deviations between the mean colors of classes
RIDGE_PENALTY = 6e-3
INVERSE_TEMPERATURE = 4.0
CHUNK_SIZE = 8192  # points whose basis functions stay in cache
MIN_NOVEL_DISTANCE = 48  # intensity levels between a color and every class


class PixelSamples(NamedTuple):
    """N training points of one or more examples."""

    features: NDArray[np.float32]  # (N, D)
    labels: NDArray[np.uint8]  # (N,) from 1
    is_marked: NDArray[np.bool]  # (N,) false for points that were labelled by region growing
    roughness: NDArray[np.float32]  # (N,)
    edge_gradients: NDArray[np.float32]  # (M,) gradient magnitudes along class boundaries
    edge_labels: NDArray[np.uint8]  # (M, 2) the lower and the higher label at each of them

    @classmethod
    def concatenate(cls, samples: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*samples, strict=True)))

    @property
    def channel_count(self) -> int:
        return (int(self.features.shape[1]) - CONTEXT_COUNT) // 2

    @property
    def colors(self) -> NDArray[np.float32]:
        """The (N, C) smoothed colors."""
        return self.features[:, self.channel_count : 2 * self.channel_count]

    def get_edge_gradient(self, labels: tuple[int, int] | None = None) -> float:
        """Return the median gradient between two ascending `labels`, or between any classes; 0 if
        no example contains such a boundary."""
        gradients = self.edge_gradients
        if labels:
            gradients = gradients[(self.edge_labels == labels).all(1)]
        return float(np.median(gradients)) if len(gradients) else 0


def _downsample_marks(marks: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return (H, W) labels on the grid. A stroke of one pixel's width is preserved."""
    padded = np.pad(marks, [(0, -side % STRIDE) for side in marks.shape])
    grid = padded[::STRIDE, ::STRIDE]
    for row, column in np.ndindex(STRIDE, STRIDE):
        grid = np.where(grid, grid, padded[row::STRIDE, column::STRIDE])
    counts, grid_counts = (
        np.bincount(labels[labels > 0], minlength=256) for labels in (marks, grid)
    )
    for label in np.flatnonzero((counts > 0) & (grid_counts == 0)):  # hidden by its neighbors
        grid[tuple(np.argwhere(marks == label).T // STRIDE)] = label
    return grid


def _guess_unmarked_objects(
    colors: NDArray[np.float32],
    seeds: NDArray[np.uint8],
    background: int,
    is_reached: NDArray[np.bool],
) -> NDArray[np.uint8]:
    """Return the label toward whose `seeds` each point's (C, h, w) color clearly departs from those
    of `background`; 0 where it does not. The illumination is estimated from `is_reached`, the
    points that no edge separates from the background's seeds."""
    points = np.flatnonzero(seeds)
    labels, samples = seeds.take(points), colors.reshape(len(colors), -1)[:, points]
    origin = np.median(samples[:, labels == background], axis=1)
    offsets, guesses = colors - origin[:, None, None], np.zeros_like(seeds)
    weights = is_reached.astype(np.float32)
    total = blur_widely(weights) + 1e-3
    offsets -= np.array([blur_widely(plane * weights) / total for plane in offsets])
    directions = {
        label: np.median(samples[:, labels == label], axis=1) - origin
        for label in set(labels.tolist()) - {background}
    }
    for label, direction in sorted(directions.items(), key=lambda item: np.linalg.norm(item[1])):
        progress = np.tensordot(direction / (direction @ direction + 1), offsets, 1)
        spread = np.quantile(progress.take(points[labels == background]), 0.98)
        guesses[progress > max(MIN_OBJECT_CONTRAST, 2 * spread)] = label
    return guesses


def _grow_seeds(
    colors: NDArray[np.float32], gradient: NDArray[np.float32], seeds: NDArray[np.uint8]
) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.uint8]]:
    """Return `seeds` grown to the nearest edges of (C, h, w) `colors`, with the `edge_gradients`
    and `edge_labels` of `PixelSamples`."""
    grown = edges.flood_markers(colors, seeds)
    # Negating a uint8 reverses the order of the labels, and keeps the ridge lines at 0.
    lowest, highest = -dilate_map(-grown), dilate_map(grown)
    boundary = np.flatnonzero(lowest != highest)
    edge_labels = np.column_stack([lowest.take(boundary), highest.take(boundary)])
    edge_gradients = gradient.take(boundary)
    if not len(boundary):
        return seeds, edge_gradients, edge_labels
    grown *= cv2.distanceTransform((seeds == 0).view(np.uint8), cv2.DIST_L2, 3) <= GROWTH_RADIUS
    # The watershed floods unmarked objects with the most extensive class. Unlike a change of
    # illumination, they have edges.
    background = int(np.bincount(grown.ravel())[1:].argmax()) + 1
    is_flooded = (grown == background) & (seeds == 0)
    is_edge = gradient > MIN_OBJECT_CONTRAST * np.median(edge_gradients)
    zones = edges.label_flat_zones(gradient, float(np.median(edge_gradients)) / 2)  # against leaks
    is_seeded = np.bincount(zones[seeds == background], minlength=zones.max() + 1) > 0
    is_seeded[0] = False
    guesses = _guess_unmarked_objects(colors, seeds, background, is_seeded[zones])
    guesses *= is_flooded & (dilate_map(is_edge.view(np.uint8), EDGE_BAND_WIDTH) > 0)
    grown[is_flooded & (dilate_map(guesses) > 0)] = 0
    return np.where(erode_mask(guesses > 0), guesses, grown), edge_gradients, edge_labels


def sample_pixels(
    channels: NDArray[np.uint8], marks: NDArray[np.uint8], fraction: float = 1
) -> PixelSamples:
    """Draw training points from a (C, H, W) image with (H, W) `marks`, in which 0 is unlabelled.

    Strokes run through the middle of objects. Growing them to the nearest edges adds the rims.
    `fraction` scales the number of points.
    """
    features, seeds = compute_pixel_features(channels), _downsample_marks(marks)
    present = np.flatnonzero(np.bincount(seeds.ravel())[1:]) + 1
    grown, edge_gradients, edge_labels = seeds, np.empty(0, np.float32), np.empty((0, 2), np.uint8)
    if len(present) > 1:
        colors = features.values[: len(channels)]
        grown, edge_gradients, edge_labels = _grow_seeds(colors, features.gradient, seeds)
    rng, sample_count = np.random.default_rng(0), math.ceil(SAMPLE_COUNT * fraction)
    indices = np.concatenate(
        [
            rng.choice(np.flatnonzero(label_map == label), sample_count)
            for label_map in (seeds, grown)
            for label in present
        ]
    )
    return PixelSamples(
        features.values.reshape(len(features.values), -1)[:, indices].T,
        np.tile(present.repeat(sample_count), 2).astype(np.uint8),
        np.arange(len(indices)) < len(indices) // 2,
        features.roughness.take(indices),
        edge_gradients,
        edge_labels,
    )


def _compute_softmax(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    exponentials = np.exp(np.maximum(scores - scores.max(0), -30))  # the bound avoids denormals
    return np.asarray(exponentials / exponentials.sum(0))


@dataclass(frozen=True)
class Basis:
    """Maps D features to the inputs of the regression."""

    offsets: NDArray[np.float32]  # (D, 1)
    gains: NDArray[np.float32]  # (D, 1); 0 for a feature that is not used
    centers: NDArray[np.float32]  # (centers, D), standardized
    # (K, C) and (K, 1): a linear discriminant on the finest colors, whose posteriors are inputs
    # too. They resolve classes that are much closer than `KERNEL_WIDTH`.
    color_weights: NDArray[np.float32]
    color_biases: NDArray[np.float32]

    def expand_features(self, features: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the (inputs, N) basis functions of (D, N) features."""
        points = (features - self.offsets) * self.gains
        exponents = 2 * self.centers @ points
        exponents -= np.einsum("dn,dn->n", points, points)
        exponents -= np.square(self.centers).sum(1, keepdims=True)
        kernels = 2 * np.exp(np.maximum(exponents / KERNEL_WIDTH, -30))
        colors = features[: self.color_weights.shape[1]]
        posteriors = _compute_softmax(np.dot(self.color_weights, colors) + self.color_biases)
        return np.concatenate([points, kernels, posteriors])


def _fit_basis(samples: PixelSamples, members: Sequence[NDArray[np.intp]]) -> Basis:
    features, channel_count = samples.features, samples.channel_count
    colors = [features[indices[samples.is_marked[indices]], :channel_count] for indices in members]
    means = np.array([values.mean(0) for values in colors])
    variances = np.mean([values.var(0) for values in colors], axis=0) + 1
    gaps = np.square(means[:, None] - means).sum(2)[np.triu_indices(len(means), 1)]
    min_gap = gaps.min() if len(gaps) else np.float32(1)
    weights = means / (variances + POSTERIOR_SOFTENING * min_gap)
    biases = -np.vecdot(means, weights)[:, None] / 2

    gains = np.full(features.shape[1], 1 / (np.sqrt(samples.colors.var(0).sum()) + 1), np.float32)
    gains[-ENERGY_COUNT:] = 1 / ENERGY_SCALE
    # Context ties the model to the size of the marked objects, so it fades out where color alone
    # suffices. Pure patches do not show the context of a boundary at all.
    context_gain = min(1, SUFFICIENT_SEPARATION**2 * variances.sum() / (min_gap + 1e-6))
    gains[2 * channel_count :] *= context_gain if samples.get_edge_gradient() else 0
    offsets, rng = features.mean(0), np.random.default_rng(0)
    center_count = min(MAX_CENTERS_PER_CLASS, math.ceil(MAX_CENTERS / len(members)))
    centers = np.concatenate([rng.choice(indices, center_count) for indices in members])
    return Basis(
        offsets[:, None], gains[:, None], (features[centers] - offsets) * gains, weights, biases
    )


@dataclass(frozen=True)
class PixelModel:
    """Separates K classes by intensity, color and local energy."""

    basis: Basis
    weights: NDArray[np.float32]  # (K, inputs)
    edge_gradient: float
    color_bounds: NDArray[np.float32]  # (2, C): colors outside these bounds belong to no class
    kappa: float  # Cohen's, on the marked training points: 0 by chance, and 1 at best

    @classmethod
    def fit(cls, samples: PixelSamples) -> Self:
        """Fit to samples that have each label from 1 to K. The classes get equal priors."""
        targets = samples.labels == np.arange(1, int(samples.labels.max()) + 1)[:, None]
        basis = _fit_basis(samples, [np.flatnonzero(row) for row in targets])
        inputs = basis.expand_features(samples.features.T).astype(np.float64)
        weighted = inputs * (targets / targets.sum(1, keepdims=True)).mean(0)
        gram = weighted @ inputs.T + RIDGE_PENALTY * 2 / len(targets) * np.eye(len(inputs))
        weights = np.linalg.solve(gram, weighted @ targets.T).T * INVERSE_TEMPERATURE
        low, high = samples.colors.min(0), samples.colors.max(0)
        margin = np.maximum(MIN_NOVEL_DISTANCE, 0.75 * (high - low))
        bounds = np.array([low - margin, high + margin])
        is_correct = (weights @ inputs).argmax(0) + 1 == samples.labels
        recall = np.mean([is_correct[row & samples.is_marked].mean() for row in targets])
        kappa = 1 - (1 - float(recall)) * len(targets) / max(1, len(targets) - 1)
        return cls(basis, weights.astype(np.float32), samples.get_edge_gradient(), bounds, kappa)

    def predict_labels(self, channels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """Return the (H, W) labels of a (C, H, W) image: from 1, or 0 for an unknown color."""
        features = compute_pixel_features(channels)
        points = features.values.reshape(len(features.values), -1)
        scores = [
            self.weights @ self.basis.expand_features(points[:, start : start + CHUNK_SIZE])
            for start in range(0, points.shape[1], CHUNK_SIZE)
        ]
        planes = _compute_softmax(np.hstack(scores)).reshape(-1, *features.gradient.shape)
        probabilities = np.array([blur_map(plane, 1) for plane in planes])
        if self.edge_gradient:
            probabilities = edges.average_flat_zones(
                probabilities, features.gradient, self.edge_gradient
            )
        markers = edges.select_markers(probabilities, features.gradient)
        colors, (low, high) = features.values[: len(channels)], self.color_bounds[..., None, None]
        unknown_label = (len(self.weights) + 1) % 256  # with 255 classes, none is left for it
        markers[erode_mask(((colors < low) | (colors > high)).any(0), 5)] = unknown_label
        labels = edges.upsample_labels(edges.flood_markers(colors, markers), channels)
        return labels * (labels != unknown_label)
