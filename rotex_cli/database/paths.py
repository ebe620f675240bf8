"""Conversions between stored, absolute and displayed paths."""

import functools
import os
import shlex
from collections.abc import Collection, Iterator

DEFAULT_INDEX = "rotex.h5"
DIRECTORY_CACHE_SIZE = 4096
UNSAFE_PREFIXES = tuple("-=+@\t\r")  # of an option, or of a spreadsheet formula


class IndexPaths:
    """The location of an index, whose image paths are stored relative to its directory.

    `index` defaults to $ROTEX_INDEX, and then to ./rotex.h5. `given` is the path as the caller
    spelled it, and `file` is absolute, with links resolved.
    """

    def __init__(self, index: str | os.PathLike[str] | None) -> None:
        self.given = os.fspath(index or os.environ.get("ROTEX_INDEX") or DEFAULT_INDEX)
        self.file = os.path.realpath(os.path.expanduser(self.given))
        self.directory = os.path.dirname(self.file)
        cache = functools.lru_cache(DIRECTORY_CACHE_SIZE)
        self._get_absolute_prefix = cache(self._compute_absolute_prefix)
        self._get_stored_prefix = cache(self._compute_stored_prefix)

    def _compute_absolute_prefix(self, stored_directory: str) -> str:
        return os.path.join(os.path.normpath(os.path.join(self.directory, stored_directory)), "")

    def _compute_stored_prefix(self, absolute_directory: str) -> str:
        relative = self.to_stored_source(absolute_directory or os.sep)
        return "" if relative == os.curdir else relative + "/"

    def to_absolute(self, stored: bytes | str) -> str:
        directory, _, name = os.fsdecode(stored).rpartition("/")
        if name in (os.curdir, os.pardir):
            return os.path.normpath(os.path.join(self.directory, directory, name))
        return self._get_absolute_prefix(directory) + name

    def to_absolute_directory(self, stored_prefix: bytes) -> str:
        """Return the absolute path for a result of `get_directory_prefix`."""
        return self.to_absolute(stored_prefix + b".")

    def to_stored(self, absolute: str) -> bytes:
        """Return the stored form of a file's path."""
        directory, _, name = absolute.rpartition(os.sep)
        return os.fsencode(self._get_stored_prefix(directory) + name)

    def to_stored_source(self, absolute: str) -> str:
        """Return the stored form of any path. The index's own directory becomes "."."""
        if os.path.splitdrive(absolute)[0] == os.path.splitdrive(self.directory)[0]:
            absolute = os.path.relpath(absolute, self.directory)
        return absolute.replace(os.sep, "/")

    def format_index_command(self, *arguments: str) -> str:
        """Return a `rotex index` command line for this index, quoted for a message."""
        index_option = [] if self.file == IndexPaths(None).file else ["--index", self.given]
        return f"`{shlex.join(['rotex', 'index', *arguments, *index_option])}`"


def get_directory_prefix(stored: bytes) -> bytes:
    """Return a stored path up to and including its last slash."""
    return stored[: stored.rfind(b"/") + 1]


def iter_ancestors(path: str) -> Iterator[str]:
    """Yield `path`, and then each directory above it."""
    yield path
    while (parent := os.path.dirname(path)) != path:
        yield (path := parent)


def find_nearest_ancestor(path: str, candidates: Collection[str]) -> str | None:
    """Return the deepest of `candidates` that is `path` or contains it."""
    return next((ancestor for ancestor in iter_ancestors(path) if ancestor in candidates), None)


@functools.lru_cache(DIRECTORY_CACHE_SIZE)
def _compute_relative_prefix(directory: str, start: str) -> str:
    relative = os.path.relpath(directory, start)
    return "" if relative == os.curdir else relative + os.sep


def format_display_path(absolute: str) -> str:
    """Return the path relative to the working directory, in a form safe for shells and CSV.

    It stays absolute if the two have only the root in common.
    """
    working_directory = os.getcwd()
    if absolute.split(os.sep, 2)[:2] != working_directory.split(os.sep, 2)[:2]:
        return absolute
    if working_directory.startswith(absolute):
        path = os.path.relpath(absolute, working_directory)
    else:
        directory, _, name = absolute.rpartition(os.sep)
        path = _compute_relative_prefix(directory, working_directory) + name
    return os.path.join(os.curdir, path) if path.startswith(UNSAFE_PREFIXES) else path
