"""Spectral clustering of the k-nearest-neighbor graph (Ng, Jordan and Weiss, 2001)."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import rank_within_groups
from rotex_cli.features.metrics import UNBOUNDED_METRICS
from rotex_cli.retrieval.diffusion import NeighborGraph, normalize_affinity
from rotex_cli.retrieval.ranking import Ranker

if TYPE_CHECKING:
    from scipy.sparse import csr_array

CLUSTER_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 24, 28, 33, 40, 48, 57, 68, 82, 100)
MODULARITY_RESOLUTION = 0.6  # a higher value selects more clusters
EIGENVECTORS_PER_CLUSTER = 2
ALPHA = 0.9  # an eigenvector has the diffusion weight 1 / (1 - ALPHA * eigenvalue)
QR_ROUNDS, STEPS_PER_ROUND, OVERSAMPLING = 8, 12, 16  # of the subspace iteration
# Two clusters are one material if their mean distance is at most `max_material_distance`, and at
# most twice the mean distance within them plus MERGE_TOLERANCE.
MERGE_TOLERANCE = 0.06
MERGE_SAMPLE_SIZE = 16  # images per cluster


def _compute_spectral_embedding(affinity: csr_array, dimensions: int) -> NDArray[np.float32]:
    """Return the weighted leading eigenvectors of the normalized affinity S, as columns.

    This is subspace iteration on (I + S) / 2. The Lanczos method would miss some of the repeated
    eigenvalues that disconnected components give.
    """
    transition, size = normalize_affinity(affinity)[0], affinity.shape[0]
    basis = np.random.default_rng(0).normal(size=(size, min(size, dimensions + OVERSAMPLING)))
    for _ in range(QR_ROUNDS):
        for _ in range(STEPS_PER_ROUND):
            basis = (basis + transition @ basis) / 2
        basis = np.linalg.qr(basis).Q
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ (transition @ basis))
    return (basis @ eigenvectors / (1 - ALPHA * eigenvalues))[:, ::-1].astype(np.float32)


def _run_kmeans(embedding: NDArray[Any], k: int, restarts: int) -> NDArray[Any]:
    """Return (images,) cluster indices, numbered consecutively from 0."""
    from sklearn.cluster import KMeans
    from sklearn.preprocessing import normalize

    points = normalize(embedding[:, : EIGENVECTORS_PER_CLUSTER * k])
    clusters = KMeans(k, n_init=restarts, random_state=0).fit_predict(points)
    return np.unique(clusters, return_inverse=True)[1]


def _compute_internal_degrees(affinity: csr_array, clusters: NDArray[Any]) -> NDArray[Any]:
    """Return each node's total edge weight within its own cluster."""
    edges = affinity.tocoo()
    is_internal = clusters[edges.row] == clusters[edges.col]
    return np.bincount(edges.row, edges.data * is_internal, len(clusters))


def _compute_modularity(affinity: csr_array, clusters: NDArray[Any]) -> float:
    """Return Newman's modularity at `MODULARITY_RESOLUTION`."""
    total = affinity.sum()
    expected = np.sum((np.bincount(clusters, affinity.sum(1)) / total) ** 2)
    observed = _compute_internal_degrees(affinity, clusters).sum() / total
    return observed - MODULARITY_RESOLUTION * expected


def _merge_similar_clusters(ranker: Ranker, clusters: NDArray[Any]) -> NDArray[Any]:
    """Merge clusters of one material by average linkage, the least separated pair first.

    Modularity depends only on the graph, so it also splits a sample of a single material.
    """
    order = np.random.default_rng(0).permutation(len(clusters))
    order = order[clusters[order].argsort(kind="stable")]
    sample_ids = order[rank_within_groups(clusters[order]) < MERGE_SAMPLE_SIZE]
    distances = ranker.compute_pairwise_distances(sample_ids)
    max_distance = max(gallery.method.max_material_distance for gallery in ranker.galleries)
    while True:
        membership = np.eye(clusters.max() + 1, dtype=np.float32)[clusters[sample_ids]]
        sizes = membership.sum(0)
        pair_counts = (np.outer(sizes, sizes) - np.diag(sizes)).clip(1)
        between = membership.T @ distances @ membership / pair_counts
        within = (between.diagonal() + between.diagonal()[:, None]) / 2
        is_similar = between <= np.minimum(max_distance, 2 * within + MERGE_TOLERANCE)
        firsts, seconds = np.nonzero(np.triu(is_similar, 1))
        if not len(firsts):
            return clusters
        pair = (between - within)[firsts, seconds].argmin()
        clusters = np.where(clusters == seconds[pair], firsts[pair], clusters)
        clusters = np.unique(clusters, return_inverse=True)[1]


def cluster_images(ranker: Ranker, k: int | None) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the (images,) cluster indices, and each cluster's best-connected image ID.

    Every image of `ranker` must have descriptors. If `k` is None, the cluster count is estimated.
    """
    image_count = len(ranker.galleries[0])
    affinity = NeighborGraph(ranker).build_affinity_matrix(np.arange(image_count))
    counts = [k] if k else [count for count in CLUSTER_COUNTS if count <= max(1, image_count // 2)]
    embedding = _compute_spectral_embedding(affinity, EIGENVECTORS_PER_CLUSTER * counts[-1])
    count = counts[0]
    if len(counts) > 1:
        count = max(
            counts, key=lambda n: _compute_modularity(affinity, _run_kmeans(embedding, n, 2))
        )
    clusters = _run_kmeans(embedding, count, restarts=10 if count <= CLUSTER_COUNTS[-1] else 1)
    if not k and UNBOUNDED_METRICS.isdisjoint(ranker.metrics):  # merging needs absolute distances
        clusters = _merge_similar_clusters(ranker, clusters)
    order = np.lexsort((-_compute_internal_degrees(affinity, clusters), clusters))
    return clusters, order[np.unique(clusters[order], return_index=True)[1]]
