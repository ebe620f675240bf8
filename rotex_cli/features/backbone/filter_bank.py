"""The log-Gabor filter bank (Field, 1987) of `texture`, `tiles` and `regions`.

At frequency f and direction t, the filter centered on (f0, t0) has the gain

    exp(-ln(f / f0)^2 / (2 RADIAL_SIGMA^2)) * exp(-(t - t0)^2 / (2 ANGULAR_SIGMA^2))

It passes one side of the spectrum only, so its response is complex: the real (even) part detects
lines, the imaginary (odd) part detects edges, and the magnitude is their envelope.

Responses are band-limited, so they are computed at a stride: the inverse FFT takes only a window of
the spectrum around the center frequency. This module filters batches of small square frames, with
numpy alone; `cell_responses` filters one frame of any shape.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_gaussian_weights, convert_to_log_polar

ORIENTATION_COUNT = 6
ANGLES = np.arange(ORIENTATION_COUNT) * math.pi / ORIENTATION_COUNT  # radians
FREQUENCIES = tuple(0.30 / 2**octave for octave in range(6))  # cycles per pixel
BAND_STRIDES = (2, 2, 4, 4, 4)  # pixels; the sixth frequency only filters envelopes
BAND_COUNT = len(BAND_STRIDES)
CELL_SIZE = max(BAND_STRIDES)  # pixels between the samples of a feature map
RADIAL_SIGMA = 0.36  # in ln(frequency)
ANGULAR_SIGMA = 0.62 * math.pi / ORIENTATION_COUNT  # radians
NYQUIST = 0.5
ROLL_OFF_WIDTH = 1 / 8  # in ln(frequency): gains fall linearly to 0 at `NYQUIST`
TAPER_WIDTH = 8  # pixels

FINE_BANDS, COARSE_BANDS = range(2), range(2, BAND_COUNT)  # by their `BAND_STRIDES`
# The square outside which a coarse filter's gain is negligible, relative to its center frequency.
SUPPORT_CENTER, SUPPORT_WIDTH = 1.4, 3.0


class SpectralWindow(NamedTuple):
    """A gather from a flattened half spectrum, and one band's gains on its bins."""

    indices: NDArray[np.intp]  # (orientations, rows, columns)
    gains: NDArray[np.float32]  # (orientations * rows * columns * 2,), for re and im


def compute_gains(band: int, u: NDArray, v: NDArray) -> NDArray[np.float32]:
    """Return the (ORIENTATION_COUNT, rows, columns) gains of `band` at the frequencies (u, v).

    `u` and `v` are in cycles per pixel along x and y, and broadcast to that shape.
    """
    u, v = u.astype(np.float32), v.astype(np.float32)
    cosines, sines = np.float32([np.cos(ANGLES), np.sin(ANGLES)])[..., None, None]
    log_radius, angle = convert_to_log_polar(u * cosines + v * sines, v * cosines - u * sines)
    gains = compute_gaussian_weights(angle, ANGULAR_SIGMA)
    gains *= np.clip((math.log(NYQUIST) - log_radius) / ROLL_OFF_WIDTH, 0, 1)
    return gains * compute_gaussian_weights(log_radius - math.log(FREQUENCIES[band]), RADIAL_SIGMA)


def _select_bins(centers: NDArray[np.float64], side: int, count: int) -> NDArray[np.intp]:
    """Return the (orientations, count) signed bins around the frequencies `centers`.

    A bin's position is its number modulo `count`, which is the order of an FFT of that length.
    """
    first = np.rint(centers * side).astype(np.intp)[:, None] - count // 2
    return first + (np.arange(count) - first) % count


def _build_window(
    side: int, rows: NDArray[np.intp], columns: NDArray[np.intp], band: int
) -> SpectralWindow:
    """Evaluate the filters of `band` on the (orientations, count) signed bins of each axis."""
    rows, columns = rows[:, :, None], columns[:, None, :]
    gains = compute_gains(band, columns / side, rows / side)
    # A bin of the missing half of the spectrum is the conjugate of the opposite bin.
    signs = np.where(columns % side > side // 2, -1, 1)
    indices = signs * rows % side * (side // 2 + 1) + signs * columns % side
    return SpectralWindow(indices, np.stack([gains, signs * gains], -1, dtype=np.float32).ravel())


@functools.cache
def _build_strided_window(side: int, band: int) -> SpectralWindow:
    """Return the window of a fine band, for an orthonormal inverse FFT at its stride."""
    stride, center = BAND_STRIDES[band], FREQUENCIES[band]
    rows, columns = (
        _select_bins(center * f(ANGLES), side, side // stride) for f in (np.sin, np.cos)
    )
    window = _build_window(side, rows, columns, band)
    window.gains[:] /= stride
    return window


@functools.cache
def _build_pruned_dft(side: int, band: int) -> tuple[SpectralWindow, NDArray, NDArray]:
    """Return a coarse band's support, and the inverse DFT matrices for its columns and its rows.

    The row matrix is real, and acts on interleaved real and imaginary parts.
    """
    center = SUPPORT_CENTER * FREQUENCIES[band]
    count = 2 * math.ceil(SUPPORT_WIDTH * FREQUENCIES[band] * side / 2)
    rows, columns = (_select_bins(center * f(ANGLES), side, count) for f in (np.sin, np.cos))
    window = _build_window(side, rows, columns, band)
    phase_steps = 1j * math.tau / side * np.arange(0, side, BAND_STRIDES[band])
    column_dft = np.exp(rows[:, None] * phase_steps[:, None]) / side
    row_dft = np.exp(columns[:, :, None, None] * phase_steps) * [[1], [1j]]
    row_dft = row_dft.astype(np.complex64).view(np.float32).reshape(len(rows), 2 * count, -1)
    return window, column_dft.astype(np.complex64), row_dft


def compute_spectrum(frames: NDArray[np.float32]) -> NDArray[np.complex64]:
    """Return the (N, H, W / 2 + 1) orthonormal half spectra of (N, H, W) frames, with W even."""
    return np.fft.rfft2(frames, norm="ortho")


def compute_responses(spectra: NDArray[np.complex64]) -> Iterator[NDArray[np.complex64]]:
    """Yield each band's (N, ORIENTATION_COUNT, side / stride, side / stride) responses.

    `spectra` are those of N small square frames, and the strides are `BAND_STRIDES`. This uses
    only numpy, so that the default query does not import OpenCV.
    """
    frame_count, side = spectra.shape[:2]

    def apply_window(window: SpectralWindow) -> NDArray[np.complex64]:
        bins = spectra.reshape(frame_count, -1).take(window.indices, axis=1, mode="clip")
        bins.view(np.float32).reshape(frame_count, -1)[:] *= window.gains
        return bins

    for band in FINE_BANDS:
        filtered = apply_window(_build_strided_window(side, band))
        yield np.fft.ifft2(filtered, norm="ortho", out=filtered)
    for band in COARSE_BANDS:  # so few bins are nonzero that matrix products beat an FFT
        window, column_dft, row_dft = _build_pruned_dft(side, band)
        yield ((column_dft @ apply_window(window)).view(np.float32) @ row_dft).view(np.complex64)


def compute_taper(border_distances: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return weights that rise as a quarter sine wave, from 0 to 1 at `TAPER_WIDTH` pixels."""
    return np.sin(np.float32(math.pi / 2) * np.clip(border_distances / TAPER_WIDTH, 0, 1))
