"""The hyperparameters of the kernel ridge classifier: method weights and inverse temperature.

Both maximize the leave-one-out posterior of a sample's labels. The inverse temperature is that of
temperature scaling (Guo et al., 2017), and is stored under the key `sharpness`.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.classification.kernel_ridge import (
    BATCH_SIZE,
    NEIGHBOR_COUNT,
    ClassLogits,
    Neighborhoods,
)
from rotex_cli.features import registry
from rotex_cli.features.base import Model
from rotex_cli.features.protocols import compute_presence
from rotex_cli.retrieval.gallery import Gallery, find_common_images
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.stages.base import Stage

SPREAD_SAMPLE_SIZE = 1024
VALIDATION_SIZE_RANGE = 32, 192
MAX_VALIDATION_PAIRS = 2**24  # reduces the validation size for a large collection
WEIGHT_FACTORS = 1 / 4, 4  # tried on each method's weight
MIN_LOG_POSTERIOR_GAIN = 2  # for a weight factor to be accepted
PRIOR_INVERSE_TEMPERATURE, PRIOR_SIGMA = 4, 0.5  # the median and sigma of a log-normal prior
INVERSE_TEMPERATURES = PRIOR_INVERSE_TEMPERATURE * np.geomspace(1 / 8, 8, 49)
LABEL_NOISE = 1e-3  # added to each probability, so that one wrong label cannot dominate the fit


def _compute_spread(gallery: Gallery, image_ids: NDArray[Any]) -> float:
    """Return the mean squared distance between the pooled vectors where the method is present."""
    if not len(image_ids):
        return 1
    method = gallery.method
    sample = gallery.read_descriptors(image_ids), gallery.counts[image_ids]
    vectors = method.pool_descriptors(*sample)[compute_presence(method, *sample) > 0]
    return (2 * float(vectors.var(0).sum()) if len(vectors) else 0) or 1


def _fit_temperature(logits: ClassLogits, labels: NDArray[Any]) -> tuple[float, float]:
    """Return the maximum log posterior of `labels`, and the inverse temperature that attains it."""
    entries = logits.find_entries(labels)
    log_posteriors = [
        np.log(logits.compute_probabilities(candidate)[entries] + LABEL_NOISE).sum()
        - 0.5 * (np.log(candidate / PRIOR_INVERSE_TEMPERATURE) / PRIOR_SIGMA) ** 2
        for candidate in INVERSE_TEMPERATURES
    ]
    return max(log_posteriors), INVERSE_TEMPERATURES[np.argmax(log_posteriors)]


def _iter_leave_one_out_batches(
    galleries: Sequence[Gallery],
    labels: NDArray[Any],
    class_sizes: NDArray[Any],
    image_ids: NDArray[Any],
) -> Iterator[Neighborhoods]:
    ranker = Ranker(galleries).apply_mask(labels >= 0)
    queries, count = ranker.read_queries(image_ids), min(NEIGHBOR_COUNT, class_sizes.sum())
    neighbor_ids, distances = ranker.search_top_k(queries, count, image_ids[:, None])
    for start in range(0, len(image_ids), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        arrays = neighbor_ids[batch], distances[batch], labels[image_ids[batch]]
        yield Neighborhoods(galleries, labels, class_sizes, queries[batch], *arrays)


def _fit_hyperparameters(
    galleries: Sequence[Gallery],
    labels: NDArray[Any],
    image_ids: NDArray[Any],
    spreads: NDArray[Any],
) -> tuple[NDArray[Any], float]:
    """Return the (methods,) weights and the inverse temperature, from the labeled `image_ids`."""
    weights = np.array([gallery.method.weight for gallery in galleries], np.float32)
    class_sizes = np.bincount(labels[image_ids])
    sample_size = np.clip(MAX_VALIDATION_PAIRS // max(1, len(image_ids)), *VALIDATION_SIZE_RANGE)
    sample_ids = image_ids[class_sizes[labels[image_ids]] > 1]
    sample_ids = sample_ids[sample_evenly(len(sample_ids), sample_size)]
    if not len(sample_ids):
        return weights, PRIOR_INVERSE_TEMPERATURE
    batches = list(_iter_leave_one_out_batches(galleries, labels, class_sizes, sample_ids))
    has_classmates = np.concatenate([batch.classmate_counts for batch in batches]) > 0

    def evaluate_weights(weights: NDArray[Any]) -> tuple[float, float]:
        fields = zip(*(batch.compute_logits(spreads, weights) for batch in batches), strict=True)
        logits = ClassLogits(*(np.concatenate(field)[has_classmates] for field in fields))
        return _fit_temperature(logits, labels[sample_ids[has_classmates]])

    log_posterior, inverse_temperature = evaluate_weights(weights)
    for index, gallery in enumerate(galleries[1:], 1):
        sample = gallery.read_descriptors(sample_ids), gallery.counts[sample_ids]
        for factor in WEIGHT_FACTORS if compute_presence(gallery.method, *sample).any() else ():
            candidate = weights.copy()
            candidate[index] *= factor
            if (result := evaluate_weights(candidate))[0] > log_posterior + MIN_LOG_POSTERIOR_GAIN:
                (log_posterior, inverse_temperature), weights = result, candidate
                break
    return weights, inverse_temperature


class ClassifierStage(Stage):
    name = "classifier"
    version = 2
    tolerates_drift = True

    def select_inputs(self, methods: Collection[str]) -> list[str]:
        return registry.select_learnable_methods(methods)

    def fit(self, galleries: Sequence[Gallery], labels: NDArray[Any]) -> Model:
        if not (labels >= 0).any():
            return {}
        image_ids = find_common_images(galleries)
        image_ids = image_ids[labels[image_ids] >= 0]
        sample_ids = image_ids[sample_evenly(len(image_ids), SPREAD_SAMPLE_SIZE)]
        spreads = np.array([_compute_spread(gallery, sample_ids) for gallery in galleries], "f4")
        weights, inverse_temperature = _fit_hyperparameters(galleries, labels, image_ids, spreads)
        return {
            "spreads": spreads,
            "weights": weights,
            "sharpness": np.array([inverse_temperature], float),
        }
