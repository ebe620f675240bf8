"""Class logits from kernel ridge regression on each query's nearest labeled images.

A local fit (Bottou and Vapnik, "Local Learning Algorithms", 1992) has a cost that is independent of
the number of images and classes, and makes leave-one-out prediction trivial. With K the kernel
matrix of the neighbors and k the kernel between them and the query, a class has the score

    s = sum over its neighbors of (K + RIDGE I)^-1 k

The kernel uses one pooled vector per image, so it misses a crop that the ranker matches at another
scale. The logit of a class with n images is therefore

    trust * s - sum(RANK_WEIGHTS * log d) - (1 - trust) * FALLBACK_WEIGHT * log d[0]
        - LOGIT_ADJUSTMENT * log n

where d holds the ranker's distances to the class's nearest images plus `DISTANCE_OFFSET`, and
`trust` falls from 1 as the pooled vectors disagree with the ranker. The last term offsets class
imbalance (Menon et al., 2021).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.classification.copies import find_copies
from rotex_cli.features.base import Descriptors, Method
from rotex_cli.features.protocols import compute_presence
from rotex_cli.retrieval.fusion import Query, concatenate_descriptors
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.storage.schema import NO_LABEL

NEIGHBOR_COUNT = 96
BATCH_SIZE = 32  # queries whose kernel matrices are in memory together
KERNEL_WIDTH = 2  # of exp(-distance / KERNEL_WIDTH); unrelated images are about 1 apart
RIDGE = 0.01
RANK_WEIGHTS = np.array([0.3, 0.15, 0.1], np.float32)  # renormalized for a smaller class
FALLBACK_WEIGHT = 0.5
LOGIT_ADJUSTMENT = 0.1
TRUST_EXPONENT = 4
DISTANCE_OFFSET = 0.05  # regularizes logarithms and ratios of small distances


def _compute_trust(method: Method, query: Descriptors, reference: Descriptors) -> float:
    """Return the agreement, in (0, 1], of the pooled distance with the method's own distance."""
    if len(query) == len(reference) == 1:
        return 1
    distance_function = method.make_distance_function([query], {}, "cosine")
    distance = distance_function(*concatenate_descriptors([reference])).item()
    vectors = method.pool_descriptors(*concatenate_descriptors([query, reference]))
    ratio = (distance + DISTANCE_OFFSET) / (1 - np.dot(*vectors) + DISTANCE_OFFSET)
    return min(1, ratio) ** TRUST_EXPONENT


class ClassLogits(NamedTuple):
    """(Q, N + 1) arrays: a column per neighbor, and a last one for all classes with no neighbor.

    Only the nearest neighbor of each class has a finite logit.
    """

    labels: NDArray[Any]  # `NO_LABEL` in the last column and for an absent neighbor
    distances: NDArray[Any]
    values: NDArray[Any]

    def find_entries(self, labels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the row and column indices of one class per query, given (Q,) `labels`."""
        matches = self.labels == labels[:, None]
        return np.arange(len(labels)), np.where(matches.any(1), matches.argmax(1), -1)

    def compute_probabilities(self, inverse_temperature: float) -> NDArray[Any]:
        """Return the softmax of each row."""
        powers = np.exp(inverse_temperature * (self.values - self.values.max(1, keepdims=True)))
        return powers / powers.sum(1, keepdims=True)


class Neighborhoods:
    """A batch of queries with their labeled neighbors, at least one each.

    `neighbor_ids` and `distances` are (Q, N), from `Ranker.search_top_k`. `own_labels` (Q,) has the
    label of each query that is a training image, and otherwise `NO_LABEL`. Such a query is left
    out of `class_sizes`, together with its copies.
    """

    def __init__(
        self,
        galleries: Sequence[Gallery],
        labels: NDArray[Any],
        class_sizes: NDArray[Any],
        queries: Sequence[Query],
        neighbor_ids: NDArray[Any],
        distances: NDArray[Any],
        own_labels: NDArray[Any],
    ) -> None:
        self._class_sizes, self._distances = class_sizes, distances
        self._select_neighbors(np.where(neighbor_ids >= 0, labels[neighbor_ids], -1), own_labels)
        image_ids, indices = np.unique(
            np.where(neighbor_ids >= 0, neighbor_ids, neighbor_ids[:, :1]), return_inverse=True
        )
        nearest = indices[np.arange(len(queries)), self._is_present.argmax(1)]
        self._trust = np.ones((len(queries), 1))
        # Per method: the (Q, N, N) Gram matrices of the neighbors' offsets from their query, and
        # the (Q, N) presence of the method in each pair.
        self._terms: list[tuple[NDArray[Any], NDArray[Any]]] = []
        for gallery in galleries:
            method = gallery.method
            per_query = [query[method.name] for query in queries]
            query_arrays = concatenate_descriptors(per_query)
            presence = compute_presence(method, *query_arrays)[:, None]
            if not presence.any():
                self._terms.append((np.zeros((), np.float32), presence))
                continue
            subset = gallery.load_subset(image_ids)
            neighbor_arrays = subset.descriptors[:], subset.counts
            presence = presence * compute_presence(method, *neighbor_arrays)[indices]
            offsets = method.pool_descriptors(*neighbor_arrays)[indices]
            offsets -= method.pool_descriptors(*query_arrays)[:, None]
            offsets *= np.sqrt(presence)[..., None]
            self._terms.append((offsets @ offsets.swapaxes(1, 2), presence))
            self._trust[:, 0] *= [
                _compute_trust(method, query, subset.get_descriptors(index))
                for query, index in zip(per_query, nearest, strict=True)
            ]

    def _select_neighbors(self, labels: NDArray[Any], own_labels: NDArray[Any]) -> None:
        """Drop the copies of training images from the (Q, N) `labels` and from the class sizes."""
        is_own_class = labels == own_labels[:, None]
        sizes = self._class_sizes[labels] - is_own_class
        is_copy = np.zeros(labels.shape, bool)
        if (is_training := own_labels >= 0).any():
            is_copy = find_copies(self._distances, labels, sizes) & is_training[:, None]
            is_copy &= (~is_copy & (labels >= 0)).any(1, keepdims=True)  # keep one neighbor
            sizes -= ((labels[:, None] == labels[:, :, None]) & is_copy[:, None]).sum(2)
        self.labels = np.where(is_copy, NO_LABEL, labels)
        self._is_present, self._neighbor_class_sizes = self.labels >= 0, sizes.clip(1)
        # (Q,) the number of other images in each training image's class, without its copies.
        self.classmate_counts = np.where(
            is_training, self._class_sizes[own_labels] - 1 - (is_copy & is_own_class).sum(1), 0
        )

    def solve_coefficients(self, spreads: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
        """Return (K + RIDGE I)^-1 k, of shape (Q, N, 1), for per-method `spreads` and `weights`.

        The squared distance is the weighted mean of the methods' squared distances over their
        spreads. Where a method is absent, as color is from a gray image, the first replaces it.
        Substituting in the Gram matrix keeps the distances Euclidean, and K positive definite.
        """
        first_gram = self._terms[0][0] / spreads[0]
        weights = weights / (weights.sum() * KERNEL_WIDTH**2)
        gram = np.zeros_like(first_gram)
        for (own_gram, presence), spread, weight in zip(self._terms, spreads, weights, strict=True):
            gram += own_gram * (weight / spread)
            if (absence := np.sqrt(weight * (1 - presence))).any():
                gram += first_gram * (absence[:, None] * absence[:, :, None])
        to_query, is_present = gram.diagonal(0, 1, 2), self._is_present
        pairwise = (to_query[:, None] + to_query[:, :, None] - 2 * gram).clip(0)
        kernel = np.exp(-np.sqrt(pairwise)) * (is_present[:, None] & is_present[:, :, None])
        kernel += np.float32(RIDGE) * np.eye(is_present.shape[1], dtype=np.float32)
        return np.linalg.solve(kernel, (np.exp(-np.sqrt(to_query)) * is_present)[..., None])

    def _compute_distance_penalties(self, same_class: NDArray[Any]) -> NDArray[Any]:
        """Return the (Q, N) weighted log distances of each neighbor's class.

        A class's images outside the neighborhood count as being as far as the last neighbor.
        """
        logs = np.log(np.where(self._is_present, self._distances, 0) + DISTANCE_OFFSET)
        ranks = np.tril(same_class, -1).sum(2).astype(int)  # of each neighbor within its class
        weights = np.append(RANK_WEIGHTS, np.float32(0))[np.minimum(ranks, len(RANK_WEIGHTS))]
        relative = (same_class @ (weights * (logs - logs[:, -1:]))[..., None])[..., 0]
        used_counts = np.minimum(self._neighbor_class_sizes, len(RANK_WEIGHTS))
        means = relative / RANK_WEIGHTS.cumsum()[used_counts - 1] + logs[:, -1:]
        return RANK_WEIGHTS.sum() * means + (1 - self._trust) * FALLBACK_WEIGHT * logs

    def compute_logits(self, spreads: NDArray[Any], weights: NDArray[Any]) -> ClassLogits:
        """Return the logits, given each method's mean squared distance and weight."""
        same_class = (self.labels[:, None] == self.labels[:, :, None]).astype(np.float32)
        is_first = self._is_present & (same_class.argmax(2) == np.arange(same_class.shape[1]))
        scores = (same_class @ self.solve_coefficients(spreads, weights))[..., 0]
        values = self._trust * scores - self._compute_distance_penalties(same_class)
        values -= LOGIT_ADJUSTMENT * np.log(self._neighbor_class_sizes)
        # The classes with no neighbor have the score 0, the last distance and the median size.
        sizes, radius = self._class_sizes[self._class_sizes > 0], self._distances[:, -1:]
        distance_weight = RANK_WEIGHTS.sum() + (1 - self._trust) * FALLBACK_WEIGHT
        remainder = -distance_weight * np.log(radius + DISTANCE_OFFSET)
        remainder -= LOGIT_ADJUSTMENT * np.log(np.median(sizes))
        has_remainder = is_first.sum(1, keepdims=True) < len(sizes)
        return ClassLogits(
            np.pad(self.labels, [(0, 0), (0, 1)], constant_values=NO_LABEL),
            np.hstack([self._distances, radius]),
            np.where(np.hstack([is_first, has_remainder]), np.hstack([values, remainder]), -np.inf),
        )
