"""Sharing an index with other programs and accounts."""

import errno
import fcntl
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from rotex_cli import Index, RotexError
from rotex_cli.storage import writer
from rotex_cli.storage.lock import lock_index
from samples import make_tile, make_tiles
from shell import read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")
requires_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other accounts")
OWNER, COLLEAGUE, STRANGER, TEAM = 60001, 60002, 60003, 60000


@pytest.fixture
def index():
    make_tiles("data", range(3))
    Index().update("data", "gabor")
    return Index()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_index_open_in_h5py_can_be_queried_and_updated(index, mode):
    with h5py.File("rotex.h5", mode) as file:
        assert index.query(make_tile(1), "gabor")[0].path == "data/1.png"
        assert read_records("info", "--check")[0]["images"] == 3
        assert index.update(make_tiles("data", [3])).images == 4
        assert len(file["images/page"]) == 3
    assert index.info(check=True)["images"] == 4


@pytest.mark.parametrize(
    ("error_number", "remedy"),
    [(errno.EACCES, "get write access"), (errno.EROFS, "get write access"), (errno.ENOSPC, "free")],
)
def test_write_error_names_remedy_for_its_cause(index, monkeypatch, error_number, remedy):
    def raise_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(writer, "DeferredErrorFile", raise_error)
    with pytest.raises(RotexError, match=f"{os.strerror(error_number)}; {remedy}"):
        index.update(methods="edge")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_update_keeps_mode_and_symlink(index, mode):
    os.chmod("rotex.h5", mode)
    os.symlink("rotex.h5", "link.h5")
    Index("link.h5").update(methods="edge")
    assert stat.S_IMODE(os.stat("rotex.h5").st_mode) == mode and os.path.islink("link.h5")
    assert "edge" in index.info()["methods"]


@requires_root
def test_update_by_root_keeps_owner_and_group(index):
    os.chown("rotex.h5", OWNER, TEAM)
    index.update(methods="edge")
    assert os.stat("rotex.h5")[4:6] == (OWNER, TEAM)


# A first update as root imports the code, which the other account may be unable to read.
UPDATE_AS_ACCOUNT_SCRIPT = """
import os, sys, tempfile
from rotex_cli import Index, RotexError
from rotex_cli.indexing import updater
from rotex_cli.parallel.executors import Executor
updater.create_executor = lambda *_: Executor()
with tempfile.TemporaryDirectory() as directory:
    Index(directory + "/first.h5").update("data", "edge")
user, *groups = map(int, sys.argv[1:])
os.setgroups(groups), os.setgid(user), os.setuid(user), os.umask(0o077)
try:
    print(Index().update("data", "edge").images, "images")
except RotexError as error:
    print(error)
"""


@pytest.fixture
def shared_directory(monkeypatch):
    """Enter a directory that every account can reach and write, unlike pytest's."""
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.chdir(directory)
        os.mkdir("data")
        os.chmod(".", 0o777)
        yield


def update_as(user_id, *group_ids):
    """Add one image, update the index as another account, and return the result or the error."""
    make_tiles("data", [len(os.listdir("data"))])
    command = [sys.executable, "-c", UPDATE_AS_ACCOUNT_SCRIPT, *map(str, [user_id, *group_ids])]
    return subprocess.check_output(command, text=True).strip()


@requires_root
def test_accounts_share_index_according_to_its_mode(shared_directory):
    assert update_as(OWNER, TEAM) == "1 images"
    assert "cannot read the index" in update_as(COLLEAGUE, TEAM)
    assert stat.S_IMODE(os.stat(".rotex.h5.lock").st_mode) == 0o666
    os.chown("rotex.h5", -1, TEAM)
    os.chmod("rotex.h5", 0o664)
    assert update_as(COLLEAGUE, TEAM) == "3 images"
    file_stat = os.stat("rotex.h5")
    assert (file_stat.st_gid, stat.S_IMODE(file_stat.st_mode)) == (TEAM, 0o664)
    assert "Permission denied; get write access" in update_as(STRANGER)
    os.chmod(".rotex.h5.lock", 0o644)  # as release 0.1.0 leaves it
    assert update_as(COLLEAGUE, TEAM) == "5 images"


@requires_root
@pytest.mark.parametrize("mode", [0o666, 0o644, 0o600])
def test_stale_files_of_another_account_do_not_block_in_sticky_directory(shared_directory, mode):
    os.chmod(".", 0o1777)
    for suffix in "lock", "writer", "draft":
        Path(f".rotex.h5.{suffix}").touch()
        os.chown(f".rotex.h5.{suffix}", STRANGER, -1)
        os.chmod(f".rotex.h5.{suffix}", mode)
    assert update_as(OWNER) == "1 images"
    with lock_index(os.path.abspath("rotex.h5"), 0):
        assert f"is locked: process {os.getpid()}" in update_as(OWNER)


@requires_root
def test_fallback_lock_excludes_the_owner_of_an_unreadable_lock_file(shared_directory):
    make_tiles("data", [0])
    with open(".rotex.h5.lock2", "w") as fallback_file:
        fcntl.flock(fallback_file, fcntl.LOCK_EX)
        assert "is locked" in update_as(STRANGER)


@requires_root
def test_index_of_another_account_in_sticky_directory_is_refused_at_once(shared_directory):
    Index().update(make_tiles("data", [0]), "edge")
    os.chmod(".", 0o1777)
    os.chmod("rotex.h5", 0o666)
    assert "only its owner can replace it in a sticky directory" in update_as(COLLEAGUE)


def flip_bit(dataset, position):
    with h5py.File("rotex.h5") as file:
        offset = file[dataset].id.get_offset() + int(position * (file[dataset].nbytes - 1))
    data = bytearray(Path("rotex.h5").read_bytes())
    data[offset] ^= 4
    Path("rotex.h5").write_bytes(data)


@pytest.mark.parametrize("position", [0, 0.5, 1])
@pytest.mark.parametrize(
    "dataset", ["methods/texture/rows", "methods/color/rows", "methods/texture/counts"]
)
def test_query_detects_corruption_in_scanned_data(indexed_directory, dataset, position):
    shutil.copy(indexed_directory / "rotex.h5", ".")
    flip_bit(dataset, position)
    color_image = np.dstack(
        [make_tile(0), make_tile(1), make_tile(2)]
    )  # a gray query does not scan color
    for call in lambda: Index().query(color_image), Index().features:
        with pytest.raises(RotexError, match=f"damaged .*{dataset}"):
            call()
    assert len(Index().query(make_tile(0), "gabor")) == 5


def test_moved_index_warns_and_finds_images_again(index):
    arguments = "query", "data/0.png", "-m", "gabor"
    assert run_rotex(*arguments).err == ""
    os.mkdir("far")
    os.rename("rotex.h5", "far/rotex.h5")
    stderr = run_rotex(*arguments, "--index", "far/rotex.h5").err
    assert (
        "not at their stored paths" in stderr
        and "`rotex index DIRECTORY --index far/rotex.h5`" in stderr
    )
    summary = Index("far/rotex.h5").update("data")
    assert (summary.images, summary.read) == (3, 0)
    assert run_rotex(*arguments, "--index", "far/rotex.h5").err == ""


def test_report_replaces_only_a_report(in_indexed_directory, tmp_path):
    query, report = "images/bark/0.png", tmp_path / "report.html"
    for method in "edge", "gabor":
        run_rotex("query", query, "-m", method, "--report", report)
    assert "gabor" in report.read_text()
    report.write_text("<title>Shop</title>")
    os.symlink(report, tmp_path / "link.html")
    for command in ["query", query], ["locate", query], ["dupes"], ["evaluate"]:
        assert "is not a rotex report" in run_expecting_error(*command, "--report", report)
    assert "is not a rotex report" in run_expecting_error(
        "dupes", "--report", tmp_path / "link.html"
    )
    assert report.read_text() == "<title>Shop</title>"
    assert "cannot write" in run_expecting_error(
        "dupes", "--report", tmp_path / "missing/report.html"
    )
