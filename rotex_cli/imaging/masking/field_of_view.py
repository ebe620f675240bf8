"""Detection of a convex field of view: an eyepiece's disk, or a rotated or framed rectangle.

Points are complex numbers, x + iy. The default query runs this module, so it avoids OpenCV and
SciPy: importing either would cost more than the detection.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.imaging.masking.background import (
    NOISE_LEVELS,
    SATURATION_MARGIN_LEVELS,
    compute_absolute_difference,
    compute_background_tolerance,
    compute_quantile,
    is_graphic,
)

type Points = NDArray[np.complex128]

MIN_GRID_SIDE = 128  # the outline is detected on a subsampled grid of at least this size
MAX_DARK_LEVEL = 40  # a surround up to this intensity may contain sensor noise
# Fractions of the image area.
MIN_FIELD_AREA, MIN_SURROUND_AREA, MIN_NON_RECTANGULAR_SURROUND_AREA = 0.1, 0.004, 0.04
SPECKLE_WINDOW, MIN_CONTENT_DENSITY = 7, 0.55  # content that fills less of the window is speckle
MAX_SUPPORT_DISTANCE = 2.5  # grid steps from the hull within which content supports it
MIN_SUPPORT, MIN_REGULAR_SUPPORT = 0.8, 0.4  # of the outline: any shape; a rectangle or a circle
RIGHT_ANGLE_TOLERANCE = np.radians(2.5)
MIN_PARALLEL_RESULTANT = 0.9  # mean resultant length of the doubled angles of parallel sides
MIN_PAPER_FRACTION = 0.3  # of a drawing on white paper that is white
MAX_CIRCLE_RESIDUAL = 0.015  # relative to the radius
VIGNETTE_SCALES = np.linspace(1, 0.76, 13)  # of the outline, at which contrast is sampled
VIGNETTE_START, VIGNETTE_END = 0.6, 0.85  # relative to the interior's contrast
LEVEL_TOLERANCE = 0.08  # of the contrast between the two levels of line art
MAX_GAP_CONTRAST = 0.04, 0.3  # between strokes, relative to theirs; indexed by `is_saturated`
# Fractions of the hull of line art.
MIN_VISIBLE_SURROUND, MAX_SMOOTH_MIDTONES, MIN_SATURATED_FRACTION = 0.03, 0.1, 0.15
MAX_EDGES_PER_LINE = 16  # across line art; a high-contrast texture has more


class Outline(NamedTuple):
    vertices: Points  # of the convex hull
    samples: Points  # one grid step apart, on the sides that are not on the image border
    is_rectangular: bool
    is_circular: bool


def _detect_surround_intensity(gray: NDArray[np.uint8]) -> int | None:
    """Return the intensity that at least three corner pixels share, or None."""
    corners = sorted(int(gray[y, x]) for y in (0, -1) for x in (0, -1))
    for low, median, high in corners[:3], corners[1:]:
        may_be_noisy = high <= MAX_DARK_LEVEL or low >= 255 - SATURATION_MARGIN_LEVELS
        if high - low <= (SATURATION_MARGIN_LEVELS if may_be_noisy else 1):
            return median
    return None


def compute_convex_hull(mask: NDArray[np.bool_]) -> Points:
    """Return the vertices of a non-empty mask's hull, with positive signed area.

    This is Andrew's monotone chain, on the first and last pixels of rows.
    """
    y = np.flatnonzero(mask.any(1))
    left, right = mask[y].argmax(1), mask.shape[1] - 1 - mask[y, ::-1].argmax(1)
    # A vertex lies farther out than all rows above it, or than all rows below it.
    extents = np.column_stack([-left, right])
    above, below = np.maximum.accumulate(extents), np.maximum.accumulate(extents[::-1])[::-1]
    is_candidate = np.ones(extents.shape, bool)
    is_candidate[1:-1] = extents[1:-1] > np.minimum(above[:-2], below[2:])
    candidates = (np.column_stack([left, right]) + 1j * y[:, None])[is_candidate].tolist()

    def build_chain(points: list[complex]) -> list[complex]:
        chain: list[complex] = []
        for point in points:
            while (
                len(chain) > 1
                and ((chain[-1] - chain[-2]).conjugate() * (point - chain[-1])).imag <= 0
            ):
                chain.pop()
            chain.append(point)
        return chain[:-1]

    return np.array(build_chain(candidates) + build_chain(candidates[::-1]))


def compute_polygon_area(vertices: Points) -> float:
    """Return the signed area, by the shoelace formula."""
    return float(np.vdot(vertices, np.roll(vertices, -1)).imag / 2)


def _compute_right_angle_fraction(sides: Points) -> float:
    """Return the largest fraction of the total length in mutually orthogonal or parallel sides."""
    lengths, angles = np.abs(sides), np.angle(sides)
    aligned = np.cos(4 * (angles - angles[:, None])) >= np.cos(4 * RIGHT_ANGLE_TOLERANCE)
    return float((aligned @ lengths).max() / lengths.sum())


def _is_circular(points: Points) -> bool:
    """Apply Kasa's circle fit, the least-squares solution of |p|^2 = 2 p.c + r^2 - |c|^2."""
    design = np.column_stack([2 * points.real, 2 * points.imag, np.ones(len(points))])
    x, y, _ = np.linalg.lstsq(design, np.abs(points) ** 2)[0]
    radii = np.abs(points - complex(x, y))
    return bool(radii.std() < MAX_CIRCLE_RESIDUAL * radii.mean() and len(points) > 2 * radii.mean())


def _reduce_windows(function: np.ufunc, array: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Apply a separable reduction, such as `np.maximum`, to each square window of an odd `side`."""
    height, width = array.shape
    padded = np.pad(array, side // 2, "edge")
    rows = functools.reduce(function, (padded[y : y + height] for y in range(side)))
    return functools.reduce(function, (rows[:, x : x + width] for x in range(side)))


def _remove_speckle(content: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Remove dust and text, which are too thin to be part of a field."""
    counts = _reduce_windows(np.add, content.view(np.uint8), SPECKLE_WINDOW)
    local_maxima = _reduce_windows(np.maximum, counts, SPECKLE_WINDOW + 2)
    return content & (local_maxima > MIN_CONTENT_DENSITY * SPECKLE_WINDOW**2)


def _find_interior_sides(vertices: Points, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return, per polygon side, whether it does not lie on the image border."""
    midpoints = (vertices + np.roll(vertices, -1)) / 2
    x, y = midpoints.real, midpoints.imag
    return (x > 0.25) & (y > 0.25) & (x < shape[1] - 1.25) & (y < shape[0] - 1.25)


def _fill_polygon(vertices: Points, shape: tuple[int, ...], margin: float = 0) -> NDArray[np.bool_]:
    """Rasterize a convex polygon, without the pixels within `margin` of an interior side."""
    from PIL import ImageDraw  # it loads the font engine

    mask = Image.new("L", (shape[1], shape[0]))
    draw, points = ImageDraw.Draw(mask), [(point.real, point.imag) for point in vertices.tolist()]
    draw.polygon(points, 1)
    if margin:
        for side in np.flatnonzero(_find_interior_sides(vertices, shape)):
            draw.line([points[side], points[(side + 1) % len(points)]], 0, round(2 * margin + 1))
    return np.asarray(mask) > 0


def _sample_nearest[T: np.generic](array: NDArray[T], points: Points) -> NDArray[T]:
    rows = np.rint(points.imag).astype(np.intp).clip(0, len(array) - 1)
    return array[rows, np.rint(points.real).astype(np.intp).clip(0, array.shape[1] - 1)]


def _detect_outline(contrast: NDArray[np.uint8], tolerance: int) -> Outline | None:
    """Return the convex hull of `contrast > tolerance`, if the content supports it as an edge."""
    content = _remove_speckle(contrast > tolerance)
    if np.count_nonzero(content) < MIN_FIELD_AREA * content.size / 2:
        return None
    vertices = compute_convex_hull(content)
    area = compute_polygon_area(vertices) / ((len(content) - 1) * (content.shape[1] - 1))
    is_interior = _find_interior_sides(vertices, content.shape)
    if not MIN_FIELD_AREA <= area <= 1 - MIN_SURROUND_AREA or not is_interior.any():
        return None
    starts, sides = vertices[is_interior], (np.roll(vertices, -1) - vertices)[is_interior]
    lengths = np.abs(sides)
    positions = np.interp(np.arange(lengths.sum()), [0, *lengths.cumsum()], range(len(sides) + 1))
    side_indices = np.minimum(positions.astype(np.intp), len(sides) - 1)
    samples = starts[side_indices] + (positions - side_indices) * sides[side_indices]
    normals = 1j * (sides / lengths)[side_indices]  # pointing inward
    depths = np.arange(0.5, MAX_SUPPORT_DISTANCE + 0.1)[:, None]
    support = _sample_nearest(content, samples + normals * depths).any(0).mean()
    resultant = np.sum(sides**2 / lengths) / lengths.sum()
    is_axis_aligned = abs(resultant.imag) < np.sin(2 * RIGHT_ANGLE_TOLERANCE)
    if abs(resultant) > MIN_PARALLEL_RESULTANT and (is_axis_aligned or support < MIN_SUPPORT):
        return None  # a stripe; but a rotated rectangle may show only two parallel sides
    is_rectangular = _compute_right_angle_fraction(sides) >= MIN_SUPPORT
    if support < MIN_REGULAR_SUPPORT:
        return None
    if not is_rectangular and area > 1 - MIN_NON_RECTANGULAR_SURROUND_AREA:
        return None
    is_circular = not is_rectangular and _is_circular(samples)
    if is_rectangular or is_circular or support >= MIN_SUPPORT:
        return Outline(vertices, samples, is_rectangular, is_circular)
    return None


def _measure_vignette_width(contrast: NDArray[np.uint8], outline: Outline) -> float:
    """Return the width, in grid steps, of the gradual edge that a lens or an aperture causes."""
    axes = outline.vertices.real, outline.vertices.imag
    center = complex(*((axis.min() + axis.max()) / 2 for axis in axes))
    radii = outline.samples - center
    profile = _sample_nearest(contrast, center + radii * VIGNETTE_SCALES[:, None]).mean(1)
    profile /= np.median(profile[len(profile) // 2 :]) + 1
    # Skip the outermost sample: it may be half surround, which the edge margin covers.
    end = int(np.argmax(profile[1:] >= VIGNETTE_END)) if profile[1] < VIGNETTE_START else 0
    return float((1 - VIGNETTE_SCALES[end + 1]) * np.abs(radii).mean()) if end else 0


def _is_line_art(contrast: NDArray[np.uint8], mask: NDArray[np.bool_]) -> bool:
    """Whether `mask` contains a one-color graphic through which the surround is visible.

    Resampling and compression turn the pixels of thin strokes into midtones, which defeats
    `is_graphic`. This test ignores midtones on an edge, so that it is stable under both.
    """
    values = contrast[mask]
    if not values.size:
        return False
    full_contrast = compute_quantile(values, 0.98)
    # Blur fills in narrow gaps. Allow for that in solid black on white, which photographs lack.
    is_saturated = bool(np.mean(values >= 255 - SATURATION_MARGIN_LEVELS) >= MIN_SATURATED_FRACTION)
    if (
        compute_quantile(values, MIN_VISIBLE_SURROUND)
        > MAX_GAP_CONTRAST[is_saturated] * full_contrast
    ):
        return False
    maxima, minima = (_reduce_windows(f, contrast, 5)[mask] for f in (np.maximum, np.minimum))
    is_midtone = np.abs(values - full_contrast / 2) < (0.5 - LEVEL_TOLERANCE) * full_contrast
    if np.mean(is_midtone & (maxima - minima < full_contrast / 2)) >= MAX_SMOOTH_MIDTONES:
        return False
    binary = contrast > full_contrast / 2
    edge_count = np.count_nonzero((binary[1:] != binary[:-1]) & mask[1:])
    edge_count += np.count_nonzero((binary[:, 1:] != binary[:, :-1]) & mask[:, 1:])
    return bool(edge_count / 2 < MAX_EDGES_PER_LINE * np.sqrt(values.size))


def detect_field_of_view(gray: NDArray[np.uint8], margin: int) -> NDArray[np.bool_] | None:
    """Return the (H, W) mask of a convex, textured field in a constant surround, or None.

    Args:
        gray: (H, W) intensities.
        margin: Pixels to exclude inside the outline.
    """
    surround = _detect_surround_intensity(gray)
    if surround is None:
        return None
    stride = max(1, min(gray.shape) // MIN_GRID_SIDE, max(gray.shape) // (8 * MIN_GRID_SIDE))
    contrast = compute_absolute_difference(gray[::stride, ::stride], surround)
    if min(contrast.shape) < 8:
        return None
    is_dark = surround <= MAX_DARK_LEVEL
    tolerance = max(compute_background_tolerance(gray, surround), 2 * NOISE_LEVELS * is_dark)
    if (outline := _detect_outline(contrast, tolerance)) is None:
        return None
    grid_mask = _fill_polygon(outline.vertices, contrast.shape)
    noise = NOISE_LEVELS if is_dark or surround >= 255 - SATURATION_MARGIN_LEVELS else 0
    if grid_mask.all() or compute_quantile(contrast[~grid_mask], 0.5) > noise:
        return None
    is_eyepiece = outline.is_circular and is_dark
    vignette_width = _measure_vignette_width(contrast, outline) if is_eyepiece else 0
    y_scale, x_scale = np.subtract(gray.shape, 1) / np.subtract(contrast.shape, 1)
    mask = _fill_polygon(
        outline.vertices.real * x_scale + 1j * outline.vertices.imag * y_scale,
        gray.shape,
        margin + stride * (vignette_width + (stride > 1) * 0.75),
    )
    # An image that an editor rotated touches the border, and may be a drawing on white paper.
    is_rotated = outline.is_rectangular and grid_mask[[0, -1]].any() and grid_mask[:, [0, -1]].any()
    if is_rotated and surround <= SATURATION_MARGIN_LEVELS:
        white_fraction = np.mean(gray[mask] >= 255 - SATURATION_MARGIN_LEVELS)
        if white_fraction > MIN_PAPER_FRACTION:
            return mask
    if is_graphic(gray, mask, strict=bool(is_rotated or is_eyepiece)):
        return None
    return None if _is_line_art(contrast, mask[::stride, ::stride]) else mask
