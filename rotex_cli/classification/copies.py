"""Detection of an image's copies, which are no independent evidence about its label."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.retrieval.gallery import BLOCK_ROWS, Gallery, split_into_batches

MAX_EXACT_DISTANCE = 1e-4
MAX_COPY_DISTANCE = 0.05  # typical of a re-encoded, rotated or slightly cropped copy
MIN_GAP_RATIO = 1.5  # of the distances on either side of the last copy


def find_copies(
    distances: NDArray[Any], labels: NDArray[Any], class_sizes: NDArray[Any]
) -> NDArray[np.bool_]:
    """Return a (Q, N) mask of the neighbors that are copies of their query.

    `distances` (ascending), `labels` and `class_sizes` have shape (Q, N). Besides exact copies,
    the mask has the near neighbors that a gap separates from the rest, unless they are several
    and at least half of their class: those are samples of a uniform material.
    """
    precedes_gap = np.zeros(distances.shape, bool)
    precedes_gap[:, :-1] = distances[:, 1:] > MIN_GAP_RATIO * distances[:, :-1]
    precedes_gap &= distances < MAX_COPY_DISTANCE
    is_near = np.logical_or.accumulate(precedes_gap[:, ::-1], axis=1)[:, ::-1]
    near_counts = ((labels[:, None] == labels[:, :, None]) & is_near[:, None]).sum(2)
    is_uniform = 2 * near_counts >= np.clip(class_sizes, 3, max(3, distances.shape[1]))
    return (distances <= MAX_EXACT_DISTANCE) | (is_near & ~is_uniform)


def find_representatives(
    galleries: Sequence[Gallery], image_ids: NDArray[Any], labels: NDArray[Any]
) -> NDArray[Any]:
    """Return, for each of `image_ids`, the first of them with the same label and descriptors."""
    first_ids: dict[tuple[int, bytes], int] = {}
    representatives = []
    for batch in split_into_batches(image_ids, BLOCK_ROWS):
        subsets = [gallery.load_subset(batch) for gallery in galleries]
        for index, image_id in enumerate(batch.tolist()):
            content = b"".join(subset.get_descriptors(index).tobytes() for subset in subsets)
            key = int(labels[image_id]), hashlib.sha256(content).digest()
            representatives.append(first_ids.setdefault(key, image_id))
    return np.array(representatives, int)
