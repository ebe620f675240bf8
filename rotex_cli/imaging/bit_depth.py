"""Per-image tone mapping of deep samples to 8 bits.

The 256 levels go to the texture. Normally the sample range is stretched linearly, so that a deep
image matches its 8-bit copy. If something else dominates the range, it is removed first: a smooth
trend is subtracted, and outliers are clipped.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.imaging.intensity import MAX_LABEL_VALUE, get_full_scale, is_flat

type Floats = NDArray[np.float64]

GRID_SIDE = 256  # statistics use a subsampled grid of at most about this many points per side
TREND_DEGREES = 2, 6
TREND_POINT_COUNT = 4096  # approximate number of points in a trend's fit
MIN_TREND_GAIN = 3  # subtracting a trend must narrow the range by this factor
MAX_ROUGHNESS = 1 / 6  # median second difference / range, above which no trend is fitted
MIN_RESIDUAL_ROUGHNESS = 1 / 100  # second differences / residual range, below which it is smooth
# (fraction clipped at each end, factor by which that must narrow the range). The first rule is for
# hot pixels. The others are for bright objects, and apply only if the remainder is not noise.
CLIPPING_RULES = (0.0005, 8), (0.01, 16), (0.05, 64)
CLIPPING_MARGIN = 0.25  # of the remaining range, kept on each side
# The correlation of adjacent noise samples is below this value or this many standard errors.
MAX_NOISE_CORRELATION, MAX_NOISE_STANDARD_ERRORS = 0.06, 5


@dataclass(frozen=True, eq=False)
class ToneMap:
    """level = 255 * ((sample - trend - low) / (high - low)) ** gamma"""

    low: float
    high: float
    mean: float  # of `sample - trend`; it replaces NaN and infinity
    extent: tuple[float, float]  # the range of the samples themselves, without outliers
    trend: Floats | None = None  # Legendre coefficients over y and x in [-1, 1]
    gamma: float = 1

    def map_rows(self, samples: NDArray[Any], rows: slice) -> NDArray[np.uint8]:
        """Return the 8-bit levels of `samples[rows]`, where `samples` is (H, W, bands)."""
        if self.trend is None and samples.dtype == np.uint16:
            return self._uint16_table.take(samples[rows])
        values = samples[rows].astype(float)
        if self.trend is not None:
            y, x = (np.linspace(-1, 1, side) for side in samples.shape[:2])
            values -= _evaluate_trend(self.trend, y[rows], x)[..., None]
        if samples.dtype.kind == "f":
            values[~np.isfinite(values)] = self.mean
        return self._quantize_values(values)

    @functools.cached_property
    def _uint16_table(self) -> NDArray[np.uint8]:
        return self._quantize_values(np.arange(2**16, dtype=float))

    def _quantize_values(self, values: Floats) -> NDArray[np.uint8]:
        """Convert detrended `values`, overwriting them."""
        values = values.clip(self.low, self.high, out=values)
        values -= self.low
        values *= 255 ** (1 / self.gamma) / (self.high - self.low)
        if self.gamma != 1:
            values **= self.gamma
        return np.rint(values, out=values).astype(np.uint8)


def _evaluate_trend(trend: Floats, y: Floats, x: Floats) -> Floats:
    y_basis, x_basis = (np.polynomial.legendre.legvander(axis, len(trend) - 1) for axis in (y, x))
    return y_basis @ trend @ x_basis.T


def _compute_trimmed_range(values: Floats) -> float:
    return float(np.ptp(np.quantile(values, [0.05, 0.95])))


def _get_grid_steps(samples: NDArray[Any]) -> tuple[int, int]:
    return len(samples) // GRID_SIDE + 1, samples.shape[1] // GRID_SIDE + 1


def _is_spatially_correlated(samples: NDArray[Any], low: float, high: float) -> bool:
    """Return whether adjacent samples within [low, high] correlate more than noise would."""
    y_step, x_step = _get_grid_steps(samples)
    centers = samples[:-1:y_step, :-1:x_step, 0].astype(float)
    for neighbors in samples[1::y_step, :-1:x_step, 0], samples[:-1:y_step, 1::x_step, 0]:
        valid = (np.minimum(centers, neighbors) >= low) & (np.maximum(centers, neighbors) <= high)
        if not valid.any():
            return False
        squared_difference = np.mean((centers[valid] - neighbors[valid]) ** 2)
        variance = centers[valid].var() + neighbors[valid].var(dtype=float)
        threshold = max(MAX_NOISE_CORRELATION, MAX_NOISE_STANDARD_ERRORS / np.sqrt(valid.sum()))
        if abs(variance - squared_difference) > variance * threshold:
            return True
    return False


def _find_valid_points(grid: NDArray[Any], low: float, high: float) -> NDArray[np.bool_]:
    """Return an (h, w) mask of the measured points.

    Holes, no-data markers and overlays are non-finite or at an end of the range, as is most of a
    caption's row.
    """
    finite = np.isfinite(grid).all(2)
    interior = finite & (grid > low).any(2) & (grid < high).all(2)
    is_caption_row = np.count_nonzero(finite & ~interior, axis=1) > 0.5 * grid.shape[1]
    for valid in interior & ~is_caption_row[:, None], interior:
        if np.count_nonzero(valid) >= np.count_nonzero(finite) / 10:
            return valid
    return finite


def _fit_polynomial(values: Floats, y: Floats, x: Floats, degree: int) -> Floats:
    """Fit Legendre coefficients of total degree `degree` by trimmed least squares."""
    is_used = np.add.outer(range(degree + 1), range(degree + 1)) <= degree
    design = np.polynomial.legendre.legvander2d(y, x, [degree, degree])[:, is_used.ravel()]
    median = np.median(values)
    residuals = values - median
    for _ in range(4):
        inliers = np.abs(residuals) <= 3 * np.quantile(np.abs(residuals), 0.75)
        rows = design[inliers]
        weights = np.linalg.lstsq(rows.T @ rows, rows.T @ (values[inliers] - median))[0]
        residuals = values - median - design @ weights
    coefficients = np.zeros(is_used.shape)
    coefficients[is_used] = weights
    coefficients[0, 0] += median
    return coefficients


def _fit_trend(
    grid: Floats, valid: NDArray[np.bool_], y: Floats, x: Floats, rounding_error: float
) -> Floats | None:
    """Return a smooth surface that takes most of the range and leaves a texture, if any does."""
    heights = np.where(valid, np.nan_to_num(grid, posinf=0, neginf=0).mean(2), np.nan)
    rows, columns = np.nonzero(valid)
    best_range = _compute_trimmed_range(heights[valid])
    curvatures = np.abs(np.diff(heights, 2, axis=int(len(x) >= len(y))))
    curvatures = curvatures[np.isfinite(curvatures)]
    if len(curvatures) < GRID_SIDE or np.median(curvatures) > MAX_ROUGHNESS * best_range:
        return None
    rows, columns = (axis[:: len(axis) // TREND_POINT_COUNT | 1] for axis in (rows, columns))
    values = heights[rows, columns]
    max_textured_range = np.quantile(curvatures, 0.8) / MIN_RESIDUAL_ROUGHNESS
    best_trend, min_gain = None, MIN_TREND_GAIN
    for degree in TREND_DEGREES:
        trend = _fit_polynomial(values, y[rows], x[columns], degree)
        residual_range = _compute_trimmed_range(
            values - _evaluate_trend(trend, y, x)[rows, columns]
        )
        if 1.5 * rounding_error < residual_range < min(best_range / min_gain, max_textured_range):
            best_trend, min_gain, best_range = trend, 2, residual_range
    return best_trend


def _clip_outliers(
    samples: NDArray[Any], values: Floats, low: float, high: float, trend: Floats | None
) -> ToneMap:
    """Narrow [low, high] as far as `CLIPPING_RULES` allow. `values` are the detrended points."""
    min_range = 0 if samples.dtype.kind == "f" else 4
    quantiles = np.quantile(values, [(tail, 1 - tail) for tail, _ in CLIPPING_RULES]).tolist()
    extent = low, high
    for rule, ((_, min_gain), (start, stop)) in enumerate(
        zip(CLIPPING_RULES, quantiles, strict=True)
    ):
        if not (stop - start > min_range and (stop - start) * min_gain < high - low):
            continue
        if rule == 0 or trend is not None or _is_spatially_correlated(samples, *quantiles[-1]):
            margin = CLIPPING_MARGIN * (stop - start)
            low, high, extent = max(low, start - margin), min(high, stop + margin), (start, stop)
    return ToneMap(low, high, float(values.clip(low, high).mean()), extent, trend)


def _compute_finite_range(samples: NDArray[Any]) -> tuple[float, float]:
    """Return the minimum and maximum of the finite samples, or (0, 0) if there are none."""
    low, high = float(samples.min()), float(samples.max())
    if np.isfinite(high - low):
        return low, high
    strips = (samples[top : top + GRID_SIDE] for top in range(0, len(samples), GRID_SIDE))
    finite_strips = (strip[np.isfinite(strip)] for strip in strips)
    extremes = [float(f(strip)) for strip in finite_strips if strip.size for f in (np.min, np.max)]
    return min(extremes, default=0), max(extremes, default=0)


def fit_tone_map(samples: NDArray[Any]) -> ToneMap | None:
    """Fit a tone map to (H, W, bands) samples. Return None for 8-bit samples that need none."""
    is_uint8, is_float = samples.dtype == np.uint8, samples.dtype.kind == "f"
    if is_uint8 and (samples[0, 0, 0] > MAX_LABEL_VALUE or samples.max() > MAX_LABEL_VALUE):
        return None
    low, high = _compute_finite_range(samples)
    if -1 <= low < high <= MAX_LABEL_VALUE and not is_float:
        if _is_spatially_correlated(samples, low, high):  # a label image, not a flat one
            return ToneMap(low, high, (low + high) / 2, (low, high))
        if is_uint8:
            return None
    y_step, x_step = _get_grid_steps(samples)
    grid = samples[::y_step, ::x_step]
    valid = _find_valid_points(grid, low, high)
    bands = np.moveaxis(grid[np.isfinite(grid).all(2)] if is_float else samples, -1, 0)
    if low == high or not valid.any() or all(map(is_flat, bands)):
        return None if is_uint8 else ToneMap(0, get_full_scale(samples), high, (low, high))
    y = np.linspace(-1, 1, samples.shape[0])[::y_step]
    x = np.linspace(-1, 1, samples.shape[1])[::x_step]
    values = grid[valid].astype(float)
    rounding_error = 1.0
    if is_float:
        magnitude = float(np.quantile(np.abs(values), 0.95))
        rounding_error = 2 * float(np.finfo(samples.dtype).eps) * magnitude
    trend = _fit_trend(grid.astype(float), valid, y, x, rounding_error)
    tone_map = _clip_outliers(samples, values, low, high, None)
    if trend is None:
        return tone_map
    values -= _evaluate_trend(trend, y, x)[valid][:, None]
    detrended_map = _clip_outliers(samples, values, float(values.min()), float(values.max()), trend)
    return dataclasses.replace(detrended_map, extent=tone_map.extent)
