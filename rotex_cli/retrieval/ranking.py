"""Exact top-k search in bounded memory, one block of images at a time."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import rank_within_groups
from rotex_cli.parallel.threads import open_thread_map
from rotex_cli.retrieval.fusion import FusedDistance, Query, ScaleFunction, estimate_distance_unit
from rotex_cli.retrieval.gallery import Gallery

type SparseEntries = tuple[NDArray[Any], NDArray[Any], NDArray[Any]]  # rows, columns, values

BLOCK_ROWS = 4096
MIN_BLOCK_ROWS = 512
BLOCK_PAIRS = 2**20  # query rows times stored rows, so that a block's distances stay in cache
MIN_BLOCKS_PER_THREAD = 16


class Ranker:
    """Searches `galleries`, one per method, by their `FusedDistance`.

    `metric` applies to every method; None selects each method's default.
    """

    def __init__(
        self, galleries: Sequence[Gallery], metric: str | None = None, threads: int = 1
    ) -> None:
        self.galleries, self.threads = galleries, threads
        self.metrics = [gallery.method.resolve_metric(metric) for gallery in galleries]
        self._units = [
            estimate_distance_unit(gallery, name) if len(galleries) > 1 else 1.0
            for gallery, name in zip(galleries, self.metrics, strict=True)
        ]

    def _with_galleries(self, galleries: Iterable[Gallery]) -> Ranker:
        """Return a copy that keeps the distance units, and therefore the distances."""
        ranker = copy.copy(self)
        ranker.galleries = list(galleries)
        return ranker

    def apply_mask(self, mask: NDArray[np.bool_]) -> Ranker:
        """Return a ranker of the images in `mask`, with the same IDs."""
        return self._with_galleries(gallery.apply_mask(mask) for gallery in self.galleries)

    def load_subset(self, image_ids: NDArray[Any]) -> Ranker:
        """Return an in-memory ranker of `image_ids`, renumbered from 0."""
        return self._with_galleries(gallery.load_subset(image_ids) for gallery in self.galleries)

    def load_into_memory(self) -> Ranker:
        """Return an equivalent ranker for repeated searches."""
        return self._with_galleries(gallery.load_into_memory() for gallery in self.galleries)

    def read_queries(self, image_ids: NDArray[Any]) -> list[Query]:
        """Return the stored descriptors of `image_ids` as queries."""
        subsets = [gallery.load_subset(image_ids) for gallery in self.galleries]
        return [
            {subset.method.name: subset.get_descriptors(index) for subset in subsets}
            for index in range(len(image_ids))
        ]

    @property
    def _is_empty(self) -> bool:
        return not all(gallery.offsets[-1] for gallery in self.galleries)

    def _split_into_blocks(self, queries: Sequence[Query]) -> list[slice]:
        largest = max(self.galleries, key=lambda gallery: gallery.offsets[-1])
        query_row_count = sum(len(query[largest.method.name]) for query in queries)
        max_rows = max(MIN_BLOCK_ROWS, BLOCK_PAIRS // query_row_count)
        return largest.split_into_blocks(min(BLOCK_ROWS, max_rows))

    def iter_distances(self, queries: Sequence[Query]) -> Iterator[tuple[slice, NDArray[Any]]]:
        """Yield each block of image IDs with its (queries, images) distances."""
        if queries and not self._is_empty:
            distance = FusedDistance(self.galleries, self.metrics, self._units, queries)
            for block in self._split_into_blocks(queries):
                yield block, distance(block)

    def compute_distances(self, queries: Sequence[Query]) -> NDArray[np.float32]:
        """Return the full (queries, images) matrix; infinite for an image with no descriptors."""
        distances = np.full((len(queries), len(self.galleries[0])), np.inf, np.float32)
        for block, block_distances in self.iter_distances(queries):
            distances[:, block] = block_distances
        return distances

    def compute_pairwise_distances(self, image_ids: NDArray[Any]) -> NDArray[np.float32]:
        """Return the (images, images) distances among `image_ids`."""
        subset = self.load_subset(image_ids)
        return subset.compute_distances(subset.read_queries(np.arange(len(image_ids))))

    def search_top_k(
        self,
        queries: Sequence[Query],
        count: int,
        excluded: Iterable[Iterable[int]] = (),
        combine: bool = False,
        scales: ScaleFunction | None = None,
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return (queries, count) image IDs and ascending distances, padded with -1 and infinity.

        Ties go to the lower ID. `excluded` lists the IDs that each query must not return. With
        `combine` there is one row, ranked by the mean distance from all queries. `scales` fixes
        the scale of each pair for `MultiScale` methods.
        """
        top_k = TopK(1 if combine else len(queries), count)
        if self._is_empty:
            return top_k.to_arrays()
        distance = FusedDistance(self.galleries, self.metrics, self._units, queries, scales)
        pairs = [(row, image_id) for row, ids in enumerate(excluded) for image_id in ids]
        excluded_rows, excluded_ids = np.array(pairs, int).reshape(-1, 2).T

        def scan_block(block: slice) -> SparseEntries:
            distances = distance(block, np.inf if combine else top_k.cutoffs)
            if pairs:
                in_block = (excluded_ids >= block.start) & (excluded_ids < block.stop)
                distances[excluded_rows[in_block], excluded_ids[in_block] - block.start] = np.inf
            if combine:
                distances = distances.mean(0, keepdims=True)
            return top_k.select_candidates(distances, block.start)

        blocks = self._split_into_blocks(queries)
        with open_thread_map(min(self.threads, len(blocks) // MIN_BLOCKS_PER_THREAD)) as thread_map:
            top_k.add_candidates(thread_map(scan_block, blocks))
        return top_k.to_arrays()


class TopK:
    """The `count` smallest entries of each row of a matrix that arrives in blocks of columns."""

    def __init__(self, row_count: int, count: int) -> None:
        self._count = count
        self.cutoffs = np.full(row_count, np.inf, np.float32)  # each row's `count`-th smallest
        self._entries = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32))]
        self._pending_count = 0

    def select_candidates(self, block: NDArray[Any], first_column: int) -> SparseEntries:
        """Return the entries of `block` that are below their row's cutoff. Thread-safe."""
        active = np.flatnonzero(block.min(1) < self.cutoffs)
        block = block[active]
        is_candidate = block < self.cutoffs[active, None]
        if np.count_nonzero(is_candidate) > self._count * len(active):
            last = self._count - 1
            is_candidate &= block <= np.partition(block, last, axis=1)[:, [last]]
        rows, columns = np.divmod(np.flatnonzero(is_candidate), block.shape[1])
        return active[rows], columns + first_column, block[rows, columns]

    def add_candidates(self, candidates: Iterable[SparseEntries]) -> None:
        """Accumulate results of `select_candidates`, in ascending order of column."""
        for entries in candidates:
            self._entries.append(entries)
            self._pending_count += len(entries[0])
            if 2 * self._pending_count >= self._count * len(self.cutoffs):
                self._merge_entries()

    def _merge_entries(self) -> SparseEntries:
        """Keep each row's smallest entries, sorted by row and value, and update the cutoffs."""
        rows, columns, values = map(np.concatenate, zip(*self._entries, strict=True))
        order = np.lexsort((values, rows))
        ranks = rank_within_groups(rows[order])
        last, kept = order[ranks == self._count - 1], order[ranks < self._count]
        self.cutoffs[rows[last]] = values[last]
        self._entries, self._pending_count = [(rows[kept], columns[kept], values[kept])], 0
        return self._entries[0]

    def to_arrays(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the (rows, count) columns and values, padded with -1 and infinity."""
        rows, columns, values = self._merge_entries()
        shape, indices = (len(self.cutoffs), self._count), (rows, rank_within_groups(rows))
        top_columns, top_values = np.full(shape, -1), np.full(shape, np.inf, np.float32)
        top_columns[indices], top_values[indices] = columns, values
        return top_columns, top_values
