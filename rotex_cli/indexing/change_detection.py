"""Comparing the files on disk with an index, to find new, changed, renamed and removed files."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.paths import find_nearest_ancestor, format_display_path
from rotex_cli.extraction.tasks import compute_digest
from rotex_cli.imaging.discovery import DirectoryScan, Exclusions
from rotex_cli.indexing.transaction import IndexTransaction
from rotex_cli.log import logger
from rotex_cli.storage.schema import SkippedFiles, StatSignature, get_stat_signature


@dataclass
class ChangeSet:
    """The result of a directory scan. Paths in bytes are stored paths."""

    unread: dict[bytes, StatSignature] = field(default_factory=dict)  # new and changed files
    renamed: dict[bytes, bytes] = field(default_factory=dict)  # old path -> new path
    removed_count: int = 0
    unavailable: set[bytes] = field(default_factory=set)  # kept, but not to be extracted
    sources: list[str] = field(default_factory=list)  # that exist or have unavailable files
    unsupported: dict[str, int] = field(default_factory=dict)  # suffix -> files not read


def _read_digest(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return compute_digest(file)
    except OSError:
        return None


def detect_changes(
    transaction: IndexTransaction,
    sources: list[str],
    exclusions: Exclusions,
    prune: bool,
    own_files: Collection[str],
) -> ChangeSet:
    """Scan `sources`, apply renames and removals to `transaction`, and list the files to read.

    With `prune`, missing files are removed even if their drive seems to be unmounted. `own_files`,
    such as the index itself, are not counted as unsupported.
    """
    index_paths, changes = transaction.index_paths, ChangeSet()
    existing_sources = [source for source in sources if os.path.exists(source)]
    scan = DirectoryScan(existing_sources, exclusions, own_files)
    is_found = np.zeros(len(transaction.is_kept), bool)
    skipped: SkippedFiles = {}
    for absolute, file_stat in scan:
        path, signature = index_paths.to_stored(absolute), get_stat_signature(file_stat)
        if image_ids := transaction.find_image_ids(path):
            is_found[image_ids.start : image_ids.stop] = True
            stored_signature = transaction.get_stat_signature(image_ids[0])
            if stored_signature == signature:
                continue
            is_same_size = stored_signature[0] == file_stat.st_size
            if is_same_size and _read_digest(absolute) == transaction.get_digest(image_ids[0]):
                transaction.set_stat_signature(image_ids, signature)
                continue
        record = transaction.skipped.get(os.fsdecode(path))
        if record and record["stamp"] == list(signature):
            skipped[os.fsdecode(path)] = record
        else:
            changes.unread[path] = signature
    for absolute, reason in scan.unreadable.items():
        skipped[os.fsdecode(index_paths.to_stored(absolute))] = {"reason": reason, "stamp": None}
    transaction.is_modified |= skipped != transaction.skipped
    transaction.skipped, changes.unsupported = skipped, dict(scan.unsupported.most_common())

    _apply_renames(transaction, np.flatnonzero(~is_found), changes)
    missing_ids = np.flatnonzero(~is_found & transaction.is_kept).tolist()
    unavailable = {}
    if not prune:
        unavailable = _find_unavailable_images(
            transaction, missing_ids, set(sources), exclusions, scan.unreadable
        )
    changes.unavailable = {transaction.table.paths[image_id] for image_id in unavailable}
    transaction.remove_images([i for i in missing_ids if i not in unavailable])
    changes.removed_count = len(missing_ids) - len(unavailable)
    changes.sources = sorted({*existing_sources, *unavailable.values()})
    return changes


def _apply_renames(
    transaction: IndexTransaction, missing_ids: NDArray[np.intp], changes: ChangeSet
) -> None:
    """Treat a new file with the size and digest of a missing one as that file, renamed."""
    if not changes.unread or not len(missing_ids):
        return
    missing_paths: dict[int, dict[bytes, list[bytes]]] = defaultdict(dict)  # by size, then digest
    for image_id in missing_ids[transaction.table.pages[missing_ids] <= 1].tolist():
        size, digest = transaction.get_stat_signature(image_id)[0], transaction.get_digest(image_id)
        missing_paths[size].setdefault(digest, []).append(transaction.table.paths[image_id])
    for path, signature in list(changes.unread.items()):
        if (size := signature[0]) in missing_paths and not transaction.find_image_ids(path):
            digest = _read_digest(transaction.index_paths.to_absolute(path)) or b""
            if old_paths := missing_paths[size].get(digest):
                old_path = old_paths.pop()
                transaction.rename_file(transaction.find_image_ids(old_path), path, signature)
                changes.renamed[old_path] = path
                del changes.unread[path]


def _find_unavailable_images(
    transaction: IndexTransaction,
    missing_ids: list[int],
    sources: set[str],
    exclusions: Exclusions,
    unreadable: Collection[str],
) -> dict[int, str]:
    """Return the missing images that may only be temporarily unavailable, with their sources.

    Those are the images in an `unreadable` directory, and those of a volume that has lost over
    half of its images.
    """
    index_paths, paths = transaction.index_paths, transaction.table.paths

    def get_volume(path: str) -> str | None:
        """Return the path's source; or its directory, if the file is a source itself."""
        source = find_nearest_ancestor(path, sources)
        return os.path.dirname(path) if source == path else source

    unavailable = {}
    missing_by_volume: dict[str | None, dict[int, str]] = defaultdict(dict)
    for image_id in missing_ids:
        path = index_paths.to_absolute(paths[image_id])
        source = find_nearest_ancestor(path, sources)
        if source is None or exclusions.is_excluded(path, source):
            continue
        if find_nearest_ancestor(path, unreadable):
            unavailable[image_id] = source
        elif not os.path.isfile(path):  # if it exists, the scan found it under another name
            missing_by_volume[get_volume(path)][image_id] = source
    if unavailable:
        logger.warning(
            "keeping %d images that cannot be reached; --prune drops them", len(unavailable)
        )
    if not missing_by_volume:
        return unavailable
    image_counts = Counter(get_volume(index_paths.to_absolute(path)) for path in paths)
    for volume, missing in missing_by_volume.items():
        if volume and 2 * len(missing) > image_counts[volume]:
            unavailable |= missing
            logger.warning(
                "keeping %d images that are missing from %s, in case a drive is unplugged; "
                "--prune drops them",
                len(missing),
                format_display_path(volume),
            )
    return unavailable
