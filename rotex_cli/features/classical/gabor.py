"""Multichannel Gabor filtering (Fountain, Tan and Baker, section 2.2)."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.base import Descriptors
from rotex_cli.features.classical.paper_tiles import TILE_SIDE_PIXELS, TiledMethod
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

type Floats = NDArray[np.floating]

MIN_RELATIVE_POWER = 1e-8  # smaller filter weights are set to zero, because denormals are slow
NOISE_CYCLES_PER_PIXEL = 0.55  # above this frequency a spectrum is mostly white noise
MAX_NOISE_FRACTION = 0.9  # of the variance, that is subtracted
MIN_RESIDUAL_FRACTION = 0.02  # of a filter's energy, after subtracting the noise


class SeparableWeights(NamedTuple):
    """The squared gains of all filters, factored by frequency axis."""

    horizontal: Floats  # (filters, bins)
    vertical: Floats  # (distinct, bins)
    vertical_indices: NDArray[np.intp]  # (filters,) rows of `vertical`
    white_noise_energies: Floats  # (filters,) for unit power in every bin


@dataclass(frozen=True)
class Gabor(TiledMethod):
    name = "gabor"
    classifier = "class mean"

    frequencies: tuple[float, ...] = declare_setting((2.0, 4.0, 8.0, 16.0, 32.0, 64.0), 1, 64)
    orientations: int = declare_setting(18, 4, 90)
    magnitudes: int = declare_setting(3, 1, 46)
    width: float = declare_setting(0.56, 0.1, 4)  # sigma times frequency
    root: bool = True
    floor: float = declare_setting(0.1, 0, 1)  # the fraction of variance that white noise may keep

    def compute_gains(self) -> Floats:
        """Return (2, frequencies, orientations, bins): each filter's factors along v and u."""
        angles = np.arange(self.orientations) * math.pi / self.orientations
        centers = np.array([np.sin(angles), np.cos(angles)])[:, None, :, None]
        cycles = np.fft.fftfreq(TILE_SIDE_PIXELS, 1 / TILE_SIDE_PIXELS)
        relative_frequencies = cycles / np.array(self.frequencies)[:, None, None]
        return np.exp(-2 * (math.pi * self.width * (relative_frequencies - centers)) ** 2)

    def compute_energies(self, tiles: NDArray[np.uint8]) -> Floats:
        """Return the (frequencies, orientations) mean filter energies of (N, H, W) `tiles`.

        By Parseval's theorem an energy is the power spectrum weighted by the squared gain, so no
        filtered image is computed.
        """
        squares = functools.reduce(np.add, map(_compute_squared_spectrum, tiles))
        power = squares[..., 0] + squares[..., 1]
        weights = _compute_separable_weights(self)
        row_sums = (weights.vertical @ power)[weights.vertical_indices]
        energies = np.vecdot(row_sums, weights.horizontal)
        energies = self._subtract_noise(energies, power, weights.white_noise_energies)
        return energies.reshape(len(self.frequencies), -1) / tiles.size

    def _subtract_noise(self, energies: Floats, power: Floats, white_energies: Floats) -> Floats:
        """Reduce white noise to the fraction `floor` of the variance, by spectral subtraction.

        The noise fraction is n = (mean high-frequency power) / (mean power). Subtracting
        s = (n - floor) / (1 - floor) and restoring the variance gives E' = (E - s W) / (1 - s),
        where W is the energy of white noise with the total variance.
        """
        mean_power, noise_power = (_make_averaging_weights() @ power.ravel()).tolist()
        noise_fraction = min(1, noise_power / mean_power) if mean_power else 0
        if noise_fraction <= self.floor:
            return energies
        excess = min((noise_fraction - self.floor) / (1 - self.floor), MAX_NOISE_FRACTION)
        denoised = energies - excess * mean_power * white_energies
        return np.maximum(denoised, MIN_RESIDUAL_FRACTION * energies) / (1 - excess)

    def compute_invariant_features(self, energies: Floats) -> Descriptors:
        """Return Fourier magnitudes along orientation, on which a rotation is a cyclic shift."""
        spectrum = (np.sqrt(energies) if self.root else energies) @ _make_dft_matrix(self)
        return np.abs(spectrum).astype(np.float32).reshape(1, -1)

    def extract(self, image: MaskedImage) -> Descriptors:
        """Return (1, frequencies * magnitudes) features."""
        tiles, masks = self.extract_masked_tiles(image)
        coverage = 1 if masks is None else max(1, int(masks.sum())) / masks.size
        return self.compute_invariant_features(self.compute_energies(tiles) / coverage)


def _compute_squared_spectrum(tile: NDArray[np.uint8]) -> Floats:
    """Return the (v, u, 2) squared real and imaginary parts. Pad a small tile with its mean."""
    centered = tile.astype(np.float32)
    centered -= cv2.mean(tile)[0]
    if centered.shape != (TILE_SIDE_PIXELS, TILE_SIDE_PIXELS):
        centered = np.pad(centered, [(0, TILE_SIDE_PIXELS - side) for side in centered.shape])
    spectrum = cv2.dft(centered, flags=cv2.DFT_COMPLEX_OUTPUT)
    return np.square(spectrum, out=spectrum)


@functools.cache
def _make_averaging_weights() -> Floats:
    """Return (2, bins) weights that average a flattened spectrum: all of it, and its noise band."""
    frequencies = np.fft.fftfreq(TILE_SIDE_PIXELS)
    is_noise = (np.hypot(frequencies, frequencies[:, None]) > NOISE_CYCLES_PER_PIXEL).ravel()
    uniform = np.full(is_noise.size, 1 / is_noise.size)
    return np.stack([uniform, is_noise / is_noise.sum()], dtype=np.float32)


@functools.cache
def _compute_separable_weights(method: Gabor) -> SeparableWeights:
    power = method.compute_gains().reshape(2, -1, TILE_SIDE_PIXELS) ** 2
    weights = np.where(power < MIN_RELATIVE_POWER, 0, power / TILE_SIDE_PIXELS)
    vertical, horizontal = weights.astype(np.float32)
    # Filters at supplementary angles have the same vertical factor.
    orientations = np.arange(method.orientations)
    equivalents = np.minimum(orientations, method.orientations - orientations)
    offsets = method.orientations * np.arange(len(method.frequencies))
    distinct, indices = np.unique(np.add.outer(offsets, equivalents).ravel(), return_inverse=True)
    white_noise_energies = horizontal.sum(1) * vertical.sum(1)
    return SeparableWeights(horizontal, vertical[distinct], indices, white_noise_energies)


@functools.cache
def _make_dft_matrix(method: Gabor) -> NDArray[np.complex128]:
    """Return the (orientations, magnitudes) DFT matrix, which beats an FFT at this size."""
    return np.fft.rfft(np.eye(method.orientations), norm="forward")[:, : method.magnitudes]
