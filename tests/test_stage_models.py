"""Which stage models an update keeps, and which it fits again."""

import os

import pytest

from rotex_cli import Index
from rotex_cli.indexing import stage_models
from rotex_cli.stages.classifier import ClassifierStage
from rotex_cli.stages.graph import GraphStage
from samples import make_tiles

pytestmark = pytest.mark.usefixtures("without_workers")


@pytest.fixture
def fitted_sizes(monkeypatch):
    """Index 10 images in two classes, and then record the image count of each classifier fit."""
    make_tiles("data/oak", range(5))
    make_tiles("data/elm", range(5, 10))
    Index().update("data", "texture")
    sizes, fit = [], ClassifierStage.fit

    def record_fit(stage, galleries, labels, *arguments):
        sizes.append(len(labels))
        return fit(stage, galleries, labels, *arguments)

    monkeypatch.setattr(ClassifierStage, "fit", record_fit)
    return sizes


def test_model_is_refitted_only_when_its_inputs_or_labels_change(fitted_sizes):
    os.utime("data/oak/0.png")
    Index().update(methods="edge")
    assert fitted_sizes == []
    os.rename("data/elm/9.png", "data/oak/9.png")
    Index().update()
    Index().update(make_tiles("data/oak", [10]))
    assert fitted_sizes == [10, 11]


def test_large_index_keeps_model_until_drift_accumulates(fitted_sizes, monkeypatch):
    monkeypatch.setattr(stage_models, "MIN_IMAGES_FOR_DRIFT", 10)
    monkeypatch.setattr(stage_models, "MAX_DRIFT_FRACTION", 0.2)
    for number in 10, 11:
        Index().update(make_tiles("data/oak", [number]))
    assert Index().classify("data/elm/5.png") and fitted_sizes == []
    Index().update(make_tiles("data/oak", [12]))
    Index().update(make_tiles("data/ash", [13]))  # a new class always causes a fit
    assert fitted_sizes == [13, 14]


def test_image_that_is_extracted_again_has_no_previous_id(monkeypatch):
    Index().update(make_tiles("data", range(3)), ["texture", "graph"])
    previous_ids, refit = [], GraphStage.refit

    def record_refit(stage, galleries, labels, previous, *arguments):
        previous_ids.extend(previous.previous_ids)
        return refit(stage, galleries, labels, previous, *arguments)

    def mark_one_file_unread(updater):
        updater.changes.unread[b"data/1.png"] = updater.transaction.get_stat_signature(1)

    monkeypatch.setattr(GraphStage, "refit", record_refit)
    monkeypatch.setattr("rotex_cli.indexing.intensity.plan_decoding", mark_one_file_unread)
    Index().update()
    assert previous_ids == [0, -1, 2]
