"""From crops to unit vectors: fixed statistics and learned textons, then a projection head."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_offsets
from rotex_cli.features.backbone import filter_bank, weights
from rotex_cli.features.backbone.filter_bank import BAND_STRIDES, CELL_SIZE
from rotex_cli.features.backbone.layers import TextonLayers, apply_projection_head
from rotex_cli.features.backbone.local_invariants import (
    NEIGHBORHOOD_OFFSETS,
    compute_local_invariants,
)
from rotex_cli.features.texture.pyramid import Crop
from rotex_cli.features.texture.statistics import CROP_SIZE, GRID_SIZE, compute_statistics

WEIGHTS_NAME = "texture"
BATCH_SIZE = 12  # crops: enough to amortize numpy's call overhead, and few enough to stay in cache
MIN_CROP_SIDE = 64  # pixels; in a smaller crop, the border would dominate the texture
STD_FLOOR = 1e-3  # gray levels; keeps a constant crop at zero
# Textons are sampled at three cells in eight, on a sheared lattice. Unlike a square lattice, it has
# points in every row and column, so it does not alias with an axis-aligned weave.
LATTICE_POINTS, LATTICE_PERIOD = 3, 8


@functools.lru_cache(maxsize=16)
def _build_taper_window(height: int, width: int) -> NDArray[np.float32]:
    centers = (np.arange(side, dtype=np.float32) + 0.5 for side in (height, width))
    return np.outer(*(filter_bank.compute_taper(np.minimum(axis, axis[::-1])) for axis in centers))


def normalize_and_pad(crop: Crop) -> NDArray[np.float32]:
    """Return a `CROP_SIZE` frame with the crop in its top left corner, standardized and tapered.

    A side under `MIN_CROP_SIDE` is first extended by reflection.
    """
    pixels, coverage = crop.pixels, crop.coverage
    if min(pixels.shape) < MIN_CROP_SIDE:
        deficits = (max(0, MIN_CROP_SIDE - side) for side in pixels.shape)
        padding = [(deficit // 2, deficit - deficit // 2) for deficit in deficits]
        pixels = np.pad(pixels, padding, "symmetric")
        coverage = None if coverage is None else np.pad(coverage, padding, "symmetric")
    values = pixels.astype(np.float32)
    if coverage is None:
        area = values.size
        values -= values.sum() / area
    else:
        area = np.vdot(coverage, coverage)
        values -= np.vdot(values, coverage) / coverage.sum()
        values *= coverage
    values *= 1 / (math.sqrt(np.vdot(values, values) / area) + STD_FLOOR)
    values *= _build_taper_window(*values.shape)
    if values.shape == (CROP_SIZE, CROP_SIZE):
        return values
    frame = np.zeros((CROP_SIZE, CROP_SIZE), np.float32)
    frame[: len(values), : values.shape[1]] = values
    return frame


@functools.cache
def _build_lattice() -> tuple[list[NDArray[np.intp]], NDArray[np.intp]]:
    """Return the sample points' flat indices in each band, and their neighborhoods' in a frame.

    The first row and column of cells are left out, since the taper is near zero there.
    """
    y, x = np.divmod(np.arange(GRID_SIZE**2), GRID_SIZE)
    is_sampled = ((LATTICE_POINTS * x + y) % LATTICE_PERIOD < LATTICE_POINTS) & (x > 0) & (y > 0)
    y, x = CELL_SIZE * y[is_sampled], CELL_SIZE * x[is_sampled]
    band_indices = [(y * CROP_SIZE // stride + x) // stride for stride in BAND_STRIDES]
    return band_indices, y * CROP_SIZE + x + NEIGHBORHOOD_OFFSETS @ [[CROP_SIZE], [1]]


def compute_fixed_features(
    crops: Sequence[Crop],
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the network's inputs: (N, 330) statistics and (N, 64, 361) local invariants."""
    frames = np.stack([normalize_and_pad(crop) for crop in crops])
    spectra = filter_bank.compute_spectrum(frames)
    bands = list(filter_bank.compute_responses(spectra))
    band_indices, pixel_indices = _build_lattice()
    samples = [
        band.reshape(*band.shape[:2], -1).take(indices, axis=2, mode="clip")
        for band, indices in zip(bands, band_indices, strict=True)
    ]
    neighborhoods = frames.reshape(len(frames), -1).take(pixel_indices, axis=1, mode="clip")
    invariants, _ = compute_local_invariants(np.stack(samples, axis=1), neighborhoods)
    return compute_statistics(spectra, bands), invariants


def embed_crops(images: Sequence[Sequence[Crop]]) -> NDArray[np.float32]:
    """Return a unit vector for every crop of every image, in order.

    No matrix product spans two images, so the result does not depend on how images are batched.
    """
    network = weights.load_weights(WEIGHTS_NAME)
    texton_layers, features = TextonLayers(network), []
    for batch in itertools.batched(itertools.chain(*images), BATCH_SIZE, strict=False):
        statistics, invariants = compute_fixed_features(batch)
        mean_weights = np.full(invariants.shape[2], 1 / invariants.shape[2], np.float32)
        means = [mean_weights @ texton_layers.compute_activations(crop) for crop in invariants]
        features.append(
            np.hstack([statistics, texton_layers.compute_pooled_roots(np.array(means))])
        )
    offsets = compute_offsets([len(crops) for crops in images])
    by_image = np.split(np.concatenate(features), offsets[1:])
    return np.concatenate([apply_projection_head(rows, network) for rows in by_image])
