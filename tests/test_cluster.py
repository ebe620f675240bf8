"""A real dask scheduler and workers, all on 127.0.0.1."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import h5py
import pytest

import rotex_cli
from rotex_cli import Index, RotexError
from rotex_cli.features.registry import REGISTRY
from rotex_cli.parallel import cluster
from samples import make_collection, make_tile, make_tiles, save_image
from shell import SCRIPTS, run_expecting_error, run_rotex

distributed = pytest.importorskip("distributed")
LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class LocalCluster:
    def __init__(self):
        self.processes = []
        self._start_process("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        self.wait_until(
            lambda: (
                os.path.exists("scheduler.json")
                and Path("scheduler.json").read_text().endswith("}")
            )
        )
        self.address = json.loads(Path("scheduler.json").read_text())["address"]

    def _start_process(self, *arguments, **options):
        command = [SCRIPTS / "dask", *arguments, *LOOPBACK_OPTIONS]
        self.processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL, **options))

    def wait_until(self, condition):
        deadline = time.monotonic() + 90
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def add_workers(self, count, *arguments, **options):
        for _ in range(count):
            self._start_process(
                "worker", self.address, "--no-nanny", "--nthreads", "1", *arguments, **options
            )
        with distributed.Client(self.address) as client:
            self.wait_until(lambda: len(client.nthreads()) == count)


@pytest.fixture
def dask():
    local_cluster = LocalCluster()
    yield local_cluster
    for process in local_cluster.processes:
        process.kill()
        process.wait()


def read_checksums(path):
    with h5py.File(path) as file:
        names = []
        file.visit(names.append)
        return {name: file[name].attrs.get("crc32") for name in names}


def make_index_and_new_images():
    Index().update(make_tiles("data", range(3)), "edge")
    make_tiles("more", range(3, 9))
    return Path("rotex.h5").read_bytes()


def test_cluster_that_loses_a_worker_builds_the_same_index(dask):
    make_tiles("data", range(80))
    dask.add_workers(2)

    def kill_worker(activity, completed_count, total_count):
        if completed_count == 30:
            dask.processes[1].kill()

    summary = Index("cluster.h5").update("data", scheduler=dask.address, progress=kill_worker)
    assert summary.images == 80 and dask.processes[1].poll() is not None
    run_rotex("index", "data")
    assert read_checksums("cluster.h5") == read_checksums("rotex.h5")
    make_tiles("data", [80])
    assert "1 added" in run_rotex("index", "--scheduler", dask.address).err


def test_every_method_gives_the_same_index_on_a_cluster(dask, without_workers):
    for extra_module in "hmmlearn", "huggingface_hub":
        pytest.importorskip(extra_module)
    make_collection("data", images_per_class=2)
    save_image("data/bark/12-bit.png", make_tile(0).astype("u2") * 16)
    dask.add_workers(1)
    settings = {"dino.model": str(Path(__file__).parent / "fixtures/dino/plain")}
    summary = Index("cluster.h5").update("data", "all", settings=settings, scheduler=dask.address)
    assert summary.methods == list(REGISTRY) and not summary.skipped
    Index().update("data", "all", settings=settings)
    assert read_checksums("cluster.h5") == read_checksums("rotex.h5")


FREEZE_SCHEDULER_SCRIPT = """
import os, signal, sys
from rotex_cli import Index
from rotex_cli.errors import WorkerError
from rotex_cli.parallel import cluster
def freeze_scheduler(activity, completed_count, total_count):
    if completed_count == 1:
        cluster.REPLY_TIMEOUT_SECONDS = 1
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
try:
    Index().update("more", scheduler=sys.argv[1], progress=freeze_scheduler)
except WorkerError as error:
    print(error)
"""


def test_scheduler_that_stops_replying_is_an_error_and_the_process_exits(dask, monkeypatch):
    make_index_and_new_images()
    dask.add_workers(1)
    scheduler_pid = str(dask.processes[0].pid)
    command = [sys.executable, "-c", FREEZE_SCHEDULER_SCRIPT, dask.address, scheduler_pid]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "cannot reach the scheduler" in process.stdout and process.stderr == ""
    assert Index().info(check=True)["images"] > 3  # the completed work is saved
    monkeypatch.setattr(cluster, "REPLY_TIMEOUT_SECONDS", 1)  # now it is frozen from the start
    with pytest.raises(RotexError, match="cannot reach the scheduler"):
        Index().update("more", scheduler=dask.address)


def test_unreachable_scheduler_is_an_error(monkeypatch):
    before = make_index_and_new_images()
    monkeypatch.setattr(cluster, "REPLY_TIMEOUT_SECONDS", 1)
    with socket.socket() as unused_port:
        unused_port.bind(("127.0.0.1", 0))
        with pytest.raises(RotexError, match="cannot reach the scheduler"):
            Index().update("more", scheduler=f"tcp://127.0.0.1:{unused_port.getsockname()[1]}")
    assert Path("rotex.h5").read_bytes() == before


def test_worker_with_another_version_is_refused(dask):
    before = make_index_and_new_images()
    version_file = Path(
        shutil.copytree(Path(rotex_cli.__file__).parent, "older/rotex_cli"), "version.py"
    )
    version_file.write_text(version_file.read_text().replace(rotex_cli.__version__, "0.0.1"))
    dask.add_workers(1, env=os.environ | {"PYTHONPATH": os.path.abspath("older")})
    assert "has rotex 0.0.1" in run_expecting_error("index", "more", "--scheduler", dask.address)
    assert Path("rotex.h5").read_bytes() == before


MISSING_MOUNT_PRELOAD = """
import os, types
from rotex_cli.parallel import cluster
real_stat = os.stat
def stat(path, *arguments, **options):
    return real_stat("/no such mount" if "/more/" in str(path) else path, *arguments, **options)
cluster.os = types.SimpleNamespace(stat=stat)
"""


def test_worker_that_cannot_see_the_files_is_refused(dask):
    before = make_index_and_new_images()
    Path("missing_mount.py").write_text(MISSING_MOUNT_PRELOAD)
    dask.add_workers(1, "--preload", "missing_mount.py")
    assert "a worker cannot see" in run_expecting_error(
        "index", "more", "--scheduler", dask.address
    )
    assert Path("rotex.h5").read_bytes() == before
