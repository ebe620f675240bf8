"""When an update fits a stage, and which previous model it passes."""

import os

import numpy as np
import pytest

from rotex_cli import Index, RotexError
from rotex_cli.database.paths import IndexPaths
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.indexing import updater
from rotex_cli.stages import registry
from rotex_cli.stages.base import Stage
from samples import make_tile, make_tiles, save_image

pytestmark = pytest.mark.usefixtures("without_workers")


class CopyStage(Stage):
    """Stores gabor's descriptors, reusing those in its previous model."""

    name, optional = "copy", True

    def select_inputs(self, methods):
        return ["gabor"] if "gabor" in methods else []

    def fit(self, galleries, labels):
        return {"rows": galleries[0].descriptors[:], "reused": np.zeros(1, int)}

    def refit(self, galleries, labels, previous):
        rows, is_reused = galleries[0].descriptors[:], previous.previous_ids >= 0
        rows[is_reused] = previous.model["rows"][previous.previous_ids[is_reused]]
        return {"rows": rows, "reused": is_reused.sum(keepdims=True)}


@pytest.fixture(autouse=True)
def register_copy_stage(monkeypatch):
    create_stage = registry.create_stage
    monkeypatch.setitem(registry.STAGES, "copy", "")
    monkeypatch.setattr(
        registry, "create_stage", lambda name: CopyStage() if name == "copy" else create_stage(name)
    )
    make_tiles("data", range(2, 7))


def count_reused_rows():
    """Verify the model, and return how many rows it reused."""
    with Snapshot(IndexPaths(None)) as snapshot:
        model = snapshot.get_model("copy")
        np.testing.assert_array_equal(model["rows"], snapshot.get_gallery("gabor").descriptors[:])
        return model["reused"][0]


@pytest.mark.parametrize(
    "max_unsaved_bytes", [0, 2**28]
)  # with a checkpoint after every file, or none
def test_refit_receives_the_previous_image_ids(monkeypatch, max_unsaved_bytes):
    Index().update("data", ["gabor", "copy"])
    monkeypatch.setattr(updater, "MAX_UNSAVED_BYTES", max_unsaved_bytes)
    make_tiles("data", [0, 1, 8])
    os.rename("data/2.png", "data/9.png")
    os.remove("data/4.png")
    save_image("data/5.png", make_tile(50))
    Index().update()
    assert count_reused_rows() == 3


@pytest.mark.parametrize("change", ["a setting", "the version"])
def test_a_model_is_not_reused_after_its_signature_changes(monkeypatch, change):
    Index().update("data", ["gabor", "copy"])
    Index().update(make_tiles("data", [0]))
    assert count_reused_rows() == 5
    monkeypatch.setattr(CopyStage, "version", 1 + (change == "the version"))
    Index().update(settings={"gabor.tiles": 1} if change == "a setting" else {})
    assert count_reused_rows() == 0


def test_an_interrupted_update_leaves_no_stale_model():
    def raise_interrupt(activity, done, total):
        if done == 1:
            raise KeyboardInterrupt

    Index().update("data", ["gabor", "copy"])
    with pytest.raises(KeyboardInterrupt):
        Index().update(make_tiles("data", [0, 1]), progress=raise_interrupt)
    assert count_reused_rows() == 0 and Index().info()["images"] == 6


def test_an_optional_stage_is_added_and_dropped_by_name():
    with pytest.raises(RotexError, match="copy learns from gabor, which the index lacks"):
        Index().update("data", ["edge", "copy"])
    for arguments, stored in ({"methods": "gabor"}, 0), ({"methods": "copy"}, 1), ({}, 1):
        Index().update("data", **arguments)
        assert Index().info()["stages"].count("copy") == stored
    assert Index().update(drop="copy").read == 0 and "copy" not in Index().info()["stages"]
