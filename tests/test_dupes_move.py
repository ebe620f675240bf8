"""`dupes --move-to` loses no file, whenever it is interrupted."""

import csv
import errno
import os
import shutil
from pathlib import Path

import pytest

from rotex_cli import Index, RotexError
from rotex_cli.pipelines.dupes import moves
from samples import make_scene, make_tile, save_image
from shell import read_records, run_expecting_error

COPIES = "data/old/a.png", "data/old/b.png"


@pytest.fixture(autouse=True)
def _index_two_pairs(without_workers):
    for number, path in enumerate(COPIES):
        save_image(path.replace("/old", ""), make_tile(number)), save_image(path, make_tile(number))
    Index().update("data", "tiles")


def list_files(directory):
    return sorted(str(path) for path in Path(directory).rglob("*") if not path.is_dir())


def read_log():
    with open("removed/rotex-moves.csv", newline="") as file:
        return [tuple(map(os.path.relpath, row.values())) for row in csv.DictReader(file)]


def assert_all_moved():
    assert list_files("data") == ["data/a.png", "data/b.png"]
    assert list_files("removed") == [*(f"removed/{p}" for p in COPIES), "removed/rotex-moves.csv"]
    assert read_log() == [(path, f"removed/{path}", path.replace("/old", "")) for path in COPIES]
    for _, destination, original in read_log():
        assert Path(destination).read_bytes() == Path(original).read_bytes()


def make_failing_function(error):
    def raise_error(*_, **__):
        raise error

    return raise_error


def test_redundant_files_are_moved_logged_and_still_shown_in_the_report():
    rows = read_records("dupes", "--move-to", "removed", "--redundant", "--report", "report.html")
    assert [row["moved_to"] for row in rows] == [f"removed/{path}" for path in COPIES]
    assert "cannot be read" not in Path("report.html").read_text()
    assert Index().dupes(move_to="removed") == []
    assert_all_moved()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize(
    "step", ["shutil.copy2", "os.fsync", "os.rename", "csv.writer", "os.unlink"]
)
def test_an_interrupted_move_between_file_systems_can_be_run_again(monkeypatch, step, error):
    monkeypatch.setattr(os, "link", make_failing_function(OSError(errno.EXDEV, "")))
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, RotexError)):
        patch.setattr(step, make_failing_function(error))
        Index().dupes(move_to="removed")
    assert len(list_files("data")) == 4
    Index().dupes(move_to="removed")
    assert_all_moved()


def test_a_move_that_was_killed_after_linking_is_finished():
    os.makedirs("removed/data/old")
    os.link(COPIES[0], f"removed/{COPIES[0]}")
    Index().dupes(move_to="removed")
    assert_all_moved()


def test_an_existing_file_or_symlink_at_the_destination_is_kept():
    other_bytes = Path(save_image(f"removed/{COPIES[0]}", make_scene(0))).read_bytes()
    os.symlink(os.path.abspath(COPIES[1]), f"removed/{COPIES[1]}")
    rows = Index().dupes(move_to="removed", redundant=True)
    assert [row.moved_to for row in rows] == [f"removed/data/old/{n}.1.png" for n in "ab"]
    assert Path(f"removed/{COPIES[0]}").read_bytes() == other_bytes
    assert all(os.path.isfile(row.moved_to) for row in rows)


@pytest.mark.parametrize("changed_path", ["data/a.png", COPIES[0]])
def test_both_files_are_checked_again_just_before_the_move(monkeypatch, caplog, changed_path):
    def change_and_move(*arguments):
        save_image(changed_path, make_tile(5))
        return moves.move_files(*arguments)

    monkeypatch.setattr("rotex_cli.pipelines.dupes.pipeline.move_files", change_and_move)
    Index().dupes(move_to="removed")
    assert list_files("data") == ["data/a.png", "data/b.png", COPIES[0]]
    assert f"{changed_path} has changed" in caplog.text


def test_files_already_in_the_directory_are_never_kept_in_place_of_others():
    os.mkdir("data/0"), shutil.copy("data/a.png", "data/0/a.png")
    Index().update()
    Index().dupes(move_to="data/0")
    assert os.path.exists("data/a.png") and not list_files("data/old")


def test_a_file_or_a_directory_that_holds_the_images_is_refused():
    assert "expected a new or existing directory" in run_expecting_error(
        "dupes", "--move-to", "rotex.h5"
    )
    assert "contains the indexed path data" in run_expecting_error("dupes", "--move-to", ".")
    assert len(list_files("data")) == 4
