"""Ranking candidate images by the weak geometric consistency of their matching tiles.

An unrelated image has a few similar tiles at random positions. In a true match, the tiles agree on
one scale and one rotation (Jegou, Douze and Schmid, 2008).
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import rank_within_groups
from rotex_cli.features.tiles.method import GLOBAL_KIND
from rotex_cli.registration.initial_estimates import TileMatch
from rotex_cli.registration.transform import Points, Transform
from rotex_cli.retrieval.inverted_file import Indices, Neighbors

MAX_SCALE_RATIO = 1.45  # between two consistent matches
# The tolerance on the distance between two matches: fractions of a tile, and of that distance.
TILE_TOLERANCE, DISTANCE_TOLERANCE = 0.15, 0.2
MIN_SEPARATION = 0.25  # tile widths; closer matches do not define a direction
COINCIDENT_WEIGHT = 0.3  # of such matches, which cover mostly the same pixels


class Candidate(NamedTuple):
    image_id: int
    score: float
    tile_matches: list[TileMatch]  # in descending order of support
    supports: list[float]


def _get_centers(tiles: NDArray) -> Points:
    return tiles["x"] + 1j * tiles["y"]


def _compute_support(
    query_tiles: NDArray, neighbors: Neighbors, weights: NDArray, pair_ids: NDArray
) -> NDArray[np.float64]:
    """Return each match's weight w plus the votes of the other matches of its image pair:

        support[i] = w[i] + |sum over j of w[j] exp(i angle[i, j])|

    The sum is over the matches of consistent scale and distance. The angle rotates the line between
    the two query tiles onto that between their neighbors: true matches share it, and random ones
    cancel. The larger of the plain and mirrored sums is used. `pair_ids` must be sorted.
    """
    query_centers, centers = _get_centers(query_tiles), _get_centers(neighbors)
    scales = neighbors["size"] / query_tiles["size"]
    votes, coincident_votes = np.zeros((2, len(weights)), complex), np.zeros(len(weights))
    i = np.arange(len(weights))
    for offset in itertools.count(1):
        i = i[i + offset < len(weights)]
        i = i[pair_ids[i] == pair_ids[i + offset]]
        if not len(i):
            break
        j = i + offset
        expected = (query_centers[j] - query_centers[i]) * np.sqrt(scales[i] * scales[j])
        actual = centers[j] - centers[i]
        size, distance = np.maximum(neighbors["size"][i], neighbors["size"][j]), np.abs(actual)
        tolerance = TILE_TOLERANCE * size + DISTANCE_TOLERANCE * distance
        is_consistent = np.abs(np.abs(expected) - distance) < tolerance
        is_consistent &= np.abs(np.log(scales[i] / scales[j])) < np.log(MAX_SCALE_RATIO)
        is_separate = distance > MIN_SEPARATION * size
        rotations = np.sign([actual * expected.conj(), actual * expected])
        rotations *= is_consistent & is_separate
        for receiver, voter in (i, j), (j, i):
            votes[:, receiver] += rotations * weights[voter]
            coincident_votes[receiver] += (is_consistent & ~is_separate) * weights[voter]
    return weights + np.abs(votes).max(0) + COINCIDENT_WEIGHT * coincident_votes


def _suppress_non_maxima(
    tile_ids: NDArray, query_tiles: NDArray, weights: NDArray, max_repeats: int
) -> Indices:
    """Return the matches that vote, by descending weight.

    Of the overlapping query tiles that retrieved one stored tile, only the best is kept.
    """
    remaining, kept = np.lexsort((-weights, tile_ids)), [np.zeros(0, int)]
    centers = _get_centers(query_tiles)
    while len(remaining) and len(kept) <= max_repeats:
        best = remaining[np.searchsorted(tile_ids[remaining], tile_ids[remaining])]
        kept.append(remaining[remaining == best])
        remaining = remaining[
            np.abs(centers[remaining] - centers[best]) > query_tiles["size"][best]
        ]
    order = np.sort(np.concatenate(kept))
    return order[np.argsort(-weights[order], kind="stable")]


def _to_tile_transforms(tiles: NDArray) -> list[Transform]:
    rows = tiles[["x", "y", "size"]].tolist()
    return [Transform.from_affine(size, 0, complex(x, y)) for x, y, size in rows]


class Shortlists:
    """The candidate images of several query images.

    Args:
        neighbors: The results of an `InvertedFile` search, (N,).
        weights: The vote of each neighbor, (N,).
        query_tiles: The tile that retrieved each neighbor, (N,).
        query_ids: The query image of each neighbor, (N,).
        max_votes: Neighbors that count per image pair, by descending weight.
        max_repeats: Separate positions in a query at which one stored tile may count.
    """

    def __init__(
        self,
        neighbors: Neighbors,
        weights: NDArray,
        query_tiles: NDArray,
        query_ids: NDArray,
        max_votes: int,
        max_repeats: int = 1,
    ) -> None:
        query_ids = query_ids.astype(np.int64)
        tile_ids, pair_ids = (
            query_ids << 36 | neighbors["row"],
            query_ids << 32 | neighbors["image_id"],
        )
        order = _suppress_non_maxima(tile_ids, query_tiles, weights, max_repeats)
        order = order[np.argsort(pair_ids[order], kind="stable")]
        order = order[rank_within_groups(pair_ids[order]) < max_votes]
        supports = _compute_support(
            query_tiles[order], neighbors[order], weights[order], pair_ids[order]
        )
        by_support = np.lexsort((-supports, pair_ids[order]))
        order, self._supports = order[by_support], supports[by_support]
        self._neighbors, self._query_tiles = neighbors[order], query_tiles[order]
        starts = np.flatnonzero(rank_within_groups(pair_ids[order]) == 0)
        self._offsets = np.append(starts, len(order))  # of each image pair's matches
        self._scores, self._query_ids = self._supports[starts], query_ids[order][starts]

    def choose_min_score(self, weak: float, strong: float, max_weak_count: int) -> float:
        """Return the threshold that admits all `strong` pairs and `max_weak_count` `weak` ones."""
        weak_scores = np.sort(self._scores[(self._scores >= weak) & (self._scores < strong)])
        return weak_scores[-max_weak_count] if len(weak_scores) > max_weak_count else weak

    def select_candidates(
        self, count: int, max_tile_matches: int | None = None, min_score: float = 0
    ) -> dict[int, list[Candidate]]:
        """Return each query's best `count` candidates with at least `min_score`, by query ID."""
        order = np.lexsort((-self._scores, self._query_ids))
        is_top = rank_within_groups(self._query_ids[order]) < count
        order = order[is_top & (self._scores[order] >= min_score)]
        return {
            int(query_id): [self._build_candidate(index, max_tile_matches) for index in indices]
            for query_id, indices in itertools.groupby(order.tolist(), self._query_ids.__getitem__)
        }

    def _build_candidate(self, pair_index: int, max_tile_matches: int | None) -> Candidate:
        rows = slice(*self._offsets[pair_index : pair_index + 2])
        neighbors, query_tiles = self._neighbors[rows], self._query_tiles[rows]
        is_local = (neighbors["kind"] != GLOBAL_KIND) & (query_tiles["kind"] != GLOBAL_KIND)
        selected = np.flatnonzero(is_local)[:max_tile_matches]
        transforms = (_to_tile_transforms(tiles[selected]) for tiles in (query_tiles, neighbors))
        return Candidate(
            int(neighbors["image_id"][0]),
            float(self._scores[pair_index]),
            list(map(TileMatch, *transforms, strict=True)),
            self._supports[rows][selected].tolist(),
        )
