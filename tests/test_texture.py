"""The `texture` method: its pyramid, descriptors, distance and scale estimate."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from pyramids import compute_alignment_costs, compute_reference_distance, make_random_pyramid
from rotex_cli import Index
from rotex_cli.features import registry
from rotex_cli.features.texture.embedding import compute_fixed_features
from rotex_cli.features.texture.pyramid import Crop, compute_crop_layout
from rotex_cli.features.texture.statistics import CROP_SIZE
from samples import STYLES, make_logo, make_masked_image, make_texture, rotate_and_crop, save_image

TEXTURE = registry.create_method("texture")


def extract_descriptors(pixels):
    return TEXTURE.extract(make_masked_image(pixels))


def concatenate_images(images):
    """Return the concatenated descriptors of `images`, and the count of each."""
    return np.concatenate(images), np.array([len(descriptors) for descriptors in images])


def compute_distance(query, reference):
    measure_distances = TEXTURE.make_distance_function([extract_descriptors(query)], {}, "cosine")
    return measure_distances(*concatenate_images([extract_descriptors(reference)])).item()


def estimate_scale(query, reference):
    return TEXTURE.estimate_scales(query, *concatenate_images([reference])).item()


def resize_square(pixels, side):
    return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.LANCZOS))


@settings(max_examples=40)
@given(st.integers(0, 2**16))
def test_distances_match_the_formula(seed):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(6, 126)) + rng.normal(size=126)
    queries, images = ([make_random_pyramid(rng, vectors) for _ in range(n)] for n in (4, 7))
    stored, scales = concatenate_images(images), 2 ** rng.uniform(-2, 2, (4, 7))

    expected = [[compute_reference_distance(query, image) for image in images] for query in queries]
    cosine = TEXTURE.make_distance_function(queries, {}, "cosine")(*stored)
    euclidean = TEXTURE.make_distance_function(queries, {}, "euclidean")(*stored)
    np.testing.assert_allclose(cosine, expected, 1e-5)
    np.testing.assert_allclose(euclidean**2 / 2, expected, 1e-5)

    expected = [
        [compute_reference_distance(query, *pair) for pair in zip(images, row, strict=True)]
        for query, row in zip(queries, scales, strict=True)
    ]
    actual = TEXTURE.make_fixed_scale_distance_function(queries, "cosine")(*stored, scales)
    np.testing.assert_allclose(actual, expected, 1e-5)


@settings(max_examples=200)
@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(1, 64))
def test_crop_layout_is_inside_the_level_and_symmetric(height, width, max_count):
    layout, shape = (
        np.array(compute_crop_layout(height, width, max_count)),
        np.array([height, width]),
    )
    centers, half_sides = layout[:, :2], np.minimum(shape, CROP_SIZE) / 2 - 1e-6
    assert len(layout) <= max_count + 1
    assert (centers >= half_sides).all() and (centers <= shape - half_sides).all()
    np.testing.assert_allclose(np.average(centers, 0, layout[:, 2]), shape / 2)
    if height != width and max_count == 4:
        transposed = np.array(compute_crop_layout(width, height, max_count))[:, [1, 0, 2]]
        assert sorted(transposed.tolist()) == sorted(layout.tolist())


def test_descriptors_do_not_depend_on_the_batch():
    images = [make_masked_image(make_texture(style)[: 40 + 30 * style]) for style in range(8)]
    for descriptors, image in zip(TEXTURE.extract_batch(images), images, strict=True):
        np.testing.assert_array_equal(descriptors, TEXTURE.extract(image))


@given(st.integers(130, 500), st.integers(130, 500))
def test_trimming_three_rows_gives_a_small_distance(height, width):
    pixels = make_texture(1, 0, 512)[:height, :width]
    assert compute_distance(pixels[3:], pixels) < 0.03


@given(st.integers(0, 30))
def test_statistics_are_invariant_to_reflection_and_contrast(style):
    pixels = make_texture(style)[:128, :128] // 2
    crops = [Crop(pixels), Crop(pixels.T), Crop(2 * pixels + 1)]
    (expected, reflected, brighter), _ = compute_fixed_features(crops)
    np.testing.assert_allclose(brighter, expected, atol=0.02)
    assert np.abs(reflected - expected).mean() < 0.02 * np.abs(expected).mean()


@given(st.sampled_from(list(STYLES)), st.floats(0, 360), st.floats(0, 50))
def test_new_sample_is_classified_at_any_angle_under_noise(indexed_directory, label, angle, sigma):
    crop = rotate_and_crop(make_texture(STYLES[label], 99), angle)
    noisy = np.clip(crop + np.random.default_rng(0).normal(0, sigma, crop.shape), 0, 255)
    assert Index(indexed_directory / "rotex.h5").classify(noisy.astype(np.uint8))[0].label == label


@pytest.mark.parametrize("scale", [0.4, 0.55, 0.8, 1.6])
def test_rescaled_crop_matches_its_source(scale):
    source = make_texture(1, 0, 512)
    crop = rotate_and_crop(resize_square(source, round(512 * scale)), 25, 128 if scale < 1 else 256)
    assert compute_distance(crop, source) < 0.2 < compute_distance(crop, make_texture(72, 0, 512))


@given(st.sampled_from([0, 1, 72]), st.floats(0.45, 1.4), st.floats(0, 360))
def test_scale_is_estimated_at_any_angle(style, scale, angle):
    source = make_texture(style, 0, 512)
    crop = rotate_and_crop(resize_square(source, round(512 * scale)), angle, 160)
    query, reference = extract_descriptors(crop), extract_descriptors(source)
    estimate = estimate_scale(query, reference)
    assert 0.8 < estimate / scale < 1.25
    assert estimate_scale(reference, query) == pytest.approx(1 / estimate, 1e-4)


@given(st.integers(0, 2**16))
def test_scale_estimates_are_near_the_minimum_cost_shift(seed):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(40, 126))
    query, *images = (make_random_pyramid(rng, vectors) for _ in range(20))
    estimates = TEXTURE.estimate_scales(query, *concatenate_images(images))
    for image, estimate in zip(images, estimates, strict=True):
        costs = list(compute_alignment_costs(query, image))
        best_octaves = [octaves for cost, octaves in costs if cost <= min(costs)[0] + 1e-6]
        assert np.abs(np.log2(estimate) - best_octaves).min() <= 0.25 + 1e-6
        assert estimate == pytest.approx(estimate_scale(query, image), 1e-12)


@pytest.mark.parametrize("side", [32, 48])
def test_small_crop_matches_its_material(side):
    for style in STYLES.values():
        crop = make_texture(style, 1)[100 : 100 + side, 100 : 100 + side]
        distances = {
            other: compute_distance(crop, make_texture(other)) for other in STYLES.values()
        }
        assert min(distances, key=distances.get) == style


def test_descriptor_count_of_a_large_image_is_bounded():
    assert len(extract_descriptors(np.tile(make_texture(), (4, 40)))) == 8


def test_logo_matches_at_another_size_in_its_frame():
    query = np.pad(resize_square(make_logo(0), 70), 29)
    distances = [compute_distance(query, make_logo(seed)) for seed in range(9)]
    assert distances[0] < min(distances[1:])


@pytest.mark.parametrize("fill", ["black", "white", (0, 0, 0, 0)])
@pytest.mark.parametrize(("angle", "expand"), [(8, True), (33, True), (45, False), (115, True)])
def test_corners_filled_by_rotation_do_not_affect_the_ranking(fill, angle, expand):
    for name, style in STYLES.items():
        save_image(f"images/{name}.png", make_texture(style))
    for name in "bark", "ribs":  # distractors with identical corners
        image = Image.fromarray(make_texture(STYLES[name], 1)).convert("RGBA")
        save_image(f"images/rotated-{name}.png", image.rotate(angle, expand=expand, fillcolor=fill))
    query, encoded = Image.fromarray(make_texture(72)).convert("RGBA"), io.BytesIO()
    query.rotate(angle, Image.Resampling.BICUBIC, expand, fillcolor=fill).save(encoded, "PNG")
    Index().update("images", ["texture", "gabor"], jobs=1)
    for method in "texture", "gabor":
        best, second = Index().query(encoded.getvalue(), method, 2)
        assert best.path == "images/maze.png" and best.distance < 0.4 * second.distance
