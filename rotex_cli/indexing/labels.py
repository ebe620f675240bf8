"""Assigning labels: from the directory below a label root, from a pattern, or from a label file."""

import contextlib
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.paths import (
    IndexPaths,
    find_nearest_ancestor,
    format_display_path,
    get_directory_prefix,
    iter_ancestors,
)
from rotex_cli.errors import InvalidArgumentError, LabelError, describe_error
from rotex_cli.indexing.label_file import LabelFile
from rotex_cli.indexing.label_matching import LabelMatcher
from rotex_cli.indexing.transaction import IndexTransaction
from rotex_cli.log import logger
from rotex_cli.storage.schema import NO_LABEL, Manifest


def compile_label_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise InvalidArgumentError(
            f"the label pattern {pattern!r} is not a regular expression ({error}); "
            r"try one such as '^([a-z]+)\.'"
        ) from None


def _search_label(pattern: re.Pattern[str], path: str, path_below_root: str) -> str:
    """Return the first match in the path below the label root, the file name, or the whole path."""
    for text in path_below_root, os.path.basename(path), path:
        if match := pattern.search(text.replace(os.sep, "/")):
            return match["label" if "label" in pattern.groupindex else min(1, pattern.groups)] or ""
    return ""


def _find_common_roots(directories: Collection[str]) -> set[str]:
    """Return the deepest common ancestor of `directories` on each drive.

    A single directory gives no root, since it may be a class whose siblings are added later.
    """
    by_drive = defaultdict(list)
    for directory in directories:
        by_drive[os.path.splitdrive(directory)[0]].append(directory)
    return {os.path.commonpath(group) for group in by_drive.values() if len(group) > 1}


def _map_directories(index_paths: IndexPaths, prefixes: Iterable[bytes]) -> dict[bytes, str]:
    return {prefix: index_paths.to_absolute_directory(prefix) for prefix in set(prefixes)}


class Labeler:
    """Labels the images of one update, and records the label names and roots in `manifest`.

    `requested_sources` are the canonical paths that this update names.
    """

    def __init__(
        self, transaction: IndexTransaction, manifest: Manifest, requested_sources: Collection[str]
    ) -> None:
        index_paths = transaction.index_paths
        self._index_paths, self._manifest = index_paths, manifest
        self._requested_sources = set(requested_sources)
        self._stored_labels = set(manifest.labels)
        if manifest.label_roots is None:
            prefixes = map(get_directory_prefix, transaction.table.paths)
            self._stored_roots = _find_common_roots(
                _map_directories(index_paths, prefixes).values()
            )
        else:
            self._stored_roots = set(map(index_paths.to_absolute, manifest.label_roots))
        self._matcher: LabelMatcher | None = None
        manifest.label_digest = None
        if manifest.label_file is not None:
            self._matcher = self._read_label_file(index_paths.to_absolute(manifest.label_file))
            self._restore_matches(self._matcher, transaction)

    def _read_label_file(self, path: str) -> LabelMatcher:
        name = format_display_path(path)
        try:
            with open(path, "rb") as file:
                data = file.read()
        except OSError as error:
            raise LabelError(
                f"cannot read the label file {name}: {describe_error(error)}; "
                "name it with --labels, or go back to directory labels with --labels ''"
            ) from None
        self._manifest.label_digest = hashlib.sha256(data).hexdigest()[:32]
        label_file = LabelFile(name, data)
        return LabelMatcher(label_file, os.path.dirname(path), self._index_paths.directory)

    def _restore_matches(self, matcher: LabelMatcher, transaction: IndexTransaction) -> None:
        """Give `matcher` the matches of the last update, if that read the same label file."""
        reader, to_absolute = transaction.reader, self._index_paths.to_absolute
        if reader is None or reader.manifest.label_file != self._manifest.label_file:
            return
        if (matches := reader.read_label_matches()) is not None:
            matcher.matches = {text: to_absolute(path) for text, path in matches.items()}
            return
        # Release 0.2.0 recorded no matches, so they are recomputed from the stored paths.
        paths = [*map(to_absolute, transaction.table.paths)]
        with contextlib.suppress(LabelError):
            matcher.match_labels(paths, (), {*map(to_absolute, reader.manifest.sources)}, {})

    @property
    def label_matches(self) -> dict[str, str] | None:
        """The stored path that each path in the label file has matched; None without a file."""
        if self._matcher is None:
            return None
        to_stored = self._index_paths.to_stored
        return {text: os.fsdecode(to_stored(path)) for text, path in self._matcher.matches.items()}

    def _update_roots(
        self, paths: Sequence[bytes], directories: Iterable[str], sources: set[str]
    ) -> set[str]:
        """Return the stored roots that still apply to a source, and new ones for images with none.

        Sources that are named together share a root; every other source has its own.
        """
        source_directories = {s if os.path.isdir(s) else os.path.dirname(s) for s in sources}
        ancestors = {path for source in source_directories for path in iter_ancestors(source)}
        roots = {
            root
            for root in self._stored_roots
            if root in ancestors or find_nearest_ancestor(root, source_directories)
        }
        requested: dict[str, set[str]] = defaultdict(set)  # source -> directories with images
        others: dict[str, set[str]] = defaultdict(set)
        for directory in directories:
            if source := find_nearest_ancestor(directory, self._requested_sources):
                requested[source].add(directory)
            elif source := find_nearest_ancestor(directory, sources):
                others[source].add(directory)
        requested_files = {self._index_paths.to_stored(s): s for s in self._requested_sources}
        for file in map(requested_files.__getitem__, requested_files.keys() & paths):
            requested[file].add(os.path.dirname(file))

        def lacks_root(group: set[str]) -> bool:
            return not all(find_nearest_ancestor(directory, roots) for directory in group)

        if rootless := set().union(*filter(lacks_root, requested.values())):
            roots |= (
                _find_common_roots(rootless)
                or self._find_roots_of_stored_labels(rootless)
                or _find_common_roots(rootless.union(*requested.values()))
            )
        for source in sorted(others):
            if lacks_root(others[source]):
                roots |= _find_common_roots(others[source])
        return roots

    def _find_roots_of_stored_labels(self, directories: set[str]) -> set[str]:
        """Return the roots that would give `directories` labels that the index already has."""
        return {
            root
            for directory in directories
            for root in iter_ancestors(directory)
            if os.path.relpath(directory, root).replace(os.sep, "/") in self._stored_labels
        }

    def assign_labels(
        self,
        paths: Sequence[bytes],
        pages: Sequence[int],
        unread_paths: Iterable[bytes] = (),
        renamed: Mapping[bytes, bytes] | None = None,
    ) -> NDArray[np.int32]:
        """Return the (len(paths),) indices into the manifest's labels, or NO_LABEL.

        `pages` has the images' page numbers, or is empty if `paths` are whole files.
        `unread_paths` affect only the label roots and the matching of a label file's rows.
        `renamed` maps the old paths of renamed files to their new ones.
        """
        manifest, to_absolute = self._manifest, self._index_paths.to_absolute
        all_paths = [*paths, *unread_paths]
        prefixes = [*map(get_directory_prefix, all_paths)]
        directories = _map_directories(self._index_paths, prefixes)
        sources = set(map(to_absolute, manifest.sources))
        roots = self._update_roots(all_paths, directories.values(), sources)
        manifest.label_roots = sorted(map(self._index_paths.to_stored_source, roots))
        root_lengths = {
            prefix: len(os.path.join(find_nearest_ancestor(directory, roots) or directory, ""))
            for prefix, directory in directories.items()
        }
        if self._matcher:
            new_paths = {to_absolute(old): to_absolute(new) for old, new in (renamed or {}).items()}
            absolute_paths = [*map(to_absolute, all_paths)]
            labels = self._matcher.match_labels(absolute_paths, pages, sources, new_paths)
        elif manifest.label_pattern:
            pattern = compile_label_pattern(manifest.label_pattern)
            labels = [
                _search_label(pattern, path, path[root_lengths[prefix] :])
                for path, prefix in zip(map(to_absolute, paths), prefixes, strict=False)
            ]
        else:
            directory_labels = {
                prefix: directory[root_lengths[prefix] :].replace(os.sep, "/")
                for prefix, directory in directories.items()
            }
            labels = [*map(directory_labels.__getitem__, prefixes)]
        del labels[len(paths) :]
        manifest.labels = sorted(set(labels) - {""})
        label_ids = {label: index for index, label in enumerate(manifest.labels)} | {"": NO_LABEL}
        return np.fromiter(map(label_ids.__getitem__, labels), np.int32, len(labels))

    def log_warnings(self) -> None:
        """Log what the last `assign_labels` call could not use."""
        if self._manifest.label_pattern and not self._manifest.labels:
            logger.warning("the label pattern matches no path, so no image has a label")
        for warning in self._matcher.iter_warnings() if self._matcher else ():
            logger.warning("%s", warning)
