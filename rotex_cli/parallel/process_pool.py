"""Local worker processes, connected by pipes.

Each is a fresh interpreter that never imports the caller's script, and exits when its pipe
closes, so that none outlives a killed parent. A worker that dies is replaced without disturbing
the others. loky and `ProcessPoolExecutor` provide neither of the last two.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from rotex_cli.errors import WorkerError
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.parallel.blas import SINGLE_THREAD_ENVIRONMENT
from rotex_cli.parallel.executors import Executor, Task, WorkerDiedError

READY_BYTE = b"!"  # a worker's first output


class ProcessExecutor(Executor):
    """Runs tasks in up to `worker_count` processes, each started on demand."""

    def __init__(self, worker_count: int) -> None:
        self.worker_count = worker_count
        self._threads = ThreadPoolExecutor(worker_count)  # each thread drives one process
        self._processes: dict[int, subprocess.Popen[bytes]] = {}  # by thread ID
        self._lock = threading.Lock()
        self._is_closed = False

    def submit[T: WorkItem, R](self, task: Task[T, R], batch: Sequence[T]) -> Future[list[R]]:
        return self._threads.submit(self._run_in_worker, task, batch)

    def _get_or_start_worker(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise WorkerDiedError("stopped")
            if process := self._processes.get(threading.get_ident()):
                return process
            import_path = {"PYTHONPATH": os.pathsep.join(sys.path)}
            process = self._processes[threading.get_ident()] = subprocess.Popen(
                [sys.executable, "-P", "-m", "rotex_cli.parallel.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | SINGLE_THREAD_ENVIRONMENT | import_path,
            )
        if process.stdout and process.stdout.read(1) != READY_BYTE and process.wait() > 0:
            raise WorkerError(
                f"a worker process exited with status {process.returncode} at start-up; "
                "reinstall rotex and try again"
            )
        return process

    def _run_in_worker[T, R](self, task: Task[T, R], batch: Sequence[T]) -> list[R]:
        process = self._get_or_start_worker()
        assert process.stdin and process.stdout
        try:
            # Pickled twice, so that the worker's receiving thread imports no modules.
            pickle.dump(pickle.dumps((task, batch)), process.stdin)
            process.stdin.flush()
            response = pickle.load(process.stdout)
        except OSError, EOFError, pickle.UnpicklingError:
            with self._lock:
                del self._processes[threading.get_ident()]
            status = _stop_worker(process)
            cause = f"signal {-status}" if status < 0 else f"status {status}"
            raise WorkerDiedError(cause) from None
        if isinstance(response, BaseException):
            raise response
        return response

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            processes = list(self._processes.values())
        for process in processes:
            process.kill()
        # `shutdown` does not join a thread whose start Ctrl-C interrupted, hence the copy above.
        self._threads.shutdown(cancel_futures=True)
        for process in processes:
            _stop_worker(process)


def _stop_worker(process: subprocess.Popen[bytes]) -> int:
    """Close the pipes, which ends the worker, and return its exit status."""
    with contextlib.suppress(OSError), process:
        pass
    return process.wait()
