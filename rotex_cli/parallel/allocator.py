"""Reusing the heap memory of one image's arrays for the next image."""

import functools

import numpy as np

MMAP_THRESHOLD_BYTES = 30 * 2**20  # glibc's dynamic threshold stops at 32 MiB


@functools.cache
def keep_freed_blocks() -> None:
    """Raise glibc's dynamic mmap threshold, by freeing one large block that is never touched.

    Blocks above the threshold go back to the kernel when freed, and faulting them in again for
    every image takes a quarter of the extraction time.
    """
    np.empty(MMAP_THRESHOLD_BYTES, np.uint8)
