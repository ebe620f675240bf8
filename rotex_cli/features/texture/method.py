"""The default method: one learned descriptor for each pyramid level of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_offsets
from rotex_cli.features.backbone import foreground, weights
from rotex_cli.features.base import (
    ConditionalDistanceFunction,
    Descriptors,
    DistanceFunction,
    Method,
    Model,
)
from rotex_cli.features.settings import declare_setting
from rotex_cli.features.texture import alignment, embedding, encoding
from rotex_cli.features.texture.pyramid import Crop, PyramidLevel, build_pyramid
from rotex_cli.features.texture.statistics import CROP_SIZE
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.resampling import limit_image_size

MIN_RECTANGLE_FRACTION = 0.85  # a rectangle that holds this fraction of a mask replaces the mask


def _convert_cosine_distance(distances: NDArray[np.float32], metric: str) -> NDArray[np.float32]:
    """Unit vectors at cosine distance d are at Euclidean distance sqrt(2 d)."""
    return np.sqrt(2 * distances) if metric == "euclidean" else distances


@dataclass(frozen=True)
class Texture(Method):
    name = "texture"
    version = 3
    metrics = ("cosine", "euclidean")
    min_side_pixels: ClassVar[int] = 24  # smaller crops find their material under half of the time

    steps: int = declare_setting(2, 1, 4)  # pyramid levels per octave
    tiles: int = declare_setting(4, 1, 64)  # maximum crops per level, excluding the center crop

    def compute_fingerprint(self) -> str:
        return weights.compute_fingerprint(embedding.WEIGHTS_NAME)

    def _build_levels(self, image: MaskedImage) -> list[PyramidLevel]:
        """Return the pyramid levels, then the normalized foreground object if there is one."""
        gray, mask = image.valid_crop, image.mask
        foreground_object = foreground.detect_foreground(gray, image.background)
        if (
            mask is None
            or foreground_object
            or gray.size >= MIN_RECTANGLE_FRACTION * np.count_nonzero(mask)
        ):
            levels = build_pyramid(gray, None, self.steps, self.tiles)
        else:
            box = image.bounding_box
            levels = build_pyramid(image.gray[box], mask[box], self.steps, self.tiles)
        if not levels:
            levels = [PyramidLevel(0, 1, [Crop(limit_image_size(gray, CROP_SIZE, CROP_SIZE))])]
        if foreground_object:
            steps = -encoding.FOREGROUND_STEPS_PER_OCTAVE * math.log2(foreground_object.scale)
            crop = Crop(foreground_object.render_normalized_crop())
            levels.append(PyramidLevel(round(steps), encoding.FOREGROUND_WEIGHT, [crop]))
        return levels

    def extract(self, image: MaskedImage) -> Descriptors:
        return self.extract_batch([image])[0]

    def extract_batch(self, images: Sequence[MaskedImage]) -> list[Descriptors]:
        if not images:
            return []
        pyramids = [self._build_levels(image) for image in images]
        levels = [level for pyramid in pyramids for level in pyramid]
        vectors = embedding.embed_crops(
            [[crop for level in pyramid for crop in level.crops] for pyramid in pyramids]
        )
        vectors *= np.array([[crop.weight] for level in levels for crop in level.crops], np.float32)
        descriptors = encoding.encode_descriptors(
            np.add.reduceat(vectors, compute_offsets([len(level.crops) for level in levels])),
            [level.number for level in levels],
            [math.ceil(encoding.MAX_WEIGHT * level.weight) for level in levels],
        )
        return np.split(descriptors, compute_offsets([len(pyramid) for pyramid in pyramids])[1:])

    def make_distance_function(
        self, queries: Sequence[Descriptors], model: Model, metric: str
    ) -> DistanceFunction:
        """Compare pyramids at their best scale shift, as `alignment` defines."""
        aligner = alignment.ScaleAligner(queries, self.steps)
        return lambda descriptors, counts: _convert_cosine_distance(
            aligner.compute_distances(descriptors, counts), metric
        )

    def make_fixed_scale_distance_function(
        self, queries: Sequence[Descriptors], metric: str
    ) -> ConditionalDistanceFunction:
        """Compare pyramids at given (queries, images) magnifications, at the working resolution.

        A pair with no level in common at its scale has a cosine distance of 1.
        """
        aligner = alignment.ScaleAligner(queries, self.steps)
        return lambda descriptors, counts, scales: _convert_cosine_distance(
            aligner.compute_distances(descriptors, counts, scales), metric
        )

    def estimate_scales(
        self, query: Descriptors, descriptors: Descriptors, counts: NDArray
    ) -> NDArray[np.float64]:
        """Return the query's magnification relative to each image, at the working resolution."""
        return alignment.estimate_scales(query, descriptors, counts, self.steps)

    def pool_descriptors(self, descriptors: Descriptors, counts: NDArray) -> NDArray[np.float32]:
        return encoding.compute_mean_vectors(descriptors, counts)
