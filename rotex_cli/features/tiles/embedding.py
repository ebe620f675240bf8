"""From one pyramid level to the descriptors of circular tiles on it.

The level is filtered once, which gives rotation-invariant feature maps. A tile pools them by ring
and circular harmonic. A network maps those coefficients to a vector that identifies the location,
at any rotation and under reflection.

OpenCV is imported inside functions, so that reading stored descriptors does not load it.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rotex_cli.arrays import compute_gaussian_weights
from rotex_cli.features.backbone import weights
from rotex_cli.features.backbone.cell_responses import iterate_band_responses, round_frame_side
from rotex_cli.features.backbone.filter_bank import (
    ANGLES,
    CELL_SIZE,
    ORIENTATION_COUNT,
    TAPER_WIDTH,
    compute_taper,
)
from rotex_cli.features.backbone.layers import apply_projection_head
from rotex_cli.features.metrics import quantize_unit_vectors

WEIGHTS_NAME = "tiles"
TILE_DIAMETER = 64  # pixels of the tile's level
CELLS_PER_TILE = TILE_DIAMETER // CELL_SIZE
WINDOW_CELLS = CELLS_PER_TILE + 1  # the side that holds a tile at any half-cell shift
MAX_OVERHANG_CELLS = 2  # by which a tile may extend past the border
BAND_COUNT = 4
# The maps are the bands' energies, blob responses and edge responses; the intensity; its square.
INTENSITY_CHANNEL = 3 * BAND_COUNT
CHANNEL_COUNT = INTENSITY_CHANNEL + 2
RING_COUNT, HARMONIC_COUNT = 5, 5
RING_RADII, RING_SIGMA = np.linspace(0.7, 6.7, RING_COUNT), 0.75  # cells
MAX_RADIUS = RING_RADII[-1] + 3 * RING_SIGMA  # cells
RING_AREA_FRACTIONS = ((np.arange(RING_COUNT) + 0.5) / (RING_COUNT**2 / 2)).astype(np.float32)
CONTRAST_FLOOR = 0.05  # keeps the noise in a blank tile from being amplified
BLOCK_SIZE, BLOCK_MARGIN = 640, 24  # pixels: filtered at once per axis; discarded at a seam
POOLING_BATCH_SIZE = 24  # tiles whose cells are gathered at once, and stay in cache

_ORIENTATION_BASIS = np.float32([ANGLES**0, np.cos(ANGLES), np.sin(ANGLES)]) / ORIENTATION_COUNT
_BORDER_TAPER = compute_taper(np.arange(TAPER_WIDTH, dtype=np.float32)[:, None] + 0.5)
# Reorders a tile's sums to (harmonic, cosine or sine, channel and ring), without the variance.
_COEFFICIENT_INDICES = (
    np.arange((CHANNEL_COUNT - 1) * HARMONIC_COUNT * 2 * RING_COUNT)
    .reshape(-1, HARMONIC_COUNT, 2, RING_COUNT)
    .transpose(1, 2, 0, 3)
    .reshape(HARMONIC_COUNT, 2, -1)
)


def center_and_taper(level: NDArray, mask: NDArray[np.bool] | None = None) -> NDArray[np.float32]:
    """Return `level` minus its mean, tapered to zero at its border and outside `mask`."""
    import cv2

    valid = None if mask is None else mask.astype(np.uint8)
    values = np.subtract(level, cv2.mean(level, valid)[0], dtype=np.float32)
    taper = _BORDER_TAPER[: min(level.shape)]
    for view in values, values[::-1], values.T, values.T[::-1]:
        view[: len(taper)] *= taper
    if valid is not None:
        values *= compute_taper(cv2.distanceTransform(valid, cv2.DIST_L2, 3) - 0.5)
    return values


def _compute_block_maps(block: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the (CHANNEL_COUNT, rows, columns) maps of a zero-padded block."""
    import cv2

    if len(block) > block.shape[1]:  # the maps are invariant, and half as many filters are cached
        return _compute_block_maps(cv2.transpose(block)).swapaxes(1, 2)
    bottom, right = (round_frame_side(side) - side for side in block.shape)
    frame = cv2.copyMakeBorder(block, 0, bottom, 0, right, cv2.BORDER_CONSTANT)
    maps = np.empty((CHANNEL_COUNT, *(side // CELL_SIZE for side in frame.shape)), np.float32)
    energies, blobs, edges = maps[:INTENSITY_CHANNEL].reshape(3, BAND_COUNT, -1)
    for band, planes in enumerate(itertools.islice(iterate_band_responses(frame), BAND_COUNT)):
        responses = planes.reshape(ORIENTATION_COUNT, -1)
        np.matmul(_ORIENTATION_BASIS[0], np.abs(responses), out=energies[band])
        harmonics = _ORIENTATION_BASIS @ responses.view(np.float32)  # even and odd, interleaved
        blobs[band] = harmonics[0, ::2]
        np.square(harmonics[1:], out=harmonics[1:])
        np.add(harmonics[1, 1::2], harmonics[2, 1::2], out=edges[band])
    np.sqrt(edges, out=edges)
    rows = frame[::CELL_SIZE] + frame[1::CELL_SIZE]  # 3 x 3 sums around each cell's first pixel
    rows[1:] += frame[CELL_SIZE - 1 : -1 : CELL_SIZE]
    intensity = np.add(rows[:, ::CELL_SIZE], rows[:, 1::CELL_SIZE], out=maps[INTENSITY_CHANNEL])
    intensity[:, 1:] += rows[:, CELL_SIZE - 1 : -1 : CELL_SIZE]
    intensity *= 1 / (9 * math.tau)
    np.square(intensity, out=maps[-1])
    return maps


class _Span(NamedTuple):
    """One block's extent along an axis."""

    pixels: slice  # of the level, including margins
    source_cells: slice  # of the block's maps, excluding margins
    target_cells: slice  # of the level's maps


def _split_axis(length: int) -> Iterator[_Span]:
    inner_length = length - 2 * BLOCK_MARGIN
    count = max(1, math.ceil(inner_length / (BLOCK_SIZE - 2 * BLOCK_MARGIN)))
    seams = [(BLOCK_MARGIN + inner_length * n // count) // CELL_SIZE for n in range(1, count)]
    for start, stop in itertools.pairwise([0, *seams, math.ceil(length / CELL_SIZE)]):
        first = max(0, start - BLOCK_MARGIN // CELL_SIZE)
        yield _Span(
            slice(first * CELL_SIZE, stop * CELL_SIZE + BLOCK_MARGIN),
            slice(start - first, stop - first),
            slice(MAX_OVERHANG_CELLS + start, MAX_OVERHANG_CELLS + stop),
        )


def compute_level_maps(level: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return (rows, columns, CHANNEL_COUNT) maps of the result of `center_and_taper`.

    The maps are in gray levels, and are padded with zeros for tiles that overhang the border.
    """
    shape = (math.ceil(side / CELL_SIZE) + 2 * MAX_OVERHANG_CELLS + 1 for side in level.shape)
    maps = np.zeros((*shape, CHANNEL_COUNT), np.float32)
    for y, x in itertools.product(*map(_split_axis, level.shape)):
        block_maps = _compute_block_maps(level[y.pixels, x.pixels]).transpose(1, 2, 0)
        maps[y.target_cells, x.target_cells] = block_maps[y.source_cells, x.source_cells]
    return maps


@functools.cache
def _build_ring_kernels(phase: int) -> NDArray[np.float32]:
    """Return (WINDOW_CELLS ** 2, HARMONIC_COUNT * 2 * RING_COUNT) cosine and sine weights.

    The tile is shifted within the window by `divmod(phase, 2)` half cells in (y, x).
    """
    cells = np.indices((WINDOW_CELLS, WINDOW_CELLS)).reshape(2, -1).T
    offsets = cells - (CELLS_PER_TILE - 1) / 2 - np.divide(divmod(phase, 2), 2)
    is_used = (abs(offsets).max(1) <= CELLS_PER_TILE / 2) & (np.hypot(*offsets.T) <= MAX_RADIUS)
    y, x = offsets.T[..., None]
    rings = compute_gaussian_weights(np.hypot(y, x) - RING_RADII, RING_SIGMA) * is_used[:, None]
    rings /= rings.sum(0)
    harmonics = np.exp(1j * np.arange(HARMONIC_COUNT) * np.arctan2(y, x))
    harmonics[:, 1:] *= (y != 0) | (x != 0)
    kernels = np.stack([harmonics.real, harmonics.imag], axis=-1)[..., None] * rings[:, None, None]
    return kernels.reshape(len(y), -1).astype(np.float32)


@functools.cache
def _sum_ring_kernels() -> NDArray[np.float32]:
    """Return each phase's response to a constant map."""
    return np.array([_build_ring_kernels(phase).sum(0) for phase in range(4)])


def pool_harmonics(maps: NDArray[np.float32], corners: NDArray[np.float64]) -> NDArray[np.float32]:
    """Return the (N, CHANNEL_COUNT, HARMONIC_COUNT * 2 * RING_COUNT) weighted sums of N tiles.

    The intensity is relative to its mean on the tile, and the last channel is its variance.

    Args:
        maps: The result of `compute_level_maps`.
        corners: (N, 2) top and left edges of the tiles in cells, each a multiple of 0.5.
    """
    windows = sliding_window_view(maps, (WINDOW_CELLS, WINDOW_CELLS, CHANNEL_COUNT))[:, :, 0]
    sums = np.empty((len(corners), CHANNEL_COUNT, HARMONIC_COUNT * 2 * RING_COUNT), np.float32)
    cells, shifts = np.divmod((2 * corners).astype(np.intp) + 2 * MAX_OVERHANG_CELLS, 2)
    phases = shifts @ (2, 1)
    for phase in set(phases.tolist()):
        kernels, (tiles,) = _build_ring_kernels(phase), (phases == phase).nonzero()
        for start in range(0, len(tiles), POOLING_BATCH_SIZE):
            batch = tiles[start : start + POOLING_BATCH_SIZE]
            sums[batch] = (
                windows[*cells[batch].T].reshape(len(batch), len(kernels), -1).mT @ kernels
            )
    means = sums[:, INTENSITY_CHANNEL, :RING_COUNT] @ RING_AREA_FRACTIONS[:, None]
    sums[:, INTENSITY_CHANNEL] -= means * _sum_ring_kernels()[phases]
    sums[:, -1, :RING_COUNT] -= means * means
    return sums


def normalize_contrast(
    sums: NDArray[np.float32],
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the network's (N, HARMONIC_COUNT, 2, 65) input, and N contrasts in gray levels.

    The contrast is the standard deviation of the intensity plus the mean band energy, on the disc.
    """
    means = sums[:, :, :RING_COUNT] @ RING_AREA_FRACTIONS
    contrast = np.sqrt(np.maximum(means[:, -1], 0)) + means[:, :BAND_COUNT].sum(1) / BAND_COUNT
    coefficients = sums.reshape(len(sums), -1).take(_COEFFICIENT_INDICES, axis=1, mode="clip")
    coefficients *= 1 / (contrast + CONTRAST_FLOOR)[:, None, None, None]
    return coefficients, math.tau * contrast


def embed_coefficients(coefficients: NDArray[np.float32]) -> NDArray[np.int8]:
    """Return quantized unit vectors for the coefficients of `normalize_contrast`.

    Rotating the image rotates each harmonic's (cosine, sine) pair, so the magnitude of any real
    linear combination within a harmonic is invariant.
    """
    network = weights.load_weights(WEIGHTS_NAME)
    mixed = coefficients[:, 1:].transpose(1, 2, 0, 3) @ network["mixing"][:, None]
    np.square(mixed, out=mixed)
    magnitudes = np.sqrt(mixed[:, 0] + mixed[:, 1] + 1e-4)
    features = np.hstack([coefficients[:, 0, 0], *magnitudes])
    return quantize_unit_vectors(apply_projection_head(features, network))
