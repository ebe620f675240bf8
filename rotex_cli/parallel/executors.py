"""The executor interface, and the loop that submits work items to it in bounded batches."""

import contextlib
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path
from typing import Any, Self

from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.parallel import allocator, blas

type Task[T, R] = Callable[[Sequence[T]], list[R]]  # must be picklable
type ProgressCallback = Callable[[str, int, int], None]  # activity, completed count, total count

MAX_BATCH_ITEMS = 120
MAX_BATCH_BYTES = 2**21
HEALTH_CHECK_INTERVAL_SECONDS = 0.5
CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


class WorkerDiedError(Exception):
    """The worker exited before it returned a batch's results."""


def run_task[T, R](task: Task[T, R], batch: Sequence[T]) -> list[R]:
    """Run `task` on `batch`. Every kind of worker calls this, so that all give the same results."""
    allocator.keep_freed_blocks()
    with blas.limit_to_one_thread():
        return task(batch)


class Executor:
    """Runs tasks in this process. Subclasses override `submit` to run them elsewhere."""

    worker_count = 1

    def submit[T: WorkItem, R](self, task: Task[T, R], batch: Sequence[T]) -> Future[list[R]]:
        future: Future[list[R]] = Future()
        future.set_result(run_task(task, batch))
        return future

    def check_health(self) -> None:
        """Raise if the pending results can no longer arrive. Called periodically while waiting."""

    def close(self) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()

    def map_unordered[T: WorkItem, R](
        self,
        task: Task[T, R],
        items: Iterable[T],
        item_count: int,
        make_failure: Callable[[T, str], R],
    ) -> Iterator[R]:
        """Yield the results of `task` for all `item_count` `items`, in completion order.

        When a worker dies, its items are retried one at a time. An item that kills a worker twice
        on its own yields `make_failure(item, reason)`.
        """
        batch_size = max(1, min(MAX_BATCH_ITEMS, item_count // (4 * self.worker_count)))
        batches = _iter_batches(items, batch_size)
        retries: deque[tuple[list[T], bool]] = deque()
        running: dict[Future[list[R]], tuple[list[T], bool]] = {}
        while True:
            while len(running) < 2 * self.worker_count:
                batch, is_last_attempt = (
                    retries.popleft() if retries else (next(batches, []), False)
                )
                if not batch:
                    break
                running[self.submit(task, batch)] = batch, is_last_attempt
            if not running:
                return
            completed = wait(running, HEALTH_CHECK_INTERVAL_SECONDS, FIRST_COMPLETED).done
            if not completed:
                self.check_health()
            for future in completed:
                batch, is_last_attempt = running.pop(future)
                try:
                    yield from future.result()
                except WorkerDiedError as error:
                    if is_last_attempt:
                        reason = f"the worker reading it died ({error}); check the file"
                        yield make_failure(batch[0], reason)
                    else:
                        retries.extend(([item], len(batch) == 1) for item in batch)


def _iter_batches[T: WorkItem](items: Iterable[T], max_items: int) -> Iterator[list[T]]:
    """Yield batches that end at `max_items` items or at MAX_BATCH_BYTES of total weight."""
    batch, batch_bytes = [], 0
    for item in items:
        batch.append(item)
        batch_bytes += item.weight
        if len(batch) >= max_items or batch_bytes >= MAX_BATCH_BYTES:
            yield batch
            batch, batch_bytes = [], 0
    if batch:
        yield batch


def _read_cpu_quota() -> float:
    """Return the lowest CPU quota, in cores, of this process's cgroups and their ancestors."""
    groups = {Path()}
    with contextlib.suppress(OSError):
        for line in CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            group = Path(line.split(":/")[-1])
            groups |= {group, *group.parents}
    quotas = [math.inf]
    for group in groups:
        v2_files = [CGROUP_ROOT / group / "cpu.max"]
        v1_files = [
            CGROUP_ROOT / "cpu" / group / f"cpu.cfs_{key}_us" for key in ("quota", "period")
        ]
        for files in v2_files, v1_files:
            with contextlib.suppress(OSError, ValueError):  # no such file, or a quota of "max"
                quota, period = map(int, " ".join(file.read_text() for file in files).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


def count_available_cores() -> int:
    """Return the number of cores that the CPU affinity and the cgroup quota allow."""
    return math.ceil(min(os.process_cpu_count() or 1, _read_cpu_quota()))
