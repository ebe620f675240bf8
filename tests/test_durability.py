"""Interruptions, concurrent writers, dead workers and invalid index files."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
from crashing_method import CrashingEdge

from rotex_cli import Index
from rotex_cli.errors import InvalidIndexError
from rotex_cli.extraction.tasks import ExtractionTask, WorkItem, make_failure_result
from rotex_cli.indexing import updater
from rotex_cli.parallel.selection import create_executor
from rotex_cli.storage import writer
from rotex_cli.storage.lock import lock_index
from samples import make_tile, make_tiles, save_image
from shell import COMMAND, ROOT, read_records, run_expecting_error, run_rotex


def test_fault_injection_benchmark_passes():
    command = [
        sys.executable,
        "-m",
        "benchmarks.faults",
        "--kills",
        "6",
        "--fills",
        "2",
        "--images",
        "60",
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=ROOT)
    assert process.returncode == 0, process.stderr
    assert "file size limit" in process.stdout


@pytest.mark.parametrize(
    ("method", "reread_count"), [("texture", 0), ("vq", 7)]
)  # for its codebook
def test_ctrl_c_saves_a_checkpoint_and_rerun_resumes(method, reread_count):
    make_tiles("data", range(20))

    def raise_interrupt(activity, completed_count, total_count):
        if completed_count == 7:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Index().update("data", ["gabor", method], progress=raise_interrupt)
    assert Index().info(check=True)["images"] == 7
    assert Index().update().read == 13 + reread_count
    Index("fresh.h5").update("data", method)
    assert Index().query("data", method) == Index("fresh.h5").query("data", method)


def test_ctrl_c_after_rename_leaves_valid_index(without_workers, monkeypatch):
    def raise_interrupt(_):
        raise KeyboardInterrupt

    Index().update(make_tiles("data", [0]), "edge")
    monkeypatch.setattr(writer, "_sync_directory", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        Index().update(make_tiles("data", [1]))
    assert Index().info(check=True)["images"] == 2


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_command_and_workers_with_one_line(signal_number):
    save_image("data/0.png", np.tile(make_tile(0), (16, 16)))
    for link_number in range(1, 300):
        os.link("data/0.png", f"data/{link_number}.png")
    process = psutil.Popen(
        [COMMAND, "index", "data"], stderr=subprocess.PIPE, start_new_session=True
    )
    while not os.path.exists(".rotex.h5.lock") or not (workers := process.children()):
        assert process.poll() is None
    os.killpg(process.pid, signal_number)
    assert (
        process.communicate()[1].strip() == b"rotex: stopped"
        and process.returncode == 128 + signal_number
    )
    assert not any(worker.is_running() for worker in workers)


def test_queries_during_update_warn_about_pending_images(monkeypatch):
    make_tiles("data", range(8))
    Index().update("data", "texture")
    monkeypatch.setattr(updater, "MAX_UNSAVED_BYTES", 0)  # a checkpoint after every file
    outputs = []

    def run_queries(activity, completed_count, total_count):
        if completed_count == 4:
            outputs.extend(
                run_rotex("query", "data/0.png", "-n", "99", "-m", name)
                for name in ("texture", "gabor")
            )
            assert f"process {os.getpid()}" in run_expecting_error("index")

    Index().update(methods="gabor", progress=run_queries)
    assert [len(output.out.splitlines()) for output in outputs] == [8, 3]
    assert outputs[0].err == "" and "5 of 8 images have no gabor features yet" in outputs[1].err


def test_second_update_waits_for_lock():
    make_tiles("data", [0])
    with lock_index(os.path.abspath("rotex.h5"), 0):
        second_update = subprocess.Popen([COMMAND, "index", "data", "--wait", "60"])
        with pytest.raises(subprocess.TimeoutExpired):
            second_update.wait(1)
    assert second_update.wait() == 0


def test_only_the_file_that_kills_its_worker_is_skipped():
    paths = make_tiles("data", range(20))
    save_image(paths[5], make_tile(5)[: CrashingEdge.FATAL_HEIGHT])
    with create_executor(2) as workers:
        items = [WorkItem(key, path) for key, path in enumerate(paths)]
        results = list(
            workers.map_unordered(
                ExtractionTask([CrashingEdge()], 1024), items, 20, make_failure_result
            )
        )
    assert sorted(result.key for result in results if result.pages) == [
        *range(5),
        *range(6, 20),
    ]
    (failure,) = [result for result in results if result.failure]
    assert failure.key == 5 and "died (signal 9)" in failure.failure


def test_unwritable_index_fails_before_extraction():
    make_tiles("data", [0])
    Path("plain").touch()
    assert "cannot write the index" in run_expecting_error(
        "index", "data", "--index", "plain/rotex.h5"
    )


def corrupt_index(kind):
    if kind in ("text", "empty"):
        Path("rotex.h5").write_text("my notes" * (kind == "text"))
    elif kind == "hdf5":
        with h5py.File("rotex.h5", "w") as file:
            file["measurements"] = [1, 2, 3]
    elif kind == "newer":
        with h5py.File("rotex.h5", "r+") as file:
            file.attrs["format_version"] = 99
    else:
        os.truncate("rotex.h5", 3000)


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        *((kind, "not a rotex index") for kind in ("text", "empty", "hdf5")),
        ("newer", "newer version"),
        ("truncated", "damaged"),
    ],
)
def test_invalid_index_is_reported_and_unchanged(kind, cause):
    Index().update(make_tiles("data", [0]), "edge")
    corrupt_index(kind)
    before = Path("rotex.h5").read_bytes()
    for command in ["index", "data"], ["query", "data"], ["info"]:
        assert cause in run_expecting_error(*command)
    assert Path("rotex.h5").read_bytes() == before


def test_corrupt_byte_fails_check_and_is_not_copied():
    Index().update(make_tiles("data", [0, 1]), "texture")
    assert read_records("info", "--check")[0]["images"] == 2
    with h5py.File("rotex.h5", "r+") as file:
        file["methods/texture/rows"][1, 5] ^= 1
    assert "texture/rows does not match its checksum" in run_expecting_error("info", "--check")
    assert "damaged" in run_expecting_error("index", *make_tiles("data", [2]))


@pytest.mark.parametrize(
    "dataset", ["images/facts", "images/path_bytes", "methods/edge/sums", "methods/csar/model/mean"]
)
def test_update_does_not_copy_any_corrupt_dataset(without_workers, dataset):
    Index().update(make_tiles("data", [0, 1]), ["edge", "csar"])
    with h5py.File("rotex.h5") as file:
        offset = file[dataset].id.get_offset()
    data = bytearray(Path("rotex.h5").read_bytes())
    data[offset] ^= 1
    Path("rotex.h5").write_bytes(data)
    with pytest.raises(InvalidIndexError, match="damaged"):
        Index().update(make_tiles("data", [2]))
    assert Path("rotex.h5").read_bytes() == data
