import os

import pytest
import threadpoolctl
from hypothesis import HealthCheck, settings

from rotex_cli.indexing import updater
from rotex_cli.parallel import selection
from rotex_cli.parallel.executors import Executor
from samples import make_collection
from shell import run_rotex

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=12,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
# The tests must not inherit the caller's configuration of rotex, the model hub or Dask.
for variable in list(os.environ):
    if variable.startswith(("HF_", "HUGGINGFACE_", "DASK_", "ROTEX_INDEX", "ROTEX_DEBUG")):
        del os.environ[variable]
# With no cached weights, `-m all` is the same on every machine. test_dino.py brings its own.
os.environ["HF_HUB_CACHE"] = os.devnull
threadpoolctl.threadpool_limits(1)  # the tests run in parallel already


@pytest.fixture(autouse=True)
def _enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def eager_workers(monkeypatch):
    """Worker processes take over after a job's first item, however short the job is."""
    monkeypatch.setattr(selection, "MIN_ELAPSED_SECONDS", 0)
    monkeypatch.setattr(selection, "MIN_PARALLEL_JOB_SECONDS", 0)


@pytest.fixture
def without_workers(monkeypatch):
    """Updates read in this process: where that is not the subject, workers only slow a test."""
    monkeypatch.setattr(updater, "create_executor", lambda *_: Executor())


@pytest.fixture(scope="session")
def indexed_directory(tmp_path_factory):
    """A read-only directory with `images` (4 classes of 6) and their index by every method."""
    directory = tmp_path_factory.mktemp("indexed_directory")
    make_collection(directory / "images")
    run_rotex("index", "images", "-m", "all", cwd=directory)
    return directory


@pytest.fixture
def in_indexed_directory(indexed_directory, monkeypatch):
    monkeypatch.chdir(indexed_directory)
    return indexed_directory
