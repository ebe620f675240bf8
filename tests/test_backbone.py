"""The filter bank, local invariants, texton layers and resampling, against their definitions."""

import numpy as np
import pytest
import scipy.fft
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from rotex_cli.features.backbone import filter_bank, weights
from rotex_cli.features.backbone.banded_matrix import BandedMatrix, resample_lanczos
from rotex_cli.features.backbone.cell_responses import iterate_band_responses
from rotex_cli.features.backbone.filter_bank import ANGLES, BAND_STRIDES, CELL_SIZE
from rotex_cli.features.backbone.fourier import compute_full_spectrum
from rotex_cli.features.backbone.layers import POOLING_FLOOR, TextonLayers
from rotex_cli.features.backbone.local_invariants import compute_local_invariants
from samples import make_texture

seeds = st.integers(0, 2**16)


def make_frame(height, width):
    pixels = make_texture(72)[:height, :width].astype(np.float32)
    return (pixels - pixels.mean()) / pixels.std()


def make_random_samples(seed):
    """Return filter responses and pixel neighborhoods for 2 frames of 7 points."""
    rng = np.random.default_rng(seed)
    responses = rng.standard_normal((2, 5, 6, 14), np.float32).view(np.complex64)
    return responses, rng.standard_normal((2, 9, 7), np.float32)


@given(st.integers(2, 40), st.integers(2, 40), seeds)
def test_full_spectrum_matches_numpy(height, half_width, seed):
    frame = np.random.default_rng(seed).standard_normal((height, 2 * half_width), np.float32)
    np.testing.assert_allclose(compute_full_spectrum(frame), np.fft.fft2(frame), atol=1e-3)


@pytest.mark.parametrize("shape", [(128, 96), (64, 160), (128, 128), (36, 100)])
def test_cell_responses_match_direct_filtering(shape):
    frame = make_frame(*shape)
    v, u = np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij")
    radius = np.hypot(u, v).clip(1e-9)
    angle = np.angle(np.exp(1j * (np.arctan2(v, u) - ANGLES[:, None, None])))
    for band, actual in enumerate(iterate_band_responses(frame)):
        exponent = (np.log(radius / filter_bank.FREQUENCIES[band]) / filter_bank.RADIAL_SIGMA) ** 2
        gain = np.exp(-(exponent + (angle / filter_bank.ANGULAR_SIGMA) ** 2) / 2)
        gain *= (np.log(filter_bank.NYQUIST / radius) / filter_bank.ROLL_OFF_WIDTH).clip(0, 1)
        expected = scipy.fft.ifft2(scipy.fft.fft2(frame) * gain)[:, ::CELL_SIZE, ::CELL_SIZE]
        assert np.linalg.norm(actual - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("side", [64, 128])
def test_crop_responses_match_cell_responses(side):
    frame = make_frame(side, side)
    bands = filter_bank.compute_responses(filter_bank.compute_spectrum(frame[None]))
    cell_bands = iterate_band_responses(frame)
    for (actual,), expected, stride in zip(bands, cell_bands, BAND_STRIDES, strict=True):
        step = CELL_SIZE // stride
        assert np.linalg.norm(actual[:, ::step, ::step] - expected) < 0.05 * np.linalg.norm(
            expected
        )


@given(seeds)
def test_invariants_match_their_documented_formulas(seed):
    responses, neighborhoods = make_random_samples(seed)
    actual, energies = compute_local_invariants(responses, neighborhoods)
    even, odd, envelope = responses.real, responses.imag, np.abs(responses)

    def compute_harmonic(values, order):
        return (values * np.exp(1j * order * ANGLES)[:, None]).mean(2)

    def interleave(*channels):
        return np.stack(channels, axis=2).reshape(2, -1, 7)

    energy = envelope.mean(2)
    total = energy.sum(1, keepdims=True) + 0.005
    divisor = energy + 0.01 * total + 2e-4
    pair_divisor = np.sqrt((energy * divisor)[:, 1:] * (energy * divisor)[:, :-1])
    direction = compute_harmonic(envelope, 2)
    differences = neighborhoods[:, :8] - neighborhoods[:, 8:]
    roughness = np.abs(differences).mean(1, keepdims=True) + 0.004
    signs = np.tanh(4 * differences / roughness)
    expected = [
        interleave(
            np.log(divisor), *(abs(compute_harmonic(envelope, n)) / divisor for n in (2, 4))
        ),
        even.mean(2) / divisor,
        abs(compute_harmonic(even, 2)) / divisor,
        interleave(*(abs(compute_harmonic(odd, n)) / divisor for n in (1, 3))),
        (even * envelope).mean(2) / energy / divisor,
        (direction[:, 1:] * direction[:, :-1].conj()).real / pair_divisor,
        *((part[:, 1:] * part[:, :-1]).mean(2) / pair_divisor for part in (even, odd)),
        neighborhoods.mean(1, keepdims=True) / (2 * np.pi),
        energy / total,
        np.log(roughness),
        abs(np.fft.fft(differences / roughness, axis=1)[:, 1:3]) / 4,
        (differences / roughness).mean(1, keepdims=True),
        signs.mean(1, keepdims=True),
        abs(signs - np.roll(signs, 1, axis=1)).mean(1, keepdims=True),
    ]
    np.testing.assert_allclose(actual, np.concatenate(expected, axis=1), atol=1e-4)
    np.testing.assert_allclose(energies, energy, atol=1e-5)


@given(seeds)
def test_invariants_are_unchanged_by_rotation(seed):
    responses, neighborhoods = make_random_samples(seed)
    # An orientation that passes 180 degrees wraps around to the conjugate response.
    rotated_responses = np.concatenate([responses[:, :, 1:], responses[:, :, :1].conj()], axis=2)
    rotated_neighborhoods = neighborhoods[:, [*range(1, 8), 0, 8]]
    np.testing.assert_allclose(
        compute_local_invariants(rotated_responses, rotated_neighborhoods)[0],
        compute_local_invariants(responses, neighborhoods)[0],
        atol=1e-4,
    )


def test_texton_layers_match_the_plain_network():
    network = weights.load_weights("texture")
    activations = invariants = np.random.default_rng(0).standard_normal((64, 50), np.float32)
    for name in "local1", "local2":
        activations = np.maximum(network[name] @ activations + network[f"{name}_bias"][:, None], 0)
    layers = TextonLayers(network)
    actual = layers.compute_pooled_roots(layers.compute_activations(invariants).mean(0))
    np.testing.assert_allclose(actual, np.sqrt(activations.mean(1) + POOLING_FLOOR), atol=1e-3)


@given(st.integers(1, 256), st.integers(1, 256), st.integers(1, 300), st.floats(0, 0.4))
def test_lanczos_resampling_matches_pillow(height, width, output_width, inset):
    pixels = make_texture(1)[:height, :width].astype(np.float32)
    box = inset * width, 0, width, (1 - inset) * height
    expected = Image.fromarray(pixels).resize((output_width, 70), Image.Resampling.LANCZOS, box)
    actual = resample_lanczos(pixels, (70, output_width), box)
    np.testing.assert_allclose(actual, np.asarray(expected).clip(0, 255), atol=0.7)


@given(st.integers(1, 70), seeds)
def test_banded_product_matches_the_dense_product(row_count, seed):
    rng = np.random.default_rng(seed)
    matrix = np.triu(np.tril(1 + rng.random((row_count, row_count + 4), np.float32), 4), -2)
    values = rng.random((3, row_count + 4, 5), np.float32)
    np.testing.assert_allclose(BandedMatrix.from_dense(matrix) @ values, matrix @ values, 1e-5)


def test_shipped_weights_are_under_2_megabytes():
    total_bytes = sum(path.stat().st_size for path in weights.WEIGHTS_DIRECTORY.glob("*.npz"))
    assert 0 < total_bytes < 2_000_000
