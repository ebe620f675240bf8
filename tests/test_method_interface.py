"""The requirements on every method in the registry."""

import dataclasses
import functools
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fixtures.make_references import REFERENCES, make_reference_image, summarize_descriptors
from rotex_cli import Index, RotexError
from rotex_cli.database.paths import IndexPaths
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.features import registry
from rotex_cli.features.base import FittedMethod, QuantizedMethod
from rotex_cli.features.protocols import compute_fingerprint, find_missing_dependency
from rotex_cli.imaging.loader import ImageLoader
from samples import STYLES as CLASSES
from samples import make_masked_image, make_texture, rotate_and_crop

METHODS = [
    m for m in map(registry.create_method, registry.REGISTRY) if not find_missing_dependency(m)
]
RANKING_METHODS = [method for method in METHODS if method.metrics]
STYLES = 0, 33, 72, 94


def parametrize_methods(methods):
    return pytest.mark.parametrize("method", methods, ids=lambda method: method.name)


def fit_model(method, descriptors):
    if isinstance(method, QuantizedMethod):
        return method.train_codebook(descriptors)
    return (
        method.fit(descriptors, range(len(descriptors))) if isinstance(method, FittedMethod) else {}
    )


def encode_descriptors(method, descriptors, model):
    return method.encode(descriptors, model) if isinstance(method, QuantizedMethod) else descriptors


def flatten_descriptors(descriptors):
    parts = (
        [descriptors[name] for name in descriptors.dtype.names]
        if descriptors.dtype.names
        else [descriptors]
    )
    return np.concatenate([part.ravel() for part in parts])


@parametrize_methods(METHODS)
def test_descriptors_are_deterministic_and_independent_of_the_batch(method):
    images = [
        make_masked_image(make_texture(style)[:height, :150])
        for style in (0, 1, 2)
        for height in (90, 128, 200)
    ]
    batch = pickle.loads(pickle.dumps(method)).extract_batch(images)
    for image, descriptors in zip(images, batch, strict=True):
        assert len(descriptors)
        np.testing.assert_array_equal(method.extract(image), descriptors)


@parametrize_methods(METHODS)
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 3), (7, 7), (32, 32), (20, 5000), (700, 1), (128, 128)]
)
@pytest.mark.filterwarnings("error")
def test_flat_and_tiny_images_give_finite_descriptors_of_one_dtype_and_shape(method, shape):
    expected = method.extract(make_masked_image(make_texture()))
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for pixels in noise, np.zeros(shape, np.uint8), np.full(shape, 200, np.uint8):
        descriptors = method.extract(make_masked_image(pixels))
        assert (descriptors.dtype, descriptors.shape[1:]) == (expected.dtype, expected.shape[1:])
        assert np.isfinite(flatten_descriptors(descriptors)).all()


@parametrize_methods(METHODS)
def test_stored_descriptors_equal_extracted_descriptors(method, indexed_directory):
    with Snapshot(IndexPaths(indexed_directory / "rotex.h5")) as snapshot:
        gallery = snapshot.get_gallery(method.name)
        image = ImageLoader(color=True).load_image(snapshot.get_item(7).source)
        assert gallery.method == method
        np.testing.assert_array_equal(
            gallery.get_descriptors(7),
            encode_descriptors(method, method.extract(image), gallery.model),
        )


@parametrize_methods(METHODS)
def test_descriptors_match_the_reference_for_this_version(method):
    """If this fails, raise the method's version and run fixtures/make_references.py."""
    with np.load(REFERENCES) as references:
        expected = references[f"{method.name} {method.version} {compute_fingerprint(method)}"]
    descriptors = method.extract(make_reference_image())
    tolerance = (
        1
        if (descriptors.dtype.names or descriptors.dtype == np.int8)
        else 1e-2 * np.abs(expected).mean()
    )
    np.testing.assert_allclose(
        summarize_descriptors(descriptors), expected, rtol=2e-3, atol=tolerance
    )


def make_disk(style, angle):
    """Return a disk of texture on black, whose content does not depend on `angle`."""
    y, x = np.mgrid[:128, :128] - 63.5
    alpha = np.clip((60 - np.hypot(x, y)) / 6, 0, 1)
    return make_masked_image(
        np.rint(alpha * rotate_and_crop(make_texture(style), angle)).astype(np.uint8)
    )


@functools.cache
def build_gallery(method):
    descriptors = [method.extract(make_disk(style, 0)) for style in STYLES]
    model = fit_model(method, descriptors)
    stored = [encode_descriptors(method, array, model) for array in descriptors]
    return model, np.concatenate(stored), np.array([len(array) for array in stored])


@parametrize_methods([method for method in RANKING_METHODS if method.rotation_invariant])
@given(st.sampled_from(range(len(STYLES))), st.floats(5, 355))
def test_a_rotated_texture_is_closest_to_its_original(method, number, angle):
    model, descriptors, counts = build_gallery(method)
    query = method.extract(make_disk(STYLES[number], angle))
    distances = method.make_distance_function(
        [encode_descriptors(method, query, model)], model, method.resolve_metric(None)
    )(descriptors, counts)
    assert distances[0, number] < np.delete(distances[0], number).min()


@parametrize_methods(METHODS)
def test_every_method_classifies_images_that_are_not_indexed(method, in_indexed_directory):
    queries = [
        (name, rotate_and_crop(make_texture(s, n), 37 * n))
        for name, s in CLASSES.items()
        for n in (6, 7, 8)
    ]
    verdicts = Index().classify([pixels for _, pixels in queries], method.name)
    correct_count = sum(
        verdict.label == name for verdict, (name, _) in zip(verdicts, queries, strict=True)
    )
    is_weak = method.name in ("hmm1", "zernike")  # the first paper's worst, and a method for shapes
    assert correct_count >= (6 if is_weak else 9)  # of 12, where chance gives 3


@parametrize_methods([method for method in METHODS if method.classifier == "class mean"])
def test_class_mean_methods_predict_the_nearest_mean(method, in_indexed_directory):
    query = rotate_and_crop(make_texture(0, 9), 20)
    with Snapshot(IndexPaths(None)) as snapshot:
        gallery, classes = snapshot.get_gallery(method.name), snapshot.manifest.labels
        means = gallery.descriptors[:].reshape(len(classes), 6, -1).mean(1)
        distance_function = method.make_distance_function(
            [method.extract(make_masked_image(query))], gallery.model, "euclidean"
        )
        (distances,) = distance_function(means, np.ones(len(classes), int))
    (verdict,) = Index().classify(query, method.name)
    assert verdict.label == classes[distances.argmin()]
    assert verdict.distance == pytest.approx(distances.min(), 1e-3)


@parametrize_methods(RANKING_METHODS)
def test_an_image_has_zero_distance_from_itself(method, in_indexed_directory):
    for metric in method.metrics:
        best = Index().query(Path("images/maze/2.png").read_bytes(), method.name, metric=metric)[0]
        assert best.path == "images/maze/2.png"
        assert best.distance == pytest.approx(0, abs=1e-5)


@parametrize_methods(METHODS)
def test_every_setting_is_checked_and_works_at_its_limits(method):
    assert registry.create_method(method.name, method.get_settings()) == method
    for field in dataclasses.fields(method):
        with pytest.raises(RotexError, match=f"{method.name}.{field.name} cannot be"):
            registry.create_method(method.name, {field.name: "nan"})
        for value in field.metadata.get("allowed", (True, False)):
            variant = registry.create_method(method.name, {field.name: value})
            descriptors = [
                variant.extract(make_masked_image(make_texture(style)[:48, :48]))
                for style in (0, 1)
            ]
            model = fit_model(variant, descriptors)
            assert np.isfinite(
                flatten_descriptors(encode_descriptors(variant, descriptors[0], model))
            ).all()
