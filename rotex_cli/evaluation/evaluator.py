"""Retrieval and classification of an evaluation's queries by one method or combination."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rotex_cli.classification.classifiers import create_classifier, uses_kernel_ridge
from rotex_cli.evaluation import metrics
from rotex_cli.evaluation.splits import Split
from rotex_cli.features import registry
from rotex_cli.features.base import Descriptors, QuantizedMethod
from rotex_cli.retrieval.diffusion import NeighborGraph
from rotex_cli.retrieval.fusion import Query
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.stages import registry as stages
from rotex_cli.storage.schema import NO_LABEL

type RawDescriptors = Mapping[int, Mapping[str, Descriptors]]  # unencoded, by image ID and method

MAX_DISTANCES_IN_MEMORY = 2**25


def _encode_descriptors(gallery: Gallery, by_method: Mapping[str, Descriptors]) -> Descriptors:
    method, descriptors = gallery.method, by_method[gallery.method.name]
    if isinstance(method, QuantizedMethod):
        return method.encode(descriptors, gallery.model)
    return descriptors


def _encode_queries(
    galleries: Sequence[Gallery], image_ids: Sequence[int], raw: RawDescriptors
) -> dict[int, Query]:
    """Return a query for each image that has descriptors under every gallery's method."""
    return {
        image_id: {g.method.name: _encode_descriptors(g, raw[image_id]) for g in galleries}
        for image_id in image_ids
        if all(gallery.method.name in raw[image_id] for gallery in galleries)
    }


def _read_stored_queries(ranker: Ranker, image_ids: Sequence[int]) -> dict[int, Query]:
    stored_ids = [i for i in image_ids if all(gallery.counts[i] for gallery in ranker.galleries)]
    return dict(zip(stored_ids, ranker.read_queries(np.array(stored_ids, int)), strict=True))


class Evaluator:
    """Searches the full `galleries`, and classifies with the `training_galleries`, if any."""

    def __init__(
        self,
        name: str,
        split: Split,
        galleries: Mapping[str, Gallery],
        training_galleries: Mapping[str, Gallery],
        expand: bool,
    ) -> None:
        method_names = registry.parse_method_names(name)
        self.name, self._split = name, split
        can_rank = bool(galleries[method_names[0]].method.metrics)
        self._ranker = Ranker([galleries[part] for part in method_names]) if can_rank else None
        self._graph = NeighborGraph(self._ranker) if expand and self._ranker else None
        self._classifier = None
        if training_galleries:
            by_name = {part: training_galleries[part] for part in method_names}
            inputs = list(by_name.values())
            required = [stages.create_stage("classifier")] if uses_kernel_ridge(inputs) else []
            model = stages.fit_stages(required, by_name, split.labels).get("classifier", {})
            self._classifier = create_classifier(inputs, split.labels, model)

    def evaluate_retrieval(
        self, image_ids: Sequence[int], raw: RawDescriptors | None, n: int, image_count: int
    ) -> Iterator[metrics.RetrievalMetrics]:
        """Yield each query's metrics at rank `n`. If `raw` is None, stored descriptors are used."""
        if not self._ranker:
            return
        labels = self._split.labels
        batch_size = max(1, MAX_DISTANCES_IN_MEMORY // len(labels))
        for batch in itertools.batched(image_ids, batch_size, strict=False):
            queries = (
                _encode_queries(self._ranker.galleries, batch, raw)
                if raw
                else _read_stored_queries(self._ranker, batch)
            )
            distances = self._ranker.compute_distances(list(queries.values()))
            if self._graph:
                for row in distances:
                    order = row.argsort(kind="stable")[: np.isfinite(row).sum()]
                    row[order] = self._graph.rerank_by_diffusion(order, row[order])
            rows = dict(zip(queries, distances, strict=True))
            unmatched = np.full(len(labels), np.inf)  # for a query that became textureless
            for image_id in batch:
                relevant_count = self._split.count_relevant(image_id)
                yield metrics.compute_retrieval_metrics(
                    rows.get(image_id, unmatched), image_id, labels, relevant_count, n, image_count
                )

    def evaluate_classification(
        self, image_ids: Sequence[int], raw: RawDescriptors
    ) -> Counter[tuple[int, int]]:
        """Return counts by (true, predicted) label for the `image_ids` in the test half."""
        if not self._classifier:
            return Counter()
        test_ids = [image_id for image_id in image_ids if self._split.is_test[image_id]]
        predicted = dict.fromkeys(test_ids, NO_LABEL)
        if queries := _encode_queries(self._classifier.galleries, test_ids, raw):
            predictions = self._classifier.classify(list(queries.values()), [()] * len(queries))
            predicted.update(zip(queries, (p.label for p in predictions), strict=True))
        return Counter((int(self._split.labels[i]), label) for i, label in predicted.items())
