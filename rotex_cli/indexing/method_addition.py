"""Adding methods for the images that an index already has, and changing nothing else.

The sources are not scanned, and labels and other methods stay as they are. Until the last
checkpoint the new methods are marked INCOMPLETE, so that no reader answers from part of the
collection, and a rerun after a kill resumes.
"""

import contextlib
import copy
import math
import os
import stat
from collections.abc import Sequence

from rotex_cli.database import configuration
from rotex_cli.database.paths import IndexPaths
from rotex_cli.errors import InsufficientDataError, OutputError
from rotex_cli.extraction.tasks import ExtractionResult
from rotex_cli.indexing import intensity, plan
from rotex_cli.indexing.change_detection import ChangeSet
from rotex_cli.indexing.options import UpdateOptions
from rotex_cli.indexing.stage_models import StageModels
from rotex_cli.indexing.transaction import IndexTransaction
from rotex_cli.indexing.updater import IndexUpdater, PendingFile
from rotex_cli.log import logger
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.storage.lock import lock_index
from rotex_cli.storage.reader import IndexReader
from rotex_cli.storage.schema import INCOMPLETE, PENDING, ImageTable

MAX_IMAGE_COUNT = 20_000
WRITE_PERMISSION_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def _is_writable(path: str) -> bool:
    """Return whether `path` may be written. A mode with no write bit is respected by root too."""
    return os.access(path, os.W_OK) and bool(os.stat(path).st_mode & WRITE_PERMISSION_BITS)


def _inspect_index(index_paths: IndexPaths, names: Sequence[str]) -> tuple[tuple[str, ...], bool]:
    """Return those of `names` that the index lacks, and whether they may be added to it."""
    with contextlib.closing(IndexReader(index_paths.file)) as reader:
        stored = configuration.list_stored_methods(reader.manifest)
    is_writable = _is_writable(index_paths.file) and _is_writable(index_paths.directory)
    missing = tuple(name for name in names if name not in stored)
    return missing, is_writable and reader.image_count <= MAX_IMAGE_COUNT


def add_methods(
    index_paths: IndexPaths,
    names: Sequence[str],
    jobs: int | None = None,
    progress: ProgressCallback | None = None,
) -> bool:
    """Add those of the methods `names` that the index lacks, waiting for the write lock if needed.

    Return whether the index now has them all. It is left unchanged if it is read-only, or has
    more than MAX_IMAGE_COUNT images. `jobs` and `progress` are as in `Index.update`.
    """
    missing, is_allowed = _inspect_index(index_paths, names)
    if not missing or not is_allowed:
        return not missing
    with contextlib.ExitStack() as resources:
        try:
            resources.enter_context(lock_index(index_paths.file, timeout=math.inf))
        except OutputError:
            return False
        # The update that held the lock may have added methods or images.
        missing, is_allowed = _inspect_index(index_paths, names)
        if not missing or not is_allowed:
            return not missing
        transaction = resources.enter_context(contextlib.closing(IndexTransaction(index_paths)))
        options = UpdateOptions(methods=missing, jobs=jobs)
        resources.enter_context(_MethodAdder(transaction, options, progress)).run_addition()
    return True


class _MethodAdder(IndexUpdater):
    def __init__(
        self,
        transaction: IndexTransaction,
        options: UpdateOptions,
        progress: ProgressCallback | None,
    ) -> None:
        super().__init__(transaction, options, progress)
        assert transaction.reader
        self.manifest = manifest = copy.deepcopy(transaction.reader.manifest)
        self.changes = ChangeSet()
        self._label_matches = transaction.reader.read_label_matches()
        names = configuration.resolve_method_names(
            options.methods, manifest, bool(manifest.labels), {}
        )
        self.methods = configuration.create_methods(names, manifest, {})
        for method in self.methods:
            if not configuration.is_current(method, manifest):
                plan.reset_method(method, transaction, manifest)
            manifest.methods[method.name][INCOMPLETE] = True
        all_methods = configuration.create_methods(manifest.methods, manifest, {})
        outdated = [m.name for m in all_methods if not configuration.is_current(m, manifest)]
        stages = plan.plan_stages(manifest, all_methods)
        self.stage_models = StageModels(manifest, stages, all_methods, outdated)

    def run_addition(self) -> None:
        names = " and ".join(method.name for method in self.methods)
        image_count = len(self.transaction.is_kept)
        logger.info(
            "adding %s to the index %s (%d image%s)",
            *(names, self.index_paths.given, image_count, "s" * (image_count != 1)),
        )
        if self.manifest.intensity_scale is None:  # an index of format 1 or 2
            intensity.fit_index_scale(self)
        self.extract_pending_files()
        counts = self.transaction.features[self.methods[0].name].counts
        if image_count and not self.transaction.extracted and (counts == PENDING).all():
            raise InsufficientDataError(
                f"cannot add {names}, because every indexed file is missing or has changed; "
                f"restore them, or run {self.index_paths.format_index_command('DIRECTORY')}"
            )
        for method in self.methods:
            del self.manifest.methods[method.name][INCOMPLETE]
        self.write_checkpoint(is_final=True)

    def accept_result(self, file: PendingFile, result: ExtractionResult) -> bool:
        """A missing or changed file stays pending, for the next `rotex index` to handle."""
        return self.transaction.has_same_content(file.path, result)

    def label_images(self, table: ImageTable) -> dict[str, str] | None:
        return self._label_matches  # the table has its stored labels
