"""The kernel ridge classifier, its novelty score and its audit, on synthetic galleries."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score

from galleries import (
    make_clustered_gallery,
    make_clustered_vectors,
    make_color_gallery,
    make_texture_gallery,
)
from rotex_cli.classification import kernel_ridge
from rotex_cli.classification.audit import find_mislabeled_images
from rotex_cli.classification.classifiers import NearestNeighborClassifier, create_classifier
from rotex_cli.retrieval.ranking import Ranker
from rotex_cli.stages.classifier import ClassifierStage


def fit_classifier(galleries, labels):
    return create_classifier(galleries, labels, ClassifierStage().fit(galleries, labels))


def predict_labels(classifier, galleries):
    """Return the labels, confidences and runners-up of the images of `galleries` as new queries."""
    queries = Ranker(galleries).read_queries(np.arange(len(galleries[0])))
    predictions = classifier.classify(queries, [()] * len(queries))
    fields = "label", "confidence", "runner_up"
    return [np.array([getattr(row, field) for row in predictions]) for field in fields]


def audit_vectors(vectors, labels):
    """Return the predicted label of each suspect, by image ID."""
    galleries, labels = [make_texture_gallery(vectors)], np.array(labels)
    model = ClassifierStage().fit(galleries, labels)
    suspects = find_mislabeled_images(galleries, labels, model, labels >= 0)
    return {image_id: prediction.label for image_id, prediction in suspects.items()}


@given(st.integers(0, 2**32 - 1), st.integers(2, 60))
def test_logits_match_scikit_learn_kernel_ridge(seed, count):
    rng = np.random.default_rng(seed)
    labels = rng.integers(4, size=count)
    gallery, query_gallery = (make_clustered_gallery(rng, ids, 1, 8) for ids in (labels, [0]))
    queries = Ranker([query_gallery]).read_queries(np.array([0]))
    neighbor_ids, distances = Ranker([gallery]).search_top_k(queries, count + 1)
    logits = kernel_ridge.Neighborhoods(
        [gallery], labels, np.bincount(labels), queries, neighbor_ids, distances, np.array([-1])
    ).compute_logits(np.float32([1.5]), np.float32([1]))

    training = gallery.pool_descriptors(np.arange(count))

    def compute_kernel(points):
        norms = np.linalg.norm(points[:, None] - training, axis=2) / 1.5**0.5
        return np.exp(-norms / kernel_ridge.KERNEL_WIDTH)

    ridge = KernelRidge(kernel_ridge.RIDGE, kernel="precomputed")
    ridge.fit(compute_kernel(training), np.eye(4)[labels])
    (scores,) = ridge.predict(compute_kernel(query_gallery.pool_descriptors(np.array([0]))))
    is_finite = np.isfinite(logits.values[0])
    assert sorted(logits.labels[0, is_finite]) == sorted(set(labels))
    expected, weights = [], kernel_ridge.RANK_WEIGHTS
    for label in logits.labels[0, is_finite]:
        class_distances = distances[0, :-1][labels[neighbor_ids[0, :-1]] == label]
        logs = np.log(class_distances + kernel_ridge.DISTANCE_OFFSET)
        penalty = weights.sum() * np.average(logs[:3], weights=weights[: len(logs)])
        expected.append(scores[label] - penalty - kernel_ridge.LOGIT_ADJUSTMENT * np.log(len(logs)))
    np.testing.assert_allclose(logits.values[0, is_finite], expected, atol=0.01)


@pytest.mark.parametrize("noise", [0.9, 1.5])
def test_outperforms_nearest_neighbor_and_is_calibrated(noise):
    rng = np.random.default_rng(0)
    labels, expected = rng.integers(8, size=400), rng.integers(8, size=600)
    training, queries = ([make_clustered_gallery(rng, y, noise, 16)] for y in (labels, expected))
    actual, confidences, runners_up = predict_labels(fit_classifier(training, labels), queries)
    is_correct = actual == expected
    baseline = predict_labels(NearestNeighborClassifier(training, labels), queries)[0]
    assert is_correct.mean() > (baseline == expected).mean() + 0.02
    assert abs(confidences.mean() - is_correct.mean()) < 0.05
    assert roc_auc_score(is_correct, confidences) > 0.75
    assert (runners_up != actual).all()
    assert (runners_up == expected)[~is_correct].mean() > 0.4


def test_single_image_classes_are_predicted_beside_a_class_of_thousands():
    rng = np.random.default_rng(0)
    labels, expected = np.append(np.zeros(3000, int), np.arange(1, 2000)), np.arange(0, 2000, 10)
    training, queries = ([make_clustered_gallery(rng, y, 0.8)] for y in (labels, expected))
    actual, _, runners_up = predict_labels(fit_classifier(training, labels), queries)
    assert (actual == expected).all()
    assert runners_up[0] > 0, "although all neighbors of this query are of its own class"


def test_color_weight_is_learned_from_labels():
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=300)
    texture = make_clustered_gallery(rng, labels, 1.5, 24)
    informative = 20 * rng.normal(size=(6, 8))[labels] + 12 * rng.normal(size=(300, 8))
    weights = [
        ClassifierStage().fit([texture, make_color_gallery(moments)], labels)["weights"][1]
        for moments in (20 * rng.normal(size=(300, 8)), informative)
    ]
    assert weights[0] < 1 <= weights[1]


def test_gray_query_ignores_color_and_gray_training_images_count():
    rng = np.random.default_rng(0)
    labels, expected = rng.integers(6, size=200), rng.integers(6, size=200)
    training, queries = (make_clustered_gallery(rng, y, 0.7, 24) for y in (labels, expected))
    moments = 10 * rng.normal(size=(6, 8))
    colors = make_color_gallery(moments[labels], (labels > 0) & (rng.random(200) < 0.7))
    classifier = fit_classifier([training, colors], labels)
    first, second = (
        predict_labels(classifier, [queries, make_color_gallery(moments[y], False)])
        for y in (expected, expected[::-1])
    )
    np.testing.assert_array_equal(first, second)
    actual = predict_labels(classifier, [queries, make_color_gallery(moments[expected])])[0]
    assert (actual == expected).mean() > 0.95


def test_kernel_is_well_conditioned_for_mixed_gray_and_color_images():
    """Non-Euclidean distances would give coefficients far outside [0, 1]."""
    rng = np.random.default_rng(0)
    labels, image_ids = rng.integers(6, size=200), np.arange(200)
    moments = rng.normal(size=(200, 2)) @ rng.normal(0, 20, (2, 8))
    colors = make_color_gallery(moments, rng.random(200) < 0.7)
    ranker = Ranker([make_clustered_gallery(rng, labels, 1, 4), colors])
    queries = ranker.read_queries(image_ids)
    neighbors = ranker.search_top_k(queries, 96, image_ids[:, None])
    neighborhoods = kernel_ridge.Neighborhoods(
        ranker.galleries, labels, np.bincount(labels), queries, *neighbors, labels
    )
    spreads = ClassifierStage().fit(ranker.galleries, labels)["spreads"]
    assert np.abs(neighborhoods.solve_coefficients(spreads, np.float32([1, 1]))).max() < 1.1


@pytest.mark.parametrize(("class_count", "class_size"), [(1, 20), (2, 1), (3, 12), (200, 3)])
@pytest.mark.parametrize("noise", [0.1, 0.4])
def test_confidence_is_low_for_an_unknown_class(class_count, class_size, noise):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(class_count), class_size)
    classifier = fit_classifier([make_clustered_gallery(rng, labels, noise)], labels)
    known, unknown = (
        predict_labels(classifier, [make_clustered_gallery(rng, y, noise)])[1]
        for y in (labels[:20], np.arange(1000, 1020))
    )
    assert known.min() > 0.9 and unknown.max() < 0.2


def test_a_diverse_class_keeps_its_confidence_beside_a_uniform_one():
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1], [300, 20])
    parts = [
        make_clustered_vectors(rng, [0] * 300, 0.1),
        make_clustered_vectors(rng, [1] * 20, 0.8),
    ]
    classifier = fit_classifier([make_texture_gallery(np.vstack(parts))], labels)
    _, confidences, _ = predict_labels(classifier, [make_clustered_gallery(rng, [1] * 20, 0.8)])
    assert np.median(confidences) > 0.9


@pytest.mark.parametrize(("count", "jitter"), [(1, 0), (2, 0), (150, 0), (2, 0.1), (5, 0.1)])
def test_audit_lists_every_copy_of_a_mislabeled_image(count, jitter):
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], 12)
    vectors = make_clustered_vectors(rng, [*labels, 1], 0.4)
    copies = vectors[-1] + jitter * rng.normal(size=(count, 126))
    suspects = audit_vectors(np.vstack([vectors[:-1], copies]), [*labels] + [0] * count)
    assert suspects == dict.fromkeys(range(36, 36 + count), 1)


@pytest.mark.parametrize("jitter", [0, 0.1])
@pytest.mark.parametrize("copy_label", [0, 3])
def test_audit_lists_a_mislabeled_copy_but_not_its_original(jitter, copy_label):
    rng = np.random.default_rng(0)
    labels = np.repeat([0, 1, 2], 12)
    vectors = make_clustered_vectors(rng, labels, 0.4)
    copy = vectors[12] + jitter * rng.normal(size=126)
    assert audit_vectors(np.vstack([vectors, copy]), [*labels, copy_label]) == {36: 1}


@pytest.mark.parametrize("copy_count", [1, 3])
def test_audit_accepts_a_distinct_single_image_class(copy_count):
    labels = [0] * 12 + [1] * 12 + [2]
    vectors = make_clustered_vectors(np.random.default_rng(0), labels, 0.4)
    image_ids = [*range(24)] + [24] * copy_count
    assert audit_vectors(vectors[image_ids], np.take(labels, image_ids)) == {}


def test_audit_lists_an_outlier_of_a_large_class_that_is_nearer_to_another():
    labels = [0] * 12 + [1] * 12
    vectors = make_clustered_vectors(np.random.default_rng(0), [*labels, 2], 0.4)
    vectors[24] += 0.3 * vectors[12]
    assert audit_vectors(vectors, [*labels, 0]) == {24: 1}


def test_a_single_image_class_contradicts_only_atypical_images():
    rng = np.random.default_rng(0)
    labels = [0] * 12 + [1] * 12
    vectors = make_clustered_vectors(rng, [*labels, 2, 2], 0.6)
    near_first = vectors[0] + 0.45 * rng.normal(size=126)
    assert 0 not in audit_vectors(np.vstack([vectors[:24], near_first]), [*labels, 2])
    assert audit_vectors(vectors, [*labels, 2, 0])[25] == 2


def test_audit_does_not_treat_a_uniform_material_as_copies():
    labels = np.repeat([0, 1, 2], 12)
    vectors = make_clustered_vectors(np.random.default_rng(0), labels, 0.1)
    assert audit_vectors(vectors, [1, *labels[1:]]) == {0: 0}


def test_copies_do_not_change_the_temperature():
    rng = np.random.default_rng(0)
    labels = rng.integers(6, size=40)
    vectors = make_clustered_vectors(rng, labels, 3, 16)
    single, doubled = (
        ClassifierStage().fit([make_texture_gallery(vectors[ids])], labels[ids])["sharpness"]
        for ids in (np.arange(40), np.arange(80) // 2)
    )
    assert doubled == pytest.approx(single, rel=0.5)
