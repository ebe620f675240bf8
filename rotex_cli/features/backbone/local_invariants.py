"""Local features that are invariant to rotation and reflection: the input of the texton layers.

A rotation shifts a band's responses r(t) along the orientation axis t, which changes only the phase
of each circular harmonic h_n(r) = mean over t of r(t) exp(i n t). The features are therefore
harmonic magnitudes, and products summed over t. Each is divided by its band's energy (divisive
normalization), so that faint and strong structure look alike.

With e, o and a the real part, imaginary part and magnitude of a band's response, and primes for the
next coarser band, the channels are:

    0-14   per band: log h0(a), |h2(a)|, |h4(a)|   energy; one and two dominant directions
    15-19  per band: h0(e)                         signed blob response
    20-24  per band: |h2(e)|                       lines
    25-34  per band: |h1(o)|, |h3(o)|              edges and three-way junctions
    35-39  per band: mean(e a) / h0(a)             polarity of the dominant line
    40-51  per pair: h2(a) . h2(a'), mean(e e'), mean(o o'), over sqrt(h0(a) h0(a'))
    52     the mean intensity of the 3 x 3 neighborhood
    53-57  per band: h0(a) as a fraction of the sum over bands
    58-63  pixel-level structure: see `_fill_pixel_structure`
"""

import math

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.backbone.filter_bank import ANGLES, BAND_COUNT, ORIENTATION_COUNT

CHANNEL_COUNT = 64
ENERGY_CHANNELS, INTENSITY_CHANNEL, ROUGHNESS_CHANNEL = slice(0, 15, 3), 52, 58
# (y, x) offsets in pixels: the eight neighbors in circular order, then the center.
NEIGHBORHOOD_OFFSETS = np.array(
    [(-1, -1), (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (0, 0)]
)
NEIGHBOR_COUNT = len(NEIGHBORHOOD_OFFSETS) - 1

# Added to denominators, in units of the frame's standard deviation.
ENERGY_EPSILON = 1e-5
ROUGHNESS_FLOOR = 0.004
TOTAL_ENERGY_FLOOR = 0.005
BAND_ENERGY_FLOOR = 2e-4
TOTAL_ENERGY_FRACTION = 0.01  # of the sum over bands, added to each band's energy
SOFT_SIGN_GAIN = 4


def _build_harmonic_basis(angles: NDArray[np.float64], *orders: int) -> NDArray[np.float32]:
    """Return the rows that compute the cosine components of `orders`, then the sine components."""
    phases = np.outer(orders, angles)
    return (np.vstack([np.cos(phases), np.sin(phases)]) / len(angles)).astype(np.float32)


_MEAN_BASIS = _build_harmonic_basis(ANGLES, 0)[:1]
_ENVELOPE_BASIS = np.vstack([_MEAN_BASIS, _build_harmonic_basis(ANGLES, 2, 4)])
_EVEN_BASIS = np.vstack([_MEAN_BASIS, _build_harmonic_basis(ANGLES, 2)])
_ODD_BASIS = _build_harmonic_basis(ANGLES, 1, 3)
_RING_BASIS = 2 * _build_harmonic_basis(np.arange(NEIGHBOR_COUNT) * math.tau / NEIGHBOR_COUNT, 1, 2)
_RING_MEAN = np.full(NEIGHBOR_COUNT, 1 / NEIGHBOR_COUNT, np.float32)


def _compute_magnitudes(components: NDArray[np.float32]) -> NDArray[np.float32]:
    """Reduce (..., 2 K, points) cosine then sine components to (..., K, points) magnitudes."""
    pairs = components.reshape(*components.shape[:-2], 2, -1)
    squares = np.einsum("...cp,...cp->...p", pairs, pairs)
    return np.sqrt(squares, out=squares).reshape(*components.shape[:-2], -1, components.shape[-1])


def _sum_products(first: NDArray[np.float32], second: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.einsum("nbop,nbop->nbp", first, second)


def _fill_pixel_structure(neighborhoods: NDArray[np.float32], out: NDArray[np.float32]) -> None:
    """Write six channels from the differences g between the eight neighbors and the center.

    They are the log roughness, mean |g|; relative to the roughness, the slope |h1(g)|, the saddle
    |h2(g)| and the peak, mean g; and, as in a local binary pattern, the mean soft sign of g and
    its total variation around the ring.
    """
    differences = neighborhoods[:, :-1] - neighborhoods[:, -1:]
    roughness = _RING_MEAN @ np.abs(differences) + ROUGHNESS_FLOOR
    differences *= 1 / roughness[:, None]
    signs = np.tanh(SOFT_SIGN_GAIN * differences)
    np.log(roughness, out=out[:, 0])
    out[:, 1:3] = _compute_magnitudes(_RING_BASIS @ differences)
    out[:, 3] = _RING_MEAN @ differences
    out[:, 4] = _RING_MEAN @ signs
    signs -= np.roll(signs, 1, axis=1)
    out[:, 5] = _RING_MEAN @ np.abs(signs, out=signs)


def compute_local_invariants(
    responses: NDArray[np.complex64], neighborhoods: NDArray[np.float32]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Return (N, CHANNEL_COUNT, points) invariants, and the (N, BAND_COUNT, points) energies h0(a).

    Args:
        responses: (N, BAND_COUNT, ORIENTATION_COUNT, points) filter responses.
        neighborhoods: (N, 9, points) intensities at `NEIGHBORHOOD_OFFSETS` from each point.
    """
    frame_count, point_count = len(responses), responses.shape[-1]
    out = np.empty((frame_count, CHANNEL_COUNT, point_count), np.float32)
    envelope = np.abs(responses)
    even, odd = np.ascontiguousarray(responses.real), np.ascontiguousarray(responses.imag)
    envelope_harmonics, even_harmonics = _ENVELOPE_BASIS @ envelope, _EVEN_BASIS @ even

    energy = envelope_harmonics[:, :, 0].copy()
    total_energy = energy.sum(1, keepdims=True) + TOTAL_ENERGY_FLOOR
    divisor = energy + (TOTAL_ENERGY_FRACTION * total_energy + BAND_ENERGY_FLOOR)
    gain = 1 / divisor
    product_gain = gain / (ORIENTATION_COUNT * (energy + ENERGY_EPSILON))
    pair_gain = np.sqrt(product_gain[:, :-1] * product_gain[:, 1:])

    per_band = frame_count, BAND_COUNT, -1, point_count
    directions, edges = out[:, :15].reshape(per_band)[:, :, 1:], out[:, 25:35].reshape(per_band)
    second_harmonic = envelope_harmonics[:, :, 1::2]
    agreement = ORIENTATION_COUNT * _sum_products(second_harmonic[:, :-1], second_harmonic[:, 1:])
    np.log(divisor, out=out[:, ENERGY_CHANNELS])
    np.multiply(_compute_magnitudes(envelope_harmonics[:, :, 1:]), gain[:, :, None], out=directions)
    np.multiply(even_harmonics[:, :, 0], gain, out=out[:, 15:20])
    np.multiply(_compute_magnitudes(even_harmonics[:, :, 1:])[:, :, 0], gain, out=out[:, 20:25])
    np.multiply(_compute_magnitudes(_ODD_BASIS @ odd), gain[:, :, None], out=edges)
    np.multiply(_sum_products(even, envelope), product_gain, out=out[:, 35:40])
    np.multiply(agreement, pair_gain, out=out[:, 40:44])
    np.multiply(_sum_products(even[:, :-1], even[:, 1:]), pair_gain, out=out[:, 44:48])
    np.multiply(_sum_products(odd[:, :-1], odd[:, 1:]), pair_gain, out=out[:, 48:52])
    out[:, INTENSITY_CHANNEL] = neighborhoods.sum(1) / (len(NEIGHBORHOOD_OFFSETS) * math.tau)
    np.divide(energy, total_energy, out=out[:, 53:58])
    _fill_pixel_structure(neighborhoods, out[:, ROUGHNESS_CHANNEL:])
    return out, energy
