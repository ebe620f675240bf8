"""Aggregation of one method's per-query metrics under one perturbation."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from rotex_cli.database.snapshot import Snapshot
from rotex_cli.evaluation import metrics
from rotex_cli.evaluation.perturbations import Perturbation
from rotex_cli.evaluation.results import Example, Miss, Score, Trial

MAX_MISSES = 6  # per trial


@dataclass
class TrialAccumulator:
    snapshot: Snapshot
    method: str
    perturbation: Perturbation
    retrievals: list[metrics.RetrievalMetrics] = field(default_factory=list)
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)

    def build_trial(self, image_count: int) -> Trial:
        """Return the summary, for a collection of `image_count` images."""
        score = self._compute_score(image_count)
        return Trial(score, self.perturbation, self.confusion, self._select_misses())

    def _compute_score(self, image_count: int) -> Score:
        accuracy, by_class = metrics.compute_accuracies(self.confusion)
        names, retrievals = self.snapshot.manifest.labels, self.retrievals
        mean_rank = float(np.mean([query.rank for query in retrievals])) if retrievals else None
        return Score(
            self.method,
            str(self.perturbation),
            accuracy,
            {names[label]: percent for label, percent in by_class.items()} or None,
            metrics.compute_mean_percent([query.precision for query in retrievals]),
            metrics.compute_mean_percent([query.precision_with_self for query in retrievals]),
            metrics.compute_mean_percent([query.r_precision for query in retrievals]),
            mean_rank and round(mean_rank, 3),
            mean_rank and round(100 * mean_rank / image_count, 4),
        )

    def _select_misses(self) -> list[Miss]:
        """Return the queries with the lowest R-precision, or without labels the highest rank."""
        is_unlabeled = not self.snapshot.manifest.labels
        failures = [
            query
            for query in self.retrievals
            if query.r_precision < 1 or (query.rank > 1 and is_unlabeled)
        ]
        failures.sort(key=lambda query: (np.nan_to_num(query.r_precision, nan=1), -query.rank))
        return [
            Miss(
                self._make_example(query.image_id),
                query.rank,
                metrics.compute_mean_percent([query.r_precision]),
                list(map(self._make_example, query.nearest_ids)),
            )
            for query in failures[:MAX_MISSES]
        ]

    def _make_example(self, image_id: int) -> Example:
        item = self.snapshot.get_item(image_id)
        return Example(str(item.source), item.page, self.snapshot.get_label(image_id), image_id)
