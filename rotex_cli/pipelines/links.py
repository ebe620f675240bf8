"""`--link-into`: one directory per class or group, of symbolic links to the images."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import OutputError, describe_error
from rotex_cli.log import logger

MAX_STEM_BYTES = 200  # leaves room for a counter and a suffix in a 255-byte file name
UNASSIGNED_NAME = "unassigned"
_RESERVED_CHARACTERS = re.compile(r'[\x00-\x1f\\:*?"<>|]')


def check_link_directory(directory: str, snapshot: Snapshot) -> None:
    """Raise `OutputError` unless `directory` is writable and either absent or empty."""
    path = Path(os.path.realpath(directory))
    existing = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
    if not existing.is_dir() or not os.access(existing, os.R_OK | os.W_OK):
        raise OutputError(f"cannot write --link-into {directory}; name a writable directory")
    if existing == path and any(path.iterdir()):
        raise OutputError(f"--link-into {directory} is not empty; name a new or empty directory")
    sources = map(snapshot.index_paths.to_absolute, snapshot.manifest.sources)
    if any(map(path.is_relative_to, sources)):
        logger.warning(
            "--link-into %s is inside an indexed directory; move or --exclude it before the next "
            "`rotex index`",
            directory,
        )


def _truncate_name(name: str) -> str:
    return os.fsdecode(os.fsencode(name)[:MAX_STEM_BYTES])


def _convert_to_relative_path(label: str) -> Path:
    """Return a path that stays below its root. A label such as `a/b` gives nested directories."""
    parts = _RESERVED_CHARACTERS.sub("_", label).split("/")
    return Path(*(_truncate_name(part) if part.strip(".") else "_" for part in parts))


def _iter_unused_paths(stem: Path, suffix: str = "") -> Iterator[Path]:
    """Yield those of STEM, STEM-2, STEM-3 and so on, each with `suffix`, that do not exist."""
    for number in itertools.count(1):
        path = stem.with_name(stem.name + (f"-{number}" if number > 1 else "") + suffix)
        if not os.path.lexists(path):
            yield path


def _link_files(directory: Path, paths: Sequence[str]) -> None:
    unused_paths: dict[str, Iterator[Path]] = {}
    for source in dict.fromkeys(Path(path).absolute() for path in paths):
        stem = directory / _truncate_name(source.stem)
        link = next(unused_paths.setdefault(source.name, _iter_unused_paths(stem, source.suffix)))
        try:
            link.symlink_to(source)
        except OSError:  # the file system or the account does not allow links
            shutil.copy2(source, link)


def write_link_directories(
    directory: str, paths_by_name: Mapping[str | None, Sequence[str]]
) -> None:
    """Create a subdirectory of links for each key; `UNASSIGNED_NAME` for the key None.

    Existing files are never replaced. After a failure, the new subdirectories are removed.
    """
    try:
        with contextlib.ExitStack() as cleanup:
            subdirectories = {}
            # A parent's name sorts before its children's, and labels take precedence over None.
            for name in sorted(paths_by_name, key=lambda name: (name is None, name)):
                relative_path = _convert_to_relative_path(name or UNASSIGNED_NAME)
                subdirectories[name] = next(_iter_unused_paths(Path(directory, relative_path)))
                missing = [path for path in subdirectories[name].parents if not path.exists()]
                subdirectories[name].mkdir(parents=True)
                cleanup.callback(shutil.rmtree, (missing or [subdirectories[name]])[-1], True)
            for name, subdirectory in subdirectories.items():
                _link_files(subdirectory, paths_by_name[name])
            cleanup.pop_all()
    except OSError as error:
        raise OutputError(
            f"cannot write --link-into {directory}: {describe_error(error)}; "
            "free space or name another directory"
        ) from None
