"""The distance under a combination of methods, such as `texture+color`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.features.base import Descriptors
from rotex_cli.features.metrics import UNBOUNDED_METRICS
from rotex_cli.features.protocols import Auxiliary, MultiScale
from rotex_cli.retrieval.gallery import Gallery

type Query = Mapping[str, Descriptors]  # encoded descriptors by method name
type ScaleFunction = Callable[[slice], NDArray[Any]]  # block -> (queries, images) scales
# (block, (queries, images) distances, (queries,) cutoffs) -> None; modifies the distances.
type _Adjustment = Callable[[slice, NDArray[Any], NDArray[Any] | float], None]

NORMALIZATION_SAMPLE_SIZE = 64


def concatenate_descriptors(per_image: Sequence[Descriptors]) -> tuple[Descriptors, NDArray[Any]]:
    """Return the concatenated descriptors and the (images,) row counts."""
    return np.concatenate(per_image), np.array([len(rows) for rows in per_image])


def estimate_distance_unit(gallery: Gallery, metric: str) -> float:
    """Return the divisor that puts unrelated images about 1 apart under `metric`.

    For an unbounded metric it is the mean pairwise distance in a sample of `gallery`.
    """
    if metric not in UNBOUNDED_METRICS:
        return 1.0
    image_ids = np.flatnonzero(gallery.counts)
    image_ids = image_ids[sample_evenly(len(image_ids), NORMALIZATION_SAMPLE_SIZE)]
    if len(image_ids) < 2:
        return 1.0
    sample = [gallery.get_descriptors(image_id) for image_id in image_ids]
    distance_function = gallery.method.make_distance_function(sample, gallery.model, metric)
    distances = distance_function(*concatenate_descriptors(sample))
    return float(distances.sum()) / (len(sample) * (len(sample) - 1)) or 1.0


def _make_term(
    gallery: Gallery, metric: str, queries: Sequence[Descriptors], scales: ScaleFunction | None
) -> Callable[[slice], NDArray[Any]]:
    """Return a function from a block to one method's (queries, images) distances."""
    method, query_count = gallery.method, len(queries)
    if scales and isinstance(method, MultiScale):
        fixed = method.make_fixed_scale_distance_function(queries, metric)
        return lambda block: gallery.compute_block_distances(
            fixed, block, query_count, scales(block)
        )
    free = method.make_distance_function(queries, gallery.model, metric)
    return lambda block: gallery.compute_block_distances(free, block, query_count)


def _make_adjustment(
    gallery: Gallery, method: Auxiliary, queries: Sequence[Descriptors], primary_weight: float
) -> _Adjustment:
    """Return a function that applies `method` to the queries that can still beat their cutoff."""
    is_applicable = method.compute_presence(*concatenate_descriptors(queries)) > 0

    def adjust_distances(
        block: slice, distances: NDArray[Any], cutoffs: NDArray[Any] | float
    ) -> None:
        if not is_applicable.any():
            return
        can_improve = method.compute_lower_bound(distances.min(1)) < cutoffs
        if len(active := np.flatnonzero(is_applicable & can_improve)):
            fuse = method.make_fusion_function([queries[i] for i in active], primary_weight)
            distances[active] = gallery.compute_block_distances(
                fuse, block, len(active), distances[active]
            )

    return adjust_distances


class FusedDistance:
    """The distances from a batch of queries to blocks of images.

    The result is the weighted mean of the primary methods' distances, each divided by its unit,
    and then adjusted by each `Auxiliary` method. A single method is always primary.
    """

    def __init__(
        self,
        galleries: Sequence[Gallery],
        metrics: Sequence[str],
        units: Sequence[float],
        queries: Sequence[Query],
        scales: ScaleFunction | None = None,
    ) -> None:
        primary = [g for g in galleries if not isinstance(g.method, Auxiliary)] or galleries
        total_weight = sum(gallery.method.weight for gallery in primary)
        self._terms = []
        self._adjustments = []
        for gallery, metric, unit in zip(galleries, metrics, units, strict=True):
            method = gallery.method
            descriptors = [query[method.name] for query in queries]
            if gallery in primary:
                weight = np.float32(method.weight / unit / total_weight)
                self._terms.append((weight, _make_term(gallery, metric, descriptors, scales)))
            elif isinstance(method, Auxiliary):
                adjustment = _make_adjustment(gallery, method, descriptors, total_weight)
                self._adjustments.append(adjustment)

    def __call__(self, block: slice, cutoffs: NDArray[Any] | float = np.inf) -> NDArray[Any]:
        """Return the (queries, images) distances to `block`.

        A row that cannot fall below its entry of the (queries,) `cutoffs` is not adjusted.
        """
        terms = (
            term(block) if weight == 1 else term(block) * weight for weight, term in self._terms
        )
        distances = functools.reduce(np.add, terms)
        for adjust_distances in self._adjustments:
            adjust_distances(block, distances, cutoffs)
        return distances
