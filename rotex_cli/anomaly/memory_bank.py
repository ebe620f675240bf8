"""A memory bank of reference descriptors, as in PatchCore (Roth et al., 2022).

A descriptor's anomaly score is its distance d to the nearest bank vector from another image. As in
the local outlier factor, it is discounted where the bank itself is sparse:

    d / sqrt(r + median r),  where r is that bank vector's own such distance.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.descriptors import DescriptorGrid
from rotex_cli.anomaly.surface import FloatMap, compute_edge_proximity, compute_upper_median
from rotex_cli.features.regions.encoding import sample_farthest_points

METRIC_SAMPLE_SIZE = 1500  # descriptors from which the projection is estimated
CORESET_CANDIDATES = 1024  # per reference
MIN_STD = 0.02  # of a descriptor's component, so that noise-free references tolerate rounding
WHITENING_RIDGE = 0.5  # added to the eigenvalues of the correlation matrix
EDGE_WEIGHT = 12.0  # of edge proximity, which makes cells at an edge match others at an edge
MIN_DISTANCE = 0.3  # in standard deviations
EXCLUDED_DISTANCE = 1e20
BATCH_SIZE = 64  # queries per product, so that their distances stay in cache


class BankSettings(NamedTuple):
    size: int  # vectors
    is_whitened: bool  # Mahalanobis distance, rather than Euclidean
    max_dimensions: int = 128


class _NeighborSearch:
    """Brute-force nearest neighbor search among fixed vectors."""

    def __init__(self, vectors: NDArray[np.floating]) -> None:
        self._vectors = vectors.astype(np.float32)
        # With a 1 appended to each query q, one product gives |v|^2 - 2 q.v. Its rows are the
        # queries, because argmin is much faster along a row.
        terms = np.vstack([-2 * self._vectors.T, np.vecdot(self._vectors, self._vectors)])
        self._terms = np.ascontiguousarray(terms)

    def find_nearest(
        self, queries: FloatMap, is_excluded: NDArray[np.bool_]
    ) -> tuple[FloatMap, NDArray[np.intp]]:
        """Return the distance and the index of each query's nearest vector that is not excluded."""
        terms = self._terms
        if is_excluded.any():
            terms = terms.copy()
            terms[-1, is_excluded] = EXCLUDED_DISTANCE
        extended = np.hstack([queries, np.ones((len(queries), 1), np.float32)])
        batches = (extended[i : i + BATCH_SIZE] for i in range(0, len(queries), BATCH_SIZE))
        indices = np.concatenate([(batch @ terms).argmin(1) for batch in batches])
        residuals = queries - self._vectors[indices]
        return np.sqrt(np.vecdot(residuals, residuals) + MIN_DISTANCE**2), indices


def _find_nearest_of_other_images(
    vector_sets: Sequence[FloatMap],
) -> tuple[FloatMap, NDArray[np.intp]]:
    """Search for each set among the other sets. Indices are into their concatenation."""
    search = _NeighborSearch(np.concatenate(vector_sets))
    owners = np.repeat(range(len(vector_sets)), [*map(len, vector_sets)])
    results = [search.find_nearest(own, owners == i) for i, own in enumerate(vector_sets)]
    distances, indices = map(np.concatenate, zip(*results, strict=True))
    return distances, indices


def _fit_projection(samples: Sequence[FloatMap], settings: BankSettings) -> FloatMap:
    """Return the matrix under which nearest neighbors differ by about 1 in each dimension."""
    vectors = np.concatenate(samples)
    residuals = vectors - vectors[_find_nearest_of_other_images(samples)[1]]
    if settings.is_whitened:
        stds = np.hypot(residuals.std(0), MIN_STD)
        standardized = residuals / stds
        eigenvalues, eigenvectors = np.linalg.eigh(standardized.T @ standardized / len(vectors))
        return np.asarray(eigenvectors / np.sqrt(eigenvalues + WHITENING_RIDGE) / stds[:, None])
    # A random projection preserves distances in directions that the references do not span.
    dimension_count = vectors.shape[1]
    gaussian = np.random.default_rng(0).standard_normal((dimension_count, settings.max_dimensions))
    return np.asarray(np.linalg.qr(gaussian)[0] / np.hypot(residuals.std(), MIN_STD), np.float32)


def _embed_grid(grid: DescriptorGrid, center: FloatMap, projection: FloatMap) -> FloatMap:
    """Return the (count, dimensions + 1) projected descriptors, with their edge proximity."""
    edge_proximity = EDGE_WEIGHT * compute_edge_proximity(grid.mask)[grid.mask]
    return np.column_stack([(grid.values[grid.mask] - center) @ projection, edge_proximity])


@dataclass(frozen=True)
class MemoryBank:
    center: FloatMap  # (input dimensions,)
    projection: FloatMap  # (input dimensions, dimensions)
    vectors: NDArray[np.float16]  # (size, dimensions + 1)
    owners: NDArray[np.int32]  # (size,): the reference that each vector is from
    discounts: FloatMap  # (size,): 1 / sqrt(r + median r)

    @classmethod
    def fit(cls, grids: Sequence[DescriptorGrid], settings: BankSettings) -> MemoryBank:
        """Build a bank from an equally large coreset of each reference's grid."""
        rng = np.random.default_rng(0)
        per_reference = METRIC_SAMPLE_SIZE // len(grids)
        samples = [rng.permutation(g.values[g.mask])[:per_reference].copy() for g in grids]
        center, projection = np.concatenate(samples).mean(0), _fit_projection(samples, settings)
        coresets = []
        for grid in grids:
            candidates = rng.permutation(_embed_grid(grid, center, projection))[:CORESET_CANDIDATES]
            indices, _ = sample_farthest_points(candidates, settings.size // len(grids))
            coresets.append(candidates[indices])
        radii, _ = _find_nearest_of_other_images(coresets)
        owners = np.repeat(np.arange(len(grids), dtype=np.int32), [*map(len, coresets)])
        vectors = np.concatenate(coresets, dtype=np.float16)
        return cls(center, projection, vectors, owners, (radii + np.median(radii)) ** -0.5)

    @functools.cached_property
    def _neighbor_search(self) -> _NeighborSearch:
        return _NeighborSearch(self.vectors)

    def compute_anomaly_map(self, grid: DescriptorGrid, is_excluded: NDArray[np.bool_]) -> FloatMap:
        """Return (rows, columns) scores against the references that are not `is_excluded`.

        Descriptors outside the grid's mask get the median score.
        """
        queries = _embed_grid(grid, self.center, self.projection)
        distances, indices = self._neighbor_search.find_nearest(queries, is_excluded[self.owners])
        scores = distances * self.discounts[indices]
        anomaly_map = np.full(grid.mask.shape, compute_upper_median(scores), np.float32)
        anomaly_map[grid.mask] = scores
        return anomaly_map
