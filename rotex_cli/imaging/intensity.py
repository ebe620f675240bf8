"""Helpers for samples of any numeric type."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# An integer image within both bounds holds one intensity, plus noise of about one level.
MAX_FLAT_RANGE, MAX_FLAT_DEVIATION = 12, 1.15
MAX_LABEL_VALUE = 15  # an integer image with no larger value may be a label image


def is_flat(samples: NDArray[Any]) -> bool:
    """Return whether one band is constant, apart from rounding or one level of noise."""
    low, high = float(samples.min()), float(samples.max())
    if samples.dtype.kind == "f":
        return high - low <= 4 * float(np.finfo(samples.dtype).eps) * max(abs(low), abs(high))
    if high - low > MAX_FLAT_RANGE:
        return False
    return bool(samples.flat[:: samples.size // 2**20 | 1].std(dtype=float) < MAX_FLAT_DEVIATION)


def get_full_scale(samples: NDArray[Any]) -> float:
    """Return the nominal maximum of the sample type: 1 for floats."""
    return float(np.iinfo(samples.dtype).max) if samples.dtype.kind in "iu" else 1.0


def scale_to_uint8(samples: NDArray[Any], full_scale: float | None = None) -> NDArray[np.uint8]:
    """Map [0, full_scale] to [0, 255]. The default is the sample type's full scale."""
    gain = np.float32(255 / (full_scale or get_full_scale(samples)))
    return np.clip(np.nan_to_num(samples) * gain + 0.5, 0, 255).astype(np.uint8)
