"""Open-set recognition: the probability that a query belongs to any known class.

As in the local outlier factor, the query's distance d to its predicted class is compared with the
spacing of that class's images near the query:

    novelty = log(d + DISTANCE_OFFSET) - SPACING_EXPONENT * mean(log(spacing + DISTANCE_OFFSET))

An image's spacing is the distance to its nearest classmate that is not a copy. The mean includes
`PRIOR_SPACING` once, so it is defined for a class of one image.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.classification.copies import MAX_COPY_DISTANCE
from rotex_cli.classification.kernel_ridge import DISTANCE_OFFSET
from rotex_cli.retrieval.ranking import Ranker

MEMBER_COUNT = 6  # images of the class that estimate its spacing
PRIOR_SPACING = 0.25
SPACING_EXPONENT = 0.6  # 1 would be a pure ratio, and 0 an absolute distance
SLOPE = 10  # of the logistic function
# The novelty at which the probability is 0.5. An image that is filed as a class of its own is
# presumed to be novel, and any other is presumed to be known.
THRESHOLD = 0.05
SINGLETON_THRESHOLD = -0.45


def compute_novelty(
    ranker: Ranker, neighbor_ids: NDArray[Any], distances: NDArray[Any], is_member: NDArray[Any]
) -> NDArray[Any]:
    """Return (Q,) novelty scores from (Q, N) neighbors in ascending order of distance.

    `is_member` marks the neighbors of each query's predicted class, at least one per row.
    """
    columns = np.argsort(~is_member, axis=1, kind="stable")[:, :MEMBER_COUNT]
    is_valid = np.take_along_axis(is_member, columns, 1)
    columns = np.where(is_valid, columns, columns[:, :1])
    image_ids, indices = np.unique(
        np.take_along_axis(neighbor_ids, columns, 1), return_inverse=True
    )
    pairwise = ranker.compute_pairwise_distances(image_ids)[indices[:, None], indices[:, :, None]]
    spacings = np.where(pairwise > MAX_COPY_DISTANCE, pairwise, np.inf).min(2)
    spacings = np.nan_to_num(spacings, posinf=MAX_COPY_DISTANCE)
    is_valid &= is_valid.sum(1, keepdims=True) > 1
    log_sums = np.log(spacings + DISTANCE_OFFSET).sum(1, where=is_valid)
    log_spacing = (log_sums + np.log(PRIOR_SPACING + DISTANCE_OFFSET)) / (is_valid.sum(1) + 1)
    nearest = np.take_along_axis(distances, columns[:, :1], 1)[:, 0]
    return np.log(nearest + DISTANCE_OFFSET) - SPACING_EXPONENT * log_spacing


def compute_known_probability(
    novelty: NDArray[Any], is_singleton: NDArray[Any] | bool = False
) -> NDArray[Any]:
    """Convert novelty scores to probabilities of belonging to a known class."""
    threshold = np.where(is_singleton, SINGLETON_THRESHOLD, THRESHOLD)
    return 1 / (1 + np.exp(SLOPE * (novelty - threshold)))
