"""Rotation-invariant descriptors of the material in a window, and their clustering.

A vector holds a learned projection of the square roots of the window's mean texton activations, at
unit length; then its CIELAB color, and the logarithm of its contrast.
"""

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.backbone import weights
from rotex_cli.features.regions import encoding
from rotex_cli.features.regions.feature_maps import WEIGHTS_NAME, get_texton_layers
from rotex_cli.features.regions.windows import Grid, Windows

QUANTIZATION_SCALE = 100  # stored units per unit of distance
TEXTURE_COLUMNS = slice(0, encoding.DIMENSIONS - 4)
LAB_COLUMNS, CHROMA_COLUMNS, CONTRAST_COLUMNS = slice(-4, -1), slice(-3, -1), slice(-1, None)
# `find` multiplies vectors by these: color and contrast count for more there than in clustering.
SEARCH_WEIGHTS = np.array([1] * TEXTURE_COLUMNS.stop + [1.5, 2.5, 2.5, 1.5], np.float32)
LAB_CENTER = np.array([128, 0, 0], np.float32)
LAB_WEIGHTS = np.array([1 / 256, 1 / 64, 1 / 64], np.float32)
CONTRAST_FLOOR, CONTRAST_CENTER, CONTRAST_WEIGHT = 0.3, 3.0, 0.3
NOISE_AMPLITUDE = 0.1  # gray levels; the texture part shrinks to zero below this
MIN_CLUSTER_DISTANCE = 0.3  # windows that are closer than this share a cluster
COMPACTNESS = 0.3  # the distance added by a spatial offset of one cluster width


def scale_lab(lab: NDArray[np.float32]) -> NDArray[np.float32]:
    """Convert (..., 3) values of `FeatureLevel.lab` to `LAB_COLUMNS`, in units of distance."""
    return (lab - LAB_CENTER) * LAB_WEIGHTS


def compute_material_vectors(windows: Windows) -> NDArray[np.float32]:
    """Return the (rows, columns, DIMENSIONS) vectors of `windows`, in stored units."""
    level, network = windows.level, weights.load_weights(WEIGHTS_NAME)
    activations, amplitude = windows.compute_point_means(level.texture_maps)
    roots = get_texton_layers().compute_pooled_roots(activations)
    texture = roots.reshape(-1, roots.shape[2]) @ network["projection"]
    texture -= network["centre"] @ network["projection"]
    texture = texture.reshape(*roots.shape[:2], -1)
    norms = np.sqrt(np.vecdot(texture, texture))[..., None]
    gain = QUANTIZATION_SCALE * amplitude / (np.hypot(amplitude, NOISE_AMPLITUDE) * norms)
    log_contrast = np.log((amplitude + CONTRAST_FLOOR) / CONTRAST_CENTER)

    vectors = np.empty((*roots.shape[:2], encoding.DIMENSIONS), np.float32)
    np.multiply(texture, gain, out=vectors[..., TEXTURE_COLUMNS])
    vectors[..., LAB_COLUMNS] = QUANTIZATION_SCALE * scale_lab(windows.compute_means(level.lab))
    vectors[..., CONTRAST_COLUMNS] = QUANTIZATION_SCALE * CONTRAST_WEIGHT * log_contrast
    return vectors


def cluster_windows(grid: Grid, max_count: int, layer: int) -> NDArray[np.void]:
    """Cluster windows by vector and position, as SLIC does, into at most `max_count` descriptors.

    Each has its cluster's mean vector, the box with the same moments, and its fraction of the area.
    """
    valid = grid.valid
    vectors, centers = grid.values[valid], np.array(np.nonzero(valid)[::-1]) + 0.5
    cluster_width = max(2, np.sqrt(len(vectors) / max_count))
    offsets = centers - centers.mean(1, keepdims=True)
    offsets *= QUANTIZATION_SCALE * COMPACTNESS / cluster_width
    _, labels = encoding.sample_farthest_points(
        np.hstack([vectors, offsets.T], dtype=np.float32),
        max_count,
        QUANTIZATION_SCALE * MIN_CLUSTER_DISTANCE,
    )
    sizes = np.bincount(labels)
    membership = np.zeros((len(sizes), len(vectors)), np.float32)
    membership[labels, np.arange(len(vectors))] = 1 / sizes[labels]
    moments = np.array([np.bincount(labels, values) for values in (*centers, *centers**2)]) / sizes
    centroids, mean_squares = moments[:2].T, moments[2:].T
    # A run of n windows has the variance (n^2 - 1) / 12.
    sides = np.sqrt(12 * (mean_squares - centroids**2).clip(0) + 1)
    boxes = grid.normalize_boxes(np.hstack([centroids - sides / 2, centroids + sides / 2]))
    return encoding.encode_descriptors(membership @ vectors, boxes, sizes / len(vectors), layer)
