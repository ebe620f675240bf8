"""The index's format constants, and the records that the reader and the writer exchange."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

FORMAT = "rotex-index"
FORMAT_VERSION = 3
BLOCK_BYTES = 2**22  # buffer size for copying or verifying a dataset
CHUNK_BYTES = 2**14  # approximate size of the descriptor chunk that one sum covers

STAT_SIGNATURE_FIELDS = [("size", "<i8"), ("mtime_ns", "<i8"), ("ctime_ns", "<i8")]
METADATA_DTYPE = np.dtype(
    [
        *STAT_SIGNATURE_FIELDS,
        ("digest", "u1", 16),
        ("width", "<u4"),
        ("height", "<u4"),
        ("flat", "u1"),
        ("pixel_size", "<f4"),  # meters; 0 if unknown
    ]
)
NO_LABEL = -1
NO_PAGE = 0
PENDING = -1  # descriptor count of an image that the method has not extracted yet
# Key of a method's manifest record, present until a command has finished adding the method.
INCOMPLETE = "incomplete"

type Model = Mapping[str, NDArray[Any]]
type StatSignature = tuple[int, int, int]  # size in bytes, mtime and ctime in nanoseconds
type SkippedFiles = dict[str, dict[str, Any]]  # stored path -> {"reason", "stamp"}


class SliceableArray(Protocol):
    """An array in memory or on disk, read by slices of its first axis."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, row_slice: slice, /) -> NDArray[Any]: ...


@dataclass
class ImageTable:
    """One row an image, sorted by path and then page. The row number is the image ID."""

    paths: list[bytes]  # relative to the index's directory
    pages: NDArray[Any]
    labels: NDArray[Any]  # indices into `Manifest.labels`, or NO_LABEL
    metadata: NDArray[Any]  # METADATA_DTYPE


@dataclass
class FeatureSet:
    """One method's descriptors of all images, concatenated in image ID order."""

    counts: NDArray[Any]  # (images,) descriptors of each image, or PENDING
    descriptors: SliceableArray
    model: Model = field(default_factory=dict)


@dataclass
class Manifest:
    """The index's configuration, stored as JSON."""

    resolution: int
    rotex_version: str
    sources: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    label_pattern: str | None = None
    labels: list[str] = field(default_factory=list)
    methods: dict[str, dict[str, Any]] = field(default_factory=dict)
    label_roots: list[str] | None = None  # None in format 1, whose single root is implicit
    label_file: str | None = None
    label_digest: str | None = None  # hash of the label file as last read
    # Stage name -> signature of its stored model, or {} if no model is stored.
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    # `IntensityScale.to_json`, for deep images; None before format 3.
    intensity_scale: dict[str, dict[str, Any]] | None = None
    decoder_version: int = 1  # `formats.DECODER_VERSION` when the sources were last scanned


def get_stat_signature(file_stat: os.stat_result) -> StatSignature:
    return file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns


def get_model_group(name: str, manifest: Manifest) -> str:
    """Return the HDF5 group of the model of the method or stage `name`."""
    return f"methods/{name}/model" if name in manifest.methods else f"stages/{name}"


def get_row_bytes(array: SliceableArray) -> int:
    return max(1, array.dtype.itemsize * math.prod(array.shape[1:]))


def get_rows_per_chunk(array: SliceableArray) -> int:
    """Return the rows that one sum covers: a multiple of 8, so that they fill 64-bit words."""
    return 8 * (CHUNK_BYTES // (8 * get_row_bytes(array)) or 1)


def compute_chunk_sums(rows: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the sum of each chunk's 64-bit words, modulo 2**64. The last chunk is zero-padded.

    zlib's CRC is stronger, but would take longer than the search that it protects.
    """
    data = rows.reshape(-1).view(np.uint8)
    chunk_bytes = get_rows_per_chunk(rows) * get_row_bytes(rows)
    aligned_bytes = len(data) // chunk_bytes * chunk_bytes
    tail = np.zeros(chunk_bytes if aligned_bytes < len(data) else 0, np.uint8)
    tail[: len(data) - aligned_bytes] = data[aligned_bytes:]
    parts = data[:aligned_bytes], tail
    return np.concatenate([part.view("<u8").reshape(-1, chunk_bytes // 8).sum(1) for part in parts])
