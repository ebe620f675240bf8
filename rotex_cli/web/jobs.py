"""Jobs: commands on the whole collection, run one at a time and cached for pagination."""

import secrets
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import anyio
from starlette.exceptions import HTTPException

from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.web.warning_capture import capture_warnings

type JobFunction = Callable[[ProgressCallback], Sequence[Any]]

MAX_FINISHED_JOBS, MAX_PENDING_JOBS = 4, 32
POLL_INTERVAL_SECONDS = 0.02


class Job:
    """A thread that calls `function` while it holds `lock`.

    `input_signature` identifies the state of the index and of the files that the job reads.
    """

    def __init__(
        self, function: JobFunction, input_signature: Hashable, lock: threading.Lock
    ) -> None:
        self.id, self.input_signature = secrets.token_hex(8), input_signature
        self.progress = {"activity": "waiting for another job", "done": 0, "total": 0}
        self.is_finished = self.is_canceled = False
        self.error: Exception | None = None
        self.results: Sequence[Any] = ()
        self.warnings: list[str] = []
        threading.Thread(target=self._run_locked, args=(function, lock), daemon=True).start()

    def _report_progress(self, activity: str, done_count: int, total_count: int) -> None:
        if self.is_canceled:
            raise HTTPException(409, "the job was stopped")
        self.progress = {"activity": activity, "done": int(done_count), "total": int(total_count)}

    def _run_locked(self, function: JobFunction, lock: threading.Lock) -> None:
        with lock, capture_warnings() as self.warnings:
            try:
                self._report_progress("starting", 0, 0)
                self.results = function(self._report_progress)
            except Exception as error:  # re-raised in each waiting request
                self.error = error
            self.is_finished = True

    async def wait_until_finished(self, timeout_seconds: float | None = None) -> bool:
        """Return whether the job finished within the timeout, or raise its error."""
        with anyio.move_on_after(timeout_seconds):
            while not self.is_finished:
                await anyio.sleep(POLL_INTERVAL_SECONDS)
        if self.error:
            raise self.error
        return self.is_finished


class JobCache:
    """The latest job for each key. Use it only from the event loop's thread."""

    def __init__(self) -> None:
        self._jobs: dict[Hashable, Job] = {}  # least recently used first
        self._lock = threading.Lock()

    def find_job(self, key: Hashable, job_id: str | None) -> Job | None:
        """Return the job for `key` if it has this ID, whether or not its inputs have changed."""
        job = self._jobs.get(key)
        return job if job and job.id == job_id else None

    def get_or_start(self, key: Hashable, input_signature: Hashable, function: JobFunction) -> Job:
        """Return the job for `key`. Start one if it is absent, failed, or has other inputs."""
        job = self._jobs.pop(key, None)
        if job is None or job.error or job.input_signature != input_signature:
            if sum(not other.is_finished for other in self._jobs.values()) >= MAX_PENDING_JOBS:
                raise HTTPException(429, f"{MAX_PENDING_JOBS} jobs are pending; retry later")
            job = Job(function, input_signature, self._lock)
        self._jobs[key] = job
        finished_keys = [key for key, other in self._jobs.items() if other.is_finished]
        for evicted_key in finished_keys[:-MAX_FINISHED_JOBS]:
            del self._jobs[evicted_key]
        return job

    def cancel_job(self, key: Hashable) -> None:
        if job := self._jobs.pop(key, None):
            job.is_canceled = True
