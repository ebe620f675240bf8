"""Checksum-verified reads of the index file's datasets."""

import contextlib
import errno
import functools
import io
import os
import threading
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rotex_cli.errors import IndexNotFoundError, InvalidIndexError, RotexError, describe_error
from rotex_cli.storage import schema

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def make_not_an_index_error(path: str) -> InvalidIndexError:
    return InvalidIndexError(f"{path} is not a rotex index; name another file with --index")


def _make_read_error(path: str, error: OSError) -> InvalidIndexError:
    return InvalidIndexError(
        f"cannot read the index {path}: {describe_error(error)}; check --index"
    )


def _make_corruption_error(path: str, cause: str) -> InvalidIndexError:
    return InvalidIndexError(
        f"the index {path} is damaged ({cause}); "
        "restore it from a backup, or delete it and run `rotex index` on your images"
    )


@contextlib.contextmanager
def translate_hdf5_errors(path: str) -> Iterator[None]:
    """Raise `InvalidIndexError` for any failure: h5py raises many types on a corrupt file."""
    try:
        yield
    except RotexError, MemoryError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise _make_read_error(path, error) from None
        raise _make_corruption_error(path, describe_error(error)) from None


@contextlib.contextmanager
def _open_raw_file(path: str) -> Iterator[io.BufferedReader]:
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise make_not_an_index_error(path)
        with open(path, "rb") as file:
            if file.read(len(HDF5_SIGNATURE)) != HDF5_SIGNATURE:
                raise make_not_an_index_error(path)
            yield file
    except FileNotFoundError:
        raise IndexNotFoundError(
            f"there is no index at {path}; build one with `rotex index DIRECTORY`, or use --index"
        ) from None
    except OSError as error:
        raise _make_read_error(path, error) from None


class IndexFile:
    """The open file and its HDF5 handle, guarded by `lock`. Closed when garbage-collected.

    HDF5 gets a Python file object, so it takes no file lock, and shares no state with another
    handle that the calling program has on the same file.
    """

    def __init__(self, path: str) -> None:
        self.path, self.lock = path, threading.RLock()
        resources = contextlib.ExitStack()
        self.close = weakref.finalize(self, resources.close)
        self.raw = resources.enter_context(_open_raw_file(path))
        with translate_hdf5_errors(path):
            self.hdf5 = resources.enter_context(h5py.File(self.raw, "r"))


class StoredArray:
    """A contiguous dataset. With `chunk_sums`, every slice that is read is verified."""

    def __init__(
        self, file: IndexFile, name: str, chunk_sums: NDArray[np.uint64] | None = None
    ) -> None:
        self._file, self._name, self._chunk_sums = file, name, chunk_sums
        with file.lock, translate_hdf5_errors(file.path):
            dataset = file.hdf5[name]
            self.shape: tuple[int, ...] = dataset.shape
            self.dtype: np.dtype = dataset.dtype
            self._offset, self._checksum = dataset.id.get_offset(), dataset.attrs["crc32"]
        self._row_bytes = schema.get_row_bytes(self)
        self._rows_per_chunk = schema.get_rows_per_chunk(self)

    def _read_rows(self, start: int, stop: int) -> NDArray[Any]:
        rows = np.empty((max(0, stop - start), *self.shape[1:]), self.dtype)
        if rows.size:
            with self._file.lock, translate_hdf5_errors(self._file.path):
                self._file.raw.seek(self._offset + start * self._row_bytes)
                self._require_intact(self._file.raw.readinto(rows.data) == rows.nbytes)
        return rows

    def __getitem__(self, row_slice: slice) -> NDArray[Any]:
        start, stop, _ = row_slice.indices(self.shape[0])
        if self._chunk_sums is None or start >= stop:
            return self._read_rows(start, stop)
        chunks = slice(start // self._rows_per_chunk, -(-stop // self._rows_per_chunk))
        first_row = chunks.start * self._rows_per_chunk
        rows = self._read_rows(first_row, min(self.shape[0], chunks.stop * self._rows_per_chunk))
        actual_sums = schema.compute_chunk_sums(rows)
        self._require_intact(np.array_equal(actual_sums, self._chunk_sums[chunks]))
        return rows[start - first_row : stop - first_row]

    def _require_intact(self, is_intact: bool) -> None:
        if not is_intact:
            cause = f"/{self._name} does not match its checksum"
            raise _make_corruption_error(self._file.path, cause)

    def read_all(self) -> NDArray[Any]:
        """Return the whole dataset, verified against its CRC-32."""
        rows = self[:]
        self._require_intact(zlib.crc32(rows.data) == self._checksum)
        return rows

    def iter_blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the dataset in blocks of rows. The CRC-32 is verified after the last block."""
        rows_per_block, checksum = schema.BLOCK_BYTES // self._row_bytes + 1, 0
        for start in range(0, self.shape[0], rows_per_block):
            yield (block := self[start : start + rows_per_block])
            checksum = zlib.crc32(block.data, checksum)
        self._require_intact(checksum == self._checksum)

    def verify_checksum(self) -> None:
        for _ in self.iter_blocks():
            pass


class StoredModel(Mapping[str, NDArray[Any]]):
    """A model's arrays, each read on first access."""

    def __init__(self, file: IndexFile, group: str) -> None:
        with file.lock, translate_hdf5_errors(file.path):
            self._keys = list(file.hdf5[group])
        self._read_array = functools.cache(
            lambda key: StoredArray(file, f"{group}/{key}").read_all()
        )

    def __getitem__(self, key: str) -> NDArray[Any]:
        if key not in self._keys:
            raise KeyError(key)
        return self._read_array(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
