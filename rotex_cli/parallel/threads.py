"""Running NumPy work on threads of this process."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rotex_cli.parallel import blas

MAX_THREADS = 8  # each holds a block of data in memory
BUFFERED_RESULTS_PER_THREAD = 3


@contextlib.contextmanager
def open_thread_map(thread_count: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield an ordered `map` with bounded read-ahead, on up to `thread_count` threads."""
    thread_count = min(thread_count, MAX_THREADS)
    if thread_count < 2:
        yield map
        return
    with blas.limit_to_one_thread(), ThreadPoolExecutor(thread_count) as pool:
        yield functools.partial(pool.map, buffersize=BUFFERED_RESULTS_PER_THREAD * thread_count)
