"""The `regions` method: its layers, blocks and sampling."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from materials import make_material, make_two_material_image

from rotex_cli.features.regions import encoding, method, windows
from rotex_cli.features.regions.feature_maps import FeatureLevel
from samples import make_masked_image


def test_every_layer_covers_a_large_image_in_16_kilobytes():
    pixels = np.tile(make_two_material_image("bark", "maze"), (5, 2))
    descriptors = method.Regions().extract(make_masked_image(pixels))
    assert descriptors.nbytes <= 2**14
    totals = np.bincount(descriptors["layer"], descriptors["share"]) / encoding.FIXED_POINT_SCALE
    np.testing.assert_allclose(totals, np.ones(len(method.LAYERS)), atol=1e-3)


@given(st.integers(1, 30_000))
def test_blocks_cover_an_axis_once_with_their_margins(length):
    indices, cores = np.arange(length), []
    for (_, core), (_, outer), (_, inner) in windows.split_into_blocks(1, length):
        cores.append(indices[outer][inner])
        assert outer.start <= max(0, core.start - windows.BLOCK_MARGIN)
        assert outer.stop >= min(length, core.stop + windows.BLOCK_MARGIN)
    np.testing.assert_array_equal(np.concatenate(cores), indices)


def test_blocks_leave_no_seams(monkeypatch):
    level = FeatureLevel(np.tile(make_material("bark"), (1, 2))[:150, :470])
    (expected,) = windows.pool_level(level, [method.SMALL_POOLING])
    monkeypatch.setattr(windows, "BLOCK_SIZE", 128)
    (actual,) = windows.pool_level(level, [method.SMALL_POOLING])
    # Windows on one material are about 60 apart. The image's own edges wrap around differently.
    assert np.linalg.norm(expected.values - actual.values, axis=2)[3:-3, 3:-3].max() < 15


@given(st.integers(0, 1000), st.integers(1, 30))
def test_farthest_point_sampling_agrees_with_its_definition(seed, count):
    points = np.random.default_rng(seed).integers(-100, 100, (40, 6)).astype(np.float32)
    selected, nearest = encoding.sample_farthest_points(points, count)
    distances = np.square(points[:, None] - points[selected]).sum(2)
    np.testing.assert_array_equal(distances[range(40), nearest], distances.min(1))
    for rank in range(1, count):
        assert distances[selected[rank], :rank].min() == distances[:, :rank].min(1).max()
