"""The `texture` distance: the mean cosine distance between pyramid levels, at the best scale shift.

A shift of k pairs level a of the query with level a + k of the reference image. With d the cosine
distance of a pair, and w the smaller of its two weights,

    cost(k) = (sum(w d) + GAP_WEIGHT gap) / (sum(w) + GAP_WEIGHT gap) * (1 + SCALE_PENALTY |k|)

where `gap` is the unpaired weight of the shorter pyramid, and |k| is in octaves. The distance is
the minimum cost. A crop thus pays nothing for levels that only the whole image has, while a single
matching level at the ends of two deep pyramids is not enough. Two foreground objects are compared
by their normalized descriptors instead, if that distance is smaller.

Each d is exact, and the rest is computed element-wise in a fixed order, so a distance does not
depend on the block, the batch or the BLAS.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.metrics import make_cosine_distance
from rotex_cli.features.texture.encoding import (
    VECTOR_COLUMNS,
    ForegroundGroup,
    PyramidGroup,
    decode_foregrounds,
    decode_pyramids,
    has_only_base_levels,
)

GAP_WEIGHT = 0.02  # an unpaired level counts as a pair at distance 1, with this relative weight
SCALE_PENALTY = 0.15  # the relative increase of the distance per octave of scale shift
NO_OVERLAP_DISTANCE = 1.0  # of two images that have no level in common at a given scale


def _compute_shift_costs(
    queries: PyramidGroup,
    references: PyramidGroup,
    level_distances: NDArray[np.float32],
    steps_per_octave: int,
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the (shifts, queries, images) costs, and the log2 scale of each.

    `level_distances` holds the distances between `queries.vectors` and `references.vectors`.
    """
    query_depth, query_count = queries.weights.shape
    depth, image_count = references.weights.shape
    distances = level_distances.reshape(query_depth, query_count, depth, image_count).swapaxes(1, 2)
    shift_count = query_depth + depth - 1
    costs, weight_sums = np.zeros((2, shift_count, query_count, image_count), np.float32)
    for level in range(query_depth):
        shifts = slice(query_depth - 1 - level, shift_count - level)
        weights = np.minimum(queries.weights[level, :, None], references.weights[:, None])
        weight_sums[shifts] += weights
        weights *= distances[level]
        costs[shifts] += weights
    gap = np.minimum(queries.weights.sum(0)[:, None], references.weights.sum(0)) - weight_sums
    gap *= GAP_WEIGHT
    costs += gap
    weight_sums += gap
    costs /= weight_sums
    steps = np.arange(query_depth - 1, -depth, -1, dtype=np.float32)[:, None, None]
    steps = steps + (queries.finest_levels[:, None] - references.finest_levels)
    octaves = steps / steps_per_octave
    costs *= 1 + SCALE_PENALTY * np.abs(octaves)
    return costs, octaves


def _compare_foregrounds(
    queries: ForegroundGroup, references: ForegroundGroup
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the (queries, images) distances, and the log2 scale of each pair."""
    distances = make_cosine_distance(queries.vectors)(references.vectors)
    return distances, queries.octaves[:, None] - references.octaves


class ScaleAligner:
    """Decodes a set of queries once, then computes their distances to blocks of images."""

    def __init__(self, queries: Sequence[NDArray[np.int8]], steps_per_octave: int) -> None:
        descriptors, counts = np.concatenate(queries), np.array([len(query) for query in queries])
        self._query_count, self._steps_per_octave = len(queries), steps_per_octave
        self._groups = [
            (group, make_cosine_distance(group.vectors))
            for group in decode_pyramids(descriptors, counts)
        ]
        self._foregrounds = decode_foregrounds(descriptors, counts)
        self._has_only_base_levels = has_only_base_levels(descriptors, counts)

    def compute_distances(
        self, descriptors: NDArray[np.int8], counts: NDArray, scales: NDArray | None = None
    ) -> NDArray[np.float32]:
        """Return (queries, images) distances.

        Args:
            descriptors: The concatenated descriptors of the images.
            counts: The number of descriptors of each image.
            scales: (queries, images) known magnifications of the query. Each pair is then compared
                only at the shift nearest to its scale.
        """
        is_free = scales is None
        if self._has_only_base_levels and is_free and has_only_base_levels(descriptors, counts):
            ((_, measure_distances),) = self._groups
            return measure_distances(descriptors[:, VECTOR_COLUMNS])

        def exclude_other_scales(costs: NDArray, octaves: NDArray, pairs: tuple) -> None:
            if scales is not None:
                errors = np.abs(octaves - np.log2(scales[pairs]))
                costs[~(errors <= 0.5 / self._steps_per_octave)] = np.inf

        distances = np.empty((self._query_count, len(counts)), np.float32)
        for references in decode_pyramids(descriptors, counts):
            for queries, measure_distances in self._groups:
                pairs = np.ix_(queries.image_indices, references.image_indices)
                costs, octaves = _compute_shift_costs(
                    queries,
                    references,
                    measure_distances(references.vectors),
                    self._steps_per_octave,
                )
                exclude_other_scales(costs, octaves, pairs)
                distances[pairs] = costs.min(0)
        if len(self._foregrounds.image_indices):
            foregrounds = decode_foregrounds(descriptors, counts)
            pairs = np.ix_(self._foregrounds.image_indices, foregrounds.image_indices)
            costs, octaves = _compare_foregrounds(self._foregrounds, foregrounds)
            exclude_other_scales(costs, octaves, pairs)
            distances[pairs] = np.minimum(distances[pairs], costs)
        return distances if is_free else np.nan_to_num(distances, posinf=NO_OVERLAP_DISTANCE)


def _interpolate_minima(costs: NDArray[np.float32], best: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return the vertex of the parabola through each column's minimum and its two neighbors.

    The result is in rows before `best`. It is 0 at either end of a column, and for a cost of 0.
    """
    rows = (best + np.arange(-1, 2)[:, None]).clip(0, len(costs) - 1)
    before, minimum, after = np.take_along_axis(costs, rows, axis=0)
    is_interior = (best > 0) & (best < len(costs) - 1) & (minimum > 0)
    before, after = before - minimum, after - minimum
    offsets = np.zeros(len(best))
    return np.divide(after - before, 2 * (after + before), offsets, where=is_interior, dtype=float)


def estimate_scales(
    query: NDArray[np.int8], descriptors: NDArray[np.int8], counts: NDArray, steps_per_octave: int
) -> NDArray[np.float64]:
    """Return the query's magnification relative to each image, interpolated between shifts."""
    query_counts = np.array([len(query)])
    (queries,) = decode_pyramids(query, query_counts)
    measure_distances = make_cosine_distance(queries.vectors)
    min_costs, log_scales = np.empty((2, len(counts)))
    for references in decode_pyramids(descriptors, counts):
        level_distances = measure_distances(references.vectors)
        costs, octaves = _compute_shift_costs(
            queries, references, level_distances, steps_per_octave
        )
        costs, octaves = costs[:, 0], octaves[:, 0]
        best = costs.argmin(0)
        offsets = _interpolate_minima(costs, best) / steps_per_octave
        min_costs[references.image_indices] = costs.min(0)
        log_scales[references.image_indices] = octaves[best, np.arange(len(best))] + offsets
    query_foreground = decode_foregrounds(query, query_counts)
    if len(query_foreground.image_indices):
        foregrounds = decode_foregrounds(descriptors, counts)
        (costs,), (octaves,) = _compare_foregrounds(query_foreground, foregrounds)
        is_closer = costs < min_costs[foregrounds.image_indices]
        log_scales[foregrounds.image_indices[is_closer]] = octaves[is_closer]
    return 2**log_scales
