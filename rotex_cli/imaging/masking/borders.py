"""Detection of straight bands along the sides of an image: data bars, captions and padding.

Per-side values are ordered top, bottom, left, right.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.imaging.masking.background import (
    NOISE_LEVELS,
    RINGING_LEVELS,
    SATURATION_MARGIN_LEVELS,
    compute_absolute_difference,
    compute_background_tolerance,
    compute_quantile,
    detect_background,
    is_graphic,
)

# Depths, as fractions of the image side.
SAMPLED_DEPTHS = 0.004, 0.012, 0.024, 0.045, 0.07  # where a constant row is searched for
MIN_BAND_DEPTH, MAX_CAPTION_DEPTH = 0.01, 0.35
MAX_BAND_INSET = 0.03  # between the image border and a data bar
SAMPLES_PER_ROW = 32  # in the search for a constant row
MAX_BAND_COLUMNS = 256  # sampled from each row of a band
MIN_CONTENT_PIXELS = 24
# Fractions of a row that have the band's intensity.
MIN_BLANK_FRACTION, MIN_BAND_FRACTION = 0.97, 0.85
MAX_CONTENT_FRACTION, MAX_UNRELATED_FRACTION = 0.6, 0.25
BOUNDARY_BLUR_ROWS = 2
MAX_LINE_ROWS = 4  # the thickness of a line drawn around or across a data bar


class Band(NamedTuple):
    depth: int  # in pixels
    intensity: int
    has_text: bool


@functools.lru_cache(maxsize=1024)
def _compute_sample_indices(length: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return indices along an axis: (10, 1) near both ends, and (32,) evenly spaced."""
    depths = (np.array(SAMPLED_DEPTHS) * length).astype(np.intp)
    spaced = (np.arange(SAMPLES_PER_ROW) * 2 + 1) * length // (2 * SAMPLES_PER_ROW)
    return np.concatenate([depths, length - 1 - depths])[:, None], spaced


def _find_side_intensities(gray: NDArray[np.uint8]) -> list[int | None]:
    """Return, per side, the median intensity of the mostly constant rows near it, or None."""
    (edge_ys, spaced_ys), (edge_xs, spaced_xs) = map(_compute_sample_indices, gray.shape)
    rows = np.concatenate([gray[edge_ys, spaced_xs], gray[spaced_ys, edge_xs]])
    rows.sort(kind="stable")
    majority = 5 * SAMPLES_PER_ROW // 8
    is_constant = (rows[:, majority:] - rows[:, :-majority]).min(1) <= 2 * NOISE_LEVELS
    medians = rows[:, SAMPLES_PER_ROW // 2].reshape(4, -1)
    return [
        compute_quantile(side[selected], 0.5) if any(selected) else None
        for side, selected in zip(medians, is_constant.reshape(4, -1).tolist(), strict=True)
    ]


def _contains_text(band: NDArray[np.uint8], intensity: int) -> bool:
    """Whether four consecutive rows cross several strokes, which excludes a star field."""
    foreground = compute_absolute_difference(band, intensity) > 2 * RINGING_LEVELS
    if len(foreground) < 7 or not foreground.any():
        return False

    def erode_vertically(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        return mask[:-3] & mask[1:-2] & mask[2:-1] & mask[3:]

    crosses_strokes = np.count_nonzero(foreground[:, 1:] & ~foreground[:, :-1], axis=1) >= 3
    stroke_area = np.count_nonzero(erode_vertically(foreground))
    has_strokes = stroke_area >= 0.05 * np.count_nonzero(foreground)
    return bool(erode_vertically(crosses_strokes).any() and has_strokes)


def _find_band_rows(fractions: NDArray[np.float64], height: int) -> tuple[int, int] | None:
    """Return the band's start and stop rows, given each row's fraction of the band's intensity."""
    band_rows = np.flatnonzero(fractions >= MIN_BAND_FRACTION)
    if not len(band_rows):
        return None
    # The band ends before the first run of unrelated rows that is too thick for a drawn line.
    start = int(np.argmax(fractions >= MAX_UNRELATED_FRACTION))
    run_length = max(MAX_LINE_ROWS + 1, height // 100)
    is_unrelated = fractions[start:] < MAX_UNRELATED_FRACTION
    starts_run = np.convolve(is_unrelated, np.ones(run_length, int), "valid") == run_length
    limit = start + int(starts_run.argmax()) if starts_run.any() else height // 2
    if start > MAX_BAND_INSET * height + 1 or band_rows[0] >= limit:
        return None
    stop = int(band_rows[band_rows < limit][-1]) + 1
    content = fractions[stop + BOUNDARY_BLUR_ROWS :][:MAX_LINE_ROWS]
    if stop - start < max(2, MIN_BAND_DEPTH * height):
        return None
    if not len(content) or content.max() > MAX_CONTENT_FRACTION:
        return None
    if np.count_nonzero(fractions[stop : height // 2] >= MIN_BAND_FRACTION) > MAX_LINE_ROWS:
        return None  # one stripe of a striped texture
    return start, stop


def _detect_top_band(gray: NDArray[np.uint8], intensity: int) -> Band | None:
    """Return the band of `intensity` at the top, if content begins along a straight line below."""
    height, width = gray.shape
    samples = gray[: height - MIN_CONTENT_PIXELS, :: width // MAX_BAND_COLUMNS + 1]
    differences = compute_absolute_difference(samples, intensity)
    tolerance = compute_background_tolerance(gray, intensity)
    fractions = np.count_nonzero(differences <= tolerance, axis=1) / samples.shape[1]
    if (band_rows := _find_band_rows(fractions, height)) is None:
        return None
    start, stop = band_rows
    median_difference = compute_quantile(differences[start:stop], 0.5)
    if fractions[: max(1, stop - BOUNDARY_BLUR_ROWS)].min() >= MIN_BLANK_FRACTION:
        if not _contains_text(gray[:stop], intensity):
            is_saturated = min(intensity, 255 - intensity) <= SATURATION_MARGIN_LEVELS
            is_constant = median_difference <= (NOISE_LEVELS if is_saturated else 0)
            is_sharp = fractions[max(0, stop - BOUNDARY_BLUR_ROWS - 1)] >= MIN_BLANK_FRACTION
            band = Band(stop + BOUNDARY_BLUR_ROWS, intensity, has_text=False)
            return band if is_constant and is_sharp else None
    elif not _contains_text(gray[start:stop], intensity):
        return None
    if (
        median_difference > NOISE_LEVELS
        or stop > MAX_CAPTION_DEPTH * height
        or fractions[start:stop].mean() < MAX_CONTENT_FRACTION
    ):
        return None
    # Include a line that separates the data bar from the content.
    is_line = np.ptp(samples[stop : stop + MAX_LINE_ROWS, 2:-2], axis=1) <= 2 * RINGING_LEVELS
    is_line &= np.ptp(samples[stop + MAX_LINE_ROWS, 2:-2]) > 2 * RINGING_LEVELS
    line_rows = int(np.flatnonzero(is_line)[-1]) + 1 if is_line.any() else 0
    return Band(stop + max(BOUNDARY_BLUR_ROWS, line_rows + 1), intensity, has_text=True)


def _is_part_of_graphic(gray: NDArray[np.uint8], band: Band) -> bool:
    """Whether the band's text lies on the background of a graphic, as the name in a logo does."""
    background = detect_background(gray)
    if background is None or abs(background - band.intensity) > NOISE_LEVELS:
        return False
    return is_graphic(gray, strict=True)


def _measure_band_depths(gray: NDArray[np.uint8], text_only: bool) -> list[int]:
    """Return the number of pixels to remove from each side.

    A band with text is always removed. A blank band may be a sky or a table, so it is removed only
    opposite another of the same intensity, and never around a graphic, whose background it is.
    """
    depths = [0] * 4
    intensities = _find_side_intensities(gray)
    if len(set(intensities)) == 1:
        return depths  # no band; or a margin on all sides, which is a surround or a background
    sides = gray, gray[::-1], gray.T, gray.T[::-1]
    bands = [
        None if intensity is None else _detect_top_band(side, intensity)
        for side, intensity in zip(sides, intensities, strict=True)
    ]
    for side, band in enumerate(bands):
        if band and band.has_text and (text_only or not _is_part_of_graphic(gray, band)):
            depths[side] = band.depth
    if any(depths) or text_only:
        return depths
    for side, band in enumerate(bands):
        opposite = bands[side ^ 1]
        if band and opposite and abs(band.intensity - opposite.intensity) <= NOISE_LEVELS:
            depths[side] = band.depth
    if any(depths) and is_graphic(gray[_make_box(gray.shape, depths)], strict=True):
        return [0] * 4
    return depths


def _make_box(shape: tuple[int, ...], depths: list[int]) -> tuple[slice, slice]:
    top, bottom, left, right = depths
    return slice(top, shape[0] - bottom), slice(left, shape[1] - right)


def find_content_box(gray: NDArray[np.uint8], text_only: bool = False) -> tuple[slice, slice]:
    """Return the rows and columns that remain after removing bands, nested ones included.

    Args:
        gray: (H, W) intensities.
        text_only: Remove only data bars and captions, and keep blank bands.
    """
    total_depths, content = np.zeros(4, int), gray
    while min(content.shape) > MIN_CONTENT_PIXELS:
        depths = _measure_band_depths(content, text_only)
        content = content[_make_box(content.shape, depths)]
        if not any(depths) or min(content.shape) < MIN_CONTENT_PIXELS:
            break
        total_depths += depths
    return _make_box(gray.shape, total_depths.tolist())
