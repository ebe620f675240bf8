"""The `tiles` method: local descriptors on every pyramid level, by which `locate` and `dupes`
shortlist images."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.backbone import weights
from rotex_cli.features.backbone.banded_matrix import resample_lanczos
from rotex_cli.features.backbone.filter_bank import CELL_SIZE
from rotex_cli.features.base import Descriptors, DistanceFunction, Method, Model
from rotex_cli.features.settings import declare_setting
from rotex_cli.features.tiles import embedding, placement
from rotex_cli.features.tiles.embedding import TILE_DIAMETER, WEIGHTS_NAME
from rotex_cli.imaging.image import MaskedImage

DIMENSIONS = 48
# A global tile is the whole image, resized to a square.
GRID_KIND, KEYPOINT_KIND, GLOBAL_KIND = range(3)
# A tile's center (`x`, `y`) and diameter (`size`) are in pixels at the working resolution.
DESCRIPTOR_DTYPE = np.dtype(
    [
        ("vector", "i1", DIMENSIONS),
        ("x", "<f4"),
        ("y", "<f4"),
        ("size", "<f4"),
        ("kind", "<u2"),
        ("word", "<u2"),  # the nearest visual word: the tile's list in the inverted file
    ]
)
VOCABULARY_NAME = "tile_words"
MIN_CONTRAST = 1.0  # gray levels
MIN_FOREGROUND_CONTRAST = 8  # gray levels from the background
MIN_COVERAGE = 0.75  # the fraction of a tile that must lie inside the mask
MIN_BACKGROUND_MARGIN = 0.15  # around a foreground object, as a fraction of the shorter side
REFERENCE_AREA = 1024 * 1536  # pixels; the tile budget of a larger image grows in proportion
INTERMEDIATE_LEVEL_SIDE = 128  # the approximate shorter side of the one quarter-octave level stored
DENSE_SIDE_RANGE = 76, 128  # a query's shorter side is scaled into this range for its dense tiles
DENSE_LEVEL_COUNT = 5  # a quarter of an octave apart
MAX_UPSCALE = 1.5  # of the finest level, for matching magnified crops
MAX_QUERY_UPSCALE = 4  # of a tiny query
BATCH_SIZE = 128  # tiles per matrix product with the vocabulary
RANKING_TILE_COUNT = 16  # a query's coarsest tiles, by which `rotex query` ranks


class ImageRegion(NamedTuple):
    """The pixels to describe, and the position of their top left corner in the image."""

    gray: NDArray[np.uint8]
    mask: NDArray[np.bool] | None = None
    left: int = 0
    top: int = 0

    @classmethod
    def from_image(cls, image: MaskedImage) -> Self:
        """Select the mask's bounding box, or a foreground object with a margin of background."""
        rows, columns = image.bounding_box
        gray = image.gray[rows, columns]
        if image.mask is not None:
            mask = image.mask[rows, columns]
            return cls(gray, None if mask.all() else mask, columns.start, rows.start)
        if image.background is None:
            return cls(gray)
        is_foreground = np.abs(gray.astype(np.int16) - image.background) > MIN_FOREGROUND_CONTRAST
        profiles = np.any(is_foreground, 0), np.any(is_foreground, 1)
        margin = min(int(profile[::step].argmax()) for profile in profiles for step in (1, -1))
        padding = max(0, round(MIN_BACKGROUND_MARGIN * min(gray.shape)) - margin)
        padded = np.pad(gray, padding, constant_values=image.background)
        return cls(padded, None, -padding, -padding)


class _LevelPlan(NamedTuple):
    scale: float
    grid: Literal["gaps", "dense"] | None  # which grid tiles are added to the keypoints


class _PooledTiles(NamedTuple):
    """Tiles whose `descriptors` still lack their vectors, and their `pool_harmonics` sums."""

    descriptors: Descriptors
    sums: NDArray[np.float32]


class _Pyramid:
    """Rescales a region to one level at a time, and pools the tiles on it."""

    def __init__(self, region: ImageRegion) -> None:
        self._region, self._pixels = region, region.gray.astype(np.float32)

    def _resize_image(self, height: int, width: int) -> tuple[NDArray[np.float32], NDArray | None]:
        """Return the centered and tapered level of this size, and its mask."""
        import cv2

        level, mask = self._pixels, self._region.mask
        if level.shape != (height, width):
            level = resample_lanczos(level, (height, width))
        if mask is not None:
            coverage = mask * np.uint8(255)
            mask = cv2.resize(coverage, (width, height), interpolation=cv2.INTER_AREA) > 250
        return embedding.center_and_taper(level, mask), mask

    def pool_level(self, plan: _LevelPlan) -> Iterator[_PooledTiles]:
        """Yield the level's tiles that lie inside the mask, unless there are none."""
        import cv2

        region = self._region
        shape = tuple(round(side * plan.scale) for side in region.gray.shape)
        if min(shape) <= TILE_DIAMETER - CELL_SIZE:
            return
        level, mask = self._resize_image(*shape)
        corners = keypoints = placement.detect_keypoints(level)
        if plan.grid == "dense":
            corners = np.concatenate([keypoints, placement.place_dense_tiles(shape)])
        elif plan.grid == "gaps":
            corners = np.concatenate([keypoints, placement.place_gap_tiles(shape, keypoints)])
        centers = (corners + placement.CENTER_OFFSET_CELLS) * CELL_SIZE
        descriptors = np.zeros(len(corners), DESCRIPTOR_DTYPE)
        positions = (centers + 0.5) * region.gray.shape / shape + (region.top, region.left)
        descriptors["y"], descriptors["x"] = positions.T
        descriptors["size"], descriptors["kind"] = TILE_DIAMETER / plan.scale, GRID_KIND
        descriptors["kind"][: len(keypoints)] = KEYPOINT_KIND
        if mask is not None:
            window = (3 * TILE_DIAMETER // 4,) * 2  # a square of about the area of the rings
            coverage = cv2.blur(mask * np.uint8(255), window, borderType=cv2.BORDER_CONSTANT)
            is_covered = coverage[*centers.astype(int).T] >= 255 * MIN_COVERAGE
            descriptors, corners = descriptors[is_covered], corners[is_covered]
        if len(corners):
            maps = embedding.compute_level_maps(level)
            yield _PooledTiles(descriptors, embedding.pool_harmonics(maps, corners))

    def pool_global_tile(self) -> _PooledTiles:
        """Pool one tile over the whole region. It is invariant to resizing and to aspect ratio."""
        region = self._region
        height, width = region.gray.shape
        x, y, size = region.left + width / 2, region.top + height / 2, math.sqrt(height * width)
        descriptors = np.array([(0, x, y, size, GLOBAL_KIND, 0)], DESCRIPTOR_DTYPE)
        level, _ = self._resize_image(TILE_DIAMETER + 1, TILE_DIAMETER + 1)
        maps = embedding.compute_level_maps(level)
        return _PooledTiles(descriptors, embedding.pool_harmonics(maps, np.full((1, 2), 0.5)))


def _extract_features(region: ImageRegion, plans: Iterable[_LevelPlan]) -> Descriptors:
    """Return the global tile and each level's tiles, except those under `MIN_CONTRAST`."""
    pyramid = _Pyramid(region)
    levels = [pyramid.pool_global_tile()]
    for plan in plans:
        levels += pyramid.pool_level(plan)
    descriptors = np.concatenate([level.descriptors for level in levels], dtype=DESCRIPTOR_DTYPE)
    sums, contrast = np.concatenate([level.sums for level in levels]), np.empty(len(descriptors))
    for start in range(0, len(sums), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        coefficients, contrast[batch] = embedding.normalize_contrast(sums[batch])
        descriptors["vector"][batch] = embedding.embed_coefficients(coefficients)
    return descriptors[contrast > MIN_CONTRAST]


def assign_visual_words(vectors: NDArray[np.int8], count: int = 1) -> NDArray[np.uint16]:
    """Return the (N, count) nearest words of the shipped vocabulary, nearest first."""
    vocabulary = weights.load_weights(VOCABULARY_NAME)["words"]
    words = np.empty((len(vectors), count), np.uint16)
    for start in range(0, len(vectors), BATCH_SIZE):
        similarities = vectors[start : start + BATCH_SIZE].astype(np.float32) @ vocabulary.T
        for nearest in words[start : start + BATCH_SIZE].T:
            nearest[:] = similarities.argmax(1)
            similarities[np.arange(len(nearest)), nearest] = -np.inf
    return words


def _plan_scales(
    shape: tuple[int, ...], min_scale: float, max_scale: float, steps_per_octave: int, budget: float
) -> Iterator[float]:
    """Yield ascending scales while their estimated total of tiles stays within `budget`."""
    scale = min_scale
    while scale <= max(min_scale, max_scale):
        budget -= math.prod(math.ceil(side * scale / (TILE_DIAMETER / 2)) - 1 for side in shape)
        if budget < 0:
            return
        yield scale
        scale *= 2 ** (1 / steps_per_octave)


def extract_query_features(region: ImageRegion, max_count: int) -> Descriptors:
    """Return a query's tiles, on levels a quarter of an octave apart.

    They are the global tile, about `max_count` keypoints (more for an elongated region), and a
    dense grid around the center of the coarsest levels.
    """
    short_side = min(region.gray.shape)
    max_dense_scale = min(np.clip(short_side, *DENSE_SIDE_RANGE) / short_side, MAX_QUERY_UPSCALE)
    min_scale = max_dense_scale * 2 ** ((1 - DENSE_LEVEL_COUNT) / 4)
    max_scale = max(MAX_UPSCALE, 1.01 * max_dense_scale)
    budget = max_count * max(1, region.gray.size / short_side**2 / 2)
    scales = _plan_scales(region.gray.shape, min_scale, max_scale, 4, budget)
    plans = (
        _LevelPlan(scale, "dense" if index < DENSE_LEVEL_COUNT else None)
        for index, scale in enumerate(scales)
    )
    return _extract_features(region, plans)


def extract_index_features(region: ImageRegion, max_count: int) -> Descriptors:
    """Return the tiles to store: the global tile, then half-octave levels, coarsest first.

    There are at most `max_count` per `REFERENCE_AREA`; the finest levels are dropped first.
    """
    short_side = min(region.gray.shape)
    budget = max_count * max(1, region.gray.size / REFERENCE_AREA)
    min_scale = 2 ** (-math.floor(2 * math.log2(short_side / TILE_DIAMETER)) / 2)
    scales = list(_plan_scales(region.gray.shape, min_scale, MAX_UPSCALE, 2, budget))
    plans = [_LevelPlan(scale, "gaps") for scale in scales]
    if scales:  # a copy's levels may fall midway between its original's, where tiles agree least
        midpoints = (scale * 2**0.25 for scale in scales)
        midpoint = min(
            midpoints, key=lambda scale: abs(short_side * scale - INTERMEDIATE_LEVEL_SIDE)
        )
        plans.append(_LevelPlan(midpoint, None))
    return _extract_features(region, sorted(plans))[: int(budget)]


@dataclass(frozen=True)
class Tiles(Method):
    name = "tiles"
    version = 4
    metrics = ("cosine", "euclidean")

    most: int = declare_setting(4096, 64, 65_536)  # maximum tiles per `REFERENCE_AREA`

    def compute_fingerprint(self) -> str:
        return "".join(map(weights.compute_fingerprint, (WEIGHTS_NAME, VOCABULARY_NAME)))

    def extract(self, image: MaskedImage) -> Descriptors:
        descriptors = extract_index_features(ImageRegion.from_image(image), self.most)
        descriptors["word"] = assign_visual_words(descriptors["vector"])[:, 0]
        return descriptors

    def make_distance_function(
        self, queries: Sequence[Descriptors], model: Model, metric: str
    ) -> DistanceFunction:
        """Rank by the closest match of any of a query's coarsest tiles."""
        vectors = [query["vector"][:RANKING_TILE_COUNT] for query in queries]
        measure_distances = super().make_distance_function(vectors, model, metric)
        return lambda descriptors, counts: measure_distances(descriptors["vector"], counts)
