"""The top-k search, the fusion of methods, and the metrics."""

import numpy as np
import pytest
import scipy.spatial
from hypothesis import given, settings
from hypothesis import strategies as st

from pyramids import make_random_pyramid
from rotex_cli import Index
from rotex_cli.features import metrics, registry
from rotex_cli.retrieval import ranking
from rotex_cli.retrieval.gallery import Gallery
from samples import make_texture, save_image

SEEDS = st.integers(0, 2**16)


@settings(max_examples=40)
@given(SEEDS, st.integers(1, 60), st.integers(1, 40), st.integers(1, 4))
def test_search_in_blocks_equals_sorting_everything(seed, count, block_rows, threads):
    rng = np.random.default_rng(seed)
    method, vectors = registry.create_method("texture"), rng.normal(size=(6, 126))
    pyramids = [make_random_pyramid(rng, vectors) for _ in range(12)]  # few, to cause ties
    images = [
        pyramids[choice] if choice < 12 else pyramids[0][:0] for choice in rng.integers(15, size=50)
    ]
    queries = [make_random_pyramid(rng, vectors) for _ in range(5)]
    ranker = ranking.Ranker([Gallery.from_descriptors(method, images, {})], None, threads)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranking, "BLOCK_ROWS", block_rows)
        patch.setattr(ranking, "MIN_BLOCKS_PER_THREAD", 1)
        actual = ranker.search_top_k([{"texture": descriptors} for descriptors in queries], count)
    for query, image_ids, distances in zip(queries, *actual, strict=True):
        result = [*zip(image_ids[image_ids >= 0], distances[image_ids >= 0], strict=True)]
        distance_function = method.make_distance_function([query], {}, "cosine")
        expected = [
            (distance_function(descriptors, np.array([len(descriptors)])).item(), image_id)
            for image_id, descriptors in enumerate(images)
            if len(descriptors)
        ]
        assert result == [(image_id, distance) for distance, image_id in sorted(expected)[:count]]


@given(SEEDS, st.floats(0.01, 1000))
def test_fused_distance_is_independent_of_each_methods_unit(seed, unit):
    descriptors = np.random.default_rng(seed).normal(size=(2, 21, 1, 8)).astype(np.float32)
    descriptors[1] *= unit
    by_name = dict(zip(("gabor", "edge"), descriptors, strict=True))
    galleries = [
        Gallery.from_descriptors(registry.create_method(n), array[1:], {})
        for n, array in by_name.items()
    ]
    query = {name: array[0] for name, array in by_name.items()}
    (actual,) = ranking.Ranker(galleries).compute_distances([query])
    expected = [
        np.linalg.norm(array[1:] - array[0], axis=1)
        / scipy.spatial.distance.pdist(array[1:]).mean()
        for array in descriptors[:, :, 0]
    ]
    np.testing.assert_allclose(actual, np.mean(expected, 0), rtol=1e-3)


def test_color_distinguishes_images_of_one_texture(without_workers):
    def make_tinted_texture(sample, tint):
        return ((make_texture(0, sample)[:128, :128, None] / 2 + 60) * tint).astype(np.uint8)

    red, blue = (1.3, 0.8, 0.6), (0.6, 0.8, 1.3)
    Index().update(
        [
            save_image("red.png", make_tinted_texture(0, red)),
            save_image("blue.png", make_tinted_texture(0, blue)),
        ]
    )
    for tint, name in (red, "red.png"), (blue, "blue.png"):
        first, second = Index().query(make_tinted_texture(1, tint))
        texture_only = [
            match.distance for match in Index().query(make_tinted_texture(1, tint), "texture")
        ]
        assert first.path == name and second.distance - first.distance > 5 * np.ptp(texture_only)


@given(SEEDS, st.sampled_from([np.int8, np.float32, np.float64]))
def test_squared_distances_agree_with_scipy(seed, dtype):
    queries, references = np.random.default_rng(seed).normal(0, 20, (2, 6, 30)).astype(dtype)
    expected = scipy.spatial.distance.cdist(queries, references, "sqeuclidean")
    actual = metrics.compute_squared_distances(queries, references)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@given(SEEDS, st.lists(st.integers(0, 9)))
def test_a_subset_can_have_any_order_and_repeats(seed, image_ids):
    rng = np.random.default_rng(seed)
    images = [rng.random((count, 2)) for count in rng.integers(3, size=10)]
    gallery = Gallery.from_descriptors(registry.create_method("edge"), images, {})
    subset = gallery.load_subset(np.array(image_ids, int))
    for index, image_id in enumerate(image_ids):
        np.testing.assert_array_equal(subset.get_descriptors(index), images[image_id])


@given(SEEDS, st.sampled_from(["euclidean", "cosine"]))
def test_metrics_agree_with_scipy(seed, name):
    queries, descriptors = np.random.default_rng(seed).normal(50, 9, (2, 6, 128)).astype(np.float32)
    expected = scipy.spatial.distance.cdist(queries, descriptors, name)
    np.testing.assert_allclose(metrics.METRICS[name](queries)(descriptors), expected, rtol=1e-5)


@given(SEEDS)
def test_int8_quantization_preserves_the_cosine(seed):
    queries, descriptors = np.random.default_rng(seed).normal(size=(2, 6, 128))
    actual = metrics.make_cosine_distance(metrics.quantize_unit_vectors(queries))(
        metrics.quantize_unit_vectors(descriptors)
    )
    np.testing.assert_allclose(
        actual, scipy.spatial.distance.cdist(queries, descriptors, "cosine"), atol=0.01
    )
