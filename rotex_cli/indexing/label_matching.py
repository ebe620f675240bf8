"""Matching the rows of a label file to indexed images."""

import functools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from rotex_cli.database.paths import find_nearest_ancestor, format_display_path
from rotex_cli.errors import LabelError
from rotex_cli.indexing.label_file import (
    MAX_REPORTED_ROWS,
    UNCLOSED_QUOTE_MESSAGE,
    LabelFile,
    LabelRow,
)

PAGE_SUFFIX_PATTERN = re.compile(r"(.+)#([0-9]{1,9})")


def _fold_path(path: str) -> str:
    """Normalize case and accents, as Windows and macOS do when they compare paths."""
    return unicodedata.normalize("NFC", path).casefold()


class _FileLookup:
    """Finds the indexed files that a path in a label file can mean."""

    def __init__(
        self, paths: Collection[str], base_tiers: Sequence[set[str]], sources: Collection[str]
    ) -> None:
        """`base_tiers` has the directories that relative paths start from, by priority."""
        self._paths, self._base_tiers, self._sources = paths, base_tiers, sources
        self._paths_by_name: dict[str, list[str]] = defaultdict(list)
        for path in paths:
            self._paths_by_name[_fold_path(os.path.basename(path))].append(path)
        self._resolve_directory = functools.cache(self._resolve_directory_uncached)

    def _resolve_directory_uncached(self, directory: str, tier: int) -> set[str]:
        joined = [os.path.join(base, directory) for base in self._base_tiers[tier]]
        return {*map(os.path.abspath, joined), *map(os.path.realpath, joined)}

    def find_files(self, text: str) -> list[str]:
        """Return exact matches, else matches in any case, else all files with a bare name."""
        directory, name = os.path.split(text.replace("\\", "/"))
        same_name = self._paths_by_name.get(_fold_path(name), [])
        for tier in range(len(self._base_tiers)) if same_name else ():
            candidates = [os.path.join(d, name) for d in self._resolve_directory(directory, tier)]
            if exact := [path for path in candidates if path in self._paths]:
                return exact
            folded = set(map(_fold_path, candidates))
            if inexact := [path for path in same_name if _fold_path(path) in folded]:
                return inexact
            if any(map(self._is_unindexed_source_file, candidates)):
                return []
        return [] if directory else same_name

    def _is_unindexed_source_file(self, path: str) -> bool:
        """Return whether `path` exists in a source: it has then been skipped or excluded."""
        return os.path.lexists(path) and bool(find_nearest_ancestor(path, self._sources))


class LabelMatcher:
    """Assigns a label file's labels to images.

    `matches` maps each path in the file to the absolute path that it first matched. It is stored
    in the index, so that a label does not pass to another file when its own is deleted.
    """

    def __init__(self, label_file: LabelFile, file_directory: str, index_directory: str) -> None:
        self._label_file = label_file
        self._file_directory, self._index_directory = file_directory, index_directory
        self._unmatched_rows: list[LabelRow] = []
        self.matches: dict[str, str] = {}

    def match_labels(
        self,
        paths: Sequence[str],
        pages: Sequence[int],
        sources: Collection[str],
        renamed: Mapping[str, str],
    ) -> list[str]:
        """Return the label of each of the absolute `paths`, or "".

        `pages` has the page numbers of the first images; the remaining paths are unread files.
        `renamed` maps the old paths of renamed files to their new ones.
        """
        image_ids: dict[str, list[int]] = defaultdict(list)
        for image_id, path in enumerate(paths):
            image_ids[path].append(image_id)
        bases = {self._file_directory, *filter(os.path.isdir, sources)}
        lookup = _FileLookup(image_ids, [bases, {self._index_directory}], sources)
        for line_number, text in self._label_file.quoted_paths:
            if lookup.find_files(text) or lookup.find_files(text.rpartition("#")[0]):
                raise self._label_file.make_error(line_number, UNCLOSED_QUOTE_MESSAGE)
        matches: dict[str, str] = {}
        rows_by_image: dict[int, LabelRow] = {}
        self._unmatched_rows = []
        for row in self._label_file.rows:
            text, page = self._split_page(row, lookup)
            file = self._choose_file(row, text, lookup.find_files(text), image_ids, renamed)
            if file:
                matches[text] = file
            selected_ids = image_ids.get(file, [])
            if page is not None:
                selected_ids = self._select_page(row, page, selected_ids, pages)
            if not selected_ids:
                self._unmatched_rows.append(row)
            for image_id in selected_ids if row.label else ():
                if (earlier := rows_by_image.setdefault(image_id, row)).label != row.label:
                    raise LabelError(
                        f"{self._label_file.name}, lines {earlier.line_number} and "
                        f"{row.line_number}: {row.path} is labelled both {earlier.label!r} and "
                        f"{row.label!r}; remove one of them"
                    )
        self.matches = matches
        return [rows_by_image[i].label if i in rows_by_image else "" for i in range(len(paths))]

    def _split_page(self, row: LabelRow, lookup: _FileLookup) -> tuple[str, int | None]:
        """Return the row's file and page, from `FILE#PAGE` or from the page column."""
        match = PAGE_SUFFIX_PATTERN.fullmatch(row.path)
        if not match or lookup.find_files(row.path):
            return row.path, row.page
        if row.page not in (None, int(match[2])):
            message = f"the path is {row.path} but page is {row.page}; give the page once"
            raise self._label_file.make_error(row.line_number, message)
        return match[1], int(match[2])

    def _choose_file(
        self,
        row: LabelRow,
        text: str,
        candidates: list[str],
        indexed: Collection[str],
        renamed: Mapping[str, str],
    ) -> str:
        """Return the file that `text` means, which may no longer be indexed; or ""."""
        previous = self.matches.get(text)
        if previous and previous not in indexed:
            return renamed[previous] if renamed.get(previous) in candidates else previous
        if len(candidates) > 1:
            first, second = map(format_display_path, sorted(candidates)[:2])
            message = f"{row.path} could be {first} or {second}; give more of its path"
            raise self._label_file.make_error(row.line_number, message)
        return previous or next(iter(candidates), "")

    def _select_page(
        self, row: LabelRow, page: int, image_ids: list[int], pages: Sequence[int]
    ) -> list[int]:
        """Return the ID of `page` among a file's images. 0 and 1 both mean a file's only page."""
        read_ids = [image_id for image_id in image_ids if image_id < len(pages)]
        if page == 0 and len(read_ids) > 1:
            message = f"page is 0, but the pages of {row.path} count from 1; correct the numbers"
            raise self._label_file.make_error(row.line_number, message)
        return [image_id for image_id in read_ids if max(1, pages[image_id]) == max(1, page)]

    def iter_warnings(self) -> Iterator[str]:
        """Yield the warnings of the last `match_labels` call, and those of the file."""
        if unmatched_count := len(self._unmatched_rows):
            examples = ", ".join(map(self._describe_row, self._unmatched_rows[:MAX_REPORTED_ROWS]))
            yield (
                f"{unmatched_count} of the {len(self._label_file.rows)} rows of "
                f"{self._label_file.name} match no indexed image: {examples}"
                + ", ..."
                * (unmatched_count > MAX_REPORTED_ROWS)
            )
        yield from self._label_file.iter_warnings()

    def _describe_row(self, row: LabelRow) -> str:
        description = f"{row.path or 'an empty path'} (line {row.line_number})"
        if row.page is None and (previous := self.matches.get(row.path)):
            description += f" which was {format_display_path(previous)}"
        return description
