"""Rotation-invariant statistics of whole crops, computed for a batch of N crops at a time.

A rotation shifts every orientation axis cyclically, and a reflection reverses it. Each statistic is
therefore a Fourier magnitude along such an axis, or a mean over equal orientation differences.

Matrix products are stacked, one per crop, so that the result does not depend on the batch.
"""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_gaussian_weights, convert_to_log_polar
from rotex_cli.features.backbone import filter_bank
from rotex_cli.features.backbone.filter_bank import ANGLES, FREQUENCIES, ORIENTATION_COUNT

CROP_SIZE = 128  # pixels
GRID_SIZE = CROP_SIZE // filter_bank.CELL_SIZE  # cells
TRUNCATION_SIGMAS = 3

# The power spectrum is pooled in Gaussian rings and sectors. Their sigmas, in ln(frequency) and in
# radians, grow near the origin so that each still spans some bins.
RING_FREQUENCIES = 0.44 / 2 ** (np.arange(17) / 3)  # cycles per pixel
SECTOR_COUNT = 18
POOLING_SIGMA, RING_SIGMA_BINS, SECTOR_SIGMA_BINS = 0.085, 0.18, 0.43
# Second-order scattering filters the envelope of band n at the frequencies from index n on.
ENVELOPE_FREQUENCIES = (0.11, *FREQUENCIES[2:])
# These keep logarithms and quotients finite, for a frame of unit variance.
RING_FLOOR, ENVELOPE_FLOOR, AMPLITUDE_FLOOR, RATIO_FLOOR = 1e-7, 1e-6, 1e-4, 1e-3
SOFT_SIGN_GAIN = 3


def _wrap_orientation(angle: NDArray) -> NDArray:
    """Return the equivalent orientation in [-pi / 2, pi / 2]."""
    return angle - math.pi * np.rint(angle / math.pi)


def _describe_bins(rows: NDArray, columns: NDArray, side: int) -> tuple[NDArray, NDArray, NDArray]:
    """Return the log radius, angle and multiplicity of bins of a `side` x `side` half spectrum."""
    log_radius, angle = convert_to_log_polar(columns / CROP_SIZE, rows[:, None] / CROP_SIZE)
    multiplicity = np.broadcast_to(np.where(columns % (side // 2), 2, 1), angle.shape)
    return log_radius.ravel(), angle.ravel(), multiplicity.ravel().astype(np.float32)


def _compute_power(spectra: NDArray[np.complex64]) -> NDArray[np.float32]:
    magnitudes = np.abs(spectra)
    return np.square(magnitudes, out=magnitudes)


def _compute_signed_root(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.copysign(np.sqrt(np.abs(values)), values)


@functools.cache
def _build_ring_weights() -> tuple[NDArray[np.intp], list[tuple[slice, NDArray[np.float32]]]]:
    """Return the bins sorted by radius, and each ring's slice of them with its sector weights."""
    rows, columns = np.fft.fftfreq(CROP_SIZE) * CROP_SIZE, np.arange(CROP_SIZE // 2 + 1)
    log_radius, angle, multiplicity = _describe_bins(rows, columns, CROP_SIZE)
    order = np.argsort(log_radius, kind="stable")
    log_radius, angle, multiplicity = log_radius[order], angle[order], multiplicity[order]
    sector_angles = np.arange(SECTOR_COUNT, dtype=np.float32) * np.float32(math.pi / SECTOR_COUNT)
    rings = []
    for frequency in RING_FREQUENCIES:
        center, radius_bins = math.log(frequency), frequency * CROP_SIZE
        sigma = POOLING_SIGMA + RING_SIGMA_BINS / radius_bins
        limits = center - TRUNCATION_SIGMAS * sigma, center + TRUNCATION_SIGMAS * sigma
        bins = slice(*np.searchsorted(log_radius, limits))
        offsets = _wrap_orientation(angle[bins, None] - sector_angles)
        weights = compute_gaussian_weights(
            offsets, max(POOLING_SIGMA, SECTOR_SIGMA_BINS / radius_bins)
        )
        radial_weights = (
            compute_gaussian_weights(log_radius[bins] - center, sigma) * multiplicity[bins]
        )
        rings.append((bins, weights * (radial_weights[:, None] / CROP_SIZE**2)))
    return order, rings


def _compute_spectrum_statistics(spectra: NDArray[np.complex64]) -> list[NDArray[np.float32]]:
    """Summarize the energy E of each ring and sector, by the circular harmonics h of log E.

    The statistics are each ring's log mean and mean log, its harmonic magnitudes, and
    Re(h conj(h')) with the rings two and five further on, which measures agreement in direction.
    """
    order, rings = _build_ring_weights()
    power = _compute_power(spectra).reshape(len(spectra), -1).take(order, 1, mode="clip")
    energy = np.concatenate([power[:, None, bins] @ weights for bins, weights in rings], axis=1)
    energy += RING_FLOOR
    harmonics = np.fft.rfft(np.log(energy), norm="forward")
    near_agreement = (harmonics[:, :-2, 1:4] * harmonics[:, 2:, 1:4].conj()).real
    far_agreement = (harmonics[:, :-5:2, 1:3] * harmonics[:, 5::2, 1:3].conj()).real
    return [
        np.log(energy.mean(2)),
        harmonics[:, :, 0].real,
        np.sqrt(np.abs(harmonics[:, :, 1:5])),
        np.sqrt(np.abs(harmonics[:, :12:2, 6])),
        _compute_signed_root(near_agreement),
        _compute_signed_root(far_agreement),
    ]


def _compute_bandpass_moments(band: NDArray[np.complex64]) -> NDArray[np.float32]:
    """Return (N, 4) means of r^3, r^4, |r| and the soft sign of r.

    The bandpass image r is the band's real response, summed over orientations, at unit power.
    """
    parts = band.view(np.float32).reshape(len(band), ORIENTATION_COUNT, -1)
    bandpass = (np.ones(ORIENTATION_COUNT, np.float32) @ parts)[:, ::2].copy()
    point_count = bandpass.shape[1]
    bandpass *= 1 / (
        np.sqrt(np.vecdot(bandpass, bandpass) / point_count)[:, None] + AMPLITUDE_FLOOR
    )
    squares, ones = bandpass * bandpass, np.ones(point_count, np.float32)
    sums = [
        np.vecdot(squares, bandpass),
        np.vecdot(squares, squares),
        np.vecdot(np.abs(bandpass), ones),
        np.vecdot(np.tanh(SOFT_SIGN_GAIN * bandpass), ones),
    ]
    return np.array(sums).T / point_count


def _compute_band_statistics(
    means: NDArray[np.float32], mean_squares: NDArray[np.float32], moments: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return each band's strength, sparseness, skewness, kurtosis and anisotropy.

    Args:
        means: (N, bands, ORIENTATION_COUNT) means of the envelopes.
        mean_squares: Their mean squares.
        moments: (N, bands, 4) results of `_compute_bandpass_moments`.
    """
    strength, sparseness = np.log(means), np.log(mean_squares / means**2 + RATIO_FLOOR)
    scalars = [
        np.log(means.mean(2)),
        sparseness.mean(2),
        _compute_signed_root(np.vecdot(strength - strength.mean(2, keepdims=True), sparseness)),
        np.cbrt(moments[..., 0]),
        np.log(moments[..., 1] + RATIO_FLOOR),
    ]
    anisotropy = np.sqrt(np.abs(np.fft.rfft(strength, norm="forward")[..., 1:3]))
    return np.dstack([*scalars, moments[..., 2:], anisotropy])


@functools.cache
def _build_difference_means() -> NDArray[np.float32]:
    """Return the matrix that averages flattened orientation pairs by their absolute difference."""
    orientations = np.arange(ORIENTATION_COUNT)
    differences = np.abs(orientations[:, None] - orientations).ravel()
    differences = np.minimum(differences, ORIENTATION_COUNT - differences)
    membership = differences[:, None] == np.arange(ORIENTATION_COUNT // 2 + 1)
    return (membership / membership.sum(0)).astype(np.float32)


def _average_by_orientation_difference(bands: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    """Reduce each band's (N, ORIENTATION_COUNT, K * ORIENTATION_COUNT) values to K * 4 means."""
    pairs = np.concatenate(bands, axis=2)
    pairs = pairs.reshape(len(pairs), ORIENTATION_COUNT, -1, ORIENTATION_COUNT).swapaxes(1, 2)
    return pairs.reshape(len(pairs), -1, ORIENTATION_COUNT**2) @ _build_difference_means()


@functools.cache
def _build_envelope_filters(band: int) -> tuple[NDArray, NDArray, NDArray]:
    """Return the column and row DFT matrices for the low frequencies of an envelope, and the
    weights on their power that give each second-order filter's output energy."""
    centers, sigma = np.log(ENVELOPE_FREQUENCIES[band:]), filter_bank.RADIAL_SIGMA / math.sqrt(2)
    max_frequency = math.exp(centers[0] + TRUNCATION_SIGMAS * sigma)
    max_bin = min(GRID_SIZE // 2 - 1, int(CROP_SIZE * max_frequency))
    rows, columns = np.arange(-max_bin, max_bin + 1), np.arange(max_bin + 1)
    log_radius, angle, multiplicity = _describe_bins(rows, columns, GRID_SIZE)
    weights = (
        compute_gaussian_weights(log_radius - centers[:, None, None], sigma)
        * multiplicity
        / GRID_SIZE**4
    )
    offsets = _wrap_orientation(angle - ANGLES[:, None])
    weights = weights * compute_gaussian_weights(offsets, filter_bank.ANGULAR_SIGMA / math.sqrt(2))
    phases = math.tau / GRID_SIZE * np.outer(rows, range(GRID_SIZE))
    column_dft = np.exp(-1j * phases).astype(np.complex64)
    row_dft = column_dft[max_bin:].T.copy().view(np.float32)
    return column_dft, row_dft, weights.reshape(-1, len(angle)).T.copy()


def _compute_scattering(envelopes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the log energy of each envelope after each coarser filter, by Parseval's theorem.

    So few frequencies contribute that a DFT matrix is faster than an FFT.
    """
    energies = []
    for band, maps in enumerate(envelopes.swapaxes(0, 1)):
        column_dft, row_dft, weights = _build_envelope_filters(band)
        rows = (maps.reshape(len(maps), -1, GRID_SIZE) @ row_dft).view(np.complex64)
        power = _compute_power(column_dft @ rows.reshape(*maps.shape[:3], -1))
        energies.append(np.log(power.reshape(*maps.shape[:2], -1) @ weights + ENVELOPE_FLOOR))
    return _average_by_orientation_difference(energies)


def _compute_correlations(envelopes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return Pearson's r between the centered envelopes of each band and of it or coarser bands."""
    rows = envelopes.reshape(len(envelopes), -1, GRID_SIZE**2)
    products = rows @ rows.mT
    norms = np.sqrt(products.diagonal(0, 1, 2)) + AMPLITUDE_FLOOR
    products /= norms[:, :, None] * norms[:, None]
    offsets = range(0, rows.shape[1], ORIENTATION_COUNT)
    blocks = [products[:, offset : offset + ORIENTATION_COUNT, offset:] for offset in offsets]
    return _average_by_orientation_difference(blocks)


def _average_2x2_blocks(maps: NDArray[np.float32]) -> NDArray[np.float32]:
    rows = maps[..., ::2, :] + maps[..., 1::2, :]
    return (rows[..., ::2] + rows[..., 1::2]) / 4


def compute_statistics(
    spectra: NDArray[np.complex64], bands: list[NDArray[np.complex64]]
) -> NDArray[np.float32]:
    """Return (N, 330) statistics from the spectra of N frames and their filter responses."""
    shape = len(spectra), len(bands), ORIENTATION_COUNT
    envelopes = np.empty((*shape, GRID_SIZE, GRID_SIZE), np.float32)
    mean_squares = np.empty(shape, np.float32)
    for index, band in enumerate(bands):
        is_oversampled = band.shape[-1] > GRID_SIZE
        envelope = np.abs(band, out=None if is_oversampled else envelopes[:, index])
        samples = envelope.reshape(len(band), ORIENTATION_COUNT, -1)
        mean_squares[:, index] = np.vecdot(samples, samples) / samples.shape[2]
        if is_oversampled:
            envelopes[:, index] = _average_2x2_blocks(envelope)
    samples = envelopes.reshape(*shape, -1)
    means = np.vecdot(samples, np.full(GRID_SIZE**2, GRID_SIZE**-2, np.float32)) + AMPLITUDE_FLOOR
    samples *= 1 / means[..., None]
    samples -= 1
    moments = np.stack([_compute_bandpass_moments(band) for band in bands], axis=1)
    parts = [
        *_compute_spectrum_statistics(spectra),
        _compute_band_statistics(means, mean_squares, moments),
        _compute_scattering(envelopes),
        _compute_correlations(envelopes),
    ]
    return np.concatenate([part.reshape(len(spectra), -1) for part in parts], axis=1)
