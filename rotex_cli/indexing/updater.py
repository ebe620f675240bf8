"""The extraction loop of an update, with its checkpoints."""

import time
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.configuration import get_intensity_scale
from rotex_cli.errors import WorkerError
from rotex_cli.extraction.codebooks import train_codebook
from rotex_cli.extraction.tasks import (
    ExtractionResult,
    ExtractionTask,
    PageFeatures,
    WorkItem,
    make_failure_result,
)
from rotex_cli.features.base import Method, QuantizedMethod
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.indexing.change_detection import ChangeSet
from rotex_cli.indexing.options import UpdateOptions
from rotex_cli.indexing.stage_models import StageModels
from rotex_cli.indexing.transaction import IndexTransaction
from rotex_cli.log import logger
from rotex_cli.parallel.executors import Executor, ProgressCallback, count_available_cores
from rotex_cli.parallel.selection import create_executor
from rotex_cli.stages.base import ImageFiles
from rotex_cli.storage.schema import PENDING, ImageTable, Manifest, StatSignature
from rotex_cli.storage.writer import write_index

# Extraction runs this many times as long as a checkpoint takes, so the total time stays linear.
CHECKPOINT_INTERVAL_FACTOR = 20
MIN_CHECKPOINT_INTERVAL_SECONDS = 1
CHECKPOINT_SECONDS_PER_BYTE = 1.5e-9  # estimates the first checkpoint's duration
MAX_UNSAVED_BYTES = 2**28


class PendingFile(NamedTuple):
    path: bytes  # stored form
    stat_signature: StatSignature


class IndexUpdater:
    """Extracts the pending descriptors of `methods`, and writes checkpoints. Hold the write lock.

    A subclass's constructor plans the work, by setting the four attributes below.
    """

    manifest: Manifest
    changes: ChangeSet
    methods: Sequence[Method]
    stage_models: StageModels

    def __init__(
        self,
        transaction: IndexTransaction,
        options: UpdateOptions,
        progress: ProgressCallback | None,
    ) -> None:
        self.transaction, self.options = transaction, options
        self.index_paths = transaction.index_paths
        self._report_progress = progress or (lambda *_: None)
        self._executor: Executor | None = None
        index_bytes = transaction.reader.file_stat.st_size if transaction.reader else 0
        self._checkpoint_seconds = index_bytes * CHECKPOINT_SECONDS_PER_BYTE
        self._checkpoint_time = time.monotonic()

    def accept_result(self, file: PendingFile, result: ExtractionResult) -> bool:
        """Return whether to store `result`. If not, the file's images stay as they are."""
        raise NotImplementedError

    def label_images(self, table: ImageTable) -> dict[str, str] | None:
        """Set `table.labels` for a checkpoint, and return the label matches to store."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._close_executor()
        self.transaction.close()

    def get_executor(self) -> Executor:
        """Return the executor. It runs in other processes, which contain a decoder's crash."""
        if self._executor is None:
            self._executor = create_executor(self.options.jobs, self.options.scheduler)
        return self._executor

    def _close_executor(self) -> None:
        if self._executor:
            self._executor.close()
            self._executor = None

    def extract_pending_files(self) -> None:
        """Run one pass of extraction. On Ctrl-C or a cluster failure, save the results so far."""
        self._checkpoint_time = time.monotonic()
        try:
            for method in self.methods:
                if isinstance(method, QuantizedMethod) and self._needs_codebook(method):
                    self._train_codebook(method)
            for names, files in self._group_pending_files().items():
                methods = [method for method in self.methods if method.name in names]
                deque(self._extract_files(methods, files), maxlen=0)
        except KeyboardInterrupt, WorkerError:
            self._close_executor()
            if self.transaction.extracted:
                self.write_checkpoint(is_final=False)
            raise

    def _count_new_files(self) -> int:
        return sum(not self.transaction.find_image_ids(path) for path in self.changes.unread)

    def _has_pending_images(self, method: Method) -> bool:
        return bool(self.changes.unread or PENDING in self.transaction.features[method.name].counts)

    def _needs_codebook(self, method: QuantizedMethod) -> bool:
        """Return whether the method has no codebook, or one trained on too small a collection."""
        record = self.manifest.methods[method.name]
        if not (training_count := record.get("learned_from")):
            return self._has_pending_images(method)
        has_doubled = record["added"] + self._count_new_files() >= training_count
        is_undertrained = has_doubled and training_count < method.max_training_images
        if not is_undertrained or self.changes.unavailable:
            return False
        logger.info("retraining %s, as the collection has doubled; rereading images", method.name)
        return True

    def _group_pending_files(self) -> dict[frozenset[str], list[PendingFile]]:
        """Return the files to extract, grouped by the names of the methods that need them."""
        transaction, changes = self.transaction, self.changes
        is_pending = {m.name: transaction.features[m.name].counts == PENDING for m in self.methods}
        is_any_pending = np.logical_or.reduce(list(is_pending.values()))
        pending_ids = np.flatnonzero(is_any_pending & transaction.is_kept).tolist()
        image_ids = {transaction.table.paths[image_id]: image_id for image_id in pending_ids}
        image_ids |= {p: ids[0] for p, ids in transaction.renamed.items() if is_any_pending[ids[0]]}
        groups = defaultdict(list)
        for path, stat_signature in sorted(changes.unread.items()):
            groups[frozenset(is_pending)].append(PendingFile(path, stat_signature))
        for path, image_id in image_ids.items():
            if (
                path in changes.unread
                or path in changes.unavailable
                or path in transaction.extracted
            ):
                continue
            names = frozenset(name for name, mask in is_pending.items() if mask[image_id])
            groups[names].append(PendingFile(path, transaction.get_stat_signature(image_id)))
        return groups

    def _get_pending_file(self, path: bytes) -> PendingFile:
        transaction = self.transaction
        return PendingFile(
            path,
            self.changes.unread.get(path)
            or transaction.get_stat_signature(transaction.find_image_ids(path)[0]),
        )

    def _train_codebook(self, method: QuantizedMethod) -> None:
        """Train on a sample of the files. Other methods extract it too, so it is decoded once."""
        all_paths = self.transaction.list_files(self.changes.unread)
        paths = [path for path in all_paths if path not in self.changes.unavailable]
        others = [other for other in self.methods if not isinstance(other, QuantizedMethod)]
        methods = [method, *filter(self._has_pending_images, others)]
        sample: list[tuple[PendingFile, ExtractionResult]] = []

        def extract_sample(file_indices: NDArray[np.intp]) -> list[PageFeatures]:
            files = [self._get_pending_file(paths[index]) for index in file_indices]
            results = sorted(self._extract_files(methods, files, method), key=lambda r: r.key)
            sample.extend((files[result.key], result) for result in results if result.pages)
            return [page for result in results for page in result.pages]

        codebook, training_count = train_codebook(method, len(paths), extract_sample)
        if training_count and len(paths) >= method.max_training_images:
            training_count = method.max_training_images  # blank images cause no retraining
        self.transaction.reset_method(method.name, codebook)
        self.manifest.methods[method.name] |= {
            "learned_from": training_count,
            "added": -self._count_new_files(),
        }
        for file, result in sample:
            for page in result.pages:
                if (descriptors := page.descriptors.get(method.name)) is not None:
                    page.descriptors[method.name] = method.encode(descriptors, codebook)
            self.transaction.add_result(*file, result, {other.name for other in methods})

    def _extract_files(
        self, methods: Sequence[Method], files: list[PendingFile], untrained: Method | None = None
    ) -> Iterator[ExtractionResult]:
        """Extract `files`, add the accepted results to the transaction, and yield them.

        The descriptors of `untrained` are yielded unencoded, and are not stored.
        """
        stored_methods = [method for method in methods if method is not untrained]
        stored_names: Collection[str] = {method.name for method in stored_methods}
        codebooks = {
            method.name: self.transaction.features[method.name].model
            for method in stored_methods
            if isinstance(method, QuantizedMethod)
        }
        intensity_scale = get_intensity_scale(self.manifest)
        task = ExtractionTask(
            methods, self.manifest.resolution, codebooks, intensity_scale=intensity_scale
        )
        items = (
            WorkItem(key, self.index_paths.to_absolute(path), weight=file_size)
            for key, (path, (file_size, _, _)) in enumerate(files)
        )
        activity = f"training {untrained.name}" if untrained else "reading"
        self._report_progress(activity, 0, len(files))
        results = self.get_executor().map_unordered(task, items, len(files), make_failure_result)
        for completed_count, result in enumerate(results, 1):
            file = files[result.key]
            if self.accept_result(file, result):
                self.transaction.add_result(*file, result, stored_names)
                yield result
            else:
                self.changes.unavailable.add(file.path)
            self._report_progress(activity, completed_count, len(files))
            if completed_count < len(files) and self._is_checkpoint_due():
                self.write_checkpoint(is_final=False)

    def _is_checkpoint_due(self) -> bool:
        interval_seconds = max(
            MIN_CHECKPOINT_INTERVAL_SECONDS, CHECKPOINT_INTERVAL_FACTOR * self._checkpoint_seconds
        )
        return bool(self.transaction.extracted) and (
            time.monotonic() - self._checkpoint_time > interval_seconds
            or self.transaction.extracted_bytes > MAX_UNSAVED_BYTES
        )

    def _describe_files(self, table: ImageTable) -> ImageFiles:
        def get_item(image_id: int) -> WorkItem:
            path = self.index_paths.to_absolute(table.paths[image_id])
            return WorkItem(image_id, path, int(table.pages[image_id]) or None)

        scale = get_intensity_scale(self.manifest)
        loader = ImageLoader(self.manifest.resolution, full_color=True, intensity_scale=scale)
        return ImageFiles(get_item, loader, self.options.jobs or count_available_cores())

    def write_checkpoint(self, is_final: bool) -> None:
        """Replace the index with the transaction's state, and start a new transaction.

        Stored data is verified against its checksums as it is copied.
        """
        start_time, transaction = time.monotonic(), self.transaction
        merged = transaction.merge_changes(self.manifest.methods)
        label_matches = self.label_images(merged.table)
        files = self._describe_files(merged.table)
        models = self.stage_models.update_models(transaction.reader, merged, is_final, files)
        write_index(
            self.index_paths.file,
            self.manifest,
            merged.table,
            merged.skipped,
            merged.features,
            models,
            label_matches,
            before_replace=transaction.close,
        )
        self.transaction = IndexTransaction(self.index_paths)
        self._checkpoint_time = time.monotonic()
        self._checkpoint_seconds = self._checkpoint_time - start_time
