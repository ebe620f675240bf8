"""The inspection area: separates the material from a backdrop, and from its own border.

The material is what the center of the image shows. A backdrop differs from it, and runs along a
side of the frame on which references have one. The area is the convex hull of the rest, so a hole
or a notch is still inspected. A selvedge or bevel along the backdrop is then removed.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.calibration import MAD_TO_STD, estimate_distribution
from rotex_cli.anomaly.surface import CELL_PIXELS, FloatMap, Surface, blur_within, downsample_map

SIDES = np.s_[0], np.s_[-1], np.s_[:, 0], np.s_[:, -1]  # top, bottom, left, right
ALL_SIDES, NO_SIDES = np.ones(len(SIDES), bool), np.zeros(len(SIDES), bool)
CENTER_SIGMA = 0.2  # as a fraction of each side
TEXTURED_GRADIENT = 2.0  # gray levels per pixel; a plainer cell is less likely to be material
MIN_FEATURE_STDS = np.array([0.14, 0.1, 0.1, 0.05, 0.05], np.float32)
SEED_STDS, GROWTH_STDS = 2.5, 3.0  # from the median of the material; from its nearby mean
GROWTH_SIGMA, MAX_GROWTH_STEPS = 3.0, 12  # cells
MIN_SIDE_CONTACT = 0.3  # the fraction of a side that a backdrop touches
MIN_BACKDROP_FRACTION, MIN_BACKDROP_CELLS = 0.04, 4  # of an image; or else its width
MIN_MATERIAL_FRACTION = 0.05  # of an image; with less, the whole frame is inspected
MIN_REFERENCE_FRACTION = 0.4  # of the references that show a backdrop, for `auto` to ignore it
MAX_BORDER_CELLS, MAX_BORDER_FRACTION = 20, 0.15  # the fraction is of the material's depth
BORDER_CLEARANCE = 1.25  # times the depth of the last step
BORDER_STEP_STDS, MIN_BORDER_STEP = 5.0, 0.04


def _compute_cell_features(surface: Surface) -> FloatMap:
    """Return (rows, columns, 5) logarithms: intensity, x and y gradient, and two color ratios."""
    gray = surface.gray
    padded = cv2.copyMakeBorder(gray, 0, 1, 0, 1, cv2.BORDER_REFLECT_101)
    differences = cv2.absdiff(gray, padded[:-1, 1:]), cv2.absdiff(gray, padded[1:, :-1])
    gradients = [np.log(downsample_map(difference, CELL_PIXELS) + 1) for difference in differences]
    red, green, blue = np.log(surface.cell_colors + 16).transpose(2, 0, 1)
    intensity = np.log(downsample_map(gray, CELL_PIXELS) + 16)
    return np.dstack([intensity, *gradients, red - green, blue - green])


def _estimate_material(features: FloatMap) -> tuple[FloatMap, FloatMap]:
    """Return the median and robust deviation of the features of the textured, central cells."""
    y, x = (np.linspace(-0.5, 0.5, side) / CENTER_SIGMA for side in features.shape[:2])
    texturedness = (np.expm1(features[..., 1:3].max(2)) / TEXTURED_GRADIENT).clip(0.01, 1)
    cumulative = np.cumsum(np.exp(-(y[:, None] ** 2 + x**2) / 2) * texturedness**2)
    indices = np.searchsorted(cumulative, np.linspace(0.001, 0.999, 500) * cumulative[-1])
    median, std = estimate_distribution(features.reshape(len(cumulative), -1)[indices], 0)
    return median, np.maximum(std, MIN_FEATURE_STDS)


def _find_non_material(features: FloatMap) -> NDArray[np.uint8]:
    """Return the cells that differ from the material.

    The material grows through gradual changes, such as shading or defocus, and stops at a step.
    """
    features = np.dstack([cv2.medianBlur(features[..., :3].copy(), 3), features[..., 3:]])
    median, std = _estimate_material(features)
    residuals = (features - median) / std
    is_material = np.abs(residuals).max(2) < SEED_STDS
    for _ in range(MAX_GROWTH_STEPS):
        trend = blur_within(residuals, is_material, GROWTH_SIGMA)
        is_new = (np.abs(residuals - trend).max(2) < GROWTH_STDS) & ~is_material
        is_material |= is_new
        if is_new.mean() < 0.001:
            break
    is_far = (~is_material).astype(np.uint8)
    return np.asarray(cv2.morphologyEx(is_far, cv2.MORPH_CLOSE, np.ones((3, 3))), np.uint8)


def _find_material(features: FloatMap, backdrop_sides: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the (rows, columns) convex hull of the cells that are not backdrop."""
    count, labels = cv2.connectedComponents(_find_non_material(features))
    is_backdrop = np.zeros(count, bool)
    for side, is_allowed in zip(SIDES, backdrop_sides, strict=True):
        contact = np.bincount(labels[side], minlength=count) / len(labels[side])
        is_backdrop[1:] |= is_allowed & (contact[1:] >= MIN_SIDE_CONTACT)
    remainder = (~is_backdrop[labels]).astype(np.uint8)
    remainder = cv2.morphologyEx(remainder, cv2.MORPH_OPEN, np.ones((3, 3)))
    if remainder.mean() < MIN_MATERIAL_FRACTION:
        return np.ones(labels.shape, bool)
    _, pieces = cv2.connectedComponents(remainder, connectivity=4)
    areas = np.bincount(pieces.ravel(), remainder.ravel())
    points = cv2.findNonZero((areas >= areas.max() / 5)[pieces].astype(np.uint8))
    return cv2.fillConvexPoly(np.zeros_like(remainder), cv2.convexHull(points), 1) > 0


def _remove_border(features: FloatMap, material: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Remove the rings of cells along the backdrop, up to the last step in their median features.

    A local defect does not move the median of its ring.
    """
    depths = cv2.distanceTransform(material.astype(np.uint8), cv2.DIST_L2, 5).round().astype(int)
    max_width = min(MAX_BORDER_CELLS, int(MAX_BORDER_FRACTION * depths.max()))
    if max_width < 2:
        return np.asarray(depths > min(1, depths.max() - 1))
    rings = [features[depths == depth, :3] for depth in range(1, 3 * max_width + 1)]
    steps = np.abs(np.diff([np.median(ring, 0) for ring in rings], axis=0))
    limits = np.maximum(
        BORDER_STEP_STDS * MAD_TO_STD * np.median(steps[max_width:], 0), MIN_BORDER_STEP
    )
    step_depths = 1 + np.flatnonzero((steps[:max_width] > limits).any(1))
    return np.asarray(depths > BORDER_CLEARANCE * step_depths.max(initial=1))


def find_backdrop_sides(surface: Surface) -> NDArray[np.bool_]:
    """Return which of `SIDES` show a backdrop."""
    is_backdrop = ~_find_material(_compute_cell_features(surface), ALL_SIDES)
    contact = np.array([is_backdrop[side].mean() for side in SIDES])
    min_fraction = min(MIN_BACKDROP_FRACTION, MIN_BACKDROP_CELLS / max(is_backdrop.shape))
    return np.asarray((contact >= MIN_SIDE_CONTACT) & (is_backdrop.mean() >= min_fraction))


def choose_backdrop_sides(area: str, observed: Sequence[NDArray[np.bool_]]) -> NDArray[np.bool_]:
    """Return the sides on which a backdrop is ignored.

    Args:
        area: "auto", "material" or "frame".
        observed: `find_backdrop_sides` of each reference.
    """
    if area != "auto":
        return ALL_SIDES if area == "material" else NO_SIDES
    is_common = np.any(observed, 1).mean() >= MIN_REFERENCE_FRACTION
    return np.asarray(np.any(observed, 0) & is_common)


def crop_to_material(surface: Surface, backdrop_sides: NDArray[np.bool_]) -> Surface:
    """Return `surface` without any backdrop that touches one of `backdrop_sides`."""
    if not backdrop_sides.any():
        return surface
    features = _compute_cell_features(surface)
    material = _find_material(features, backdrop_sides)
    if material.all():
        return surface
    mask = _remove_border(features, material).repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
    return surface.crop_to(mask[: len(surface.mask), : surface.mask.shape[1]])
