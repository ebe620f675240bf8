"""The stored form of `texture` descriptors: a 126-byte vector and two tag bytes.

An image has one descriptor per pyramid level, finest first and with no level skipped. A foreground
object on a plain background, such as a logo, adds one more, last. Only this module reads the tags.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rotex_cli.arrays import compute_offsets
from rotex_cli.features.metrics import quantize_unit_vectors

DIMENSIONS = 126
VECTOR_COLUMNS = slice(DIMENSIONS)
# The downscale: a level's number, or for a foreground object `FOREGROUND_STEPS_PER_OCTAVE` steps.
LEVEL_COLUMN = DIMENSIONS
# A level's weight, from 1 to `MAX_WEIGHT`, or `FOREGROUND_WEIGHT`.
WEIGHT_COLUMN = DIMENSIONS + 1
MAX_WEIGHT = 8
FOREGROUND_WEIGHT = 0
FOREGROUND_STEPS_PER_OCTAVE = 8


class PyramidGroup(NamedTuple):
    """The pyramids of N images that have the same number of levels."""

    image_indices: NDArray[np.intp]  # (N,)
    vectors: NDArray[np.int8]  # (levels * N, DIMENSIONS), by level and then by image
    weights: NDArray[np.float32]  # (levels, N)
    finest_levels: NDArray[np.float32]  # (N,)


class ForegroundGroup(NamedTuple):
    """The foreground objects of the N images that have one."""

    image_indices: NDArray[np.intp]  # (N,)
    vectors: NDArray[np.int8]  # (N, DIMENSIONS)
    octaves: NDArray[np.float32]  # (N,) log2 of the downscale to the normalized size


def encode_descriptors(vectors: NDArray, levels: ArrayLike, weights: ArrayLike) -> NDArray[np.int8]:
    """Pack N vectors, normalized to unit length, and their tags into (N, 128) descriptors."""
    quantized = quantize_unit_vectors(vectors[:, VECTOR_COLUMNS])
    return np.column_stack([quantized, levels, weights]).astype(np.int8)


def decode_pyramids(descriptors: NDArray[np.int8], counts: NDArray) -> Iterator[PyramidGroup]:
    """Group images by pyramid depth, given their concatenated descriptors and the count of each."""
    offsets = compute_offsets(counts)
    depths = counts - (descriptors[offsets + counts - 1, WEIGHT_COLUMN] == FOREGROUND_WEIGHT)
    for depth in np.flatnonzero(np.bincount(depths)):
        image_indices = np.flatnonzero(depths == depth)
        levels = descriptors[offsets[image_indices] + np.arange(depth)[:, None]]
        yield PyramidGroup(
            image_indices,
            levels.reshape(-1, descriptors.shape[1])[:, VECTOR_COLUMNS],
            levels[..., WEIGHT_COLUMN].astype(np.float32),
            levels[0, :, LEVEL_COLUMN].astype(np.float32),
        )


def decode_foregrounds(descriptors: NDArray[np.int8], counts: NDArray) -> ForegroundGroup:
    """Return the foreground objects among the concatenated descriptors of several images."""
    last = np.cumsum(counts) - 1
    image_indices = np.flatnonzero(descriptors[last, WEIGHT_COLUMN] == FOREGROUND_WEIGHT)
    selected = descriptors[last[image_indices]]
    octaves = selected[:, LEVEL_COLUMN] / np.float32(FOREGROUND_STEPS_PER_OCTAVE)
    return ForegroundGroup(image_indices, selected[:, VECTOR_COLUMNS], octaves)


def has_only_base_levels(descriptors: NDArray[np.int8], counts: NDArray) -> bool:
    """Return whether every image has exactly one descriptor: level 0, at `MAX_WEIGHT`."""
    tags = descriptors[:, LEVEL_COLUMN:].view("<i2")  # both bytes at once
    return len(descriptors) == len(counts) and bool((tags == MAX_WEIGHT << 8).all())


def compute_mean_vectors(descriptors: NDArray[np.int8], counts: NDArray) -> NDArray[np.float32]:
    """Return each image's weighted mean vector at unit length: (images, DIMENSIONS)."""
    vectors = descriptors[:, VECTOR_COLUMNS].astype(np.float32)
    if len(descriptors) > len(counts):
        weights = descriptors[:, [WEIGHT_COLUMN]]
        vectors *= np.where(weights == FOREGROUND_WEIGHT, MAX_WEIGHT, weights)
        vectors = np.add.reduceat(vectors, compute_offsets(counts))
    return vectors / np.sqrt(np.vecdot(vectors, vectors)).clip(1)[:, None]
