"""Re-ranking by diffusion over the k-nearest-neighbor graph.

The diffusion is that of Zhou et al., "Ranking on Data Manifolds" (2003), truncated to the query's
nearest images as in Iscen et al., "Efficient Diffusion on Region Manifolds" (2017).
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.base import Model
from rotex_cli.retrieval import knn_graph
from rotex_cli.retrieval.gallery import find_common_images
from rotex_cli.retrieval.ranking import Ranker

if TYPE_CHECKING:
    from scipy.sparse import csr_array

type Ranking = tuple[NDArray[Any], NDArray[Any]]  # image IDs and their distances

DEGREE = 10  # neighbors per image
LAST_NEIGHBOR_WEIGHT = 0.3  # relative to the first neighbor
DISTANCE_OFFSET = 0.05  # regularizes ratios of small distances
ONE_WAY_WEIGHT = 0.05  # of an edge that is not reciprocal
DIFFUSION_SIZE = 1000  # the query's nearest images, over which the diffusion runs
ALPHA = 0.95  # the probability that the random walk continues
SCORE_EXPONENT = 4  # the weight of the diffusion score against the original distance
MIN_SCORE = 1e-6  # relative to the highest score
LOCAL_GRAPH_SIZE = 2048  # the query's nearest images, among which a large index finds edges


def _compute_edge_weights(distances: NDArray[Any]) -> NDArray[Any]:
    """Return weights that decrease with rank and distance, for (..., k) ascending `distances`."""
    rank_weights = np.linspace(1, LAST_NEIGHBOR_WEIGHT, distances.shape[-1])
    nearest = np.nan_to_num(distances[..., :1], posinf=0)
    return rank_weights * (nearest + DISTANCE_OFFSET) / (distances + DISTANCE_OFFSET)


def normalize_affinity(affinity: csr_array) -> tuple[csr_array, NDArray[Any]]:
    """Return S = D^-1/2 W D^-1/2 and the diagonal of D^-1/2, for the affinity W with degrees D."""
    scale = affinity.sum(1).clip(ONE_WAY_WEIGHT) ** -0.5
    return (affinity * scale * scale[:, None]).tocsr(), scale


class NeighborGraph:
    """The k-NN graph of `ranker`: the `graph` stage's `model`, or else computed on demand."""

    def __init__(self, ranker: Ranker, model: Model | None = None) -> None:
        self._ranker = ranker
        shape = len(ranker.galleries[0]), DEGREE
        self._is_known = np.full(shape[0], model is not None)
        self._neighbor_ids = model["found"] if model else np.zeros(shape, np.int32)
        self._distances = model["distances"] if model else np.zeros(shape, np.float32)
        self._image_count = len(find_common_images(ranker.galleries))
        # Among a few dozen images, most of `DEGREE` neighbors would be of other classes.
        self._degree = min(DEGREE, round(self._image_count**0.5))
        self._is_small_or_stored = (
            model is not None or self._image_count**2 <= knn_graph.MAX_EXACT_PAIRS
        )

    @property
    def shortlist_size(self) -> int:
        """The length of the rankings that `rerank_batch` needs."""
        return DIFFUSION_SIZE if self._is_small_or_stored else LOCAL_GRAPH_SIZE

    def _compute_missing_edges(self, image_ids: NDArray[Any]) -> None:
        missing_ids = image_ids[~self._is_known[image_ids]]
        for batch, neighbor_ids, distances in knn_graph.find_neighbors(
            self._ranker, missing_ids, DEGREE
        ):
            self._neighbor_ids[batch], self._distances[batch] = neighbor_ids, distances
            self._is_known[batch] = True

    def build_affinity_matrix(self, image_ids: NDArray[Any]) -> csr_array:
        """Return the symmetric affinity among ascending `image_ids`:

            W = sqrt(A * A') + ONE_WAY_WEIGHT * (A + A')

        where each row of A holds one image's edge weights.
        """
        from scipy.sparse import csr_array

        self._compute_missing_edges(image_ids)
        neighbor_ids = self._neighbor_ids[image_ids, : self._degree]
        weights = _compute_edge_weights(self._distances[image_ids, : self._degree])
        columns = np.searchsorted(image_ids, neighbor_ids) % len(image_ids)
        is_inside = image_ids[columns] == neighbor_ids
        entries = weights[is_inside], (np.nonzero(is_inside)[0], columns[is_inside])
        directed = csr_array(entries, shape=(len(image_ids),) * 2)
        return (directed * directed.T).sqrt() + ONE_WAY_WEIGHT * (directed + directed.T)

    def rerank_by_diffusion(self, image_ids: NDArray[Any], distances: NDArray[Any]) -> NDArray[Any]:
        """Return new distances for a ranking. Only the first `DIFFUSION_SIZE` IDs are read.

        The query's edge weights y are diffused twice, g = D^-1/2 (I - ALPHA S)^-2 y. With the score
        r = g / max(g), a distance d becomes log(1 + d / r^SCORE_EXPONENT). That is about d for the
        highest score, and preserves the order of the images that the diffusion does not reach.
        """
        from scipy.sparse import eye_array
        from scipy.sparse.linalg import cg

        scores, order = np.zeros(len(distances)), image_ids[:DIFFUSION_SIZE].argsort()
        if len(distances):
            scores[: self._degree] = _compute_edge_weights(distances[: self._degree])
            transition, scale = normalize_affinity(self.build_affinity_matrix(image_ids[order]))
            system, solution = eye_array(len(order)) - ALPHA * transition, scores[order]
            for _ in range(2):
                solution, _ = cg(system, solution, rtol=MIN_SCORE / 100)
            scores[order] = solution * scale / (solution * scale).max()
        return np.log1p(distances / scores.clip(MIN_SCORE) ** SCORE_EXPONENT)

    def _rerank_locally(self, image_ids: NDArray[Any], distances: NDArray[Any]) -> NDArray[Any]:
        """Re-rank on a graph of the query's shortlist, whose cost is independent of the index."""
        shortlist = np.sort(image_ids[: self.shortlist_size])
        graph = NeighborGraph(self._ranker.load_subset(shortlist))
        local_ids = np.searchsorted(shortlist, image_ids[:DIFFUSION_SIZE])
        return graph.rerank_by_diffusion(local_ids, distances)

    def rerank_batch(self, rankings: Sequence[Ranking]) -> list[Ranking]:
        """Replace the distances of rankings that have `shortlist_size` images, or all images.

        A large index uses a local graph per query, unless the queries overlap enough to make one
        search of the whole index cheaper.
        """
        needed_ids = np.unique(np.concatenate([ids[:DIFFUSION_SIZE] for ids, _ in rankings]))
        missing_count = np.count_nonzero(~self._is_known[needed_ids])
        global_cost = knn_graph.count_compared_pairs(missing_count, self._image_count)
        local_cost = len(rankings) * DIFFUSION_SIZE * LOCAL_GRAPH_SIZE
        if self._is_small_or_stored or global_cost < local_cost:
            self._compute_missing_edges(needed_ids)
            rerank = self.rerank_by_diffusion
        else:
            rerank = self._rerank_locally
        return [(image_ids, rerank(image_ids, distances)) for image_ids, distances in rankings]
