"""Limiting BLAS to one thread.

Idle BLAS threads spin and slow other workers down, and a threaded product sums in another order,
so that results would depend on the core count.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

# For a process that rotex starts: the libraries then create no thread pools at all.
SINGLE_THREAD_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}

_lock = threading.Lock()
_active_limits: list[Any] = []  # the limit is process-wide, so the last to exit restores it


@functools.cache
def _get_controller() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Limit BLAS to one thread within the block. Blocks on several threads may overlap."""
    if os.environ.get("OPENBLAS_NUM_THREADS") == "1":  # saves importing threadpoolctl
        yield
        return
    with _lock:
        _active_limits.append(_get_controller().limit(limits=1))
    try:
        yield
    finally:
        with _lock:
            _active_limits.pop().restore_original_limits()
