"""Training a quantized method's codebook, which precedes the extraction of the collection."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.extraction.tasks import PageFeatures
from rotex_cli.features.base import Model, QuantizedMethod


def train_codebook(
    method: QuantizedMethod,
    file_count: int,
    extract_files: Callable[[NDArray[np.intp]], Iterable[PageFeatures]],
) -> tuple[Model, int]:
    """Return the codebook of an even sample of `file_count` files, and the sample's image count.

    `extract_files` takes file indices, and returns those files' pages in the same order.
    """
    untried = np.arange(file_count)
    while len(untried):  # repeats only if the whole sample is blank or unreadable
        positions = sample_evenly(len(untried), method.max_training_images)
        pages = extract_files(untried[positions])
        sample = [
            page.descriptors[method.name] for page in pages if method.name in page.descriptors
        ]
        if sample:
            sample = [sample[i] for i in sample_evenly(len(sample), method.max_training_images)]
            return method.train_codebook(sample), len(sample)
        untried = np.delete(untried, positions)
    return {}, 0
