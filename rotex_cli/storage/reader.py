"""Reading an index of any supported format version."""

import bisect
import functools
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from rotex_cli.errors import InvalidIndexError
from rotex_cli.storage import schema
from rotex_cli.storage.datasets import (
    IndexFile,
    StoredArray,
    StoredModel,
    make_not_an_index_error,
    translate_hdf5_errors,
)
from rotex_cli.storage.schema import (
    FORMAT,
    FORMAT_VERSION,
    METADATA_DTYPE,
    FeatureSet,
    ImageTable,
    Manifest,
    SkippedFiles,
    SliceableArray,
)

MAX_PATH_BYTES = 2**15
PATH_DATASETS = "images/path_ends", "images/path_bytes", "images/page"
PATHS_PER_LOOKUP = 1000  # loading this many paths in bulk costs about as much as one seek


class IndexReader:
    """An open index. Its contents stay the same when an update replaces the file."""

    def __init__(self, path: str) -> None:
        self.path, self._file = path, IndexFile(path)
        try:
            with translate_hdf5_errors(path):
                self.file_stat = os.fstat(self._file.raw.fileno())
                self.format_version = self._read_format_version()
                self.manifest = Manifest(**self._read_json("manifest"))
                self._path_datasets = [self._open_array(name) for name in PATH_DATASETS]
        except BaseException:
            self.close()
            raise
        self.image_count = self._path_datasets[0].shape[0]
        self._lookup_count = 0

    def _read_format_version(self) -> int:
        attributes = self._file.hdf5.attrs
        if "format" not in attributes or not np.array_equal(attributes["format"], FORMAT.encode()):
            raise make_not_an_index_error(self.path)
        if (version := int(attributes["format_version"])) > FORMAT_VERSION:
            raise InvalidIndexError(
                f"the index {self.path} is from a newer version of rotex (format {version}; "
                f"this version reads up to {FORMAT_VERSION}); upgrade rotex"
            )
        return version

    def close(self) -> None:
        self._file.close()

    def _open_array(self, name: str) -> StoredArray:
        return StoredArray(self._file, name)

    def _read_json(self, name: str) -> Any:
        return json.loads(self._open_array(name).read_all().tobytes())

    @functools.cached_property
    def _loaded_path_datasets(self) -> list[NDArray[Any]]:
        return [dataset.read_all() for dataset in self._path_datasets]

    def read_path_and_page(self, image_id: int) -> tuple[bytes, int]:
        """Return the stored path and the page of one image.

        The first lookups seek in the file. Once they have cost as much as loading all paths
        would, the paths are loaded.
        """
        self._lookup_count += 1
        path_ends: SliceableArray
        path_bytes: SliceableArray
        pages: SliceableArray
        if self._lookup_count * PATHS_PER_LOOKUP > self.image_count:
            path_ends, path_bytes, pages = self._loaded_path_datasets
        else:
            path_ends, path_bytes, pages = self._path_datasets
        bounds = path_ends[max(0, image_id - 1) : image_id + 1].tolist()
        path = path_bytes[bounds[0] if image_id else 0 : bounds[-1]].tobytes()
        if not 0 < len(path) < MAX_PATH_BYTES or b"\0" in path:
            self.verify_checksums()
        return path, pages[image_id : image_id + 1].item()

    def bisect_paths(self, path: bytes) -> int:
        """Return the first image ID whose stored path does not sort before `path`."""
        image_ids = range(self.image_count)
        return bisect.bisect_left(image_ids, path, key=lambda i: self.read_path_and_page(i)[0])

    @functools.cached_property
    def labels(self) -> NDArray[np.int32]:
        """(images,) indices into `manifest.labels`, or NO_LABEL."""
        return self._open_array("images/label").read_all()

    @functools.cached_property
    def _metadata(self) -> StoredArray:
        return self._open_array("images/facts")

    def get_metadata(self) -> StoredArray:
        """Return the metadata records as stored: format 1 lacks the field `pixel_size`."""
        return self._metadata

    def iter_paths(self) -> Iterator[bytes]:
        path_ends, path_bytes, _ = self._loaded_path_datasets
        data = path_bytes.tobytes()
        return (data[start:end] for start, end in itertools.pairwise([0, *path_ends.tolist()]))

    def read_table(self) -> ImageTable:
        metadata = self._metadata.read_all()
        if metadata.dtype != METADATA_DTYPE:
            stored, metadata = metadata, np.zeros(len(metadata), METADATA_DTYPE)
            metadata[list(stored.dtype.names or ())] = stored
        return ImageTable(list(self.iter_paths()), self.read_pages(), self.labels, metadata)

    def read_pages(self) -> NDArray[np.uint32]:
        return self._path_datasets[2].read_all()

    def read_skipped(self) -> SkippedFiles:
        return self._read_json("skipped")

    def read_label_matches(self) -> dict[str, str] | None:
        """Return the stored path that each label file path has matched; None if not recorded."""
        with self._file.lock, translate_hdf5_errors(self.path):
            return self._read_json("label_matches") if "label_matches" in self._file.hdf5 else None

    def open_model(self, name: str) -> StoredModel:
        return StoredModel(self._file, schema.get_model_group(name, self.manifest))

    def open_features(self, name: str) -> FeatureSet:
        """Return the features of method `name`. The descriptors stay on disk."""
        group = f"methods/{name}"
        if self.format_version == 1:  # has no chunk sums
            descriptors = self._open_array(f"{group}/rows")
            descriptors.verify_checksum()
        else:
            chunk_sums = self._open_array(f"{group}/sums").read_all()
            descriptors = StoredArray(self._file, f"{group}/rows", chunk_sums)
        counts = self._open_array(f"{group}/counts").read_all()
        return FeatureSet(counts, descriptors, dict(self.open_model(name)))

    def verify_checksums(self) -> None:
        """Read every dataset, and raise `InvalidIndexError` if one differs from its CRC-32."""
        names: list[str] = []
        with self._file.lock, translate_hdf5_errors(self.path):
            self._file.hdf5.visit(names.append)
            names = [name for name in names if isinstance(self._file.hdf5[name], h5py.Dataset)]
        for name in names:
            self._open_array(name).verify_checksum()
