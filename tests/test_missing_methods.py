"""A command adds the method that it needs, for the images that are already indexed."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import click
import pytest

from rotex_cli import Index
from rotex_cli.cli.missing_methods import run_adding_methods
from rotex_cli.database.paths import IndexPaths
from rotex_cli.errors import MissingMethodError
from rotex_cli.indexing import method_addition
from rotex_cli.indexing.method_addition import add_methods
from rotex_cli.storage.lock import lock_index
from samples import make_collection, make_tile, make_tiles, save_image
from shell import COMMAND, read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")
GABOR_QUERY = "query", "data/0.png", "-m", "gabor", "-n", "99"


@pytest.fixture
def index():
    make_tiles("data", range(6))
    Index().update("data", "edge")
    return Index()


@pytest.mark.parametrize(
    ("arguments", "method"),
    [
        (["query"], "texture"),
        (["classify"], "texture"),
        (["locate"], "tiles"),
        (["find"], "regions"),
        (["outliers"], "regions"),
        (["segment", "--out", "masks"], "regions"),
    ],
)
def test_command_adds_its_method_and_answers_each_streamed_path_once(arguments, method):
    make_collection("data", images_per_class=2)
    Index().update("data", "edge")
    arguments = [*arguments, "data/bark/0.png", "--from-file", "-"]
    first, second = (run_rotex(*arguments, stdin=b"data/maze/1.png\n") for _ in range(2))
    assert first.err == f"rotex: adding {method} to the index rotex.h5 (8 images)\n" + second.err
    assert first.out == second.out and "data/maze/1.png" in first.out


def test_image_on_standard_input_is_answered_after_adding_several_methods(index):
    image_bytes = Path("data/3.png").read_bytes()
    (match,) = read_records("query", "-", "-m", "gabor+vq", "-n", 1, stdin=image_bytes)
    assert match["path"] == "data/3.png"
    Index("fresh.h5").update("data", ["gabor", "vq"])
    assert index.query("data", "gabor+vq") == Index("fresh.h5").query("data", "gabor+vq")


def test_command_with_its_methods_takes_no_lock_and_writes_nothing(index):
    inode = os.stat("rotex.h5").st_ino
    with lock_index(index.path, 0):
        assert run_rotex("query", "data/0.png", "-m", "edge").err == ""
    assert os.stat("rotex.h5").st_ino == inode


def test_new_changed_and_deleted_files_are_left_to_the_next_update(index):
    edge_results = index.query(make_tile(0), "edge", n=99)
    make_tiles("data", [6])
    save_image("data/1.png", make_tile(7))
    os.remove("data/2.png")
    os.utime("data/3.png")
    output = run_rotex(*GABOR_QUERY, "--format", "paths")
    assert sorted(output.out.split()) == [f"data/{number}.png" for number in (0, 3, 4, 5)]
    assert "2 of 6 images have no gabor features" in output.err
    assert index.query(make_tile(0), "edge", n=99) == edge_results
    summary = index.update()
    assert (summary.added, summary.changed, summary.removed) == (1, 1, 1)
    assert len(index.query(make_tile(0), "gabor", n=99)) == 6


def test_method_is_not_added_while_every_file_is_missing(index):
    os.rename("data", "unmounted")
    assert "every indexed file is missing" in run_rotex("export", "-m", "gabor", status=2).err
    assert list(index.info()["methods"]) == ["edge"]


@pytest.mark.parametrize(("path", "mode"), [("rotex.h5", 0o444), (".", 0o555)])
def test_read_only_index_gives_the_index_command(index, path, mode):
    os.chmod(path, mode)
    assert "`rotex index -m gabor`" in run_expecting_error(*GABOR_QUERY)
    os.chmod(".", 0o755)


def test_index_over_the_size_limit_is_not_changed(index, monkeypatch):
    monkeypatch.setattr(method_addition, "MAX_IMAGE_COUNT", 5)
    assert not add_methods(IndexPaths(None), ["gabor"])
    assert list(index.info()["methods"]) == ["edge"]
    monkeypatch.setattr(method_addition, "MAX_IMAGE_COUNT", 6)
    assert add_methods(IndexPaths(None), ["gabor"])


def test_dino_is_never_added(index):
    message = run_expecting_error("query", "data/0.png", "-m", "texture+dino")
    assert "`rotex index -m texture,dino`" in message and list(index.info()["methods"]) == ["edge"]


def test_api_raises_with_the_missing_methods(index):
    with pytest.raises(MissingMethodError, match="`rotex index -m gabor,csar`") as caught:
        index.query("data/0.png", "gabor+edge+csar")
    assert caught.value.methods == ("gabor", "csar")


def test_against_index_is_not_changed(index):
    shutil.copy("rotex.h5", "other.h5")
    before = Path("other.h5").read_bytes()
    output = run_rotex("dupes", "--against", "other.h5", status=2)
    assert "`rotex index -m tiles --index other.h5`" in output.err
    assert Path("other.h5").read_bytes() == before


def test_two_commands_wait_for_the_lock_and_add_the_method_once(index):
    with lock_index(index.path, 0):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen([COMMAND, *GABOR_QUERY], **pipes) for _ in range(2)]
        for process in processes:
            assert f"waiting for process {os.getpid()}" in process.stderr.readline()
    (first_out, first_err), (second_out, second_err) = (p.communicate() for p in processes)
    assert first_out == second_out and len(first_out.splitlines()) == 6
    assert (first_err + second_err).count("adding gabor") == 1


KILLED_ADDITION_SCRIPT = """
import os, signal
from rotex_cli.database.paths import IndexPaths
from rotex_cli.indexing import updater
from rotex_cli.indexing.method_addition import add_methods
updater.MAX_UNSAVED_BYTES = 0
def kill_process(activity, completed_count, total_count):
    if completed_count == 4:
        os.kill(os.getpid(), signal.SIGKILL)
add_methods(IndexPaths(None), ["gabor"], 1, kill_process)
"""


@pytest.mark.parametrize("resumer", ["command", "update"])
def test_killed_addition_gives_no_partial_results_and_resumes(index, resumer):
    assert (
        subprocess.run([sys.executable, "-c", KILLED_ADDITION_SCRIPT]).returncode == -signal.SIGKILL
    )
    assert list(index.info(check=True)["methods"]) == ["edge"]
    with pytest.raises(MissingMethodError):
        index.query("data/0.png", "gabor")
    if resumer == "update":
        assert index.update().read == 3
    assert len(read_records(*GABOR_QUERY)) == 6


@pytest.mark.parametrize(("command_name", "consumed_count"), [("serve", 0), ("query", 1)])
def test_server_and_command_that_consumed_input_are_not_rerun(index, command_name, consumed_count):
    def run_command(images):
        for _ in range(consumed_count):
            next(images)
        raise MissingMethodError("no gabor", ["gabor"])

    with click.Context(click.Command(command_name)), pytest.raises(MissingMethodError):
        run_adding_methods(run_command, None, {"images": (path for path in ["data/0.png"])})
    assert list(index.info()["methods"]) == ["edge"]
