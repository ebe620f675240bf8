"""Detection of constant backgrounds, and of graphics (logos, drawings) as opposed to photographs.

Intensities are 8-bit levels.
"""

import numpy as np
from numpy.typing import NDArray

RINGING_LEVELS = 24  # the amplitude of JPEG ringing beside a sharp edge
NOISE_LEVELS = 3  # the deviation within which an intensity counts as constant
SATURATION_MARGIN_LEVELS = 12  # the distance from 0 or 255 that counts as black or white
SAMPLES_PER_SIDE = 48
# Thresholds of `is_graphic`, indexed by `strict`.
MIN_LINEAR_FRACTION, MIN_BILEVEL_FRACTION = (0.2, 0.5), (0.55, 0.8)
MAX_EDGES_PER_ROW = 14  # of a bilevel graphic; a woven texture has many more
# Fractions of the image border that have the background intensity.
MIN_ENCLOSING_FRACTION = 0.85  # if the foreground object does not touch the border
MIN_VISIBLE_FRACTION = 0.1  # if it does
MAX_BORDER_CONTACTS = 12


def compute_absolute_difference(gray: NDArray[np.uint8], intensity: int) -> NDArray[np.uint8]:
    """Return `|gray - intensity|` without overflow."""
    level = np.full_like(gray, intensity)  # numpy vectorizes these operations only for arrays
    return np.maximum(gray, level) - np.minimum(gray, level)


def compute_quantile(values: NDArray[np.uint8], fraction: float) -> int:
    """Return the nearest-rank quantile, by a histogram, which is faster than `np.quantile`."""
    return int(np.bincount(values.ravel()).cumsum().searchsorted(fraction * values.size))


def compute_background_tolerance(gray: NDArray[np.uint8], intensity: int) -> int:
    """Return how far a surround may deviate from `intensity`: a third of the center's contrast."""
    height, width = gray.shape
    center = gray[height // 4 : -height // 4, width // 4 : -width // 4]
    samples = center[:: height // SAMPLES_PER_SIDE + 1, :: width // SAMPLES_PER_SIDE + 1]
    contrast = compute_quantile(compute_absolute_difference(samples, intensity), 0.75)
    return min(max(contrast // 3, NOISE_LEVELS), RINGING_LEVELS)


def _is_bilevel(rows: NDArray[np.uint8], mask: NDArray[np.bool_], min_fraction: float) -> bool:
    """Whether two distant modes cover `min_fraction` of `rows[mask]`, with few edges per row."""
    counts = np.bincount(rows[mask], minlength=256)
    window = np.ones(SATURATION_MARGIN_LEVELS + 1, int)
    density = np.convolve(counts, window, "same") / max(1, counts.sum())
    first_mode = int(density.argmax())
    first_fraction = density[first_mode]
    density[max(0, first_mode - 2 * RINGING_LEVELS) : first_mode + 2 * RINGING_LEVELS] = 0
    second_mode = int(density.argmax())
    if density[second_mode] < 0.04 or first_fraction + density[second_mode] < min_fraction:
        return False
    binary = rows > (first_mode + second_mode) // 2
    edge_count = np.count_nonzero((binary[:, 1:] != binary[:, :-1]) & mask[:, 1:])
    return bool(edge_count <= MAX_EDGES_PER_ROW * np.count_nonzero(mask.any(1)))


def is_graphic(
    gray: NDArray[np.uint8], mask: NDArray[np.bool_] | None = None, strict: bool = False
) -> bool:
    """Whether the image consists of constant or linearly shaded areas.

    A pixel is linear if the second differences 2 g(p) - g(p - d) - g(p + d) are zero along both
    axes, which is rare in a photograph. Compression destroys that in small graphics, so a bilevel
    image also counts.

    Args:
        gray: (H, W) intensities.
        mask: (H, W) pixels to test; all by default.
        strict: Require more evidence, where the layout suggests a photograph.
    """
    distance = max(1, min(gray.shape) // 128)
    if min(gray.shape) <= 2 * distance:
        return False
    mask = np.broadcast_to(True, gray.shape) if mask is None else mask
    strides = [side // SAMPLES_PER_SIDE + 1 for side in gray.shape]

    def sample_grid[T: np.generic](array: NDArray[T], dy: int = 0, dx: int = 0) -> NDArray[T]:
        rows, columns = (
            slice(distance * (1 + shift), side - distance * (1 - shift), stride)
            for side, shift, stride in zip(gray.shape, (dy, dx), strides, strict=True)
        )
        return array[rows, columns]

    doubled = 2 * sample_grid(gray).astype(np.int16)
    linear = doubled - sample_grid(gray, -1, 0) == sample_grid(gray, 1, 0)
    linear &= doubled - sample_grid(gray, 0, -1) == sample_grid(gray, 0, 1)
    linear = linear[sample_grid(mask)]
    if np.count_nonzero(linear) >= MIN_LINEAR_FRACTION[strict] * linear.size:
        return True
    # Text has many edges along its baseline and few across it, so test both axes.
    bilevel = (
        _is_bilevel(
            pixels[:: 2 * stride, ::distance],
            valid[:: 2 * stride, ::distance],
            MIN_BILEVEL_FRACTION[strict],
        )
        for pixels, valid, stride in [(gray, mask, strides[0]), (gray.T, mask.T, strides[1])]
    )
    return all(bilevel) if strict else any(bilevel)


def detect_background(gray: NDArray[np.uint8]) -> int | None:
    """Return the constant intensity around the foreground object of (H, W) `gray`, or None."""
    border = np.concatenate([gray[0], gray[:, -1], gray[-1, ::-1], gray[::-1, 0]])
    window = np.ones(2 * NOISE_LEVELS + 1, int)
    counts = np.convolve(np.bincount(border, minlength=256), window, "same")
    if counts.max() >= MIN_ENCLOSING_FRACTION * len(border):
        background = compute_quantile(border, 0.5)
        contrast = max(int(gray.max()) - background, background - int(gray.min()))
        return background if contrast > RINGING_LEVELS else None
    min_count = MIN_VISIBLE_FRACTION * len(border)
    if counts.max() < min_count or np.mean(border[1:] == border[:-1]) < 0.5:
        return None
    # The object touches the border. The background is white if any is visible; otherwise the
    # intensity of the four corners, if they agree; otherwise black, if any is visible.
    corners = sorted(int(gray[y, x]) for y in (0, -1) for x in (0, -1))
    has_black, has_white = counts[[0, 255]] >= min_count
    background = 0 if has_black and not has_white else 255
    if corners[-1] - corners[0] <= NOISE_LEVELS and not has_white:
        background = corners[1]
    foreground = compute_absolute_difference(border, background) > RINGING_LEVELS
    contact_count = np.count_nonzero(foreground[1:] & ~foreground[:-1])
    is_object = contact_count <= MAX_BORDER_CONTACTS and is_graphic(gray, strict=True)
    return background if is_object else None
