"""The next state of an index: the stored state, plus the changes that are not yet written."""

import bisect
import itertools
import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.paths import IndexPaths
from rotex_cli.extraction.tasks import ExtractionResult, PageFeatures
from rotex_cli.features.base import Model
from rotex_cli.indexing.merge import merge_features
from rotex_cli.storage.reader import IndexReader
from rotex_cli.storage.schema import (
    METADATA_DTYPE,
    NO_LABEL,
    NO_PAGE,
    PENDING,
    STAT_SIGNATURE_FIELDS,
    FeatureSet,
    ImageTable,
    SkippedFiles,
    StatSignature,
)

ARRAY_OVERHEAD_BYTES = 200  # approximate memory of a NumPy array, apart from its data


class _ExtractedFile(NamedTuple):
    stat_signature: StatSignature
    result: ExtractionResult
    method_names: Collection[str]


class MergedIndex(NamedTuple):
    """A transaction's contents, in the order in which they are written."""

    table: ImageTable  # with the stored labels; NO_LABEL for new images
    features: dict[str, FeatureSet]
    previous_ids: NDArray[np.intp]  # (images,) stored ID; -1 if the image is new or has changed
    extracted_ids: dict[str, list[int]]  # method name -> images with new descriptors
    skipped: SkippedFiles


class IndexTransaction:
    """Changes to the index at `index_paths`. Image IDs are those of the stored `table`."""

    def __init__(self, index_paths: IndexPaths) -> None:
        self.index_paths = index_paths
        self.reader = IndexReader(index_paths.file) if os.path.exists(index_paths.file) else None
        empty = np.zeros(0, np.int32)
        self.table = ImageTable([], empty, empty, np.zeros(0, METADATA_DTYPE))
        self.skipped: SkippedFiles = {}
        self.features: dict[str, FeatureSet] = {}
        if reader := self.reader:
            self.table, self.skipped = reader.read_table(), reader.read_skipped()
            self.features = {name: reader.open_features(name) for name in reader.manifest.methods}
        self._signature_columns = [self.table.metadata[name] for name, _ in STAT_SIGNATURE_FIELDS]
        self.is_kept = np.ones(len(self.table.paths), bool)  # False once removed or renamed
        self.renamed: dict[bytes, range] = {}  # new path -> image IDs
        self.extracted: dict[bytes, _ExtractedFile] = {}
        self.extracted_bytes = 0
        self.is_modified = False

    def close(self) -> None:
        """Close the stored index, and discard the results that depend on it."""
        self.extracted = {}
        if self.reader:
            self.reader.close()

    def find_image_ids(self, path: bytes) -> range:
        """Return the IDs of the stored images, one a page, that now belong to the file `path`."""
        if path in self.renamed:
            return self.renamed[path]
        paths = self.table.paths
        start = stop = bisect.bisect_left(paths, path)
        while stop < len(paths) and paths[stop] == path and self.is_kept[stop]:
            stop += 1
        return range(start, stop)

    def list_files(self, new_paths: Iterable[bytes]) -> list[bytes]:
        """Return the sorted paths of the stored files and `new_paths`."""
        kept_paths = itertools.compress(self.table.paths, self.is_kept.tolist())
        return sorted(dict.fromkeys([*kept_paths, *self.renamed, *new_paths]))

    def get_stat_signature(self, image_id: int) -> StatSignature:
        sizes, mtimes, ctimes = self._signature_columns
        return sizes.item(image_id), mtimes.item(image_id), ctimes.item(image_id)

    def get_digest(self, image_id: int) -> bytes:
        return self.table.metadata["digest"][image_id].tobytes()

    def has_same_content(self, path: bytes, result: ExtractionResult) -> bool:
        """Return whether `result` has the digest and the page count that are stored for `path`."""
        image_ids = self.find_image_ids(path)
        return (
            len(image_ids) == len(result.pages) > 0
            and self.get_digest(image_ids[0]) == result.digest
        )

    def set_stat_signature(self, image_ids: range, stat_signature: StatSignature) -> None:
        for column, value in zip(self._signature_columns, stat_signature, strict=True):
            column[image_ids.start : image_ids.stop] = value
        self.is_modified = True

    def remove_images(self, image_ids: Sequence[int]) -> None:
        self.is_kept[np.asarray(image_ids, int)] = False
        self.is_modified |= len(image_ids) > 0

    def rename_file(self, image_ids: range, new_path: bytes, stat_signature: StatSignature) -> None:
        self.set_stat_signature(image_ids, stat_signature)
        self.remove_images(image_ids)
        self.renamed[new_path] = image_ids

    def reset_method(self, name: str, model: Model | None = None) -> None:
        """Mark every image as PENDING for method `name`, and replace the method's model."""
        counts = np.full(len(self.is_kept), PENDING, np.int32)
        self.features[name] = FeatureSet(counts, np.zeros(0), model or {})
        self.is_modified = True

    def add_result(
        self,
        path: bytes,
        stat_signature: StatSignature,
        result: ExtractionResult,
        method_names: Collection[str],
    ) -> None:
        """Record the descriptors of `method_names` for a file, or its failure."""
        self.extracted[path] = _ExtractedFile(stat_signature, result, method_names)
        self.extracted_bytes += sum(
            ARRAY_OVERHEAD_BYTES + descriptors.nbytes
            for page in result.pages
            for descriptors in page.descriptors.values()
        )
        self.is_modified = True

    def _list_unextracted_images(self) -> tuple[list[bytes], NDArray[np.intp]]:
        """Return the current paths and the IDs of the stored images that were not read again."""
        is_kept = self.is_kept.copy()
        for image_ids in map(self.find_image_ids, self.extracted):
            is_kept[image_ids.start : image_ids.stop] = False
        renamed = {
            image_id: path
            for path, image_ids in self.renamed.items()
            if path not in self.extracted
            for image_id in image_ids
        }
        paths = [*itertools.compress(self.table.paths, is_kept.tolist()), *renamed.values()]
        return paths, np.append(np.flatnonzero(is_kept), np.fromiter(renamed, np.intp))

    def _merge_skipped(self) -> SkippedFiles:
        skipped = dict(self.skipped)
        for path, (stat_signature, result, _) in self.extracted.items():
            skipped.pop(os.fsdecode(path), None)
            if result.failure:
                stamp = None if result.transient else list(stat_signature)
                skipped[os.fsdecode(path)] = {"reason": result.failure, "stamp": stamp}
        return skipped

    def merge_changes(self, method_names: Iterable[str]) -> MergedIndex:
        """Return the index with all changes applied, and the features of `method_names`."""
        paths, stored_ids = self._list_unextracted_images()
        new_pages: list[tuple[_ExtractedFile, PageFeatures]] = []
        new_previous_ids: list[int] = []
        for path, file in self.extracted.items():
            pages = file.result.pages
            is_unchanged = self.has_same_content(path, file.result)
            paths += [path] * len(pages)
            new_previous_ids += self.find_image_ids(path) if is_unchanged else [-1] * len(pages)
            new_pages += [(file, page) for page in pages]
        order = np.array(paths, object).argsort(kind="stable")  # keeps a file's pages in order
        previous_ids = np.append(stored_ids, np.array(new_previous_ids, np.intp))[order]
        page_numbers = np.array([page.number or NO_PAGE for _, page in new_pages], np.uint32)
        metadata = np.array([*itertools.starmap(_make_metadata_record, new_pages)], METADATA_DTYPE)
        table = ImageTable(
            [paths[index] for index in order.tolist()],
            np.concatenate([self.table.pages[stored_ids], page_numbers])[order],
            np.append(self.table.labels, [NO_LABEL])[previous_ids],
            np.concatenate([self.table.metadata[stored_ids], metadata])[order],
        )
        pages_by_id = {
            image_id: new_pages[order[image_id] - len(stored_ids)]
            for image_id in np.flatnonzero(order >= len(stored_ids)).tolist()
        }
        features, extracted_ids = {}, {}
        for name in method_names:
            extracted = {
                image_id: page.descriptors.get(name)
                for image_id, (file, page) in pages_by_id.items()
                if name in file.method_names
            }
            features[name] = merge_features(self.features[name], previous_ids, extracted)
            extracted_ids[name] = list(extracted)
        return MergedIndex(table, features, previous_ids, extracted_ids, self._merge_skipped())


def _make_metadata_record(file: _ExtractedFile, page: PageFeatures) -> tuple[Any, ...]:
    digest = list(file.result.digest)
    return *file.stat_signature, digest, *page.size, page.flat, page.pixel_size or 0
