"""The classifier that scribbles and patches both train.

Classes that intensity or color can separate are separated at pixel scale, by `PixelModel`. The
others form groups, within which `TextureModel` decides:

    P(class) = P(group | pixel features) * P(class | group, texture)

Texture descriptors cost several times as much, and are computed only where a group needs them.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.regions.feature_maps import FeatureLevel
from rotex_cli.features.regions.material_descriptors import QUANTIZATION_SCALE, TEXTURE_COLUMNS
from rotex_cli.pipelines.segment.pixel_features import erode_mask
from rotex_cli.pipelines.segment.pixel_model import PixelModel, PixelSamples, sample_pixels
from rotex_cli.pipelines.segment.texture_model import (
    REJECTION_DISTANCE,
    WINDOW_STRIDE_PIXELS,
    TextureModel,
    compute_texture_maps,
)

MAX_CLASSES = 255  # a palette's entries, less one for no class
MIN_CHROMA_RANGE = 6  # intensity levels over all examples, below which color is ignored
MAX_COLOR_OVERLAP = 0.1  # of two classes' histograms, for their colors to separate them
# The same for full masks, whose samples include the mixed colors along every boundary.
MAX_MASK_COLOR_OVERLAP = 0.45
MAX_SMOOTH_ROUGHNESS = 0.33  # multiple of the gradient at the boundary of two classes
# Different textures are separated by color only if it differs by this multiple of their roughness.
MIN_COLOR_GAP = 6
MAX_PLAIN_ROUGHNESS = 3  # intensity levels
MAX_PLAIN_COLOR_DISTANCE = 10  # intensity levels
MIN_PLAIN_SHARE = 0.25  # of a class's points
PURITY_DIAMETER = 11  # windows
WRAP_WINDOWS = 3


class Example(NamedTuple):
    """A block of an image with (H, W) class labels from 1. The label 0 is unlabelled."""

    level: FeatureLevel
    marks: NDArray[np.uint8]


def split_channels(level: FeatureLevel, channel_count: int) -> NDArray[np.uint8]:
    """Return a level as a (`channel_count`, H, W) array: luma, or YCrCb."""
    if channel_count == 1:
        return np.asarray(level.gray[None])
    if level.rgb is None:
        return np.array([level.gray, *np.full((2, *level.gray.shape), 128, np.uint8)])
    return np.array(cv2.split(cv2.cvtColor(level.rgb, cv2.COLOR_RGB2YCrCb)))


def _sample_examples(examples: Sequence[Example], class_count: int) -> PixelSamples:
    chroma = np.hstack(
        [
            cv2.cvtColor(level.rgb[::3, ::3], cv2.COLOR_RGB2YCrCb)[..., 1:].reshape(-1, 2).T
            for level, _ in examples
            if level.rgb is not None
        ]
        or [np.zeros((2, 1))]
    )
    channel_count = 3 if np.ptp(chroma, axis=1).max() > MIN_CHROMA_RANGE else 1
    fraction = min(1, 2 * class_count / len(examples))
    return PixelSamples.concatenate(
        [
            sample_pixels(split_channels(level, channel_count), marks, fraction)
            for level, marks in examples
        ]
    )


class _ClassStatistics(NamedTuple):
    histograms: NDArray[np.float64]  # (C, 256), each with a sum of 1
    color: NDArray[np.float32]  # (C,)
    roughness: float

    @classmethod
    def from_samples(cls, samples: PixelSamples, label: int) -> Self:
        is_member = samples.is_marked & (samples.labels == label)
        colors = samples.colors[is_member]
        counts = np.array([np.bincount(np.rint(c).astype(int), minlength=256) for c in colors.T])
        histograms = np.asarray(cv2.GaussianBlur(counts / len(colors), (7, 1), 1))
        return cls(histograms, np.median(colors, 0), float(np.median(samples.roughness[is_member])))


def _differ_in_texture(model: TextureModel, labels: tuple[int, int]) -> bool:
    first, second = (model.prototypes[model.labels == label, TEXTURE_COLUMNS] for label in labels)
    distances = np.linalg.norm(first[:, None] - second, axis=2)
    return bool(distances.size and distances.min() > REJECTION_DISTANCE * QUANTIZATION_SCALE)


def _group_classes(
    samples: PixelSamples, class_count: int, max_overlap: float, stored_texture: TextureModel | None
) -> list[list[int]]:
    """Return the connected components of the pairs of labels that need texture to separate."""
    labels = range(1, class_count + 1)
    statistics = {label: _ClassStatistics.from_samples(samples, label) for label in labels}
    groups = {label: [label] for label in labels}
    for pair in itertools.combinations(labels, 2):
        if groups[pair[0]] is groups[pair[1]]:
            continue
        first, second = (statistics[label] for label in pair)
        roughness = min(first.roughness, second.roughness)
        # Against a smooth class, an edge and the local energy mark the boundary.
        needs_texture = roughness >= MAX_SMOOTH_ROUGHNESS * samples.get_edge_gradient(pair)
        overlap = np.minimum(first.histograms, second.histograms).sum(1).min()
        needs_texture &= overlap > max_overlap
        if stored_texture:  # patches do not show how the lighting varies over an image
            is_close = np.linalg.norm(first.color - second.color) < MIN_COLOR_GAP * roughness
            needs_texture |= is_close and _differ_in_texture(stored_texture, pair)
            needs_texture &= np.isin(pair, stored_texture.labels).all()
        if needs_texture:
            merged = sorted(groups[pair[0]] + groups[pair[1]])
            groups |= dict.fromkeys(merged, merged)
    return [group for label, group in groups.items() if label == group[0]]


def _list_plain_colors(samples: PixelSamples) -> NDArray[np.float32]:
    """Return the distinct (N, C) colors of smooth points, of the classes that have many."""
    labels, colors = samples.labels[samples.is_marked], samples.colors[samples.is_marked]
    is_plain = samples.roughness[samples.is_marked] <= MAX_PLAIN_ROUGHNESS
    is_plain_class = np.bincount(labels, is_plain) > MIN_PLAIN_SHARE * np.bincount(labels)
    return np.unique(colors[is_plain & is_plain_class[labels]].round(), axis=0)


@dataclass(frozen=True)
class PixelClassifier:
    groups: list[list[int]]  # of labels
    pixel_model: PixelModel | None  # predicts a group, counted from 1; `None` for a single group
    texture_model: TextureModel | None
    plain_colors: NDArray[np.float32]  # (N, C) colors of smooth areas of the examples

    @classmethod
    def fit(
        cls,
        examples: Sequence[Example],
        class_count: int,
        texture: TextureModel | Callable[[], TextureModel] | None,
    ) -> Self:
        """Fit to `examples`, which together have each label from 1 to `class_count`.

        `texture` is a model of the classes that have stored descriptors, or a function that fits
        one of all classes if it is needed.
        """
        samples = _sample_examples(examples, class_count)
        if callable(texture):
            is_full = all(np.count_nonzero(marks) > marks.size / 2 for _, marks in examples)
            max_overlap = MAX_MASK_COLOR_OVERLAP if is_full else MAX_COLOR_OVERLAP
            groups = _group_classes(samples, class_count, max_overlap, None)
            texture = texture() if len(groups) < class_count else None
        elif texture:
            groups = _group_classes(samples, class_count, MAX_COLOR_OVERLAP, texture)
        else:
            groups = [[label] for label in range(1, class_count + 1)]
        group_numbers = np.zeros(class_count + 1, np.uint8)
        for number, group in enumerate(groups, 1):
            group_numbers[group] = number
        pixel_model = None
        if len(groups) > 1 or not texture:
            pixel_model = PixelModel.fit(samples._replace(labels=group_numbers[samples.labels]))
        return cls(groups, pixel_model, texture, _list_plain_colors(samples))

    @classmethod
    def from_texture(cls, model: TextureModel) -> Self:
        """Return a classifier that separates all classes of `model` by texture alone."""
        return cls([np.unique(model.labels).tolist()], None, model, np.empty((0, 1), np.float32))

    def has_plain_class(self, rgb: NDArray[np.uint8]) -> bool:
        """Return whether some class is smooth and has the (3,) color `rgb`."""
        color = cv2.cvtColor(rgb[None, None], cv2.COLOR_RGB2YCrCb)[0, 0]
        differences = self.plain_colors - color[: self.plain_colors.shape[1]]
        return bool((np.linalg.norm(differences, axis=1) <= MAX_PLAIN_COLOR_DISTANCE).any())

    def predict_mask(self, level: FeatureLevel) -> NDArray[np.uint8]:
        """Return the (H, W) label of each pixel of `level`, from 1; 0 where no class fits."""
        if self.pixel_model is None:
            assert self.texture_model
            labels, is_unknown = self.texture_model.predict_labels(compute_texture_maps(level))
            return labels * ~is_unknown
        channels = split_channels(level, self.pixel_model.color_bounds.shape[1])
        group_map = self.pixel_model.predict_labels(channels)
        mask = np.array([0, *(group[0] for group in self.groups)], np.uint8)[group_map]
        maps = None
        for number, group in enumerate(self.groups, 1):
            if not self.texture_model or group[0] not in self.texture_model.labels:
                continue
            # A window that contains another group resembles no prototype, and is not rejected.
            is_member = group_map == number
            is_pure = _find_pure_areas(is_member)
            if (is_member if len(group) > 1 else is_pure).any():
                maps = maps or compute_texture_maps(level)
                labels, is_unknown = self.texture_model.select_labels(group).predict_labels(maps)
                np.copyto(mask, labels * ~(is_unknown & is_pure), where=is_member)
        return mask


def _find_pure_areas(mask: NDArray[np.bool]) -> NDArray[np.bool]:
    """Return the pixels of `mask` whose surrounding texture windows lie wholly within it."""
    stride = WINDOW_STRIDE_PIXELS
    eroded = cv2.erode(mask.view(np.uint8), np.ones((stride, stride), np.uint8), anchor=(0, 0))
    # The filters wrap around, so the opposite side of the image is a neighbor too.
    padded = np.pad(eroded[::stride, ::stride] > 0, WRAP_WINDOWS, "wrap")
    inner = slice(WRAP_WINDOWS, -WRAP_WINDOWS)
    is_pure = erode_mask(padded, PURITY_DIAMETER)[inner, inner]
    return is_pure.repeat(stride, 0).repeat(stride, 1)[: len(mask), : mask.shape[1]]
