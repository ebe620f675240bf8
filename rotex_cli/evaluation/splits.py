"""The training and test halves of a collection, and its sample of queries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import rank_within_groups

DEFAULT_QUERY_COUNT = 5000


def select_training_half(
    labels: NDArray[Any], is_usable: NDArray[np.bool_], seed: int
) -> NDArray[np.bool_]:
    """Return a mask of a random half, rounded up, of each class's usable images."""
    labeled_ids = np.flatnonzero(is_usable & (labels >= 0))
    image_ids = np.random.default_rng([seed, 0]).permutation(labeled_ids)
    image_ids = image_ids[np.argsort(labels[image_ids], kind="stable")]
    classes = labels[image_ids]
    mask = np.zeros(len(labels), bool)
    mask[image_ids[2 * rank_within_groups(classes) < np.bincount(classes)[classes]]] = True
    return mask


class Split:
    """(images,) masks of the two halves, and the ascending IDs of up to `max_queries` queries."""

    def __init__(
        self, labels: NDArray[Any], is_usable: NDArray[np.bool_], max_queries: int, seed: int
    ) -> None:
        is_labeled = is_usable & (labels >= 0)
        self.labels = labels
        self.is_training = select_training_half(labels, is_usable, seed)
        self.is_test = is_labeled & ~self.is_training
        shuffled_ids = np.random.default_rng([seed, 1]).permutation(np.flatnonzero(is_usable))
        self.query_ids = np.sort(shuffled_ids[:max_queries])
        self._class_sizes = np.bincount(labels[is_labeled])

    def count_relevant(self, image_id: int) -> int:
        """Return the number of other usable images with the label of `image_id`."""
        label = self.labels[image_id]
        return int(self._class_sizes[label]) - 1 if label >= 0 else 0
