"""Training on annotated images: sparse strokes, or full masks."""

import functools
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.errors import InvalidArgumentError, LabelError, UnreadableImageError
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.pipelines.segment.annotations import Annotation
from rotex_cli.pipelines.segment.blocks import crop_level, load_at_scale, split_into_blocks
from rotex_cli.pipelines.segment.label_images import (
    FIRST_VALUE_CODE,
    GRAY_TO_COLOR,
    UNLABELLED_CODE,
    ZERO_CODE,
)
from rotex_cli.pipelines.segment.models import (
    MAX_MINORITY_SHARE,
    SegmentationModel,
    find_common_pixel_size,
)
from rotex_cli.pipelines.segment.pixel_classifier import MAX_CLASSES, Example, PixelClassifier
from rotex_cli.pipelines.segment.pixel_features import downsample_map
from rotex_cli.pipelines.segment.texture_model import (
    WINDOW_STRIDE_PIXELS,
    TextureExample,
    TextureModel,
    compute_texture_maps,
)

MAX_BLOCKS_PER_CLASS = 4  # of one image
MAX_POOLED_BLOCKS = 32  # of all images, unless more are needed to cover the classes
MAX_SHARE_BLOCKS = 4  # on which the usual share of each class is measured
PROTOTYPE_WINDOWS = 16  # side of the squares within which marked windows share a prototype
MAX_PROTOTYPES_PER_CLASS = 24
TEXTURE_TOLERANCE = 1.2  # a stroke samples less of a material than a patch does
MIN_KAPPA = 0.3
MIN_TEXTURE_SEPARATION = 0.45
MIN_CANVAS_SHARE = 0.8
MAX_UNMARKED_RATIO = 3  # predicted area of the foreground outside a full mask, over that within it


def _list_class_values(
    annotations: Sequence[Annotation],
) -> tuple[list[int], list[list[int]], bool]:
    """Return all class values, those of each annotation, and whether they are 0xRRGGBB colors."""
    is_color = any(annotation.labels.is_color for annotation in annotations)
    own_values = [
        [value * (GRAY_TO_COLOR if is_color > labels.is_color else 1) for value in labels.values]
        for labels in (annotation.labels for annotation in annotations)
    ]
    values = sorted(set().union(*own_values))
    return [0, *values] if len(values) == 1 else values, own_values, is_color


def _decode_marks(
    annotation: Annotation, own_values: list[int], values: list[int]
) -> NDArray[np.uint8]:
    """Return the (H, W) labels: 1 plus an index into `values`, or 0 for unlabelled."""
    table = np.zeros(256, np.uint8)
    table[FIRST_VALUE_CODE:][: len(own_values)] = np.searchsorted(values, own_values) + 1
    if values[0] == 0:  # a binary mask
        table[ZERO_CODE if annotation.labels.has_zero else UNLABELLED_CODE] = 1
    return np.asarray(cv2.LUT(annotation.labels.decompress_codes(), table))


def _crop_examples(
    annotation: Annotation, marks: NDArray[np.uint8], loader: ImageLoader
) -> tuple[list[Example], float | None]:
    """Return marked blocks of the image, evenly spread for each class; and its pixel size."""
    query = annotation.query
    try:
        reduced = loader.load_image(query.source, annotation.page)
        image = load_at_scale(loader, query.source, reduced, 1)
    except UnreadableImageError as error:
        raise LabelError(
            f"cannot read {query.query}, which --scribbles {annotation.name} annotates: {error}"
        ) from None
    if image.size[::-1] != marks.shape:
        raise LabelError(
            f"--scribbles {annotation.name} is {marks.shape[1]} x {len(marks)} pixels, but "
            f"{query.query} is {image.width} x {image.height}; save the labels at the image's size"
        )
    blocks = list(split_into_blocks(*marks.shape))
    counts = np.array(
        [cv2.calcHist([marks[core]], [0], None, [256], [0, 256]).ravel() for core, _, _ in blocks]
    )
    selected = set()
    for column in counts.T[1:][counts.any(0)[1:]]:
        indices = np.flatnonzero(column > column.max() / 16)
        selected.update(indices[sample_evenly(len(indices), MAX_BLOCKS_PER_CLASS)].tolist())
    boxes = [blocks[index][1] for index in sorted(selected)]
    return [Example(crop_level(image, box), marks[box].copy()) for box in boxes], reduced.pixel_size


def _fit_texture_model(examples: Sequence[Example]) -> TextureModel:
    """Fit to the windows under the marks, with a prototype for each part of each class's marks."""
    by_label: dict[int, list[TextureExample]] = {}
    for level, marks in examples:
        vectors = compute_texture_maps(level).vectors
        rows, columns = np.indices(vectors.shape[:2]) // PROTOTYPE_WINDOWS
        squares = rows * (columns.max() + 1) + columns
        for label in np.unique(marks[marks > 0]).tolist():
            weights = downsample_map((marks == label).astype(np.float32), WINDOW_STRIDE_PIXELS)
            totals = np.bincount(squares.ravel(), weights.ravel())
            for square in np.flatnonzero(totals > totals.max() / 3):
                is_member = (squares == square) & (weights > 0)
                example = TextureExample(label, vectors[is_member], weights[is_member])
                by_label.setdefault(label, []).append(example)
    return TextureModel.fit(
        [
            group[index]
            for group in by_label.values()
            for index in sample_evenly(len(group), MAX_PROTOTYPES_PER_CLASS)
        ],
        TEXTURE_TOLERANCE,
    )


def _separates_classes(classifier: PixelClassifier) -> bool:
    if classifier.pixel_model:
        return classifier.pixel_model.kappa >= MIN_KAPPA
    assert classifier.texture_model
    return classifier.texture_model.compute_separation() >= MIN_TEXTURE_SEPARATION


def _has_false_background(classifier: PixelClassifier, example: Example) -> bool:
    """Return whether the dominant label is really a blank canvas, with strokes drawn on it."""
    counts = np.bincount(example.marks.ravel())
    dominant = counts.argmax()
    stroke_area = counts[1:].sum() - counts[dominant]
    if not dominant or not stroke_area or counts[dominant] < MIN_CANVAS_SHARE * counts.sum():
        return False
    predicted = classifier.predict_mask(example.level)[example.marks == dominant]
    unmarked_area = np.count_nonzero(predicted[predicted != dominant])
    return bool(unmarked_area > MAX_UNMARKED_RATIO * stroke_area)


def _fit_classifier(examples: Sequence[Example], class_count: int, name: str) -> PixelClassifier:
    """Fit to `examples`. Raise `LabelError` if the result could only be wrong."""
    fit_texture = functools.partial(_fit_texture_model, examples)
    classifier = PixelClassifier.fit(examples, class_count, fit_texture)
    if not _separates_classes(classifier):
        raise LabelError(
            f"the classes of --scribbles {name} do not differ in intensity, color or texture; "
            "check that it belongs to the image, and mark each class with one value"
        )
    if _has_false_background(classifier, examples[0]):
        raise LabelError(
            f"--scribbles {name} reads as a full mask, but its background looks like the "
            "marked areas; draw two or more classes, on black or transparent"
        )
    return classifier


def _find_minority_values(
    classifier: PixelClassifier, examples: Sequence[Example], class_count: int
) -> frozenset[int]:
    """Return the mask values that cover at most `MAX_MINORITY_SHARE` of each sampled example."""
    values = set(range(1, class_count + 1))
    for index in sample_evenly(len(examples), MAX_SHARE_BLOCKS):
        mask = classifier.predict_mask(examples[index].level)
        values -= set(np.flatnonzero(np.bincount(mask.ravel()) > MAX_MINORITY_SHARE * mask.size))
    return frozenset(values)


def fit_from_scribbles(
    annotations: Sequence[Annotation],
    names: Sequence[str],
    queries: Sequence[QueryResult[Any]],
    loader: ImageLoader,
) -> SegmentationModel:
    """Fit to `annotations`, whose classes get `names` in ascending order of value.

    Of several annotated images, each that marks every class gets its own classifier. The other
    `queries` share one that is fitted to all.
    """
    values, own_values, is_color = _list_class_values(annotations)
    labels = [f"#{value:06x}" if is_color else str(value) for value in values]
    if names and len(names) != len(labels):
        raise InvalidArgumentError(
            f"--names has {len(names)} names, but --scribbles has {len(labels)} classes: "
            f"{', '.join(labels[:12])}; give one name for each, in that order"
        )
    if len(labels) > MAX_CLASSES:
        raise LabelError(f"a mask holds {MAX_CLASSES} classes, and --scribbles has {len(labels)}")
    pooled: list[Example] = []
    pooled_labels: set[int] = set()
    own_classifiers, pixel_sizes = {}, []
    sampled = set(sample_evenly(len(annotations), MAX_POOLED_BLOCKS).tolist())
    for index, (annotation, own) in enumerate(zip(annotations, own_values, strict=True)):
        marks = _decode_marks(annotation, own, values)
        examples, pixel_size = _crop_examples(annotation, marks, loader)
        pixel_sizes.append(pixel_size)
        marked: set[int] = set()
        for rank, example in enumerate(examples):
            marked |= (present := set(np.flatnonzero(np.bincount(example.marks.ravel())[1:])))
            is_sampled = index in sampled and rank < MAX_POOLED_BLOCKS / len(sampled)
            if is_sampled or not present <= pooled_labels:
                pooled.append(example)
                pooled_labels |= present
        if len(annotations) > 1 and len(marked) == len(labels):
            key = str(annotation.query.source), annotation.page or 1
            own_classifiers[key] = _fit_classifier(examples, len(labels), annotation.name)
    name = annotations[0].name
    if len(pooled_labels) < len(labels):
        raise LabelError(f"--scribbles {name} has one value throughout; mark two or more classes")
    own_paths = {path for path, _ in own_classifiers}
    is_shared = any(str(query.source) not in own_paths for query in queries)
    classifier = _fit_classifier(pooled, len(labels), name) if is_shared else None
    pixel_size = find_common_pixel_size(pixel_sizes)
    minority_values: frozenset[int] = frozenset()
    if classifier and len(queries) > 1:
        minority_values = _find_minority_values(classifier, pooled, len(labels))
    return SegmentationModel(
        list(names or labels), classifier, 1, pixel_size, own_classifiers, minority_values
    )
