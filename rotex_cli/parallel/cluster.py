"""Running tasks on the workers of a dask.distributed scheduler."""

import contextlib
import functools
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from rotex_cli.errors import MissingDependencyError, RotexError, WorkerError, describe_error
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.parallel.executors import (
    HEALTH_CHECK_INTERVAL_SECONDS,
    Executor,
    Task,
    WorkerDiedError,
    run_task,
)
from rotex_cli.version import VERSION

# With start-up, the health check's interval and closing, a silent scheduler fails within 10 s.
REPLY_TIMEOUT_SECONDS = 7
CLOSE_TIMEOUT_SECONDS = 0.5
NO_WORKER_TIMEOUT_SECONDS = 30
WORKER_POLL_SECONDS = 0.2
# An expression, because a worker without rotex could not unpickle one of its functions.
VERSION_EXPRESSION = (
    "__import__('importlib.util').util.find_spec('rotex_cli') "
    "and __import__('rotex_cli').__version__"
)


class FileNotVisibleError(WorkerError):
    """A worker finds no file at a path, or one of another size."""


def _check_version(worker_name: str, actual: str | None, expected: str) -> None:
    if actual != expected:
        installed = f"rotex {actual}" if actual else "no rotex"
        raise WorkerError(
            f"{worker_name} has {installed}, not {expected}; "
            "install the same version on every worker"
        )


def _get_file_size(item: WorkItem) -> int | None:
    try:
        return os.stat(str(item.source)).st_size
    except OSError:
        return None


def _run_on_worker[T: WorkItem, R](
    client_version: str, task: Task[T, R], batch: Sequence[T], file_sizes: list[int | None]
) -> list[R]:
    _check_version("a worker", VERSION, client_version)  # it may have joined after the first check
    for item, file_size in zip(batch, file_sizes, strict=True):
        if _get_file_size(item) != file_size:
            raise FileNotVisibleError(
                f"a worker cannot see {item.source!s}; mount the images at the same path on every "
                "worker, or leave out --scheduler"
            )
    return run_task(task, batch)


def _call_in_background[R](function: Callable[[], R]) -> Future[R]:
    """Call `function` on a daemon thread, which cannot block the interpreter's exit.

    Dask's calls have no timeout for a peer that keeps its connection open and never replies.
    """
    future: Future[R] = Future()

    def complete_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=complete_future, daemon=True).start()
    return future


class DaskExecutor(Executor):
    """Runs tasks on the workers of the scheduler at `address`."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError:
            raise MissingDependencyError(
                "--scheduler needs dask; run: pip install 'dask[distributed]' "
                "(or 'rotex-cli[cluster]')"
            ) from None
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
        self._address, self._killed_worker_error = address, distributed.KilledWorker
        with warnings.catch_warnings(action="ignore"):
            self._client = self._call_scheduler(
                lambda: distributed.Client(
                    address, timeout=REPLY_TIMEOUT_SECONDS, set_as_default=False
                )
            )
        try:
            self._workers_seen_time = time.monotonic()
            while not self._count_worker_threads():
                time.sleep(WORKER_POLL_SECONDS)
            versions = self._wait_for_result(lambda: self._client.run(eval, VERSION_EXPRESSION, {}))
            for worker, version in versions.items():
                _check_version(f"the worker {worker}", version, VERSION)
        except BaseException:
            self.close()
            raise

    def _make_connection_error(self, cause: str) -> WorkerError:
        return WorkerError(
            f"cannot reach the scheduler {self._address} ({cause}); "
            "check the address, and that `dask scheduler` is running"
        )

    def _call_scheduler[R](self, function: Callable[[], R]) -> R:
        future = _call_in_background(function)
        try:
            return future.result(REPLY_TIMEOUT_SECONDS)
        except Exception as error:
            cause = f"no reply in {REPLY_TIMEOUT_SECONDS} seconds"
            raise self._make_connection_error(
                describe_error(error) if future.done() else cause
            ) from None

    def _wait_for_result[R](self, function: Callable[[], R]) -> R:
        """Call `function`, which waits for busy workers, for as long as the scheduler replies."""
        future = _call_in_background(function)
        while not wait([future], HEALTH_CHECK_INTERVAL_SECONDS).done:
            self.check_health()
        return self._call_scheduler(future.result)

    def _count_worker_threads(self) -> int:
        thread_count = sum(self._call_scheduler(self._client.nthreads).values())
        if thread_count:
            self.worker_count, self._workers_seen_time = thread_count, time.monotonic()
        elif time.monotonic() - self._workers_seen_time > NO_WORKER_TIMEOUT_SECONDS:
            raise WorkerError(f"{self._address} has no workers; run `dask worker {self._address}`")
        return thread_count

    def check_health(self) -> None:
        self._count_worker_threads()

    def submit[T: WorkItem, R](self, task: Task[T, R], batch: Sequence[T]) -> Future[list[R]]:
        file_sizes = [*map(_get_file_size, batch)]
        call = functools.partial(_run_on_worker, VERSION, task, batch, file_sizes)
        remote: Any = self._call_scheduler(lambda: self._client.submit(call, pure=False))

        def fetch_results() -> list[R]:
            try:
                return remote.result()
            except self._killed_worker_error:
                raise WorkerDiedError("on the cluster") from None
            except FileNotVisibleError:
                if file_sizes != [*map(_get_file_size, batch)]:  # it changed here too, so retry
                    raise WorkerDiedError("the file is changing") from None
                raise
            except BaseException as error:
                if isinstance(error, RotexError) or remote.status == "error":
                    raise
                raise self._make_connection_error(describe_error(error)) from None

        return _call_in_background(fetch_results)

    def close(self) -> None:
        with contextlib.suppress(Exception):
            _call_in_background(self._client.close).result(CLOSE_TIMEOUT_SECONDS)
