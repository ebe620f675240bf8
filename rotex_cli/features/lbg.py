"""Vector quantization by the splitting algorithm of Linde, Buzo and Gray (LBG)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.metrics import make_squared_distance

type Vectors = NDArray[np.floating]  # (N, D)

BATCH_SIZE = 2048  # points per distance matrix


def _make_assigner(points: Vectors) -> Callable[[Vectors], NDArray[np.intp]]:
    """Prepare `points` once, and return `assign_codewords` as a function of the codewords."""
    batches = np.split(points, range(BATCH_SIZE, len(points), BATCH_SIZE))
    functions = [make_squared_distance(batch, points.dtype) for batch in batches]
    return lambda codewords: np.concatenate([compute(codewords).argmin(1) for compute in functions])


def assign_codewords(points: Vectors, codewords: Vectors) -> NDArray[np.intp]:
    """Return the (N,) index of each point's nearest codeword."""
    return _make_assigner(points)(codewords)


def sum_by_cluster(values: Vectors, assignments: NDArray[np.intp], cluster_count: int) -> Vectors:
    """Return the (cluster_count, D) sums of the rows of `values` in each cluster."""
    return np.stack([np.bincount(assignments, column, cluster_count) for column in values.T], 1)


def train_codebook(points: Vectors, size: int, iterations: int = 8) -> Vectors:
    """Return `size` codewords, or fewer if `points` has fewer distinct rows.

    Starting from the mean, split the clusters with the highest distortion, run `iterations` of
    Lloyd's algorithm, and repeat.
    """
    codewords, assignments = points.mean(0, keepdims=True), np.zeros(len(points), np.intp)
    find_nearest = _make_assigner(points)
    for _ in range(size):
        squared_errors = (points - codewords[assignments]) ** 2
        scatter = sum_by_cluster(squared_errors, assignments, len(codewords))
        distortions = scatter.sum(1)
        selected = np.argsort(-distortions, kind="stable")[: size - len(codewords)]
        selected = selected[distortions[selected] > 1e-9 * len(points)]
        if not len(selected):
            break
        variances = scatter[selected] / np.bincount(assignments)[selected, None]
        perturbations = 0.1 * np.sqrt(variances).astype(codewords.dtype)
        codewords = np.vstack([codewords, codewords[selected] + perturbations])
        codewords[selected] -= perturbations
        for _ in range(iterations):
            nearest = find_nearest(codewords)
            _, assignments, counts = np.unique(nearest, return_inverse=True, return_counts=True)
            sums = sum_by_cluster(points, assignments, len(counts))
            codewords = (sums / counts[:, None]).astype(points.dtype)
    return codewords
