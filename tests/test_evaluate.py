"""`evaluate`: its metrics, splits and perturbations."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rotex_cli import Index
from rotex_cli.errors import InvalidArgumentError
from rotex_cli.evaluation import metrics, perturbations, splits
from rotex_cli.features.classical.csar import Csar
from rotex_cli.features.classical.vq import Vq
from samples import make_collection, make_logo, make_masked_image, make_texture, make_tiles
from shell import read_records, run_rotex


def perturb_pixels(kind, value, pixels):
    (strength,) = perturbations.parse_strengths(kind, value)
    return perturbations.Perturbation(kind, *strength)(make_masked_image(pixels), 0).gray


def test_retrieval_metrics_of_a_known_ranking():
    labels = np.array([0, 0, 1, 0, 1, 0])
    result = metrics.compute_retrieval_metrics(
        np.array([2.0, 1, 2, 5, 3, 2]), 0, labels, relevant_count=3, n=2
    )
    # In order: 1, then the tie of 0 (the original), 2 and 5, then 4 and 3.
    assert result == (0, 3, 1 / 2, 2 / 2, 2 / 3, (1, 2, 5))


@given(st.lists(st.integers(-1, 4), min_size=1, max_size=40), st.integers(0, 9))
def test_half_of_each_class_trains(labels, seed):
    labels = np.array(labels)
    is_training = splits.select_training_half(labels, np.ones(len(labels), bool), seed)
    for label in set(labels):
        assert is_training[labels == label].sum() == ((labels == label).sum() + 1) // 2 * (
            label >= 0
        )


def test_noise_is_a_sigma_or_a_percentage_of_the_pixels():
    gray = np.full((200, 200), 128, np.uint8)
    assert perturb_pixels("noise", 30, gray).std() == pytest.approx(30, rel=0.02)
    assert (perturb_pixels("noise", "10%", gray) != 128).mean() == pytest.approx(0.1, abs=0.01)


@given(st.floats(0, 360))
def test_rotation_adds_no_padding_to_a_texture_and_keeps_the_frame_of_a_logo(angle):
    ramp = np.add.outer(np.arange(100) * 0.7, np.arange(160)).astype(np.uint8)
    dy, dx = np.gradient(perturb_pixels("rotate", angle, ramp)[1:-1, 1:-1].astype(float))
    assert np.degrees(
        np.angle((dx.mean() + 1j * dy.mean()) / (1 + 0.7j) * np.exp(1j * np.radians(angle)))
    ) == pytest.approx(0, abs=1)
    assert np.hypot(dx.mean(), dy.mean()) == pytest.approx(np.hypot(1, 0.7), rel=0.02)
    logo = perturb_pixels("rotate", angle, make_logo(0))
    assert logo.shape == (128, 128) and logo.mean() == pytest.approx(make_logo(0).mean(), rel=0.03)


def test_scale_crop_and_shift():
    assert (
        perturb_pixels("scale", 0.5, make_texture()).shape
        == perturb_pixels("crop", "50%", make_texture()).shape
        == (128, 128)
    )
    assert perturb_pixels("crop", 100, make_texture()).shape == (100, 100)
    assert perturb_pixels("scale", 0.5, make_logo(0)).mean() == pytest.approx(
        make_logo(0).mean() / 4, rel=0.05
    )
    np.testing.assert_array_equal(
        perturb_pixels("shift", 47, make_logo(0)), np.pad(make_logo(0)[:, :-47], [(0, 0), (47, 0)])
    )


def test_rows_fields_and_repeatability(in_indexed_directory):
    index_bytes = Path("rotex.h5").read_bytes()
    command = (
        "evaluate",
        "-m",
        "texture,edge",
        "-m",
        "gabor+color",
        "--noise",
        "50,10%",
        "--rotate",
        "30",
    )
    rows = read_records(*command)
    assert list(rows[0]) == [
        "method",
        "condition",
        "accuracy",
        "per_class",
        "precision",
        "precision_with_self",
        "r_precision",
        "mean_rank",
        "percent_rank",
    ]
    assert [(row["method"], row["condition"]) for row in rows] == [
        (method, condition)
        for method in ("texture", "edge", "gabor+color")
        for condition in ("clean", "noise=50", "noise=10%", "rotate=30")
    ]
    assert list(rows[0].values())[2:] == [
        100,
        dict.fromkeys(["bark", "matting", "maze", "ribs"], 100),
        100,
        100,
        100,
        1,
        4.1667,
    ]
    assert rows[5]["accuracy"] < rows[4]["accuracy"] and rows[5]["accuracy"] < rows[1]["accuracy"]
    assert rows == read_records(*command) != read_records(*command, "--seed", "1")
    assert Path("rotex.h5").read_bytes() == index_bytes


def test_computed_descriptors_score_the_same_as_stored_ones(indexed_directory):
    shutil.copytree(indexed_directory / "images", "images")
    Index().update("images", "edge")
    stored = Index(indexed_directory / "rotex.h5").evaluate(noise=20).scores
    assert Index().evaluate(["all", "texture+color"], noise=20).scores == stored
    assert [score.mean_rank is None for score in stored] == [
        score.method.startswith("hmm") for score in stored
    ]


@pytest.mark.parametrize("value", [np.int64(10), np.float32(10), np.array(10), np.array([10, 10])])
def test_a_strength_can_be_a_numpy_value(in_indexed_directory, value):
    scores = Index().evaluate("edge", noise=value, queries=np.int64(2), seed=np.int64(1)).scores
    assert [score.condition for score in scores] == ["clean", "noise=10"]


@pytest.mark.parametrize("value", [None, True, b"10", [[10]], "10,", float("nan"), -1, 1j])
def test_an_invalid_strength_is_rejected(value):
    with pytest.raises(InvalidArgumentError, match="--noise cannot be"):
        Index().evaluate(noise=value)


def test_precision_agrees_with_query(in_indexed_directory):
    matches = Index().query("images", "jain", 3, exclude_self=True)
    precision = np.mean([match.label == match.query.split("/")[1] for match in matches])
    assert 0 < precision < 1 and Index().evaluate("jain", 3).scores[0].precision == round(
        100 * precision, 2
    )


@pytest.mark.parametrize(("method_type", "name"), [(Csar, "fit"), (Vq, "train_codebook")])
def test_nothing_is_fitted_on_test_images(method_type, name, in_indexed_directory, monkeypatch):
    sizes, fit = [], getattr(method_type, name)
    monkeypatch.setattr(
        method_type,
        name,
        lambda self, sample, *rest: sizes.append(len(sample)) or fit(self, sample, *rest),
    )
    Index().evaluate(method_type.name)
    assert sizes == [12]


def test_without_labels_there_are_still_ranks_and_a_large_index_is_sampled():
    make_tiles("data", range(110))
    run_rotex("index", "data", "-m", "texture")
    process = run_rotex("evaluate", "--noise", "5", "--queries", "20")
    assert "a sample of 20 of the 110" in process.err
    method, _, *label_fields, rank, _ = process.out.splitlines()[1].split("\t")
    assert (method, label_fields) == ("texture", [""] * 5) and 1 <= float(rank) < 3


def test_a_missing_image_is_named():
    make_collection("data", images_per_class=2)
    Index().update("data", "gabor")
    os.remove("data/bark/1.png")
    assert Index().evaluate().scores[0].mean_rank == 1
    assert "data/bark/1.png: No such file" in run_rotex("evaluate", "--noise", "5", status=2).err
