"""The file format. The fixture of each format version opens and updates in every release."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from rotex_cli import Index, RotexError
from rotex_cli.database import configuration
from rotex_cli.database.paths import IndexPaths
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.indexing.method_addition import add_methods
from rotex_cli.storage import schema, writer
from rotex_cli.storage.reader import IndexReader
from samples import make_tile, make_tiles
from shell import read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")
CLASSICAL_METHODS = ["gabor", "edge", "csar", "hmm1", "hmm2", "vq", "zernike", "jain", "invariants"]
METHODS = {
    1: ["texture", "color", "tiles", *CLASSICAL_METHODS],
    2: ["texture", "color", "gabor", "csar", "vq"],
    3: ["texture", "color", "gabor", "csar", "vq"],
}
for_each_format = pytest.mark.parametrize("format_version", METHODS)


def copy_fixture(format_version):
    shutil.copytree(
        Path(__file__).parent / f"fixtures/format{format_version}", ".", dirs_exist_ok=True
    )
    return Index("index.h5")


def list_outdated_methods(index):
    with Snapshot(IndexPaths(index.path)) as snapshot:
        methods = map(snapshot.get_method, snapshot.manifest.methods)
        return {m.name for m in methods if not configuration.is_current(m, snapshot.manifest)}


@for_each_format
def test_fixture_is_read_completely(format_version):
    info = copy_fixture(format_version).info(check=True)
    assert (info["format_version"], list(info["methods"])) == (
        format_version,
        METHODS[format_version],
    )
    assert (info["images"], info["textureless"], info["labels"]) == (7, 1, {"bark": 2, "maze": 2})
    assert (info["sources"], info["exclude"]) == (["images"], ["thumbs"])
    assert info["methods"]["vq"]["words"] == 20
    assert [file["path"] for file in info["skipped"]] == ["images/broken.png"]
    with h5py.File("index.h5") as file:
        for name, group in file["methods"].items():
            stored = IndexReader("index.h5").open_features(name)
            assert stored.descriptors[:].tobytes() == group["rows"][:].tobytes() != b""
            assert stored.model.keys() == group["model"].keys()


@for_each_format
def test_corrupt_descriptors_are_detected(format_version):
    copy_fixture(format_version)
    with h5py.File("index.h5", "r+") as file:
        file["methods/texture/rows"][1, 5] ^= 1
    with pytest.raises(RotexError, match="damaged"):
        IndexReader("index.h5").open_features("texture").descriptors[1:2]


@for_each_format
def test_each_method_answers_or_names_the_recompute_command(format_version):
    index = copy_fixture(format_version)
    shutil.move("images", "elsewhere")
    for method in METHODS[2]:
        if method in list_outdated_methods(index):
            message = run_expecting_error(
                "query", "elsewhere/stack.tif", "-m", method, "--index", "index.h5"
            )
            assert "another version" in message and "`rotex index --index index.h5`" in message
        elif method != "color":  # which cannot distinguish gray pages
            matches = index.query("elsewhere/stack.tif", method, 1)
            assert [(m.path, m.page) for m in matches] == [("images/stack.tif", n) for n in (1, 2)]
            assert matches[0].distance < 0.01


@for_each_format
def test_update_upgrades_fixture_and_keeps_labels_and_settings(format_version):
    pytest.importorskip("hmmlearn")
    index = copy_fixture(format_version)
    before = index.info()
    shutil.copy("images/maze/0.png", "images/maze/2.png")
    summary = index.update()
    assert (summary.images, summary.added, summary.changed) == (8, 1, 0)
    after = index.info(check=True)
    assert after["format_version"] == schema.FORMAT_VERSION and not list_outdated_methods(index)
    assert (summary.methods, after["labels"]) == (METHODS[format_version], {"bark": 2, "maze": 3})
    assert all(after[key] == before[key] for key in ("sources", "exclude", "skipped", "resolution"))
    assert after["methods"]["vq"]["words"] == 20
    assert index.query("images/bark/1.png")[0][2:5] == ("images/bark/1.png", 0, "bark")
    for method in None, summary.methods[-4]:
        assert index.classify(Path("images/maze/0.png").read_bytes(), method)[0].label == "maze"


@for_each_format
def test_label_root_is_preserved(format_version):
    index = copy_fixture(format_version)
    shutil.copytree("images", "more")
    index.update(
        "more", labels="", exclude=["maze", "*.tif", "flat.*"], drop=METHODS[format_version][1:]
    )
    assert index.info()["labels"] == {"bark": 4}


@given(st.integers(1, 700), st.integers(1, 3000), st.data())
def test_any_slice_round_trips_and_is_verified(row_count, width, data):
    rows = np.random.default_rng(row_count).integers(-128, 128, (row_count, width), np.int8)
    table = schema.ImageTable([b"a"], np.zeros(1), np.zeros(1), np.zeros(1, schema.METADATA_DTYPE))
    features = {"any": schema.FeatureSet(np.array([row_count]), rows)}
    manifest, path = schema.Manifest(1024, "", methods={"any": {}}), str(Path("any.h5").absolute())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "BLOCK_BYTES", 3 * schema.CHUNK_BYTES)
        writer.write_index(path, manifest, table, {}, features, {})
    row = row_count - 1 - data.draw(st.integers(0, row_count - 1))
    row_slice = slice(
        row - data.draw(st.integers(0, row)), data.draw(st.integers(row + 1, row_count))
    )
    np.testing.assert_array_equal(
        IndexReader(path).open_features("any").descriptors[row_slice], rows[row_slice]
    )
    with h5py.File(path, "r+") as file:
        file["methods/any/rows"][row, data.draw(st.integers(0, width - 1))] ^= 64
    with pytest.raises(RotexError, match="damaged"):
        IndexReader(path).open_features("any").descriptors[row_slice]


def test_metadata_is_stored_and_survives_update():
    calibration = {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "um"}}
    tifffile.imwrite("scan.tif", make_tile(0)[:48], **calibration)
    Index().update("scan.tif", "edge")
    Index().update(make_tiles("tiles", [0]))
    with h5py.File("rotex.h5") as file:
        metadata = file["images/facts"][:]
    assert metadata[["width", "height"]].tolist() == [(64, 48), (64, 64)]
    assert metadata["pixel_size"].tolist() == pytest.approx([0.25e-6, 0])
    assert Index().info()["pixel_sizes"] == [{"pixel_size_um": 0.25, "images": 1}]
    assert Index().info(under="tiles")["pixel_sizes"] == []
    assert (
        "pixel    0.25 um: 1\n         unknown: 1\n" in run_rotex("info", "--format", "table").out
    )
    assert [row["pixel_size_um"] for row in read_records("export", "-m", "edge")] == [0.25, None]
    run_rotex("export", "-m", "edge", "--out", "vectors.npz")
    np.testing.assert_array_equal(np.load("vectors.npz")["pixel_size_um"], [0.25, np.nan])


@for_each_format
def test_method_is_added_without_recomputing_the_others(format_version):
    index = copy_fixture(format_version)
    info_before, outdated_before = index.info(), list_outdated_methods(index)
    assert add_methods(IndexPaths("index.h5"), ["regions"])
    info = index.info(check=True)
    assert info["methods"].keys() == {*METHODS[format_version], "regions"}
    assert list_outdated_methods(index) == outdated_before
    assert all(info[key] == info_before[key] for key in ("images", "labels", "skipped", "sources"))
    assert set(info_before["stages"]) <= set(info["stages"])
    assert index.find("images/bark/0.png", n=1)[0].path == "images/bark/0.png"
