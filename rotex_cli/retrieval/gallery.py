"""One method's descriptors for a collection, on disk or in memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_offsets
from rotex_cli.features.base import Descriptors, Method, Model
from rotex_cli.storage.schema import FeatureSet, SliceableArray, get_row_bytes

MAX_GAP_BYTES = 2**16  # rows that are closer than this share one read
MAX_READ_BYTES = 2**22
MAX_IN_MEMORY_BYTES = 2**27  # per method
BLOCK_ROWS = 4096


def _read_sorted_rows(array: SliceableArray, rows: NDArray[Any]) -> Descriptors:
    """Return `array[rows]` for ascending `rows`, coalescing nearby rows into one read."""
    if not len(rows):
        return array[:0]
    if isinstance(array, np.ndarray):
        return array[rows]
    byte_offsets = rows * get_row_bytes(array)
    is_boundary = np.diff(byte_offsets) > MAX_GAP_BYTES
    is_boundary |= np.diff(byte_offsets // MAX_READ_BYTES) > 0
    runs = np.split(rows, np.flatnonzero(is_boundary) + 1)
    return np.concatenate([array[run[0] : run[-1] + 1][run - run[0]] for run in runs])


def _concatenate_ranges(starts: NDArray[Any], counts: NDArray[Any]) -> NDArray[Any]:
    """Return the concatenation of `arange(start, start + count)` for each pair."""
    return np.repeat(starts - compute_offsets(counts), counts) + np.arange(counts.sum())


def split_into_batches(values: NDArray[Any], batch_size: int) -> list[NDArray[Any]]:
    """Split `values` along the first axis into views of at most `batch_size` entries."""
    return [values[start : start + batch_size] for start in range(0, len(values), batch_size)]


class _RowSubset:
    """A lazy `SliceableArray` of the ascending `rows` of `array`."""

    def __init__(self, array: SliceableArray, rows: NDArray[Any]) -> None:
        self._array, self._rows = array, rows
        self.shape, self.dtype = (len(rows), *array.shape[1:]), array.dtype

    def __getitem__(self, key: slice) -> Descriptors:
        return _read_sorted_rows(self._array, self._rows[key])


class Gallery:
    """Image `i` owns rows `offsets[i]:offsets[i + 1]` of `descriptors`, which may be none."""

    def __init__(self, method: Method, features: FeatureSet) -> None:
        self.method, self.model, self.descriptors = method, features.model, features.descriptors
        self.counts = features.counts.clip(0)
        self.offsets = np.zeros(len(self.counts) + 1, np.int64)
        np.cumsum(self.counts, out=self.offsets[1:])

    @classmethod
    def from_descriptors(
        cls, method: Method, per_image: Sequence[Descriptors | None], model: Model
    ) -> Gallery:
        """Create an in-memory gallery from each image's descriptors, or None if it has none."""
        counts = np.array([0 if rows is None else len(rows) for rows in per_image], np.int32)
        arrays = [rows for rows in per_image if rows is not None] or [np.zeros(0)]
        return cls(method, FeatureSet(counts, np.concatenate(arrays), model))

    def __len__(self) -> int:
        return len(self.counts)

    def apply_mask(self, mask: NDArray[np.bool_]) -> Gallery:
        """Return a view with the same image IDs, in which images outside `mask` have no rows."""
        if mask.all():
            return self
        counts = self.counts * mask
        descriptors = _RowSubset(self.descriptors, _concatenate_ranges(self.offsets[:-1], counts))
        return Gallery(self.method, FeatureSet(counts, descriptors, self.model))

    def load_subset(self, image_ids: NDArray[Any]) -> Gallery:
        """Return an in-memory gallery of `image_ids`, in any order, renumbered from 0."""
        counts = self.counts[image_ids]
        if (np.diff(image_ids) > 0).all():
            descriptors = self.read_descriptors(image_ids)
        else:
            descriptors = self.read_rows(_concatenate_ranges(self.offsets[image_ids], counts))
        return Gallery(self.method, FeatureSet(counts, descriptors, self.model))

    def load_into_memory(self) -> Gallery:
        """Return an in-memory copy, or this gallery if it exceeds `MAX_IN_MEMORY_BYTES`."""
        stored = self.descriptors
        byte_count = stored.shape[0] * get_row_bytes(stored)
        if isinstance(stored, np.ndarray) or byte_count > MAX_IN_MEMORY_BYTES:
            return self
        descriptors = stored[:]
        descriptors.flags.writeable = False
        return Gallery(self.method, FeatureSet(self.counts, descriptors, self.model))

    def with_model(self, model: Model) -> Gallery:
        return Gallery(self.method, FeatureSet(self.counts, self.descriptors, model))

    def get_descriptors(self, image_id: int) -> Descriptors:
        return self.descriptors[self.offsets[image_id] : self.offsets[image_id + 1]]

    def read_descriptors(self, image_ids: slice | NDArray[Any]) -> Descriptors:
        """Return the concatenated descriptors of a block, or of ascending `image_ids`."""
        if isinstance(image_ids, slice):
            return self.descriptors[self.offsets[image_ids.start] : self.offsets[image_ids.stop]]
        rows = _concatenate_ranges(self.offsets[image_ids], self.counts[image_ids])
        return _read_sorted_rows(self.descriptors, rows)

    def find_image_ids(self, rows: NDArray[Any]) -> NDArray[np.intp]:
        """Return the ID of the image that owns each row index."""
        return np.searchsorted(self.offsets, rows, "right") - 1

    def read_rows(self, rows: NDArray[Any]) -> Descriptors:
        """Return the descriptors at row indices in any order."""
        unique_rows, inverse = np.unique(rows, return_inverse=True)
        return _read_sorted_rows(self.descriptors, unique_rows)[inverse]

    def split_into_blocks(self, max_rows: int = BLOCK_ROWS) -> list[slice]:
        """Partition the image IDs into slices of approximately `max_rows` rows."""
        cuts = np.searchsorted(self.offsets, np.arange(max_rows, self.offsets[-1], max_rows))
        boundaries = sorted({0, *cuts.tolist(), len(self)})
        return [slice(start, stop) for start, stop in itertools.pairwise(boundaries)]

    def pool_descriptors(self, image_ids: NDArray[Any]) -> NDArray[np.float32]:
        """Return (images, D) vectors for ascending `image_ids`, all of which have descriptors."""
        return np.concatenate(
            [
                self.method.pool_descriptors(self.read_descriptors(batch), self.counts[batch])
                for batch in split_into_batches(image_ids, BLOCK_ROWS) or [image_ids]
            ]
        )

    def compute_block_distances(
        self,
        distance_function: Callable[..., NDArray[Any]],
        block: slice,
        query_count: int,
        *pair_values: NDArray[Any],
    ) -> NDArray[Any]:
        """Return (queries, images) distances to `block`; infinite for an image with no rows.

        `pair_values` are further (queries, images) arguments of `distance_function`.
        """
        counts, descriptors = self.counts[block], self.read_descriptors(block)
        if counts.all():
            return distance_function(descriptors, counts, *pair_values)
        distances = np.full((query_count, len(counts)), np.inf, np.float32)
        if len(descriptors):
            has_rows = counts > 0
            arguments = (values[:, has_rows] for values in pair_values)
            distances[:, has_rows] = distance_function(descriptors, counts[has_rows], *arguments)
        return distances


def find_common_images(galleries: Sequence[Gallery]) -> NDArray[np.intp]:
    """Return the ascending IDs of the images that have descriptors in all `galleries`."""
    return np.flatnonzero(np.logical_and.reduce([gallery.counts > 0 for gallery in galleries]))
