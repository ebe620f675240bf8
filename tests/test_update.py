"""Incremental updates of an index."""

import fnmatch
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from rotex_cli import Index, RotexError
from rotex_cli.features.classical.gabor import Gabor
from rotex_cli.features.texture.method import Texture
from rotex_cli.imaging import rendering
from rotex_cli.indexing import plan
from samples import make_collection, make_tile, make_tiles, save_image, save_stack
from shell import read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")


def query_all(index, methods=("texture", "gabor")):
    return [index.query(make_tile(0), method, n=999) for method in methods], index.info()["labels"]


def test_only_new_and_changed_files_are_read():
    make_tiles("data", range(5))
    assert Index().update("data").read == 5
    stat_before = os.stat("rotex.h5")
    assert Index().update("data").read == 0 and os.stat("rotex.h5").st_ino == stat_before.st_ino
    os.utime("data/0.png")
    make_tiles("data", [5])
    save_image("data/1.png", make_tile(9))
    summary = Index().update()
    assert (summary.read, summary.added, summary.changed) == (2, 1, 1)
    assert Index().query(make_tile(9))[0][2:4] == ("data/1.png", 0)


def test_edit_with_same_size_and_mtime_is_detected():
    before = os.stat(save_image("data/a.bmp", make_tile(0)))
    Index().update("data", "gabor")
    os.utime(save_image("data/a.bmp", make_tile(1)), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Index().update().changed == 1


def test_renamed_files_keep_features_and_get_new_label():
    make_tiles("data/oak", [0, 1])
    make_tiles("data/elm", [2])
    Index().update("data")
    os.rename("data/oak", "data/ash")
    summary = Index().update()
    assert (summary.read, summary.renamed, summary.removed) == (0, 2, 0)
    assert Index().query(make_tile(1))[0][2:5] == ("data/ash/1.png", 0, "ash")


def test_moved_source_keeps_features():
    make_tiles("old", range(3))
    Index().update("old")
    os.rename("old", "new")
    assert Index().update("new").read == 0
    assert Index().info()["sources"] == ["new"] and Index().info()["images"] == 3


@pytest.mark.parametrize("failure_mode", ["missing", "empty", "most", "unreadable"])
def test_unmounted_drive_is_kept_without_prune(failure_mode, monkeypatch):
    paths = make_tiles("drive", range(5))
    make_tiles("local", [5, 6])
    Index().update(["drive", "local"])
    os.remove("local/5.png")
    if failure_mode == "missing":
        shutil.rmtree("drive")
    elif failure_mode == "unreadable":
        scandir = os.scandir

        def scandir_with_denial(path):
            if str(path).endswith("drive"):
                raise PermissionError(13, "Permission denied")
            return scandir(path)

        monkeypatch.setattr(os, "scandir", scandir_with_denial)
    else:
        for path in paths[: 3 if failure_mode == "most" else 5]:
            os.remove(path)
    assert Index().update().images == 6
    with pytest.raises(RotexError, match="files are missing"):
        Index().update(settings={"gabor.tiles": 1})
    assert Index().query(make_tile(0))[0].path == "drive/0.png"
    assert Index().update(prune=True).images == (3 if failure_mode == "most" else 1)


def test_deleted_file_source_is_removed():
    paths = make_tiles("data", range(4))
    Index().update(paths)
    os.remove(paths[0])
    assert Index().update().removed == 1 and Index().info()["sources"] == paths[1:]


def test_methods_and_sources_can_be_added_and_removed():
    make_tiles("a", [0])
    make_tiles("b", [1])
    assert Index().update("a").methods == ["texture", "color", "gabor", "edge", "vq"]
    assert Index("other.h5").update("a", "edge").methods == ["edge"]
    assert Index().update("b", "csar").methods[-3:] == ["edge", "csar", "vq"]
    assert len(Index().query(make_tile(0), "color+gabor")) == 2
    summary = Index().update(drop=["vq", "edge", "csar"], forget="a")
    assert (summary.methods, summary.images) == (["texture", "color", "gabor"], 1)


@pytest.mark.parametrize("source", ["data", "."])
def test_index_moves_with_its_images(source):
    make_tiles("home/data", range(3))
    run_rotex("index", source, cwd="home")
    shutil.copytree("home", "far/away")
    shutil.rmtree("home")
    assert (
        read_records("query", "far/away/data/1.png", "--index", "far/away/rotex.h5")[0]["path"]
        == "far/away/data/1.png"
    )
    assert (
        read_records(
            "query", "1.png", cwd="far/away/data", env=os.environ | {"ROTEX_INDEX": "../rotex.h5"}
        )[0]["path"]
        == "1.png"
    )
    summary = Index("far/away/rotex.h5").update()
    assert (summary.read, summary.images) == (0, 3)


def test_changed_settings_recompute_and_are_stored():
    make_tiles("data", range(3))
    Index().update("data", ["texture", "gabor"])
    overrides = {"gabor.frequencies": "8,16", "index.resolution": 512}
    assert Index().update(settings=overrides).read == 3
    assert Index().update().read == 0
    Index("fresh.h5").update("data", ["texture", "gabor"], settings=overrides)
    assert query_all(Index()) == query_all(Index("fresh.h5"))
    assert Index().info()["methods"]["gabor"]["frequencies"] == [8, 16]


@pytest.mark.parametrize(
    ("method_type", "attribute_patch"),
    [(Gabor, ("version", 99)), (Texture, ("compute_fingerprint", lambda _: "new"))],
)
def test_outdated_features_are_refused_until_recomputed(method_type, attribute_patch, monkeypatch):
    make_tiles("data", range(3))
    Index().update("data")
    monkeypatch.setattr(method_type, *attribute_patch)
    with pytest.raises(RotexError, match=r"another version.*`rotex index`"):
        Index().query(make_tile(0), method_type.name)
    assert Index().update().read == 3
    assert Index().query(make_tile(0), method_type.name)[0].distance == 0


def test_incremental_index_equals_fresh_build(caplog):
    methods = ["vq", "csar", "invariants"]
    make_collection("data", images_per_class=3)
    Index().update(["data/bark/0.png", "data/bark/1.png"], methods)
    with caplog.at_level("INFO", "rotex"):
        Index().update("data")
    assert "retraining vq" in caplog.text
    Index("fresh.h5").update("data", methods)
    assert query_all(Index(), methods) == query_all(Index("fresh.h5"), methods)
    make_tiles("data/more", [1])
    assert Index().update().read == 1


def test_class_models_follow_label_changes():
    pytest.importorskip("hmmlearn")
    make_collection("data", images_per_class=3)
    Index().update(["data/bark", "data/maze"], "hmm2")
    os.rename("data/bark", "data/zebra")
    Index().update("data")
    for label in "zebra", "ribs":
        assert Index().classify(f"data/{label}/0.png", "hmm2")[0].label == label


def test_invalid_files_are_skipped_with_reasons():
    valid_paths = make_tiles("data", [0, 2, 4])
    Path("data/1.png").write_bytes(Path(valid_paths[0]).read_bytes()[:900])
    Path("data/3.jpg").write_text("a note")
    Path("data/5.png").touch()
    assert run_rotex("index", "data").err.count("skipped data/") == 3
    reasons = {file["path"]: file["reason"] for file in read_records("info")[0]["skipped"]}
    assert (
        "truncated" in reasons["data/1.png"]
        and "not an image" in reasons["data/3.jpg"]
        and "empty" in reasons["data/5.png"]
    )
    assert all(match.query == match.path for match in Index().query(valid_paths, n=1))
    assert "data/3.jpg" in run_rotex("info", "--format", "table").out
    assert Index().update().read == 0
    run_rotex("index", "--strict", status=2)
    make_tiles("data", [1])
    assert sorted(Index().update().skipped) == ["data/3.jpg", "data/5.png"]


def test_file_deleted_during_update_is_skipped():
    paths = make_tiles("data", range(3))

    def delete_file(activity, completed_count, total_count):
        Path(paths[1]).unlink(missing_ok=True)

    summary = Index().update("data", progress=delete_file)
    assert summary.images == 2 and "No such file" in summary.skipped[paths[1]]


def test_invalid_settings_are_refused_before_extraction():
    make_tiles("data", [0])
    for setting, cause in {
        "gabor.colour=1": "gabor has no setting 'colour'",
        "vq.words=many": "a whole number",
        "words=5": "METHOD.KEY=VALUE",
        "csar.tiles=2": "add `-m csar`",
        "index.resolution=1": "from 128",
    }.items():
        assert cause in run_expecting_error("index", "data", "--set", setting)
    assert "needs labels" in run_expecting_error("index", "data", "-m", "hmm1")
    assert not os.path.exists("rotex.h5")
    assert "leaving out hmm1" in run_rotex("index", "data", "-m", "all").err


def test_any_update_sequence_equals_fresh_build():
    directories = "data/a", "data/b", "more/a", "more/b"
    path_strategy = st.sampled_from(
        [f"{directory}/{name}.png" for directory in directories for name in "xy"]
    )
    methods, overrides = ("texture", "gabor", "csar"), {"gabor.frequencies": "8,16"}

    def list_files():
        return sorted(Path().glob("*/*/*.png"))

    def read_contents(index):
        """Return all but the labels, which depend on the order of updates."""
        results = (index.query(make_tile(0), method, n=999) for method in methods)
        rows = [[(m.path, m.page, m.distance) for m in matches] for matches in results]
        return rows, index.info(check=True)["images"], index.info()["skipped"]

    class UpdateStateMachine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            for source in "data", "more":
                shutil.rmtree(source, ignore_errors=True)
                Path(source, "a").mkdir(parents=True)
            Path("rotex.h5").unlink(missing_ok=True)
            Path("data/a/x.png").touch()
            self.sources, self.excluded = {"data"}, set()
            assert Index().update("data", methods[:2], settings=overrides).images == 0

        @rule(path=path_strategy, content=st.integers(0, 5))
        def write_image(self, path, content):
            save_image(path, make_tile(content))

        @rule(path=path_strategy, count=st.integers(2, 4))
        def write_stack(self, path, count):
            save_stack(path, range(count))

        @precondition(lambda _: list_files())
        @rule(file_index=st.integers(0), path=path_strategy)
        def rename_file(self, file_index, path):
            Path(path).parent.mkdir(exist_ok=True)
            list_files()[file_index % len(list_files())].replace(path)

        @precondition(lambda _: list_files())
        @rule(file_index=st.integers(0), text=st.sampled_from([None, "", "?"]))
        def delete_or_corrupt(self, file_index, text):
            path = list_files()[file_index % len(list_files())]
            path.unlink() if text is None else path.write_text(text)

        @rule(source=st.sampled_from(["data", "more"]))
        def toggle_source(self, source):
            self.sources ^= {source}
            self.update_and_verify(**{"sources" if source in self.sources else "forget": source})

        @rule(pattern=st.sampled_from(["a", "x.*", "*.png", ""]))
        def set_exclusion(self, pattern):
            self.excluded = self.excluded | {pattern} if pattern else set()
            self.update_and_verify(exclude=pattern)

        @rule()
        def refresh_index(self):
            self.update_and_verify()

        def update_and_verify(self, **options):
            Index().update(methods=methods, prune=True, **options)
            info, fresh = Index().info(), Index("fresh.h5")
            assert (set(info["sources"]), set(info["exclude"])) == (self.sources, self.excluded)
            assert info["methods"]["gabor"]["frequencies"] == [8, 16]
            expected_paths = [
                path
                for path in list_files()
                if path.parts[0] in self.sources
                and not any(fnmatch.filter(path.parts, pattern) for pattern in self.excluded)
            ]
            Path(fresh.path).unlink(missing_ok=True)
            if expected_paths:
                fresh.update(expected_paths, methods, settings=overrides)
            assert read_contents(Index()) == (
                read_contents(fresh) if expected_paths else ([[]] * 3, 0, [])
            )

        def teardown(self):
            self.update_and_verify()

    run_state_machine_as_test(
        UpdateStateMachine, settings=settings(max_examples=10, stateful_step_count=20)
    )


def test_index_of_only_unreadable_file_can_be_updated():
    os.mkdir("data")
    Path("data/0.png").touch()
    assert "no image could be read" in run_rotex("index", "data", status=2).err
    make_tiles("data", [1, 2])
    summary = Index().update()
    assert (summary.images, list(summary.skipped)) == (2, ["data/0.png"])
    assert Index().query(make_tile(2), "vq")[0].path == "data/2.png"


def test_empty_index_keeps_settings_and_returns_no_results():
    make_tiles("old", [0])
    make_tiles("new", [1])
    make_tiles("new/private", [2])
    methods = ["texture", "color", "tiles", "regions", "csar", "vq"]
    Index().update(
        "old", [*methods, "graph"], settings={"index.resolution": 512}, exclude="private"
    )
    assert "0 images (1 removed)" in run_rotex("index", "--forget", "old").err
    assert read_records("info", "--check")[0]["images"] == 0
    for command in ["query", "new"], ["locate", "new"], ["dupes"], ["export"]:
        assert run_rotex(*command, status=1).out == ""
    assert Index().query("new", "csar+vq") == [] == Index().features().path
    assert Index().query("new", expand=True) == Index().find("new") == []
    assert "too few" in run_expecting_error("outliers") and "labelled" in run_expecting_error(
        "segment", "new", "--out", "x"
    )
    for call in lambda: Index().classify("new"), Index().audit, Index().group, Index().evaluate:
        with pytest.raises(RotexError, match=r"no \w* ?images"):
            call()
    assert Index().update("new").methods == methods
    assert (list(Index().paths()), Index().info()["resolution"]) == (["new/1.png"], 512)


def test_new_version_retries_skipped_files(monkeypatch):
    make_tiles("data", [0])
    Path("data/1.png").write_text("?")
    Index().update("data", "edge")
    assert Index().update().read == 0
    monkeypatch.setattr(plan, "VERSION", "99.0")
    assert [Index().update().read for _ in range(2)] == [1, 0]


def test_import_error_is_a_transient_failure(monkeypatch):
    def raise_import_error(*_):
        raise ImportError("libGL.so.1: cannot open shared object file")

    make_tiles("data", [0])
    with monkeypatch.context() as patch:
        patch.setattr(rendering, "render_gray", raise_import_error)
        (reason,) = Index().update("data", "edge").skipped.values()
    assert "libGL" in reason and "damaged" not in reason
    assert Index().update().images == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--drop", "all"], "at least one method"),
        (["--drop", "gabor", "--drop", "edge"], "at least one method"),
        (["--drop", "gabor+edge"], "use --drop gabor --drop edge"),
        (["--drop", "vq"], "no vq to drop; the index has"),
        (["--drop", "edge", "-m", "edge"], "both added and dropped"),
        (["--wait", "nan"], "wait cannot be nan"),
        (["--forget", "other"], "not a source"),
    ],
)
def test_ineffective_option_is_refused(options, cause):
    Index().update(make_tiles("data", [0]), ["gabor", "edge"])
    assert cause in run_expecting_error("index", *options)


def test_drive_unmounted_during_update_loses_nothing():
    make_tiles("drive", range(4))
    Index().update("drive", "texture")

    def unmount_drive(activity, completed_count, total_count):
        if completed_count == 0:
            os.rename("drive", "unplugged")

    assert len(Index().update(methods="edge", progress=unmount_drive).skipped) == 4
    assert Index().query(make_tile(2))[0].path == "drive/2.png"
    os.rename("unplugged", "drive")
    assert not Index().update().skipped and len(Index().query(make_tile(2), "edge")) == 4


def test_index_and_label_file_are_not_counted_as_unsupported():
    make_tiles(".", [0])
    Path("labels.csv").write_text("path,label\n0.png,oak\n")
    Path("notes.txt").touch()
    for _ in range(2):
        assert Index().update(".", "edge", labels="labels.csv").unsupported == {".txt": 1}
