"""Approximate nearest-neighbor search over stored tiles, with an inverted file.

Each stored tile has the ID of its nearest visual word, and the tiles of one word form a posting
list (Sivic and Zisserman, 2003). A query is compared only with the lists of its `nprobe` nearest
words. The lists are built during the scan, one bounded shard at a time.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import rank_within_groups
from rotex_cli.features import metrics
from rotex_cli.features.tiles.method import DESCRIPTOR_DTYPE, assign_visual_words
from rotex_cli.parallel.threads import open_thread_map
from rotex_cli.retrieval.gallery import Gallery

BLOCK_ROWS = 2**15  # stored tiles per read
SHARD_ROWS = 2**19  # stored tiles in memory
BLOCK_PAIRS = 2**19  # distances per matrix product
MAX_EXACT_ROWS = 2**13  # a gallery up to this size is searched exhaustively
MIN_THREADED_PAIRS = 2**16  # distances per posting list, for threads to be faster
MAX_WORD_COUNT = 2**16
MAX_DISTANCE = 2  # of the cosine distance
GEOMETRY_FIELDS = ["x", "y", "size", "kind"]
# A search result: the index of a query vector, and one stored tile near it.
NEIGHBOR = np.dtype(
    [("query_index", "i4"), ("image_id", "i4"), ("row", "i8"), ("distance", "f4")]
    + [(name, DESCRIPTOR_DTYPE[name]) for name in GEOMETRY_FIELDS]
)

type Indices = NDArray[np.intp]
type Neighbors = NDArray[np.void]  # of dtype `NEIGHBOR`
# (query indices (Q,), distances (Q, N), image IDs (N,)) -> the rows and columns to keep.
type Selector = Callable[[Indices, NDArray, Indices], tuple[Indices, ...]]
type KeyFunction = Callable[[Neighbors], NDArray]


class InvertedFile:
    def __init__(self, gallery: Gallery, thread_count: int = 1) -> None:
        self._gallery, self._thread_count = gallery, thread_count
        self._is_exact = gallery.offsets[-1] <= MAX_EXACT_ROWS

    def search_top_k(self, vectors: NDArray, nprobe: int, k: int, max_distance: float) -> Neighbors:
        """Return the `k` nearest tiles within `max_distance` of each of `vectors`, (Q, D).

        The result is sorted by query, then by distance.
        """

        def select_nearest(_: Indices, distances: NDArray, __: Indices) -> tuple[Indices, ...]:
            count = min(k, distances.shape[1])
            columns = np.argpartition(distances, count - 1, axis=1)[:, :count]
            rows, ranks = np.nonzero(np.take_along_axis(distances, columns, 1) < max_distance)
            return rows, columns[rows, ranks]

        return self._search_lists(vectors, nprobe, select_nearest, lambda n: n["query_index"], k)

    def search_before_and_after(
        self, vectors: NDArray, image_ids: Indices, nprobe: int, k: int, max_distance: float
    ) -> Neighbors:
        """Search the gallery with its own tiles, whose `image_ids` are in ascending order.

        Returns each tile's `k` nearest among lower image IDs and `k` nearest among higher ones, at
        most one per posting list. An image never retrieves itself, and any number of copies form a
        connected graph, where plain nearest neighbors would form separate cliques.
        """

        def select_nearest(
            queries: Indices, distances: NDArray, list_ids: Indices
        ) -> tuple[Indices, ...]:
            rows, selected = np.arange(len(queries)), []
            query_ids = image_ids[queries, None]
            # Only the columns from `start` to `stop` precede some queries and follow others.
            start, stop = np.searchsorted(list_ids, [query_ids[0, 0], query_ids[-1, 0] + 1])
            mixed = distances[:, start:stop].copy()
            for first, end, compare in (0, stop, np.less), (start, len(list_ids), np.greater):
                if first < end:
                    is_eligible = compare(list_ids[start:stop], query_ids)
                    distances[:, start:stop] = np.where(is_eligible, mixed, MAX_DISTANCE)
                    columns = distances[:, first:end].argmin(1) + first
                    is_near = distances[rows, columns] < max_distance
                    selected.append(np.array([rows, columns])[:, is_near])
            distances[:, start:stop] = mixed
            return tuple(np.hstack(selected))

        def get_query_and_side(neighbors: Neighbors) -> NDArray:
            queries = neighbors["query_index"]
            return 2 * queries + (neighbors["image_id"] > image_ids[queries])

        return self._search_lists(vectors, nprobe, select_nearest, get_query_and_side, k)

    def _read_shards(self, is_probed: NDArray[np.bool_]) -> Iterator[tuple[NDArray, Indices]]:
        """Yield the stored tiles whose word `is_probed`, and their row numbers."""
        row_count, blocks, rows = int(self._gallery.offsets[-1]), [], []
        for start in range(0, row_count, BLOCK_ROWS):
            block = self._gallery.descriptors[start : start + BLOCK_ROWS]
            selected = np.flatnonzero(is_probed[block["word"]] | self._is_exact)
            # NumPy copies plain bytes many times faster than structured records.
            blocks.append(block.view(np.uint8).reshape(len(block), -1).take(selected, 0))
            rows.append(selected + start)
            if sum(map(len, rows)) >= SHARD_ROWS or start + BLOCK_ROWS >= row_count:
                shard = np.concatenate(blocks).view(DESCRIPTOR_DTYPE)[:, 0], np.concatenate(rows)
                blocks, rows = [], []
                yield shard

    def _search_lists(
        self, vectors: NDArray, nprobe: int, select: Selector, get_key: KeyFunction, k: int
    ) -> Neighbors:
        """Return, for each key, the `k` nearest of the neighbors that `select` keeps."""
        if self._is_exact:
            words = np.zeros((len(vectors), 1), "u2")
        else:
            words = assign_visual_words(vectors, nprobe)
        queries_by_word = {
            word: indices // words.shape[1]
            for word, indices in _build_posting_lists(words.ravel()).items()
        }
        nearest = np.zeros(0, NEIGHBOR)
        is_probed = np.bincount(words.ravel(), minlength=MAX_WORD_COUNT) > 0
        for tiles, rows in self._read_shards(is_probed):
            image_ids = self._gallery.find_image_ids(rows)
            lists = _build_posting_lists(tiles["word"] * (not self._is_exact))
            scan = functools.partial(
                _scan_posting_list, vectors, tiles["vector"], image_ids, select
            )
            queries = [queries_by_word[word] for word in lists]
            pair_count = sum(len(queries_by_word[word]) * len(lists[word]) for word in lists)
            use_threads = pair_count > MIN_THREADED_PAIRS * len(lists)
            with open_thread_map(self._thread_count if use_threads else 1) as thread_map:
                blocks = [b for blocks in thread_map(scan, queries, lists.values()) for b in blocks]
            if not blocks:
                continue
            query_indices, indices, distances = map(np.concatenate, zip(*blocks, strict=True))
            neighbors = np.empty(len(indices), NEIGHBOR)
            neighbors["query_index"], neighbors["distance"] = query_indices, distances
            neighbors["image_id"], neighbors["row"] = image_ids[indices], rows[indices]
            neighbors[GEOMETRY_FIELDS] = tiles[GEOMETRY_FIELDS][indices]
            nearest = _keep_nearest_per_key(np.concatenate([nearest, neighbors]), get_key, k)
        return nearest


def _build_posting_lists(words: NDArray) -> dict[int, Indices]:
    """Return the ascending indices at which each word occurs."""
    order, counts = np.argsort(words, kind="stable"), np.bincount(words)
    used_words = np.flatnonzero(counts)
    lists = np.split(order, counts[used_words].cumsum()[:-1])
    return dict(zip(used_words.tolist(), lists, strict=False))


def _scan_posting_list(
    query_vectors: NDArray,
    stored_vectors: NDArray,
    image_ids: Indices,
    select: Selector,
    queries: Indices,
    postings: Indices,
) -> list[tuple[Indices, Indices, NDArray]]:
    """Return (query indices, stored indices, distances) of the selected pairs, in blocks."""
    blocks, list_vectors, block_size = (
        [],
        stored_vectors[postings],
        BLOCK_PAIRS // len(postings) + 1,
    )
    for start in range(0, len(queries), block_size):
        block = queries[start : start + block_size]
        distances = metrics.make_cosine_distance(query_vectors[block])(list_vectors)
        rows, columns = select(block, distances, image_ids[postings])
        blocks.append((block[rows], postings[columns], distances[rows, columns]))
    return blocks


def _keep_nearest_per_key(neighbors: Neighbors, get_key: KeyFunction, k: int) -> Neighbors:
    """Keep the `k` nearest neighbors of each integer key, sorted by key and then by distance."""
    keys = get_key(neighbors)
    order = np.argsort(
        keys + neighbors["distance"].astype(float) / (2 * MAX_DISTANCE), kind="stable"
    )
    return neighbors[order[rank_within_groups(keys[order]) < k]]
