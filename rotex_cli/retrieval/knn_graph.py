"""The k nearest neighbors of stored images, without an all-pairs matrix.

The search is exact up to `MAX_EXACT_PAIRS`. Beyond that, k-means partitions the collection into
cells, as in an inverted file, and each image is compared with those in the nearest cells. The
returned distances are exact in both cases.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.features.metrics import compute_squared_distances
from rotex_cli.parallel.threads import open_thread_map
from rotex_cli.retrieval.gallery import BLOCK_ROWS, find_common_images, split_into_batches
from rotex_cli.retrieval.ranking import Ranker

MAX_EXACT_PAIRS = 6000**2
BATCH_SIZE = 256  # images per search
CELL_SIZE = 256  # mean images per cell
MAX_CELLS = 2048
TRAINING_IMAGES_PER_CELL = 32
CANDIDATE_COUNT = 4096  # images that each image is compared with in an approximate search


class Neighbors(NamedTuple):
    image_ids: NDArray[Any]  # (N,)
    neighbor_ids: NDArray[Any]  # (N, count), nearest first, padded with -1
    distances: NDArray[Any]  # (N, count), padded with infinity


def find_exact_neighbors(
    ranker: Ranker, image_ids: NDArray[Any], count: int
) -> Iterator[Neighbors]:
    """Yield the `count` nearest other images of `image_ids`, in batches."""
    for batch in split_into_batches(image_ids, BATCH_SIZE):
        queries = ranker.read_queries(batch)
        yield Neighbors(batch, *ranker.search_top_k(queries, count, batch[:, None]))


def _partition_into_cells(
    ranker: Ranker, image_ids: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the (cells, D) centroids and the (images,) cell index of each image."""
    from sklearn.cluster import MiniBatchKMeans

    def pool_descriptors(batch: NDArray[Any]) -> NDArray[Any]:
        return np.hstack([gallery.pool_descriptors(batch) for gallery in ranker.galleries])

    cell_count = min(MAX_CELLS, len(image_ids) // CELL_SIZE + 1)
    sample = image_ids[sample_evenly(len(image_ids), TRAINING_IMAGES_PER_CELL * cell_count)]
    kmeans = MiniBatchKMeans(cell_count, init="random", n_init=1, max_iter=10, random_state=0)
    centroids = kmeans.fit(pool_descriptors(sample)).cluster_centers_
    cells = [
        compute_squared_distances(pool_descriptors(batch), centroids).argmin(1)
        for batch in split_into_batches(image_ids, BLOCK_ROWS)
    ]
    return centroids, np.concatenate(cells)


def _find_approximate_neighbors(
    ranker: Ranker, image_ids: NDArray[Any], count: int
) -> Iterator[Neighbors]:
    all_ids, ranker = find_common_images(ranker.galleries), ranker.load_into_memory()
    centroids, cells = _partition_into_cells(ranker, all_ids)
    cell_sizes = np.bincount(cells, minlength=len(centroids))
    members = np.split(all_ids[np.argsort(cells, kind="stable")], cell_sizes.cumsum()[:-1])
    is_requested = np.zeros(len(ranker.galleries[0]), bool)
    is_requested[image_ids] = True

    def search_cell(cell: int, batch: NDArray[Any]) -> Neighbors:
        order = compute_squared_distances(centroids[[cell]], centroids)[0].argsort(kind="stable")
        probed = order[: np.searchsorted(cell_sizes[order].cumsum(), CANDIDATE_COUNT) + 1]
        candidates = np.concatenate([members[index] for index in probed])[:CANDIDATE_COUNT]
        candidates = np.union1d(batch, candidates)
        subset, local_ids = ranker.load_subset(candidates), np.searchsorted(candidates, batch)
        queries = subset.read_queries(local_ids)
        neighbors, distances = subset.search_top_k(queries, count, local_ids[:, None])
        return Neighbors(batch, np.append(candidates, -1)[neighbors], distances)

    tasks = [
        (cell, batch)
        for cell, member_ids in enumerate(members)
        for batch in split_into_batches(member_ids[is_requested[member_ids]], 2 * BATCH_SIZE)
    ]
    with open_thread_map(ranker.threads) as thread_map:
        yield from thread_map(search_cell, *zip(*tasks, strict=True))


def _is_exact_search(query_count: int, image_count: int) -> bool:
    is_cheaper_than_kmeans = query_count <= CANDIDATE_COUNT // 4
    return query_count * image_count <= MAX_EXACT_PAIRS or is_cheaper_than_kmeans


def count_compared_pairs(query_count: int, image_count: int) -> int:
    """Return the number of distances that `find_neighbors` computes for `query_count` images."""
    is_exact = _is_exact_search(query_count, image_count)
    return query_count * (image_count if is_exact else CANDIDATE_COUNT)


def find_neighbors(ranker: Ranker, image_ids: NDArray[Any], count: int) -> Iterator[Neighbors]:
    """Yield the `count` nearest other images of ascending `image_ids`, in unordered batches."""
    if _is_exact_search(len(image_ids), np.count_nonzero(ranker.galleries[0].counts)):
        return find_exact_neighbors(ranker, image_ids, count)
    return _find_approximate_neighbors(ranker, image_ids, count)
