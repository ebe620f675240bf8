"""Atomic index replacement: a temporary file is written, synced, and renamed over the index."""

import contextlib
import dataclasses
import errno
import io
import itertools
import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import h5py
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from rotex_cli.errors import OutputError, describe_error
from rotex_cli.storage.schema import (
    BLOCK_BYTES,
    CHUNK_BYTES,
    FORMAT,
    FORMAT_VERSION,
    FeatureSet,
    ImageTable,
    Manifest,
    Model,
    SkippedFiles,
    SliceableArray,
    compute_chunk_sums,
    get_model_group,
    get_rows_per_chunk,
)

REPLACE_TIMEOUT_SECONDS = 10
REPLACE_RETRY_SECONDS = 0.1


def get_sidecar_path(index_path: str, suffix: str) -> str:
    """Return the path of the hidden file `.NAME.suffix` beside the index."""
    directory, name = os.path.split(index_path)
    return os.path.join(directory, f".{name}.{suffix}")


def claim_temporary_path(index_path: str) -> str:
    """Return an unused temporary path, deleting any stale file at it. Requires the write lock.

    In a sticky directory another account's file cannot be deleted, so its name is skipped.
    """
    for attempt in itertools.count():
        path = get_sidecar_path(index_path, f"draft{attempt or ''}")
        with contextlib.suppress(PermissionError, FileNotFoundError):
            os.unlink(path)
        if not os.path.lexists(path):
            break
    return path


def make_write_error(path: str, error: OSError) -> OutputError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        remedy = "free some space, or use --index to put it on another drive"
    else:
        remedy = "get write access to it and its directory, or use --index to put it elsewhere"
    return OutputError(f"cannot write the index {path}: {describe_error(error)}; {remedy}")


class DeferredErrorFile(io.FileIO):
    """A file that defers errors until `raise_deferred_error`, because HDF5 can crash on them."""

    _error: BaseException | None = None

    def write(self, data: Any) -> int:
        remaining = memoryview(data).cast("B")
        try:
            while remaining and not self._error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._error = error
        return memoryview(data).nbytes

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = error
            return 0

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error

    @contextlib.contextmanager
    def defer_signals(self) -> Iterator[None]:
        """Also defer the exceptions that the SIGINT and SIGTERM handlers raise."""

        def handle_signal(signal_number: int, frame: Any) -> None:
            try:
                handlers[signal_number](signal_number, frame)
            except BaseException as error:
                self._error = error

        is_main_thread = threading.current_thread() is threading.main_thread()
        handlers: dict[int, Any] = {
            signal_number: handler
            for signal_number in (signal.SIGINT, signal.SIGTERM)
            if is_main_thread and callable(handler := signal.getsignal(signal_number))
        }
        try:
            for signal_number in handlers:
                signal.signal(signal_number, handle_signal)
            yield
        finally:
            for signal_number, handler in handlers.items():
                signal.signal(signal_number, handler)


def _write_dataset(
    hdf5: h5py.File, name: str, array: SliceableArray, file: DeferredErrorFile
) -> NDArray[np.uint64]:
    """Write `array` in blocks as a contiguous dataset with a CRC-32. Return its chunk sums."""
    dataset = hdf5.create_dataset(name, array.shape, array.dtype)
    rows_per_block = get_rows_per_chunk(array) * (BLOCK_BYTES // CHUNK_BYTES)
    checksum, chunk_sums = 0, [np.zeros(0, "<u8")]
    for start in range(0, array.shape[0], rows_per_block):
        block = np.ascontiguousarray(array[start : start + rows_per_block])
        dataset[start : start + rows_per_block] = block
        # libdeflate's CRC-32 is ten times as fast as zlib's, which would dominate the copy.
        checksum = imagecodecs.deflate_crc32(block.reshape(-1).view(np.uint8), checksum)
        chunk_sums.append(compute_chunk_sums(block))
        file.raise_deferred_error()
    dataset.attrs["crc32"] = np.uint32(checksum)
    return np.concatenate(chunk_sums)


def _copy_permissions(source_path: str, target_path: str) -> None:
    """Copy the group, owner and mode, as far as this account and the file system allow."""
    if not os.path.exists(source_path):
        return
    source_stat = os.stat(source_path)
    if hasattr(os, "chown"):
        for user_id, group_id in (-1, source_stat.st_gid), (source_stat.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(target_path, user_id, group_id)
    with contextlib.suppress(OSError):
        shutil.copymode(source_path, target_path)


def _replace_with_retries(temporary_path: str, path: str) -> None:
    """Rename over `path`. Windows refuses while a reader has it open, hence the retries."""
    deadline = time.monotonic() + REPLACE_TIMEOUT_SECONDS
    while True:
        try:
            return os.replace(temporary_path, path)
        except PermissionError as error:
            if time.monotonic() > deadline:
                raise OutputError(
                    f"cannot replace the index {path}: {describe_error(error)}; close any program "
                    "that has it open, and check that you may rename files in its directory"
                ) from None
            time.sleep(REPLACE_RETRY_SECONDS)


def _sync_directory(directory: str) -> None:
    """Make the rename durable, where the system can sync a directory."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _encode_json(value: Any) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(value, sort_keys=True).encode(), np.uint8)


def write_index(
    path: str,
    manifest: Manifest,
    table: ImageTable,
    skipped: SkippedFiles,
    features: Mapping[str, FeatureSet],
    stage_models: Mapping[str, Model],
    label_matches: Mapping[str, str] | None = None,
    before_replace: Callable[[], None] = lambda: None,
) -> None:
    """Replace the index at `path`, or leave it unchanged. The caller holds the write lock.

    `features` and `stage_models` are keyed by method and stage name. `label_matches` maps the
    label file's paths to stored paths. `before_replace` is called once all data is copied, to
    close the old file.
    """
    arrays = {
        "manifest": _encode_json(dataclasses.asdict(manifest)),
        "skipped": _encode_json(skipped),
        "images/path_bytes": np.frombuffer(b"".join(table.paths), np.uint8),
        "images/path_ends": np.fromiter(map(len, table.paths), "<i8").cumsum(),
        "images/page": table.pages.astype("<u4"),
        "images/label": table.labels.astype("<i4"),
        "images/facts": table.metadata,
    }
    if label_matches is not None:
        arrays["label_matches"] = _encode_json(label_matches)
    models = {name: feature_set.model for name, feature_set in features.items()} | {**stage_models}
    for name, model in models.items():
        group = get_model_group(name, manifest)
        arrays |= {f"{group}/{key}": array for key, array in model.items()}
    temporary_path = None
    try:
        temporary_path = claim_temporary_path(path)
        with DeferredErrorFile(temporary_path, "x+") as file:
            _copy_permissions(path, temporary_path)
            # The HDF5 1.10 format has checksums on all of its own structures.
            with file.defer_signals(), h5py.File(file, "w", libver=("v110", "v110")) as hdf5:
                hdf5.attrs["format"] = np.bytes_(FORMAT)
                hdf5.attrs["format_version"] = FORMAT_VERSION
                for name in sorted(models):
                    hdf5.create_group(get_model_group(name, manifest))
                for name, feature_set in features.items():
                    group = f"methods/{name}"
                    arrays[f"{group}/counts"] = feature_set.counts.astype("<i4")
                    arrays[f"{group}/sums"] = _write_dataset(
                        hdf5, f"{group}/rows", feature_set.descriptors, file
                    )
                for name, array in arrays.items():
                    _write_dataset(hdf5, name, array, file)
            file.raise_deferred_error()
            os.fsync(file.fileno())
        before_replace()
        _replace_with_retries(temporary_path, path)
        _sync_directory(os.path.dirname(path))
    except OSError as error:
        raise make_write_error(path, error) from None
    finally:
        if temporary_path:
            with contextlib.suppress(OSError):
                os.unlink(temporary_path)
