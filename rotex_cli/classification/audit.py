"""Detection of mislabeled training images by leave-one-out prediction."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.classification.classifiers import Classifier, KernelRidgeClassifier, Prediction
from rotex_cli.classification.copies import find_representatives
from rotex_cli.features.base import Model
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.retrieval.knn_graph import find_neighbors
from rotex_cli.storage.schema import NO_LABEL


def find_mislabeled_images(
    galleries: Sequence[Gallery],
    labels: NDArray[Any],
    model: Model,
    is_audited: NDArray[np.bool_],
    threads: int = 1,
    progress: ProgressCallback | None = None,
) -> dict[int, Prediction]:
    """Return, by image ID, the predictions that probably contradict a label in `labels`.

    Only the images in the mask `is_audited` are tested, each against all classes. Exact copies
    count as one image. `model` is that of the `classifier` stage.
    """
    galleries = [gallery.load_into_memory() for gallery in galleries]
    image_ids = Classifier(galleries, labels).image_ids
    representatives = find_representatives(galleries, image_ids, labels)
    distinct_labels = np.full(len(labels), NO_LABEL)
    distinct_labels[representatives] = labels[representatives]
    classifier = KernelRidgeClassifier(galleries, distinct_labels, model, threads)
    ranker, class_sizes = classifier.ranker.load_into_memory(), classifier.class_sizes
    if np.count_nonzero(class_sizes) < 2:
        return {}

    image_ids, representatives = (
        ids[is_audited[image_ids]] for ids in (image_ids, representatives)
    )
    tested_ids = np.unique(representatives)
    suspects, tested_count = {}, 0
    for batch, neighbor_ids, distances in find_neighbors(
        ranker, tested_ids, classifier.neighbor_count
    ):
        predictions = classifier.predict_from_neighbors(
            ranker.read_queries(batch), neighbor_ids, distances, labels[batch]
        )
        for image_id, prediction in zip(batch.tolist(), predictions, strict=True):
            label = int(labels[image_id])
            if prediction.label == label or prediction.mislabel_probability <= 0.5:
                continue
            if class_sizes[label] == class_sizes[prediction.label] == 1:
                continue  # two single-image classes are no evidence against each other
            if prediction.runner_up == NO_LABEL and class_sizes[label] > 1:
                prediction = prediction._replace(runner_up=label)
            suspects[image_id] = prediction
        tested_count += len(batch)
        if progress:
            progress("auditing", tested_count, len(tested_ids))
    pairs = zip(image_ids.tolist(), representatives.tolist(), strict=True)
    return {image_id: suspects[first] for image_id, first in pairs if first in suspects}
