"""Simulated Windows, network file systems and containers; and unusual standard streams."""

import errno
import fcntl
import os
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from rotex_cli import Index, RotexError
from rotex_cli.cli import inputs, main
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.indexing import updater
from rotex_cli.parallel import executors
from rotex_cli.parallel.process_pool import ProcessExecutor
from rotex_cli.storage import writer
from rotex_cli.storage.lock import lock_index
from samples import make_tile, make_tiles
from shell import COMMAND

pytestmark = pytest.mark.usefixtures("without_workers")


def make_failing_function(error_number):
    def raise_error(*_, **__):
        raise OSError(error_number, os.strerror(error_number))

    return raise_error


@pytest.fixture
def windows_renames(monkeypatch):
    """Neither file of a rename may be open."""
    replace = os.replace

    def replace_if_closed(*paths):
        if {file.path for file in psutil.Process().open_files()} & {*map(os.path.realpath, paths)}:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(*paths)

    monkeypatch.setattr(os, "replace", replace_if_closed)
    monkeypatch.setattr(writer, "REPLACE_TIMEOUT_SECONDS", 0.2)


def test_update_closes_index_before_replacing_it(windows_renames, monkeypatch):
    monkeypatch.setattr(updater, "MAX_UNSAVED_BYTES", 0)  # a checkpoint after every file
    with Index() as index:
        index.update(make_tiles("data", range(3)), ["gabor", "csar"])
        assert index.query(make_tile(0), "csar")
        assert index.update(make_tiles("data", range(3, 6))).images == 6


def test_index_open_in_another_program_is_reported(windows_renames):
    Index().update(make_tiles("data", [0]), "edge")
    with open("rotex.h5", "rb"), pytest.raises(RotexError, match="close any program"):
        Index().update(make_tiles("data", [1]))
    assert Index().info(check=True)["images"] == 1 and Index().update("data").images == 2


def is_stdin_a_pipe(items):
    return [stat.S_ISFIFO(os.fstat(0).st_mode)]


def test_worker_does_not_read_standard_input():
    with ProcessExecutor(1) as pool:
        assert pool.submit(is_stdin_a_pipe, [WorkItem(0, "")]).result() == [False]


def test_windows_globs_expand_for_images_and_not_for_options(monkeypatch):
    paths = make_tiles(".", [0, 1])
    make_tiles("data", [2])
    os.rename(paths[1], "data/1.tif")

    class WindowsOsModule:
        name = "nt"

        def __getattr__(self, name):
            return getattr(os, name)

    monkeypatch.setattr("click.core.os", WindowsOsModule())
    monkeypatch.setattr(inputs, "sys", type("sys", (), {"platform": "win32"}))
    monkeypatch.setattr("rotex_cli.cli.options.configure_logging", lambda: None)
    monkeypatch.setattr(sys, "argv", ["rotex", "index", "da*", "-m", "edge", "--exclude", "*.png"])
    assert main._run_command() == 0
    assert (Index().info()["exclude"], list(Index().paths())) == (["*.png"], ["data/1.tif"])


def test_file_system_without_inodes_scans_each_directory_once(monkeypatch):
    paths = make_tiles("data/a", [0]) + make_tiles("data/b", [1]) + make_tiles("data/b/c", [2])
    os.symlink("..", "data/a/loop")
    real_stat = os.stat

    def stat_without_inode(*arguments, **options):
        fields, extra_fields = real_stat(*arguments, **options).__reduce__()[1]
        return os.stat_result((fields[0], 0, *fields[2:]), extra_fields)

    monkeypatch.setattr(os, "stat", stat_without_inode)
    Index().update("data", "gabor")
    assert list(Index().paths()) == paths
    assert len(Index().query(paths[0], "gabor", exclude_self=True)) == 2


@pytest.mark.parametrize("error_number", [errno.EPERM, errno.EOPNOTSUPP])
def test_file_system_without_chmod_and_chown(monkeypatch, error_number):
    for name in "chmod", "fchmod", "chown":
        monkeypatch.setattr(os, name, make_failing_function(error_number))
    for count in 1, 2:
        assert Index().update(make_tiles("data", [count]), "edge").images == count


KILLED_WRITER_SCRIPT = """
import errno, fcntl, os
from rotex_cli.storage.lock import lock_index
def raise_error(*_):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = raise_error
with lock_index(os.path.abspath("rotex.h5"), 0):
    os._exit(0)
"""


@pytest.mark.parametrize(
    "error_number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM]
)
def test_file_system_without_locks_has_one_writer(monkeypatch, error_number):
    monkeypatch.setattr(fcntl, "flock", make_failing_function(error_number))
    paths = make_tiles("data", [0])
    with lock_index(os.path.abspath("rotex.h5"), 0), pytest.raises(RotexError, match="is locked"):
        Index().update(paths, "edge")
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT], check=True)
    assert Index().update(paths, "edge").images == 1


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "150000 100000"}, 2),
        ({"cpu.max": "5000 100000"}, 1),
        ({"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "max 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cgroup_quota_limits_job_count(monkeypatch, tmp_path, files, expected):
    for name, text in (files | {"own": "0::/pod/job"}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    monkeypatch.setattr(executors, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(executors, "CGROUP_MEMBERSHIP_FILE", tmp_path / "own")
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert executors.count_available_cores() == expected


@pytest.mark.parametrize(
    ("line", "status", "row_count"),
    [
        ("query images/bark/0.png <&-", 0, 5),
        ("query images/bark/0.png 2>&-", 0, 5),
        ("query missing.png 2>&-", 2, 0),
        ("query images/bark/0.png >&-", 2, 0),
        ("query images/bark/0.png >/dev/full", 2, 0),
        ("query - <&-", 2, 0),
        ("query --from-file - <&-", 1, 0),
        ("index images/bark -m edge --index $OTHER <&- >&- 2>&-", 0, 0),
    ],
)
def test_closed_or_full_stream_gives_no_traceback(
    in_indexed_directory, tmp_path, line, status, row_count
):
    environment = os.environ | {"OTHER": str(tmp_path / "other.h5")}
    process = subprocess.run(
        f"'{COMMAND}' {line}", shell=True, capture_output=True, env=environment
    )
    assert (process.returncode, len(process.stdout.splitlines())) == (status, row_count)
    assert len(process.stderr.splitlines()) <= 1 and b"unexpected" not in process.stderr


def test_unexpected_exception_is_one_line_with_status_2(monkeypatch, capsys):
    monkeypatch.setattr(Index, "info", lambda *_, **__: {}["oops"])
    monkeypatch.setattr("rotex_cli.cli.options.configure_logging", lambda: None)
    monkeypatch.setattr(sys, "argv", ["rotex", "info"])
    assert main._run_command() == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "unexpected KeyError" in line
