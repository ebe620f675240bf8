"""Retrieval metrics of one query, and classification accuracy."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

NEAREST_COUNT = 3  # results that are kept per query for the report


class RetrievalMetrics(NamedTuple):
    """Precisions are in [0, 1], or NaN if no other image has the query's label."""

    image_id: int
    rank: float  # of the query's original; tied images share their mean rank
    precision: float
    precision_with_self: float
    r_precision: float
    nearest_ids: tuple[int, ...]  # excluding the original


def find_smallest(distances: NDArray[Any], count: int) -> NDArray[Any]:
    """Return the indices of the `count` smallest finite `distances`, in stable ascending order."""
    count = min(count, len(distances))
    indices = np.flatnonzero(distances <= np.partition(distances, count - 1)[count - 1])
    indices = indices[np.argsort(distances[indices], kind="stable")[:count]]
    return indices[np.isfinite(distances[indices])]


def compute_retrieval_metrics(
    distances: NDArray[Any],
    image_id: int,
    labels: NDArray[Any],
    relevant_count: int,
    n: int,
    image_count: int = 0,
) -> RetrievalMetrics:
    """Score the (images,) `distances` from a query that was derived from `image_id`.

    `relevant_count` other images have its label, and `n` is the rank for precision. `image_count`
    is the collection's size, if a filter has set the other images' distances to infinity.
    """
    own_distance, image_count = distances[image_id], image_count or len(distances)
    closer_count = int(np.count_nonzero(distances < own_distance))
    tie_count = min(int(np.count_nonzero(distances == own_distance)), image_count - closer_count)
    rank = closer_count + (tie_count + 1) / 2
    ranking = find_smallest(distances, max(n, relevant_count) + 1)
    others = ranking[ranking != image_id]
    nearest_ids = tuple(others[:NEAREST_COUNT].tolist())
    if relevant_count < 1:
        return RetrievalMetrics(image_id, rank, np.nan, np.nan, np.nan, nearest_ids)

    def compute_precision(results: NDArray[Any], count: int) -> float:
        return np.count_nonzero(labels[results[:count]] == labels[image_id]) / count

    return RetrievalMetrics(
        image_id,
        rank,
        compute_precision(others, min(n, image_count - 1)),
        compute_precision(ranking, min(n, image_count)),
        compute_precision(others, relevant_count),
        nearest_ids,
    )


def compute_mean_percent(fractions: Sequence[float]) -> float | None:
    """Return the mean of the `fractions` that are not NaN as a percentage, or None if all are."""
    defined = [fraction for fraction in fractions if not math.isnan(fraction)]
    return round(100 * float(np.mean(defined)), 2) if defined else None


def compute_accuracies(
    confusion: Counter[tuple[int, int]],
) -> tuple[float | None, dict[int, float]]:
    """Return the overall and per-class accuracy in percent, from (true, predicted) counts."""
    totals = Counter[int]()
    for (true_label, _), count in confusion.items():
        totals[true_label] += count
    correct = {label: confusion[label, label] for label in sorted(totals)}
    overall = round(100 * sum(correct.values()) / totals.total(), 2) if totals else None
    return overall, {label: round(100 * n / totals[label], 2) for label, n in correct.items()}
