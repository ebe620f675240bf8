"""Splitting one class of a mask into objects, by a watershed on its distance transform.

Each tile is flooded from every local maximum of the distance. Adjacent basins are then merged over
the whole image unless a neck separates them. A tile's border is no neck, so an object that crosses
it is counted once, whatever its length.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet
from skimage.segmentation import watershed

from rotex_cli.pipelines.segment.blocks import Box
from rotex_cli.pipelines.segment.pixel_features import blur_map, dilate_map

TILE_PIXELS = 1536
MAX_DISTANCE_PIXELS = 256  # also the margin of a tile; wider necks are not detected
DISTANCE_SIGMA = 1.5  # pixels
# A neck's distance is below the lower of its two peaks by this fraction, and by this many pixels.
NECK_FRACTION, NECK_PIXELS = 0.22, 0.7
# A basin is a spur of its neighbor if its peak is below both of these.
MAX_SPUR_PIXELS, MAX_SPUR_FRACTION = 6, 0.15
MIN_AREA_PIXELS = 12
SEAM_WIDTH_PIXELS = 9
SEAM_CONTRAST = 0.25  # fraction of the contrast between the class and its surroundings
SEAM_NOISE_FACTOR = 3  # times the upper quartile of the top-hat response within the class
MAX_SPECK_PIXELS = 60
SPECK_NOISE_FACTOR = 4  # times the seams' noise threshold

type ObjectImage = NDArray[np.uint16] | NDArray[np.int32]


class Saddles(NamedTuple):
    """The highest crossing between each of N pairs of adjacent basins."""

    pairs: NDArray[np.int64]  # (N, 2)
    heights: NDArray[np.float32]  # (N,)


def iter_tiles(shape: tuple[int, ...], margin: int) -> Iterator[tuple[Box, Box]]:
    """Yield each tile with its `margin`, and the tile's position within that."""
    for top, left in itertools.product(*(range(0, side, TILE_PIXELS) for side in shape)):
        rows, columns = (
            slice(max(0, start - margin), start + TILE_PIXELS + margin) for start in (top, left)
        )
        y, x = top - rows.start, left - columns.start
        yield (rows, columns), (slice(y, y + TILE_PIXELS), slice(x, x + TILE_PIXELS))


def _find_gaps(mask: NDArray[np.bool], intensity: NDArray[np.uint8]) -> NDArray[np.bool]:
    """Return the outside of `mask`, with the seams: thin lines whose intensity tends toward that
    outside. They lie between closely packed objects, and are too narrow for the classifier."""
    contrast = cv2.mean(intensity, (~mask).view(np.uint8))[0]
    contrast -= cv2.mean(intensity, mask.view(np.uint8))[0]
    smooth = cv2.GaussianBlur(intensity if contrast > 0 else ~intensity, (0, 0), 1)
    kernel = np.ones((SEAM_WIDTH_PIXELS, SEAM_WIDTH_PIXELS), np.uint8)
    top_hat = cv2.morphologyEx(smooth, cv2.MORPH_TOPHAT, kernel)
    noise = SEAM_NOISE_FACTOR * (float(np.quantile(top_hat[mask][::3], 0.75)) + 1)
    threshold = max(SEAM_CONTRAST * abs(contrast), noise)
    outside = ~mask | (top_hat > threshold)
    _, components, statistics, _ = cv2.connectedComponentsWithStats(outside.view(np.uint8))
    is_seam = statistics[:, cv2.CC_STAT_AREA] > MAX_SPECK_PIXELS
    # A speck is noise, unless it is strong enough to be the gap between small objects.
    is_seam[components[top_hat > max(threshold, SPECK_NOISE_FACTOR * noise)]] = True
    return np.asarray(outside & is_seam[components])


def _compute_distances(mask: NDArray[np.bool], intensity: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the smoothed distance to the nearest outline or seam; -1 outside `mask`."""
    solid = (~_find_gaps(mask, intensity)).view(np.uint8)
    distances = cv2.distanceTransform(solid, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    smooth = blur_map(np.minimum(distances, MAX_DISTANCE_PIXELS, dtype=np.float32), DISTANCE_SIGMA)
    return np.where(mask, smooth, np.float32(-1))


def _find_saddles(basins: NDArray[np.int32], distances: NDArray[np.float32]) -> Saddles:
    pairs, heights = [], []
    for first, second in (np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1]):
        crossings = (basins[first] != basins[second]) & (basins[first] > 0) & (basins[second] > 0)
        pairs.append(np.column_stack([basins[first][crossings], basins[second][crossings]]))
        heights.append(np.minimum(distances[first][crossings], distances[second][crossings]))
    order = np.argsort(-(height := np.concatenate(heights)))
    unique_pairs, firsts = np.unique(np.concatenate(pairs)[order], axis=0, return_index=True)
    return Saddles(unique_pairs.astype(np.int64), height[order[firsts]])


def _merge_basins(peaks: NDArray[np.float32], saddles: Saddles) -> NDArray[np.intp]:
    """Return a representative for each basin, merging pairs in descending order of saddle."""
    groups, heights = DisjointSet(range(len(peaks))), peaks.tolist()
    order = np.argsort(-saddles.heights, kind="stable")
    for pair, saddle in zip(
        saddles.pairs[order].tolist(), saddles.heights[order].tolist(), strict=True
    ):
        lower, higher = sorted(heights[groups[basin]] for basin in pair)
        has_neck = lower - saddle >= max(NECK_PIXELS, NECK_FRACTION * lower)
        if not has_neck or lower < min(MAX_SPUR_PIXELS, MAX_SPUR_FRACTION * higher):
            groups.merge(*pair)
            heights[groups[pair[0]]] = higher
    return np.array([groups[basin] for basin in range(len(peaks))])


def label_objects(mask: NDArray[np.uint8], value: int, intensity: NDArray[np.uint8]) -> ObjectImage:
    """Return the (H, W) image of object numbers, from 1, for the pixels of `mask` with `value`.

    `intensity` is the (H, W) image. The result has 16 bits unless the count needs 32.
    """
    tiles, saddles, count = [], [], 0
    peaks, areas = [np.zeros(1, np.float32)], [np.zeros(1, np.intp)]
    # The basins of the previous tiles' last row and last column.
    above, left = np.zeros(mask.shape[1], np.int32), np.zeros(len(mask), np.int32)
    for outer, inner in iter_tiles(mask.shape, MAX_DISTANCE_PIXELS):
        selected = mask[outer] == value
        if not selected[inner].any():
            above[outer[1]][inner[1]] = left[outer[0]][inner[0]] = 0
            continue
        distances = _compute_distances(selected, intensity[outer])
        core = distances[inner]
        maxima = (core == dilate_map(core)) & selected[inner]
        marker_count, markers = cv2.connectedComponents(maxima.view(np.uint8), connectivity=4)
        basins = watershed(-core, markers, mask=selected[inner])
        peaks.append(core[maxima][np.unique(markers[maxima], return_index=True)[1]])
        areas.append(np.bincount(basins.ravel())[1:])
        tiles.append((outer, inner, count, basins.astype(np.min_scalar_type(marker_count))))
        extended = np.pad(np.where(basins, basins + count, 0), [(1, 0), (1, 0)])
        row, column = above[outer[1]][inner[1]], left[outer[0]][inner[0]]
        extended[0, 1:], extended[1:, 0] = row, column
        row[:], column[:] = extended[-1, 1:], extended[1:, -1]
        saddles.append(_find_saddles(extended, np.pad(core, [(1, 0), (1, 0)], "edge")))
        count += marker_count - 1
    if not tiles:
        return np.zeros(mask.shape, np.uint16)
    groups = _merge_basins(
        np.concatenate(peaks), Saddles(*map(np.concatenate, zip(*saddles, strict=True)))
    )
    is_object = np.bincount(groups, np.concatenate(areas)) >= MIN_AREA_PIXELS
    numbers = (is_object.cumsum() * is_object)[groups]
    objects = np.zeros(mask.shape, np.uint16 if numbers.max() < 2**16 else np.int32)
    while tiles:  # which frees each tile's basins as the result's pages are touched
        outer, inner, offset, basins = tiles.pop()
        objects[outer][inner] = numbers[offset:][basins] * (basins > 0)
    return objects
