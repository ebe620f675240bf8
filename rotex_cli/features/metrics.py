"""Pairwise distances. Each factory preprocesses (Q, D) queries once for many reference blocks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rotex_cli.arrays import compute_offsets

type PairwiseDistance = Callable[[NDArray[Any]], NDArray[Any]]  # (R, D) references -> (Q, R)

INT8_UNIT_NORM = 256  # the norm of a unit vector that is stored as int8
UNBOUNDED_METRICS = frozenset({"euclidean"})


def quantize_unit_vectors(vectors: NDArray[Any]) -> NDArray[np.int8]:
    """Scale (..., D) `vectors` to norm `INT8_UNIT_NORM` and round them to int8."""
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12
    return np.rint(vectors * (INT8_UNIT_NORM / norms)).clip(-127, 127).astype(np.int8)


def make_squared_distance(
    queries: NDArray[Any], dtype: DTypeLike, scale: float = 1
) -> PairwiseDistance:
    """Return a function for the squared Euclidean distance times `scale`, computed in `dtype`.

    It is one matrix product, [-2q, 1, q.q] . [r, r.r, 1], which can round to a negative value.
    """
    width = queries.shape[1]
    left = np.ones((len(queries), width + 2), dtype)
    left[:, :width] = queries
    left[:, -1] = np.vecdot(left[:, :width], left[:, :width])
    left[:, :width] *= -2
    left *= scale

    def compute_distances(references: NDArray[Any]) -> NDArray[Any]:
        right = np.empty((len(references), width + 2), dtype)
        right[:, :width] = references
        right[:, -2] = np.vecdot(right[:, :width], right[:, :width])
        right[:, -1] = 1
        return left @ right.T

    return compute_distances


def compute_squared_distances(queries: NDArray[Any], references: NDArray[Any]) -> NDArray[Any]:
    """Return the (Q, R) squared distances between (Q, D) `queries` and (R, D) `references`.

    The result is float32, or float64 if an input needs it. See `make_squared_distance`.
    """
    dtype = np.result_type(queries, references, np.float32)
    return make_squared_distance(queries, dtype)(references)


def _normalize_rows(vectors: NDArray[Any]) -> NDArray[np.float64]:
    vectors = vectors.astype(float)
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)


def make_cosine_distance(queries: NDArray[Any]) -> PairwiseDistance:
    """Return a function for 1 - cosine, which is half the squared distance of unit vectors.

    For int8 input every term is an integer below 2**24 times a power of two, so float32 is exact:
    the result does not depend on the block, the batch or the BLAS.
    """
    if queries.dtype == np.int8:
        return make_squared_distance(queries, np.float32, 0.5 / INT8_UNIT_NORM**2)
    half_squared = make_squared_distance(_normalize_rows(queries), np.float64, 0.5)
    return lambda references: half_squared(_normalize_rows(references)).clip(0).astype(np.float32)


def make_euclidean_distance(queries: NDArray[Any]) -> PairwiseDistance:
    """Return a function for the Euclidean distance, which is exactly 0 for equal rows."""
    is_quantized = queries.dtype == np.int8
    scale = INT8_UNIT_NORM**-2.0 if is_quantized else 1
    squared_distance = make_squared_distance(queries, np.float64, scale)
    tolerance = 0 if is_quantized else 1e-14 * np.vecdot(queries, queries, dtype=float)[:, None]

    def compute_distances(references: NDArray[Any]) -> NDArray[np.float32]:
        squares = squared_distance(references)
        squares[squares <= tolerance] = 0
        return np.sqrt(squares, dtype=np.float32)

    return compute_distances


def make_intersection_distance(queries: NDArray[Any]) -> PairwiseDistance:
    """Return a function for 1 - histogram intersection / query mass (You et al., equation 8)."""
    nonzero_bins = [np.flatnonzero(query) for query in queries]

    def compute_distances(references: NDArray[Any]) -> NDArray[Any]:
        by_bin = np.ascontiguousarray(references.T)
        distances = np.empty((len(queries), len(references)), np.float32)
        for query, bins, row in zip(queries, nonzero_bins, distances, strict=True):
            deficit = by_bin[bins]
            np.subtract(query[bins, None], deficit, out=deficit)
            np.maximum(deficit, 0, out=deficit).sum(0, out=row)
        return distances / (queries.sum(1, keepdims=True) + 1e-30)

    return compute_distances


METRICS = {
    "euclidean": make_euclidean_distance,
    "cosine": make_cosine_distance,
    "intersection": make_intersection_distance,
}


def make_closest_pair_distance(
    queries: Sequence[NDArray[Any]], metric: str
) -> Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]:
    """Return a `DistanceFunction` for the minimum of `metric` over two images' pairs of rows."""
    query_rows = np.concatenate(queries)
    row_distance = METRICS[metric](query_rows)
    boundaries = np.cumsum([len(query) for query in queries])[:-1]

    def compute_distances(descriptors: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
        distances = row_distance(descriptors)
        if len(query_rows) > len(queries):
            distances = np.stack([part.min(0) for part in np.split(distances, boundaries)])
        if len(descriptors) > len(counts):
            distances = np.minimum.reduceat(distances, compute_offsets(counts), axis=1)
        return distances

    return compute_distances
