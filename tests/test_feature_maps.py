"""The feature maps of `regions`: sparse sampling, masks and degenerate shapes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rotex_cli.features.regions.feature_maps import FeatureLevel
from rotex_cli.features.regions.material_descriptors import compute_material_vectors
from rotex_cli.features.regions.windows import Windows
from samples import STYLES, make_texture


def compute_vectors(level):
    return compute_material_vectors(Windows.from_gaussian(level, stride=4, sigma=4.6))


@pytest.mark.parametrize("style", STYLES.values())
def test_sparse_sampling_error_is_below_the_variation_within_a_material(style):
    pixels = make_texture(style)[:150, :203]
    dense, sparse = (
        compute_vectors(FeatureLevel(pixels, is_sparse=flag)) for flag in (False, True)
    )
    variation = np.linalg.norm(dense - dense.mean((0, 1)), axis=2).mean()
    assert 0 < np.linalg.norm(sparse - dense, axis=2).mean() < 0.6 * variation


@pytest.mark.parametrize("is_sparse", [False, True])
def test_pixels_outside_the_mask_do_not_affect_texture_vectors(is_sparse):
    mask = np.broadcast_to(np.arange(160) < 101, (128, 160))
    first, second = (
        np.where(mask, make_texture(1)[:128, :160], make_texture(style)[:128, :160])
        for style in (0, 72)
    )
    np.testing.assert_allclose(
        compute_vectors(FeatureLevel(first, mask=mask, is_sparse=is_sparse)),
        compute_vectors(FeatureLevel(second, mask=mask, is_sparse=is_sparse)),
        atol=1e-3,
    )


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([1, 0.7, 0.5, 0.25]), st.booleans())
def test_any_shape_gives_finite_vectors(height, width, scale, is_sparse):
    level = FeatureLevel(make_texture(1)[:height, :width], is_sparse=is_sparse).rescale_level(scale)
    assert level.gray.shape == tuple(max(1, round(side * scale)) for side in (height, width))
    assert np.isfinite(compute_vectors(level)).all()
