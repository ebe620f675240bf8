"""Executors and thread pools. tests/test_durability.py covers workers that die."""

import os
import time

import pytest
import threadpoolctl

from rotex_cli import Index
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.parallel import blas, threads
from rotex_cli.parallel.process_pool import ProcessExecutor
from rotex_cli.parallel.selection import AdaptiveExecutor


def get_worker_pids(items):
    return [(item.key, os.getpid()) for item in items]


def run_and_check_in_process(item_count, jobs):
    with AdaptiveExecutor(jobs) as executor:
        results = list(
            executor.map_unordered(
                get_worker_pids, (WorkItem(n, "") for n in range(item_count)), item_count, None
            )
        )
    assert sorted(key for key, _ in results) == list(range(item_count))
    return [pid == os.getpid() for _, pid in sorted(results)]


def test_short_job_starts_no_workers():
    assert all(run_and_check_in_process(50, 2))


@pytest.mark.parametrize(("jobs", "in_process_count"), [(1, 50), (2, 1)])
def test_long_job_moves_to_workers_and_runs_each_item_once(eager_workers, jobs, in_process_count):
    assert run_and_check_in_process(50, jobs) == [True] * in_process_count + [False] * (
        50 - in_process_count
    )


def test_workers_give_the_same_scores(in_indexed_directory, eager_workers):
    serial, parallel = (Index().evaluate(["texture", "vq"], noise=30, jobs=jobs) for jobs in (1, 2))
    assert serial.scores == parallel.scores


def test_thread_map_is_ordered_with_bounded_read_ahead():
    started = []
    with threads.open_thread_map(2) as thread_map:
        for position, result in enumerate(thread_map(lambda n: started.append(n) or n, range(100))):
            assert (
                result == position
                and max(started) <= position + 2 * threads.BUFFERED_RESULTS_PER_THREAD
            )
    assert len(started) == 100


def test_blas_threads_are_restored_after_overlapping_limits(monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    controller = blas._get_controller()
    if not controller.info():
        pytest.skip("this BLAS has no thread setting")

    def get_thread_counts(_=None):
        return [library["num_threads"] for library in controller.info()]

    with threadpoolctl.threadpool_limits(2):
        before = get_thread_counts()
        assert set(
            AdaptiveExecutor(1).map_unordered(get_thread_counts, [WorkItem(0, "")], 1, None)
        ) == {1}
        first, second = blas.limit_to_one_thread(), blas.limit_to_one_thread()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert set(get_thread_counts()) == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == before and 2 in before


def mark_started_and_sleep(items):
    open(f"{items[0].key}.started", "w").close()
    time.sleep(60)


def test_close_kills_workers_whose_threads_were_not_joined(monkeypatch):
    pool = ProcessExecutor(3)
    monkeypatch.setattr(pool._threads, "shutdown", lambda **_: None)
    futures = [pool.submit(mark_started_and_sleep, [WorkItem(n, "")]) for n in range(3)]
    while len(os.listdir()) < 3:
        assert not any(future.done() for future in futures)
        time.sleep(0.01)
    processes = list(pool._processes.values())
    pool.close()
    assert [pid.returncode for pid in processes] == [-9] * 3
