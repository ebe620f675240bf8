"""`dupes --move-to`: moving redundant files into a directory, with a log of the moves.

A file is first linked or copied to its destination, then logged, and only then unlinked from its
source. An interruption therefore leaves it complete in at least one place, and a second run
finishes the move.
"""

import contextlib
import csv
import io
import itertools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rotex_cli.database.paths import format_display_path
from rotex_cli.errors import OutputError, describe_error
from rotex_cli.imaging.discovery import canonicalize_path
from rotex_cli.log import logger
from rotex_cli.pipelines.dupes.collection import IndexedImage, read_digest

LOG_NAME = "rotex-moves.csv"
LOG_COLUMNS = "source", "destination", "original"
LOG_ENCODING: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape"}


def _sync_path(path: Path) -> None:
    """Flush a file or directory to disk. Windows can do neither through a read-only handle."""
    if os.name == "posix" and not path.is_symlink():
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _MoveLog:
    def __init__(self, path: Path) -> None:
        self._path, self._rows = path, set[tuple[str, ...]]()
        with contextlib.suppress(FileNotFoundError), path.open(newline="", **LOG_ENCODING) as file:
            self._rows.update(map(tuple, csv.reader(file)))

    def append_row(self, *row: str) -> None:
        """Append `row` durably, unless an interrupted run has logged it. No partial row remains."""
        if row in self._rows:
            return
        csv.writer(text := io.StringIO()).writerows([row] if self._rows else [LOG_COLUMNS, row])
        size = self._path.stat().st_size if self._path.exists() else 0
        try:
            with self._path.open("a", newline="", **LOG_ENCODING) as file:
                file.write(text.getvalue())
            _sync_path(self._path)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(self._path, size)
            raise
        self._rows.add(row)


def _is_interrupted_move(image: IndexedImage, destination: Path) -> bool:
    """Return whether the existing `destination` is a separate, complete duplicate of the file."""
    status = destination.lstat()
    is_same_inode = os.path.samestat(status, os.lstat(image.path))
    if canonicalize_path(destination) == canonicalize_path(image.path) or (
        is_same_inode and status.st_nlink == 1
    ):
        return False
    if image.is_symlink or destination.is_symlink():
        are_symlinks = image.is_symlink and destination.is_symlink()
        return are_symlinks and os.readlink(destination) == os.readlink(image.path)
    return destination.is_file() and read_digest(destination) == image.digest


def _choose_destination(image: IndexedImage, directory: Path) -> Path:
    """Return the file's path relative to the working directory, or to the root, under `directory`.

    If another file has that name, a number is inserted before the suffix.
    """
    source = Path(image.path)
    base = Path.cwd() if source.is_relative_to(Path.cwd()) else source.anchor
    preferred = directory / source.relative_to(base)
    alternatives = (preferred.with_stem(f"{source.stem}.{n}") for n in itertools.count(1))
    return next(
        path
        for path in itertools.chain([preferred], alternatives)
        if not os.path.lexists(path) or _is_interrupted_move(image, path)
    )


def _duplicate_file(image: IndexedImage, destination: Path) -> None:
    """Create `destination` atomically, as a hard link or else as a verified copy."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(image.path, destination, follow_symlinks=False)
    except OSError:  # another file system, or one without hard links
        temporary = destination.with_name(f".rotex-{image.digest.hex()}.tmp")
        try:
            temporary.unlink(missing_ok=True)
            shutil.copy2(image.path, temporary, follow_symlinks=False)
            _sync_path(temporary)
            if not image.is_symlink and read_digest(temporary) != image.digest:
                raise OSError("the copy differs from the file") from None
            if os.path.lexists(destination):
                raise FileExistsError(f"{destination} was created meanwhile") from None
            temporary.rename(destination)
        finally:
            temporary.unlink(missing_ok=True)
    _sync_path(destination.parent)


def _find_changed_file(*images: IndexedImage) -> str | None:
    for image in images:
        with contextlib.suppress(OSError):
            if read_digest(image.path) == image.digest:
                continue
        return format_display_path(image.path)
    return None


def move_files(
    pairs: Iterable[tuple[IndexedImage, IndexedImage]], directory: str
) -> dict[str, str]:
    """Move the first file of each (redundant, original) pair into `directory`.

    A pair is skipped with a warning unless both files still have their indexed digests.

    Returns:
        The destination of each moved file, by its source path.

    Raises:
        OutputError: A move failed. That file and all later ones stay at their sources.
    """
    root, destinations, log = Path(os.path.abspath(directory)), dict[str, str](), None
    # Symlinks go first, while their targets can still be checked.
    for image, original in sorted(pairs, key=lambda pair: not pair[0].is_symlink):
        name = format_display_path(image.path)
        if changed_path := _find_changed_file(image, original):
            logger.warning("not moving %s: %s has changed or is missing", name, changed_path)
            continue
        try:
            if not os.access(os.path.dirname(image.path), os.W_OK):
                raise PermissionError("its directory is read-only")
            log = log or _MoveLog(root / LOG_NAME)
            if not os.path.lexists(destination := _choose_destination(image, root)):
                _duplicate_file(image, destination)
            log.append_row(image.path, str(destination), original.path)
            os.unlink(image.path)
        except (OSError, csv.Error) as error:
            raise OutputError(
                f"cannot move {name} to --move-to {directory}: {describe_error(error)}; no file is "
                f"lost and {len(destinations)} were moved, so correct the cause and run this again"
            ) from None
        destinations[image.path] = str(destination)
    return destinations
