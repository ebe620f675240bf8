"""The `regions` method: layers of clustered windows, each of which covers the whole image."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_offsets
from rotex_cli.features.backbone import weights
from rotex_cli.features.base import Descriptors, DistanceFunction, Method, Model
from rotex_cli.features.metrics import compute_squared_distances
from rotex_cli.features.regions import encoding
from rotex_cli.features.regions.feature_maps import WEIGHTS_NAME, FeatureLevel
from rotex_cli.features.regions.material_descriptors import (
    QUANTIZATION_SCALE,
    cluster_windows,
    compute_material_vectors,
)
from rotex_cli.features.regions.windows import Grid, Pooling, pool_level
from rotex_cli.imaging.image import MaskedImage

MIN_LEVEL_SIDE = 48  # pixels; an image is not downscaled below this


class Layer(NamedTuple):
    scale: float
    pooling: Pooling
    max_descriptors: int
    min_windows_per_descriptor: int  # so that small images take less space


SMALL_POOLING = Pooling(compute_material_vectors, stride=2, sigma=2.3)
LARGE_POOLING = Pooling(compute_material_vectors, stride=4, sigma=4.6)
LAYERS = (
    Layer(1, LARGE_POOLING, 48, 6),
    Layer(1, SMALL_POOLING, 80, 8),
    Layer(1 / 2, SMALL_POOLING, 48, 6),
    Layer(1 / 4, SMALL_POOLING, 24, 6),
)
MAIN_LAYER = 0  # represents the image as a whole
MATERIAL_LAYERS = range(len(LAYERS))


def compute_layer_grids(level: FeatureLevel, layers: Sequence[int]) -> Iterator[tuple[int, Grid]]:
    """Yield the index and the grid of each of `layers` that the image is large enough for.

    `level` is the image at the working resolution.
    """
    for scale in dict.fromkeys(LAYERS[layer].scale for layer in layers):
        if scale < 1 and scale * min(level.gray.shape) < MIN_LEVEL_SIDE:
            continue
        selected = [layer for layer in layers if LAYERS[layer].scale == scale]
        grids = pool_level(
            level.rescale_level(scale), [LAYERS[layer].pooling for layer in selected]
        )
        for layer, grid in zip(selected, grids, strict=True):
            if scale == 1 or grid.coverage.any():  # a thin mask may vanish when downscaled
                yield layer, grid


def encode_layer(layer: int, grid: Grid) -> Descriptors:
    """Reduce the window vectors of one layer to its stored descriptors."""
    count = math.ceil(np.count_nonzero(grid.valid) / LAYERS[layer].min_windows_per_descriptor)
    max_count = min(LAYERS[layer].max_descriptors, count)
    return cluster_windows(grid, max_count, layer)


def _select_main_layer(descriptors: Descriptors, counts: NDArray) -> tuple[Descriptors, NDArray]:
    """Return the `MAIN_LAYER` descriptors of several images, and each image's offset among them."""
    is_main = descriptors["layer"] == MAIN_LAYER
    main_counts = np.add.reduceat(is_main, compute_offsets(counts), dtype=int)
    return descriptors[is_main], compute_offsets(main_counts)


@dataclass(frozen=True)
class Regions(Method):
    name = "regions"
    version = 4
    metrics = ("euclidean",)
    metric_restriction = "its vectors are compared as points"
    required_channels = ("rgb",)  # an area without texture is a region too
    min_side_pixels = 16

    def compute_fingerprint(self) -> str:
        return weights.compute_fingerprint(WEIGHTS_NAME)

    def extract(self, image: MaskedImage) -> Descriptors:
        level = FeatureLevel.from_image(image)
        grids = compute_layer_grids(level, range(len(LAYERS)))
        return np.concatenate([encode_layer(layer, grid) for layer, grid in grids])

    def make_distance_function(
        self, queries: Sequence[Descriptors], model: Model, metric: str
    ) -> DistanceFunction:
        """Use the chamfer distance: the mean, over the query's area, of the distance to the most
        similar region of the image."""
        main_queries = [encoding.select_layers(query, MAIN_LAYER) for query in queries]

        def measure_distances(descriptors: Descriptors, counts: NDArray) -> NDArray[np.float32]:
            references, offsets = _select_main_layer(descriptors, counts)
            distances = np.empty((len(main_queries), len(counts)), np.float32)
            for query, row in zip(main_queries, distances, strict=True):
                squared = compute_squared_distances(query["vector"], references["vector"])
                nearest = np.sqrt(np.minimum.reduceat(squared, offsets, axis=1))
                row[:] = np.average(nearest, 0, query["share"]) / QUANTIZATION_SCALE
            return distances

        return measure_distances

    def pool_descriptors(self, descriptors: Descriptors, counts: NDArray) -> NDArray[np.float32]:
        """Return the area-weighted mean vector of each image, in units of distance."""
        main, offsets = _select_main_layer(descriptors, counts)
        areas = main["share"][:, None].astype(np.float32)
        sums = np.add.reduceat(main["vector"] * areas, offsets)
        return sums / (np.add.reduceat(areas, offsets) * QUANTIZATION_SCALE)
