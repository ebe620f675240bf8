"""Array helpers that several layers share."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

GAUSSIAN_MAX_EXPONENT = 9


def compute_offsets(counts: Sequence[int] | NDArray) -> NDArray[np.int64]:
    """Return the start offset of each of several consecutive runs, given their lengths."""
    return np.cumsum(counts, dtype=np.int64) - counts


def rank_within_groups(values: NDArray) -> NDArray[np.intp]:
    """Return each element's zero-based index among the equal elements of the sorted `values`."""
    return np.arange(len(values)) - np.searchsorted(values, values)


def sample_evenly(count: int, max_samples: int) -> NDArray[np.intp]:
    """Return `min(count, max_samples)` evenly spaced indices in `[0, count)`, ascending."""
    sample_count = min(count, max_samples)
    return np.arange(sample_count) * count // max(1, sample_count)


def compute_gaussian_weights(offset: NDArray, sigma: float | NDArray) -> NDArray[np.float32]:
    """Return `exp(-offset² / 2 sigma²)`. The tail is zeroed, as denormal products are slow."""
    exponent = (0.5 * np.square(offset / sigma)).astype(np.float32)
    return np.exp(-np.minimum(exponent, GAUSSIAN_MAX_EXPONENT)) * (exponent < GAUSSIAN_MAX_EXPONENT)


def convert_to_log_polar(u: NDArray, v: NDArray) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return the log radius and the angle in radians of frequencies in cycles per pixel."""
    u, v = u.astype(np.float32), v.astype(np.float32)
    return np.log(u * u + v * v + 1e-18) / 2, np.arctan2(v, u)
