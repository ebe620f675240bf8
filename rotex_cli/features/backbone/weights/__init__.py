"""The network weights that ship with the package. `python -m training` produces them."""

import functools
import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WEIGHTS_DIRECTORY = Path(__file__).parent
type Weights = dict[str, NDArray[np.float32]]


@functools.cache
def load_weights(name: str) -> Weights:
    """Return the arrays of `name`.npz as float32. The result is shared and must not be modified."""
    with np.load(WEIGHTS_DIRECTORY / f"{name}.npz") as arrays:
        return {key: arrays[key].astype(np.float32) for key in arrays.files}


@functools.cache
def compute_fingerprint(name: str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `name`.npz."""
    return hashlib.sha256((WEIGHTS_DIRECTORY / f"{name}.npz").read_bytes()).hexdigest()[:16]
