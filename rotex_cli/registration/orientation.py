"""The rotation between two samples of one directional texture.

The power spectrum is described by its angular harmonics on rings. A rotation multiplies each
harmonic by a phase, whichever part of the material is in view.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_gaussian_weights, convert_to_log_polar
from rotex_cli.imaging import resampling

CROP_SIDE, MAX_CROPS = 128, 36
RING_FREQUENCIES = 0.36 / 2 ** (np.arange(8) / 2)  # cycles per pixel
# High frequencies have low weight: a scanner's blur and streaks do not rotate with the material.
RING_WEIGHTS = np.array([0.02, 0.1, 0.4, 1, 1, 1, 1, 1])[:, None]
HARMONIC_ORDERS = np.arange(2, 38, 2)
STEPS_PER_DEGREE = 10
MIN_AMPLITUDE = 0.11  # of the harmonics that both samples have
MIN_Z_SCORE = 3.0  # of the correlation peak, against isotropic noise
SYMMETRY_RATIO = 0.8  # peaks this high at intervals of 60 or 90 degrees are indistinguishable


class OrientationSpectrum(NamedTuple):
    harmonics: NDArray[np.complex128]  # (rings, orders), relative to each ring's power
    noise_level: NDArray[np.float64]  # (rings, 1): their expected magnitude in isotropic noise


@functools.cache
def _build_ring_filters() -> tuple[NDArray, NDArray, NDArray]:
    """Return the rings (rings, bins), the harmonic basis (bins, orders) and the spatial window."""
    log_radius, theta = convert_to_log_polar(
        np.fft.rfftfreq(CROP_SIDE), np.fft.fftfreq(CROP_SIDE)[:, None]
    )
    rings = compute_gaussian_weights(log_radius - np.log(RING_FREQUENCIES)[:, None, None], 0.2)
    rings *= log_radius < math.log(0.5)
    rings[:, :, 0] /= 2
    basis = np.exp(1j * np.outer(theta, HARMONIC_ORDERS)).astype(np.complex64)
    # The window is circular, because a square one adds orientations of its own.
    axis = (np.arange(CROP_SIDE) + 0.5) * 2 / CROP_SIDE - 1
    window = np.sin(math.pi / 2 * np.clip((1 - np.hypot(axis, axis[:, None])) / 0.5, 0, 1)) ** 2
    return rings.reshape(len(RING_FREQUENCIES), -1), basis, window.astype(np.float32)


def compute_orientation_spectrum(gray: NDArray[np.uint8]) -> OrientationSpectrum:
    """Return the angular harmonics of the mean power spectrum of crops of `gray`, (H, W)."""
    rings, basis, window = _build_ring_filters()
    squares = resampling.sample_crops(gray, min(CROP_SIDE, *gray.shape), MAX_CROPS)
    crops = np.array([resampling.resize_image(s, CROP_SIDE / len(s)) for s in squares], np.float32)
    crops -= np.tensordot(crops, window / window.sum(), 2)[:, None, None]
    power = (np.abs(np.fft.rfft2(crops * window, norm="ortho")) ** 2).mean(0).ravel()
    ring_power = rings * power
    ring_power /= ring_power.sum(1, keepdims=True) + 1e-12
    bin_counts = rings.sum(1) ** 2 / (rings**2).sum(1) * (window**2).mean() * len(crops)
    # On a ring of few bins, high harmonics describe the pixel grid and not the texture.
    taper = compute_gaussian_weights(HARMONIC_ORDERS / (RING_FREQUENCIES[:, None] * CROP_SIDE), 1.2)
    return OrientationSpectrum(ring_power @ basis * taper, 1 / np.sqrt(bin_counts)[:, None])


def estimate_rotation(
    query: OrientationSpectrum, reference: OrientationSpectrum
) -> tuple[float, int] | None:
    """Return the query's counterclockwise rotation from the reference and its period, in degrees.

    Returns `None` if the two have no dominant orientation in common.
    """
    angles = np.arange(0, 180, 1 / STEPS_PER_DEGREE)
    phases = np.exp(1j * np.outer(HARMONIC_ORDERS, np.radians(angles)))
    query_noise, reference_noise = query.noise_level**2, reference.noise_level**2
    weights = RING_WEIGHTS / (query_noise + reference_noise + 0.01)
    weights /= weights.sum()
    correlation = ((weights * query.harmonics * reference.harmonics.conj()).sum(0) @ phases).real
    peak = int(correlation.argmax())
    query_signal = np.maximum(abs(query.harmonics) ** 2 - query_noise, 0)
    reference_signal = np.maximum(abs(reference.harmonics) ** 2 - reference_noise, 0)
    variance = query_signal * reference_noise + (reference_signal + reference_noise) * query_noise
    standard_error = np.sqrt((weights**2 * variance).sum() / 2)
    if correlation[peak] < max(MIN_AMPLITUDE**2, MIN_Z_SCORE * standard_error):
        return None
    for period in 60, 90:
        step = STEPS_PER_DEGREE * period
        if np.roll(correlation, -peak)[step::step].min() > SYMMETRY_RATIO * correlation[peak]:
            return float(angles[peak]) % period, period
    return float(angles[peak]), 180
