"""Detects copies of an image that were recompressed, resized or exposed differently."""

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.surface import FloatMap, Surface

SIGNATURE_SIDE = 32
MAX_COPY_DISTANCE = 0.4  # relative to the median distance between different references
EXACT_COPY_DISTANCE = 0.01


def compute_signature(surface: Surface) -> FloatMap:
    """Return a high-pass filtered thumbnail, as a vector of at most unit length."""
    size = SIGNATURE_SIDE, SIGNATURE_SIDE
    thumbnail = cv2.resize(surface.relative_intensity, size, interpolation=cv2.INTER_AREA)
    # A mixed derivative ignores the stripes that one camera adds to every image.
    detail = np.diff(np.diff(thumbnail, axis=0), axis=1).ravel()
    return np.asarray(detail / (np.linalg.norm(detail) + 1e-6), np.float32)


def compute_signature_distances(signatures: FloatMap, signature: FloatMap) -> FloatMap:
    return np.asarray(np.linalg.norm(signatures - signature, axis=1))


def select_distinct(signatures: FloatMap) -> tuple[NDArray[np.intp], float]:
    """Return the index of the first image in each group of copies, and the distance within one.

    The distance is relative, because different parts with one printed pattern are all similar.
    """
    if not len(signatures):
        return np.zeros(0, np.intp), 0
    distances = np.array([compute_signature_distances(signatures, own) for own in signatures])
    different = distances[distances > EXACT_COPY_DISTANCE]
    typical = float(np.median(different)) if different.size else 0
    copy_distance = max(MAX_COPY_DISTANCE * typical, EXACT_COPY_DISTANCE)
    return np.flatnonzero(~np.tril(distances <= copy_distance, -1).any(1)), copy_distance
