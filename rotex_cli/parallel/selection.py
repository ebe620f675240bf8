"""Choosing an executor: workers from the start, or once a job proves long enough."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator

from rotex_cli.extraction.tasks import EXTRACTION_BATCH_SIZE, WorkItem
from rotex_cli.parallel.executors import Executor, Task, count_available_cores, run_task

MIN_ELAPSED_SECONDS = 0.1  # before this, the measured rate is mostly warm-up
MIN_PARALLEL_JOB_SECONDS = 0.8  # a shorter job does not repay the workers' start-up


def create_executor(jobs: int | None = None, scheduler: str | None = None) -> Executor:
    """Return an executor on the Dask `scheduler`, or on `jobs` processes (default: all cores)."""
    if scheduler:
        from rotex_cli.parallel.cluster import DaskExecutor

        return DaskExecutor(scheduler)
    from rotex_cli.parallel.process_pool import ProcessExecutor

    return ProcessExecutor(jobs or count_available_cores())


class AdaptiveExecutor(Executor):
    """Starts in this process, and moves to `jobs` workers if the measured rate predicts a long job.

    A threshold on the item count cannot replace the measurement: an item takes from milliseconds
    (querying a tile) to many seconds (segmenting a scan).
    """

    def __init__(self, jobs: int | None) -> None:
        self.worker_count = jobs or count_available_cores()
        self._pool: Executor | None = None
        self._elapsed_seconds = 0.0

    def map_unordered[T: WorkItem, R](
        self,
        task: Task[T, R],
        items: Iterable[T],
        item_count: int,
        make_failure: Callable[[T, str], R],
    ) -> Iterator[R]:
        remaining_items, remaining_count = iter(items), item_count
        while not self._pool:
            batch_size = min(item_count - remaining_count + 1, EXTRACTION_BATCH_SIZE)
            if not (batch := list(itertools.islice(remaining_items, batch_size))):
                return
            start_time = time.perf_counter()
            results = run_task(task, batch)
            batch_seconds = time.perf_counter() - start_time
            remaining_count -= len(batch)
            self._elapsed_seconds += batch_seconds
            job_seconds = self._elapsed_seconds + batch_seconds / len(batch) * remaining_count
            if (
                self._elapsed_seconds >= MIN_ELAPSED_SECONDS
                and job_seconds >= MIN_PARALLEL_JOB_SECONDS
                and min(self.worker_count, remaining_count) > 1
            ):
                self._pool = create_executor(self.worker_count)
            yield from results
        yield from self._pool.map_unordered(task, remaining_items, remaining_count, make_failure)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
