"""The `tiles` method: feature maps, pooling and tile placement."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rotex_cli.features import registry
from rotex_cli.features.tiles import embedding, method
from samples import make_masked_image, make_scene, make_texture


def compute_maps(pixels):
    return embedding.compute_level_maps(embedding.center_and_taper(pixels))


def test_blockwise_filtering_matches_whole_filtering(monkeypatch):
    expected = compute_maps(make_scene(0))[..., :-1]
    monkeypatch.setattr(embedding, "BLOCK_SIZE", 160)
    error = np.abs(compute_maps(make_scene(0))[..., :-1] - expected).mean()
    assert 0 < error < 0.03 * np.abs(expected).mean()


@given(st.integers(0, 2**16))
def test_pooling_does_not_depend_on_the_other_tiles(seed):
    maps = compute_maps(make_scene(0)[:128, :160])
    corners = np.random.default_rng(seed).integers(-4, 37, (150, 2)) / 2
    expected = [embedding.pool_harmonics(maps, corner[None])[0] for corner in corners[::10]]
    np.testing.assert_allclose(embedding.pool_harmonics(maps, corners)[::10], expected, atol=1e-3)


def test_coefficients_do_not_depend_on_brightness_or_contrast():
    def compute_coefficients(pixels):
        sums = embedding.pool_harmonics(compute_maps(pixels), np.array([[12, 20.5]]))
        return embedding.normalize_contrast(sums)

    pixels = make_scene(0) // 2
    expected, contrast = compute_coefficients(pixels)
    actual, doubled_contrast = compute_coefficients(2 * pixels + 1)
    np.testing.assert_allclose(actual, expected, atol=0.02 * np.abs(expected).max())
    assert doubled_contrast == pytest.approx(2 * contrast, 1e-3)


def test_keypoints_move_with_the_content():
    def detect_keypoints(pixels):
        tiles = method.Tiles().extract(make_masked_image(pixels))
        tiles = tiles[(tiles["kind"] == method.KEYPOINT_KIND) & (tiles["size"] == 64)]
        return tiles["x"] + 1j * tiles["y"]

    expected = detect_keypoints(make_scene(0))
    actual = detect_keypoints(make_scene(0)[13:, 27:]) + 27 + 13j
    assert np.mean(np.abs(actual[:, None] - expected).min(1) < 3.5) > 0.8


@pytest.mark.parametrize("shape", [(1024, 1400), (64, 9000)])
def test_tile_count_is_bounded(shape):
    image = make_masked_image(np.tile(make_texture(), (4, 36))[: shape[0], : shape[1]])
    assert 100 < len(registry.create_method("tiles", {"most": 500}).extract(image)) <= 500


def test_axis_aligned_stripes_have_no_keypoints():
    pixels = np.tile(make_texture(1)[0], (200, 1))
    kinds = method.Tiles().extract(make_masked_image(pixels))["kind"]
    assert method.GRID_KIND in kinds and method.KEYPOINT_KIND not in kinds
