"""Merging a method's stored and newly extracted descriptors, without loading the stored ones."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_offsets
from rotex_cli.features.base import Descriptors
from rotex_cli.storage.schema import PENDING, FeatureSet, SliceableArray


class _Run(NamedTuple):
    """Consecutive rows of an array."""

    array: SliceableArray
    start: int
    length: int


class _ConcatenatedRuns:
    """A lazy concatenation of runs, as a `SliceableArray`."""

    def __init__(self, runs: list[_Run]) -> None:
        self._runs = runs
        lengths = [run.length for run in runs]
        self._offsets = compute_offsets(lengths)
        self._empty = runs[0].array[:0] if runs else np.zeros(0, np.uint8)
        self.shape, self.dtype = (sum(lengths), *self._empty.shape[1:]), self._empty.dtype

    def __getitem__(self, row_slice: slice) -> Descriptors:
        start, stop, _ = row_slice.indices(self.shape[0])
        first, last = np.searchsorted(self._offsets, [start + 1, stop])
        parts = []
        for index in range(max(0, first - 1), last):
            run, offset = self._runs[index], int(self._offsets[index])
            run_stop = run.start + min(run.length, stop - offset)
            parts.append(run.array[run.start + max(0, start - offset) : run_stop])
        return parts[0] if len(parts) == 1 else np.concatenate([self._empty, *parts])


def merge_features(
    stored: FeatureSet,
    previous_ids: NDArray[np.intp],
    extracted: Mapping[int, Descriptors | None],
) -> FeatureSet:
    """Return the features of the merged image table.

    `previous_ids` (images,) gives each image's ID in `stored`, or -1. `extracted` maps new image
    IDs to descriptors that replace the stored ones; None means that the image has none. An image
    in neither is PENDING.
    """
    counts = np.append(stored.counts, [PENDING])[previous_ids]
    starts = np.append(compute_offsets(stored.counts.clip(0)), [0])[previous_ids]
    for image_id, descriptors in extracted.items():
        counts[image_id], starts[image_id] = 0 if descriptors is None else len(descriptors), -1
    image_ids = np.flatnonzero(counts > 0)
    starts, lengths = starts[image_ids], counts[image_ids]
    # A run starts at and after each extracted image, and wherever stored rows are not adjacent.
    is_run_start = starts < 0
    is_run_start[1:] |= is_run_start[:-1] | (starts[1:] != starts[:-1] + lengths[:-1])
    is_run_start[:1] = True
    run_starts = np.flatnonzero(is_run_start)
    runs = []
    for index, length in zip(
        run_starts, np.add.reduceat(lengths, run_starts).tolist(), strict=True
    ):
        if (descriptors := extracted.get(image_ids[index])) is None:
            runs.append(_Run(stored.descriptors, int(starts[index]), length))
        else:
            runs.append(_Run(descriptors, 0, length))
    return FeatureSet(counts, _ConcatenatedRuns(runs), stored.model)
