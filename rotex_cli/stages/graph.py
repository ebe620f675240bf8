"""The stored k-nearest-neighbor graph, which `query --expand` otherwise computes on demand.

The model has (images, DEGREE) arrays: neighbor IDs under `found`, and `distances`.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features import registry
from rotex_cli.features.base import Model
from rotex_cli.retrieval.diffusion import DEGREE
from rotex_cli.retrieval.gallery import Gallery, find_common_images, split_into_batches
from rotex_cli.retrieval.knn_graph import BATCH_SIZE, find_neighbors
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.stages.base import PreviousFit, Stage

MAX_INCREMENTAL_IMAGES = 4096  # more new images than this rebuild the graph


def _insert_new_neighbors(
    model: Model, ranker: Ranker, new_ids: NDArray[Any], is_reused: NDArray[np.bool_]
) -> None:
    """Merge `new_ids` into the reused neighbor lists of `model`, in place."""
    neighbor_ids, distances = model["found"], model["distances"]
    for batch in split_into_batches(new_ids, BATCH_SIZE):
        # Distances are symmetric, so the new images can be the queries.
        for block, new_distances in ranker.iter_distances(ranker.read_queries(batch)):
            is_closer = new_distances.min(0) <= distances[block, -1]
            columns = np.flatnonzero(is_reused[block] & is_closer)
            image_ids = block.start + columns
            candidates = np.hstack([neighbor_ids[image_ids], np.tile(batch, (len(columns), 1))])
            candidate_distances = np.hstack([distances[image_ids], new_distances.T[columns]])
            nearest = np.lexsort((candidates, candidate_distances))[:, :DEGREE]
            neighbor_ids[image_ids] = np.take_along_axis(candidates, nearest, 1)
            distances[image_ids] = np.take_along_axis(candidate_distances, nearest, 1)


class GraphStage(Stage):
    name = "graph"
    optional = True

    def select_inputs(self, methods: Collection[str]) -> list[str]:
        return registry.select_learnable_methods(methods)

    def fit(self, galleries: Sequence[Gallery], labels: NDArray[Any]) -> Model:
        return self.refit(galleries, labels, PreviousFit({}, np.full(len(labels), -1)))

    def refit(
        self, galleries: Sequence[Gallery], labels: NDArray[Any], previous: PreviousFit
    ) -> Model:
        """Search only for new images and for those that have lost a neighbor."""
        ranker, image_ids = Ranker(galleries), find_common_images(galleries)
        neighbor_ids = np.full((len(labels), DEGREE), -1, np.int32)
        distances = np.full(neighbor_ids.shape, np.inf, np.float32)
        model = {"found": neighbor_ids, "distances": distances}
        is_reused = np.zeros(len(labels), bool)
        is_new = previous.previous_ids[image_ids] < 0
        kept_ids, new_ids = image_ids[~is_new], image_ids[is_new]
        if len(kept_ids) and len(new_ids) <= MAX_INCREMENTAL_IMAGES:
            old_ids = previous.previous_ids[kept_ids]
            id_map = np.full(len(previous.model["found"]) + 1, -1)  # the last entry maps -1
            id_map[old_ids] = kept_ids
            neighbor_ids[kept_ids] = id_map[previous.model["found"][old_ids]]
            distances[kept_ids] = previous.model["distances"][old_ids]
            is_reused[kept_ids] = (neighbor_ids[kept_ids] >= 0).all(1)
            _insert_new_neighbors(model, ranker, new_ids, is_reused)
        for batch in find_neighbors(ranker, image_ids[~is_reused[image_ids]], DEGREE):
            neighbor_ids[batch.image_ids] = batch.neighbor_ids
            distances[batch.image_ids] = batch.distances
        return model
