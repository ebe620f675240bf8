"""The two papers' methods, against reference implementations and closed forms."""

import math

import numpy as np
import pytest
import scipy.fft
import scipy.ndimage
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from rotex_cli.features import lbg, metrics
from rotex_cli.features.classical import csar, hmm, invariants, vq, zernike
from rotex_cli.features.classical.edge import Edge, compute_direction_histogram
from rotex_cli.features.classical.gabor import Gabor
from rotex_cli.features.classical.interest_points import compute_corner_response
from rotex_cli.features.classical.jain import Jain
from samples import make_logo, make_masked_image, make_texture

seeds = st.integers(0, 2**16)
requires_hmmlearn = pytest.mark.skipif(
    bool(hmm.Hmm1().find_missing_dependency()), reason="hmmlearn is not installed"
)


def extract_descriptors(method, pixels):
    return method.extract(make_masked_image(pixels.astype(np.uint8)))


def compute_distance(method, first, second):
    return np.linalg.norm(extract_descriptors(method, first) - extract_descriptors(method, second))


@given(seeds, st.integers(4, 19), st.sampled_from([128, 90]))
def test_gabor_energies_equal_direct_filtering(seed, orientations, width):
    method, tile = Gabor(orientations=orientations, floor=1), make_texture(seed % 50)[:128, :width]
    filters = np.einsum("fov,fou->fovu", *method.compute_gains())
    filtered = scipy.fft.ifft2(scipy.fft.fft2(tile - tile.mean(), (128, 128)) * filters)
    expected = (np.abs(filtered) ** 2).sum((2, 3)) / tile.size
    actual = method.compute_energies(tile[None])
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7 * tile.var())


def test_gabor_gains_are_the_transform_of_equation_2():
    method, offsets = Gabor(), np.fft.fftfreq(128, 1 / 128)
    sigma, angle = 0.56 * 128 / 16, math.radians(30)
    gaussian = np.exp(-(offsets**2 + offsets[:, None] ** 2) / (2 * sigma**2))
    projections = offsets * math.cos(angle) + offsets[:, None] * math.sin(angle)
    kernel = gaussian * np.exp(2j * math.pi * 16 / 128 * projections)
    gains = np.outer(*method.compute_gains()[:, method.frequencies.index(16), 3])
    np.testing.assert_allclose(np.fft.fft2(kernel).real / gaussian.sum(), gains, atol=1e-6)


@given(st.sampled_from([0, 2, 72]), st.floats(50, 90))
def test_gabor_noise_floor_reduces_the_effect_of_noise(style, sigma):
    clean = make_texture(style)
    noisy = (clean + np.random.default_rng(0).normal(0, sigma, clean.shape)).clip(0, 255)
    baseline = compute_distance(Gabor(floor=1), noisy, clean)
    assert compute_distance(Gabor(), noisy, clean) < 0.6 * baseline


def test_gabor_noise_floor_does_not_change_a_clean_texture():
    clean = make_masked_image(make_texture(72))
    np.testing.assert_array_equal(Gabor().extract(clean), Gabor(floor=1).extract(clean))


@given(seeds, st.sampled_from([16, 72, 360]))
def test_direction_histogram_equals_numpy(seed, bins):
    dx, dy = np.random.default_rng(seed).normal(size=(2, 40_000)).astype(np.float32)
    indices = np.rint(np.arctan2(dy, dx) * bins / math.tau).astype(int) % bins
    expected = np.bincount(indices, np.hypot(dx, dy), bins)
    actual = compute_direction_histogram(dx, dy, bins, weighted=True)
    assert np.abs(actual - expected).sum() < 0.02 * expected.sum()


@given(st.floats(0, math.pi))
def test_edge_has_only_even_harmonics_for_stripes(angle):
    y, x = np.mgrid[:128, :128]
    stripes = 128 + 100 * np.sin(0.3 * (x * math.cos(angle) + y * math.sin(angle)))
    (magnitudes,) = extract_descriptors(Edge(equalize=False), stripes)
    assert magnitudes[1::2].max() < 0.1 * magnitudes[0]
    assert magnitudes[2] == pytest.approx(magnitudes[0], rel=0.05)


@given(
    seeds,
    st.tuples(st.floats(-0.3, 0.3), st.floats(-0.18, 0.18)),
    st.sampled_from([csar.AXIAL_OFFSETS, csar.DIAGONAL_OFFSETS]),
)
def test_csar_recovers_the_parameters_of_a_simulated_field(seed, theta, offsets):
    u, v = np.fft.rfftfreq(128) * math.tau, np.fft.fftfreq(128)[:, None] * math.tau
    gain = 1 - np.tensordot(theta, [2 * np.cos(u * x + v * y) for x, y in offsets], 1)
    noise = np.random.default_rng(seed).normal(size=(6, 128, 128))
    fields = np.fft.irfft2(np.fft.rfft2(noise) / gain)
    np.testing.assert_allclose(csar.estimate_sar_parameters(fields, offsets), theta, atol=0.01)


def test_csar_alpha_and_beta_are_the_least_squares_fit():
    tile = make_texture(3)[:128, :128]
    field = tile - tile.mean()
    kernel = np.array([[0.4005, 1.4336, 0.4005], [1.4336, 0, 1.4336], [0.4005, 1.4336, 0.4005]])
    ring = scipy.ndimage.convolve(field, kernel)[1:-1, 1:-1].reshape(-1, 1)
    (alpha,), (residual,), *_ = np.linalg.lstsq(ring, field[1:-1, 1:-1].ravel())
    actual = csar.Csar().estimate_circular_parameters(field[None])
    assert actual == pytest.approx((alpha, residual / len(ring)))


def test_subbands_preserve_energy():
    tiles = np.random.default_rng(0).normal(size=(2, 128, 128))
    subbands = hmm.decompose_subbands(tiles, "db4")
    assert subbands.shape == (16, 2 * 32 * 32)
    assert np.sum(subbands**2) == pytest.approx(np.sum(tiles**2))


def test_hmm1_uses_central_moments():
    subbands = np.random.default_rng(0).gamma(2, 1, (16, 500)) + 40
    kurtosis = scipy.stats.kurtosis(subbands, 1, fisher=False)
    expected = scipy.stats.skew(subbands, 1), np.log1p(kurtosis)
    np.testing.assert_allclose(hmm.Hmm1().compute_observations(subbands).T, expected, rtol=1e-6)


@requires_hmmlearn
def test_segmental_k_means_recovers_states_and_viterbi_scores_each_sequence():
    from hmmlearn.hmm import GaussianHMM

    expected = np.repeat([[-2.0, 0], [0, 2], [2, 0]], [5, 5, 6], axis=0)
    sequences = expected + np.random.default_rng(0).normal(0, 0.2, (40, 16, 2))
    parameters = hmm.Hmm1(states=3).train_segmental_k_means(sequences)
    paths, scores = hmm.decode_viterbi(sequences, parameters)
    np.testing.assert_allclose(parameters[2][paths].mean(0), expected, atol=0.05)
    reference = GaussianHMM(3, "diag")
    reference.startprob_, reference.transmat_, reference.means_, reference.covars_ = parameters
    np.testing.assert_allclose(scores, [reference.decode(sequence)[0] for sequence in sequences])


def test_harris_responds_to_corners_and_not_to_edges():
    response = compute_corner_response(np.pad(np.ones((40, 40), np.float32), 20), 1, 2)
    assert response[21, 21] > 0.8 * response.max() > 1000 * abs(response[20, 40])


def test_strided_harris_approximates_dense_harris():
    gray = make_texture(72) / np.float32(255)
    expected = compute_corner_response(gray, 1, 2)[::2, ::2]
    actual = compute_corner_response(gray, 1, 2, stride=2)
    assert np.abs(actual - expected).mean() < 0.05 * expected.mean()


def test_circular_gabor_has_zero_mean_and_is_isotropic():
    offsets = np.fft.fftfreq(100, 1 / 100)
    kernel = vq.make_circular_gabor_kernel(0.1, 0.6, np.hypot(offsets, offsets[:, None]))
    gain = np.abs(np.fft.fft2(kernel))
    assert gain[0, 0] < 1e-12
    assert gain[6, 8] == pytest.approx(gain[0, 10], rel=0.01) and gain[0, 10] > 0.8 * gain.max()


@pytest.mark.parametrize("stride", [1, 2])
def test_vq_magnitudes_equal_direct_filtering(stride):
    method, gray = vq.Vq(frequencies=(0.2,)), make_texture(1)[:61, :75] / np.float32(255)
    offsets = np.arange(-15, 16)
    kernel = vq.make_circular_gabor_kernel(0.2, method.mu, np.hypot(offsets, offsets[:, None]))
    kernel /= np.abs(np.fft.fft2(kernel, (512, 512))).max()
    expected = np.abs(scipy.ndimage.convolve(gray.astype(complex), kernel))[::stride, ::stride]
    origin = vq.PADDING_PIXELS // stride
    actual = method.compute_magnitudes(gray, stride)[0, origin:, origin:]
    np.testing.assert_allclose(actual[: len(expected), : expected.shape[1]], expected, atol=1e-3)


def test_strided_vq_magnitudes_approximate_dense_ones():
    gray = make_texture(1) / np.float32(255)
    expected = vq.Vq().compute_magnitudes(gray)[:, ::2, ::2]
    errors = np.abs(vq.Vq().compute_magnitudes(gray, stride=2) - expected)
    assert (errors.mean((1, 2)) < 0.02 * expected.mean((1, 2))).all()


def test_vq_block_features_equal_a_naive_loop():
    method = vq.Vq()
    magnitudes = method.compute_magnitudes(make_texture(1)[:64, :64] / np.float32(255))
    (actual,) = method.compute_block_features(magnitudes, np.array([30]), np.array([20]))
    y, x = 30 + vq.PADDING_PIXELS, 20 + vq.PADDING_PIXELS
    center = magnitudes[:, y, x]
    block = [
        magnitudes[:, y + dy, x + dx]
        for dy in range(-8, 9)
        for dx in range(-8, 9)
        if math.hypot(dx, dy) <= 8.5
    ]
    limit = method.tolerance * np.linalg.norm(center)
    similar = [features for features in block if np.linalg.norm(features - center) <= limit]
    assert 1 < len(similar) < len(block)
    np.testing.assert_allclose(actual, np.mean(similar, 0), rtol=1e-4)


def test_lbg_recovers_clusters_and_handles_few_distinct_points():
    centers = np.array([[0.0, 0], [10, 1], [1, 12], [14, 9]])
    points = np.repeat(centers, 50, axis=0) + np.random.default_rng(0).normal(0, 0.1, (200, 2))
    codewords = lbg.train_codebook(points, 4)
    nearest = codewords[lbg.assign_codewords(centers, codewords)]
    np.testing.assert_allclose(nearest, centers, atol=0.1)
    assert len(lbg.train_codebook(centers[[0, 1, 1]], 100)) == 2


@given(seeds)
def test_intersection_distance_equals_equation_8(seed):
    queries, stored = np.random.default_rng(seed).integers(0, 9, (2, 4, 30)).astype(np.float32)
    expected = [[1 - np.minimum(q, d).sum() / q.sum() for d in stored] for q in queries]
    actual = metrics.make_intersection_distance(queries)(stored)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_zernike_polynomials_and_moments_equal_closed_forms():
    rho = np.linspace(0, 1, 9)
    for (n, m), expected in {
        (4, 0): 6 * rho**4 - 6 * rho**2 + 1,
        (5, 3): 5 * rho**5 - 4 * rho**3,
    }.items():
        np.testing.assert_allclose(zernike.evaluate_radial_polynomial(n, m, rho), expected)
    coordinates = (np.arange(zernike.GRID_SIDE_PIXELS) + 0.5) * 2 / zernike.GRID_SIDE_PIXELS - 1
    z = coordinates + 1j * coordinates[:, None]
    # By orthogonality, the only moment of R_42 cos(2 theta) is |A_42| = 0.5.
    grid = (4 * abs(z) ** 4 - 3 * abs(z) ** 2) * np.cos(2 * np.angle(z) + 1)
    expected = [0.5 * (order == (4, 2)) for order in zernike.list_moment_orders(12)]
    assert len(expected) == 47
    np.testing.assert_allclose(zernike.compute_moment_magnitudes(grid, 12), expected, atol=0.03)


def test_zernike_is_invariant_to_position_scale_and_polarity():
    method, logo = zernike.Zernike(), make_logo(0)
    transformed = 255 - np.pad(np.kron(logo, np.ones((2, 2), np.uint8))[20:], [(0, 20), (40, 0)])
    unrelated_distance = compute_distance(method, make_logo(1), logo)
    assert compute_distance(method, transformed, logo) < 0.2 * unrelated_distance


def test_jain_counts_edge_pixels_by_direction():
    (histogram,) = extract_descriptors(Jain(), np.pad(np.full((20, 100), 255), 14))
    side_fractions = np.roll(histogram, 9).reshape(4, 18).sum(1)
    np.testing.assert_allclose(side_fractions, np.array([20, 100, 20, 100]) / 240, atol=0.02)


@given(seeds, st.floats(0.1, 6.2))
def test_differential_invariants_are_rotation_invariant(seed, angle):
    rng = np.random.default_rng(seed)
    frequencies = rng.normal(0, 0.15, 12) + 1j * rng.normal(0, 0.15, 12)
    phases = rng.uniform(0, 6, 12)

    def compute_center_invariants(rotation):
        coordinates = np.arange(61) - 30.3
        z = (coordinates + 1j * coordinates[:, None]) * np.exp(1j * rotation)
        gray = np.cos((z[..., None] * frequencies).real + phases).sum(2)
        jets = invariants.compute_local_jets(gray, np.array([[30.3, 30.3]]), 4)
        return invariants.compute_differential_invariants(jets)

    expected = compute_center_invariants(0)
    assert expected.shape == (1, 9)
    np.testing.assert_allclose(compute_center_invariants(angle), expected, rtol=0.02, atol=0.01)


def test_semi_local_constraint_penalizes_points_with_other_neighbors():
    method, columns = invariants.Invariants(tolerance=0.3), invariants.INVARIANT_COLUMNS
    original = extract_descriptors(method, make_texture(72))
    shuffled = original.copy()
    shuffled[:, columns] = np.random.default_rng(0).permutation(original[:, columns])
    model = method.fit([original], [-1])
    compute_distances = method.make_distance_function([original], model, "votes")
    (distances,) = compute_distances(np.vstack([original, shuffled]), np.array([len(original)] * 2))
    assert distances[0] < 0.01 and distances[1] > 0.4
