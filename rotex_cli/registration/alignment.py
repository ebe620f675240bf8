"""Coarse-to-fine alignment of two images from an initial estimate."""

import math
from typing import NamedTuple

import numpy as np

from rotex_cli.registration.grid import Grid
from rotex_cli.registration.initial_estimates import InitialEstimate
from rotex_cli.registration.lucas_kanade import refine_transform
from rotex_cli.registration.sampling import ImagePair
from rotex_cli.registration.transform import AFFINE_DOF, SIMILARITY_DOF, Points, Transform

SEED_GRID_SIDE, SEED_TILE_WIDTHS, MIN_SEED_CORRELATION = 32, 1.25, 0.6
WINDOW_GROWTH = 2.2  # the ratio of successive window widths around the seed tile
STAGES = (40, 0.45), (80, 0.4), (160, 0.3)  # (grid side, minimum correlation)
MAX_STEP_RATIO = 0.8  # a stage is skipped unless its grid is this much finer than the previous one
MAX_ANISOTROPY = 4.5  # except for frame-to-frame estimates
MAX_DEPTH_RATIO = 3.0  # between the two ends of the overlap

# A similarity replaces the transform if its 1 - correlation is within this factor and offset.
MAX_ERROR_RATIO, ERROR_OFFSET = 1.15, 0.002
NEGLIGIBLE_DISPLACEMENT = 0.75  # grid pixels; a similarity this close is always reported
MAX_DISPLACEMENT_FRACTION = 0.1  # of the grid's diagonal; a similarity farther off is not refined


class Alignment(NamedTuple):
    transform: Transform
    grid: Grid  # the finest that was used
    correlation: float  # on `grid`


def _is_plausible(transform: Transform, polygon: Points, max_anisotropy: float) -> bool:
    if len(polygon) < 3:
        return False
    depths = transform.compute_depth(polygon)
    if depths.max() >= MAX_DEPTH_RATIO * depths.min():
        return False
    return transform.compute_pose(polygon.mean()).anisotropy < max_anisotropy


def _grow_from_seed(
    pair: ImagePair, estimate: InitialEstimate, dof: int, correlation_floor: float
) -> Transform | None:
    """Align on the seed tile, then in growing windows until one nearly spans the overlap."""
    transform, tile = estimate
    if tile is None:
        return transform
    to_disk = Transform.from_affine(
        SEED_TILE_WIDTHS / SEED_GRID_SIDE, 0, -SEED_TILE_WIDTHS * (0.5 + 0.5j)
    )
    seed_grid = Grid(to_disk.compose_with(tile), SEED_GRID_SIDE, SEED_GRID_SIDE)
    transform, correlation = refine_transform(
        pair, transform, seed_grid, AFFINE_DOF, correlation_floor
    )
    if correlation < max(MIN_SEED_CORRELATION, correlation_floor):
        return None
    center, radius = tile(0j), seed_grid.step * SEED_GRID_SIDE / 2
    side, min_correlation = STAGES[0]
    while _is_plausible(transform, overlap := pair.compute_overlap_polygon(transform), math.inf):
        radius *= WINDOW_GROWTH
        offsets = overlap - center
        if 1.5 * radius > max(np.abs(offsets.real).max(), np.abs(offsets.imag).max()):
            return transform
        diagonal = radius * (1 + 1j)
        window = Transform().clip_polygon(overlap, center - diagonal, center + diagonal)
        if not (grid := pair.build_overlap_grid(transform, side, window)):
            break
        transform, correlation = refine_transform(pair, transform, grid, dof, correlation_floor)
        if correlation < max(min_correlation, correlation_floor):
            break
    return None


def align_coarse_to_fine(
    pair: ImagePair, estimate: InitialEstimate, dof: int, min_coarse_correlation: float
) -> Alignment | None:
    """Refine `estimate` on each grid of `STAGES`. Returns `None` if a stage fails.

    `min_coarse_correlation` also applies, except on the finest grid, where noise lowers it.
    """
    transform, alignment = _grow_from_seed(pair, estimate, dof, min_coarse_correlation), None
    if transform is None:
        return None
    max_anisotropy = math.inf if estimate.seed_tile is None else MAX_ANISOTROPY
    for side, min_correlation in STAGES:
        if not (grid := pair.build_overlap_grid(transform, side)):
            return None
        if alignment and grid.step > MAX_STEP_RATIO * alignment.grid.step:
            continue
        correlation_floor = min_coarse_correlation if side < STAGES[-1][0] else 0
        transform, correlation = refine_transform(pair, transform, grid, dof, correlation_floor)
        if correlation < max(min_correlation, correlation_floor):
            return None
        if not _is_plausible(transform, pair.compute_overlap_polygon(transform), max_anisotropy):
            return None
        alignment = Alignment(transform, grid, correlation)
    return alignment


def simplify_to_similarity(pair: ImagePair, alignment: Alignment) -> tuple[Transform | None, bool]:
    """Return the similarity that can replace the transform, if any, and if it aligns as well."""
    transform, grid, correlation = alignment
    polygon = pair.compute_overlap_polygon(transform)
    mirrored = transform.compute_pose(polygon.mean()).mirrored
    similarity = Transform.fit_similarity(polygon, transform(polygon), mirrored)
    displacement = (
        np.abs(similarity.compute_inverse()(transform(polygon)) - polygon).max() / grid.step
    )
    if displacement > MAX_DISPLACEMENT_FRACTION * math.hypot(grid.width, grid.height):
        return None, False
    refined, refined_correlation = refine_transform(pair, similarity, grid, SIMILARITY_DOF)
    if 1 - refined_correlation <= MAX_ERROR_RATIO * (1 - correlation) + ERROR_OFFSET:
        return refined, True
    return similarity if displacement <= NEGLIGIBLE_DISPLACEMENT else None, False
