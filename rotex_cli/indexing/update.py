"""Creating an index, or bringing it up to date with its sources."""

import contextlib
import copy
import os

from rotex_cli.database.paths import IndexPaths, format_display_path
from rotex_cli.errors import IndexNotFoundError
from rotex_cli.extraction.tasks import ExtractionResult
from rotex_cli.imaging.discovery import canonicalize_path
from rotex_cli.imaging.image import DEFAULT_RESOLUTION
from rotex_cli.indexing import intensity, plan
from rotex_cli.indexing.labels import Labeler
from rotex_cli.indexing.options import UpdateOptions
from rotex_cli.indexing.stage_models import StageModels
from rotex_cli.indexing.summary import Summary
from rotex_cli.indexing.transaction import IndexTransaction
from rotex_cli.indexing.updater import IndexUpdater, PendingFile
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.storage.lock import lock_index
from rotex_cli.storage.reader import IndexReader
from rotex_cli.storage.schema import ImageTable, Manifest

MAX_PASSES = 3  # a pass leaves images pending only if a file changed or has many pages


def update_index(
    index_paths: IndexPaths, options: UpdateOptions, progress: ProgressCallback | None = None
) -> Summary:
    """Apply `options` to the index at `index_paths`, and extract its new and changed files."""
    if os.path.exists(index_paths.file):
        IndexReader(index_paths.file).close()  # rejects a foreign file before a lock file is made
    elif not options.sources:
        raise IndexNotFoundError(
            f"there is no index at {index_paths.file} to refresh; "
            f"run {index_paths.format_index_command('DIRECTORY')}"
        )
    with (
        lock_index(index_paths.file, options.wait),
        contextlib.closing(IndexTransaction(index_paths)) as transaction,
        _SourceUpdater(transaction, options, progress) as updater,
    ):
        return updater.run_update()


class _SourceUpdater(IndexUpdater):
    def __init__(
        self,
        transaction: IndexTransaction,
        options: UpdateOptions,
        progress: ProgressCallback | None,
    ) -> None:
        super().__init__(transaction, options, progress)
        reader = transaction.reader
        manifest = copy.deepcopy(reader.manifest) if reader else Manifest(DEFAULT_RESOLUTION, "")
        plan.plan_labels(options, self.index_paths, manifest)
        self._labeler = Labeler(transaction, manifest, [*map(canonicalize_path, options.sources)])
        changes = plan.plan_files(options, transaction, manifest)
        if options.methods or (manifest.label_file and changes.unread):
            # Reports missing or ambiguous labels before the extraction.
            paths = transaction.list_files(changes.unread)
            self._labeler.assign_labels(paths, (), renamed=changes.renamed)
        self.manifest, self.changes = manifest, changes
        self.methods = plan.plan_methods(options, transaction, manifest, changes)
        stages = plan.plan_stages(manifest, self.methods, options.methods, options.drop)
        self.stage_models = StageModels(manifest, stages, self.methods)
        self._summary = Summary(renamed=len(changes.renamed), removed=changes.removed_count)

    def run_update(self) -> Summary:
        intensity.plan_decoding(self)
        for _ in range(MAX_PASSES):
            self.extract_pending_files()
            if not self.transaction.extracted:
                break
            self.write_checkpoint(is_final=True)
        reader = self.transaction.reader
        is_saved = reader and reader.manifest == self.manifest and not self.transaction.is_modified
        if not is_saved or not all(self.manifest.stages.values()):
            self.write_checkpoint(is_final=True)
        elif self.manifest.label_file and not self._summary.read:
            self.label_images(self.transaction.table)  # to report the unmatched rows
        self._labeler.log_warnings()
        return self._complete_summary()

    def accept_result(self, file: PendingFile, result: ExtractionResult) -> bool:
        transaction, summary = self.transaction, self._summary
        summary.read += 1
        self.changes.unread.pop(file.path, None)
        if not (image_ids := transaction.find_image_ids(file.path)):
            summary.added += len(result.pages)
            for record in self.manifest.methods.values():
                if "added" in record:
                    record["added"] += len(result.pages)
            return True
        stored_signature = transaction.get_stat_signature(image_ids[0])
        if result.transient and stored_signature[:2] == file.stat_signature[:2]:
            # Same size and mtime, but unreadable for now, as when a drive is unmounted mid-run.
            transaction.skipped[os.fsdecode(file.path)] = {"reason": result.failure, "stamp": None}
            return False
        if result.digest != transaction.get_digest(image_ids[0]):
            summary.changed += len(result.pages)
        return True

    def label_images(self, table: ImageTable) -> dict[str, str] | None:
        table.labels = self._labeler.assign_labels(
            table.paths, table.pages.tolist(), self.changes.unread, self.changes.renamed
        )
        return self._labeler.label_matches

    def _complete_summary(self) -> Summary:
        summary = self._summary
        summary.images, summary.unsupported = (
            len(self.transaction.is_kept),
            self.changes.unsupported,
        )
        summary.methods = [method.name for method in self.methods]
        summary.skipped = {
            format_display_path(self.index_paths.to_absolute(path)): record["reason"]
            for path, record in self.transaction.skipped.items()
        }
        return summary
