"""The classifiers: local kernel ridge by default, and the papers' rules for their methods."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.classification.kernel_ridge import BATCH_SIZE, NEIGHBOR_COUNT, Neighborhoods
from rotex_cli.classification.novelty import compute_known_probability, compute_novelty
from rotex_cli.errors import InsufficientDataError, MissingDependencyError
from rotex_cli.features import registry
from rotex_cli.features.base import Model
from rotex_cli.features.protocols import ClassModel, find_missing_dependency
from rotex_cli.retrieval.fusion import Query
from rotex_cli.retrieval.gallery import Gallery, find_common_images
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.storage.schema import NO_LABEL

type SelfIds = Sequence[Sequence[int]]  # per query: the IDs under which it is indexed


class Prediction(NamedTuple):
    label: int = NO_LABEL  # `NO_LABEL` if no other image is labeled
    distance: float | None = None  # to the predicted class
    confidence: float | None = None
    runner_up: int = NO_LABEL
    mislabel_probability: float = 0  # that a training image's own label is wrong


def uses_kernel_ridge(galleries: Sequence[Gallery]) -> bool:
    """Return whether this combination classifies with the `classifier` stage's model."""
    names = {gallery.method.name for gallery in galleries}
    return set(registry.select_learnable_methods(names)) == names


def _predict_nearest_class(classes: NDArray[Any], distances: NDArray[Any]) -> list[Prediction]:
    """Return a prediction per row of the (queries, classes) `distances`."""
    predictions = []
    for row in distances:
        columns = [column for column in row.argsort(kind="stable")[:2] if row[column] < np.inf]
        label, runner_up = np.append(classes[columns], [NO_LABEL] * 2)[:2].tolist()
        distance = float(row[columns[0]]) if columns else None
        predictions.append(Prediction(label, distance, runner_up=runner_up))
    return predictions


class Classifier:
    """Trained on the images that have descriptors and a label in the (images,) `labels`."""

    def __init__(self, galleries: Sequence[Gallery], labels: NDArray[Any]) -> None:
        image_ids = find_common_images(galleries)
        self.galleries, self.labels = galleries, labels
        self.image_ids = image_ids[labels[image_ids] >= 0]
        self.class_sizes = np.bincount(labels[self.image_ids])
        if not len(self.image_ids):
            raise InsufficientDataError(
                "the index has no labelled images to classify by; put each class in its own "
                "directory, or use `rotex index` with --labels or --label-pattern"
            )

    def classify(self, queries: Sequence[Query], self_ids: SelfIds) -> list[Prediction]:
        """Return a prediction per query, made without the training images in its `self_ids`."""
        raise NotImplementedError


class NearestNeighborClassifier(Classifier):
    def __init__(
        self, galleries: Sequence[Gallery], labels: NDArray[Any], threads: int = 1
    ) -> None:
        super().__init__(galleries, labels)
        self.ranker = Ranker(galleries, threads=threads).apply_mask(labels >= 0)
        self.neighbor_count = min(NEIGHBOR_COUNT, len(self.image_ids))

    def predict_from_neighbors(
        self,
        queries: Sequence[Query],
        neighbor_ids: NDArray[Any],
        distances: NDArray[Any],
        own_labels: NDArray[Any],
    ) -> list[Prediction]:
        """Predict from (Q, N) neighbors, at least one per query. See `Neighborhoods`."""
        labels = np.where(neighbor_ids >= 0, self.labels[neighbor_ids], NO_LABEL)
        is_other = (labels != labels[:, :1]) & (neighbor_ids >= 0)
        first_others = labels[np.arange(len(labels)), is_other.argmax(1)]
        runners_up = np.where(is_other.any(1), first_others, NO_LABEL)
        return [
            Prediction(int(label), float(distance), runner_up=int(runner_up))
            for label, distance, runner_up in zip(
                labels[:, 0], distances[:, 0], runners_up, strict=True
            )
        ]

    def _fill_runners_up(
        self, predictions: list[Prediction], queries: Sequence[Query], self_ids: SelfIds
    ) -> None:
        """Search the other classes for each query whose neighbors are all of one class."""
        rows_by_label = defaultdict(list)
        for row, prediction in enumerate(predictions):
            if prediction.runner_up == NO_LABEL != prediction.label:
                rows_by_label[prediction.label].append(row)
        for label, rows in rows_by_label.items():
            nearest_ids, _ = self.ranker.apply_mask(self.labels != label).search_top_k(
                [queries[row] for row in rows], 1, [self_ids[row] for row in rows]
            )
            for row, (image_id,) in zip(rows, nearest_ids, strict=True):
                if image_id >= 0:
                    runner_up = int(self.labels[image_id])
                    predictions[row] = predictions[row]._replace(runner_up=runner_up)

    def classify(self, queries: Sequence[Query], self_ids: SelfIds) -> list[Prediction]:
        neighbor_ids, distances = self.ranker.search_top_k(queries, self.neighbor_count, self_ids)
        rows = np.flatnonzero(neighbor_ids[:, 0] >= 0)
        own_labels = np.array([self._get_own_label(self_ids[row]) for row in rows], int)
        results = self.predict_from_neighbors(
            [queries[row] for row in rows], neighbor_ids[rows], distances[rows], own_labels
        )
        predictions = [Prediction()] * len(queries)
        for row, prediction in zip(rows, results, strict=True):
            predictions[row] = prediction
        self._fill_runners_up(predictions, queries, self_ids)
        return predictions

    def _get_own_label(self, image_ids: Sequence[int]) -> int:
        counts = self.ranker.galleries[0].counts
        return max((self.labels[i] for i in image_ids if counts[i]), default=NO_LABEL)


class KernelRidgeClassifier(NearestNeighborClassifier):
    """`model` is that of the `classifier` stage."""

    def __init__(
        self, galleries: Sequence[Gallery], labels: NDArray[Any], model: Model, threads: int = 1
    ) -> None:
        by_name = {gallery.method.name: gallery for gallery in galleries}
        in_model_order = [by_name[name] for name in registry.select_learnable_methods(by_name)]
        super().__init__(in_model_order, labels, threads)
        self._model = model

    def _predict_batch(
        self,
        queries: Sequence[Query],
        neighbor_ids: NDArray[Any],
        distances: NDArray[Any],
        own_labels: NDArray[Any],
    ) -> Iterator[Prediction]:
        neighborhoods = Neighborhoods(
            self.galleries,
            self.labels,
            self.class_sizes,
            queries,
            neighbor_ids,
            distances,
            own_labels,
        )
        logits = neighborhoods.compute_logits(self._model["spreads"], self._model["weights"])
        probabilities = logits.compute_probabilities(self._model["sharpness"].item())
        rows = np.arange(len(queries))
        order = np.argsort(-logits.values[:, :-1], axis=1, kind="stable")
        best, second = order[:, 0], order[:, min(1, order.shape[1] - 1)]
        labels = logits.labels[rows, best]
        has_second = (second != best) & (logits.values[rows, second] > -np.inf)
        runners_up = np.where(has_second, logits.labels[rows, second], NO_LABEL)

        is_member = neighborhoods.labels == labels[:, None]
        novelty = compute_novelty(self.ranker, neighbor_ids, distances, is_member)
        confidences = probabilities[rows, best] * compute_known_probability(novelty)
        # An image that resembles no class is still correctly labeled with probability 1 / (its
        # class size): that is expected of the only image of a class, and rare in a large class.
        classmate_counts = neighborhoods.classmate_counts
        known = compute_known_probability(novelty, classmate_counts == 0)
        mislabeled = 1 - known * probabilities[logits.find_entries(own_labels)]
        mislabeled -= (1 - known) / (classmate_counts + 1)
        # A class of one image contradicts only an image that is atypical of its own class.
        is_classmate = (neighborhoods.labels == own_labels[:, None]) & (own_labels >= 0)[:, None]
        if (disputed := (self.class_sizes[labels] == 1) & is_classmate.any(1)).any():
            arrays = neighbor_ids[disputed], distances[disputed], is_classmate[disputed]
            mislabeled[disputed] *= 1 - compute_known_probability(
                compute_novelty(self.ranker, *arrays)
            )

        fields = labels, logits.distances[rows, best], confidences, runners_up, mislabeled
        return map(Prediction, *(field.tolist() for field in fields), strict=True)

    def predict_from_neighbors(
        self,
        queries: Sequence[Query],
        neighbor_ids: NDArray[Any],
        distances: NDArray[Any],
        own_labels: NDArray[Any],
    ) -> list[Prediction]:
        predictions: list[Prediction] = []
        for start in range(0, len(queries), BATCH_SIZE):
            batch = slice(start, start + BATCH_SIZE)
            predictions += self._predict_batch(
                queries[batch], neighbor_ids[batch], distances[batch], own_labels[batch]
            )
        return predictions


class NearestMeanClassifier(Classifier):
    def __init__(self, gallery: Gallery, labels: NDArray[Any]) -> None:
        super().__init__([gallery], labels)
        self._gallery = gallery
        self._sums = np.zeros((len(self.class_sizes), *gallery.descriptors.shape[1:]))
        self._row_counts = np.zeros(len(self.class_sizes), int)
        for block in gallery.split_into_blocks():
            row_labels = np.repeat(labels[block], gallery.counts[block])
            is_labeled = row_labels >= 0
            descriptors = gallery.read_descriptors(block)[is_labeled]
            np.add.at(self._sums, row_labels[is_labeled], descriptors)
            np.add.at(self._row_counts, row_labels[is_labeled], 1)

    def _compute_distances(
        self, queries: Sequence[Query], sums: NDArray[Any], row_counts: NDArray[Any]
    ) -> NDArray[np.float32]:
        """Return (queries, classes) distances to the class means; infinite for an empty class."""
        gallery, method = self._gallery, self._gallery.method
        distances = np.full((len(queries), len(sums)), np.inf, np.float32)
        if (has_rows := row_counts > 0).any():
            distance_function = method.make_distance_function(
                [query[method.name] for query in queries],
                gallery.model,
                method.resolve_metric(None),
            )
            means = (sums[has_rows] / row_counts[has_rows, None]).astype(gallery.descriptors.dtype)
            distances[:, has_rows] = distance_function(means, np.ones(len(means), int))
        return distances

    def classify(self, queries: Sequence[Query], self_ids: SelfIds) -> list[Prediction]:
        gallery, labels = self._gallery, self.labels
        distances = self._compute_distances(queries, self._sums, self._row_counts)
        for query, image_ids, row in zip(queries, self_ids, distances, strict=True):
            for label in {labels[i] for i in image_ids if gallery.counts[i]} - {NO_LABEL}:
                own = gallery.read_descriptors(
                    np.array([i for i in image_ids if labels[i] == label])
                )
                row[label] = self._compute_distances(
                    [query], self._sums[[label]] - own.sum(0), self._row_counts[[label]] - len(own)
                ).item()
        return _predict_nearest_class(np.arange(len(self._sums)), distances)


class ClassModelClassifier(Classifier):
    """Ignores `self_ids`, because a training image cannot be removed from a fitted model."""

    def classify(self, queries: Sequence[Query], self_ids: SelfIds) -> list[Prediction]:
        (gallery,) = self.galleries
        method = gallery.method
        if dependency := find_missing_dependency(method):
            raise MissingDependencyError(f"{method.name} needs {dependency}")
        assert isinstance(method, ClassModel)
        descriptors = [query[method.name] for query in queries]
        classes, distances = method.compute_class_distances(descriptors, gallery.model)
        is_selected = np.isin(classes, np.flatnonzero(self.class_sizes))
        return _predict_nearest_class(classes[is_selected], distances[:, is_selected])


def create_classifier(
    galleries: Sequence[Gallery], labels: NDArray[Any], model: Model, threads: int = 1
) -> Classifier:
    """Return the classifier of a combination. `model` is needed only if it `uses_kernel_ridge`."""
    if uses_kernel_ridge(galleries):
        return KernelRidgeClassifier(galleries, labels, model, threads)
    match [gallery.method.classifier for gallery in galleries]:
        case ["class mean"]:
            return NearestMeanClassifier(galleries[0], labels)
        case ["class model"]:
            return ClassModelClassifier(galleries, labels)
        case _:
            return NearestNeighborClassifier(galleries, labels, threads)
