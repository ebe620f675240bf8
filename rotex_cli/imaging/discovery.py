"""Finding the image files under directories, each exactly once."""

import fnmatch
import os
import re
import stat
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence

from rotex_cli.errors import describe_error

IMAGE_SUFFIXES = tuple(
    f".{suffix}"
    for group in (
        "jpg jpeg jpe jfif mpo png apng tif tiff btf tf8 webp avif heic heif hif bmp dib gif",
        "pnm pbm pgm ppm pfm jp2 j2k j2c jpc jpf jpx jxl ras sun svg svgz exr hdr rgbe dds tga",
        "lsm stk qptiff gel scn svs ndpi bif ptif ptiff tx",  # TIFF under other names
        "dm3 dm4 mrc mrcs",
        "dng nef nrw cr2 cr3 crw arw sr2 srf raf orf rw2 rwl pef srw mrw erf 3fr iiq",
    )
    for suffix in group.split()
)
COMPRESSION_SUFFIXES = ".gz", ".bz2", ".xz", ".zst"
NO_SUFFIX = "without a suffix"
SYSTEM_DIRECTORY_NAMES = frozenset(
    {"@eaDir", "__MACOSX", "$RECYCLE.BIN", "#recycle", "System Volume Information"}
)


def canonicalize_path(path: str | os.PathLike[str]) -> str:
    """Return an absolute path with symlinks resolved, except the last, which may be a label."""
    directory, name = os.path.split(os.fspath(path).rstrip(os.sep) or os.sep)
    if name in ("", os.curdir, os.pardir):
        return os.path.realpath(path)
    return os.path.join(os.path.realpath(directory), name)


def split_page_suffix(name: str) -> tuple[str, int | None]:
    """Split `FILE#PAGE` into the path and the page number, unless `name` itself exists."""
    match = re.fullmatch(r"(.+)#([0-9]{1,9})", name, re.DOTALL)
    if match and not os.path.lexists(name) and os.path.isfile(match[1]):
        return match[1], int(match[2])
    return name, None


def get_file_identity(path: str) -> tuple[int, int] | str:
    """Return (device, inode); or the real path on a network drive that has no inodes."""
    status = os.stat(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


class Exclusions:
    """Glob patterns, each matching consecutive path components: `thumbs`, `*.gif`, `a/b*`."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        globs = [
            prefix + pattern.removeprefix("./").rstrip("/") + suffix
            for pattern in patterns
            for prefix in ("", "*/")
            for suffix in ("", "/*")
        ]
        self._regex = re.compile("|".join(map(fnmatch.translate, globs))) if globs else None

    def is_excluded(self, path: str, source: str) -> bool:
        """Return whether `path`, found under `source`, is excluded.

        A pattern may include the source's ancestors, but one that matches only them is ignored.
        """
        if not self._regex or path == source:
            return False
        path, parent = path.replace(os.sep, "/"), os.path.dirname(source).replace(os.sep, "/")
        return bool(self._regex.match(path[len(parent) :] if self._regex.match(parent) else path))


class DirectoryScan:
    """Iterates over (path, stat result) for the images under the canonical `sources`.

    Symlinked directories are visited last, and only if no other path led there. After iteration,
    `unreadable` maps the paths that could not be examined to the reasons, and `unsupported`
    counts every other visible file by suffix.
    """

    def __init__(
        self,
        sources: Sequence[str],
        exclusions: Exclusions | None = None,
        uncounted_files: Iterable[str] = (),
    ) -> None:
        self._sources = sorted(set(sources))
        self._uncounted_files = set(uncounted_files)  # left out of `unsupported`
        self._exclusions = exclusions or Exclusions()
        self._source_by_directory: dict[tuple[int, int] | str, str] = {}
        self.unsupported = Counter[str]()
        self.unreadable: dict[str, str] = {}

    def __iter__(self) -> Iterator[tuple[str, os.stat_result]]:
        directories = [source for source in self._sources if os.path.isdir(source)]
        named_files = set(self._sources).difference(directories)
        queue = deque((path, path) for path in sorted(directories, key=os.path.islink))
        while queue:
            yield from self._scan_directory(*queue.popleft(), queue, named_files)
        for path in sorted(named_files):
            try:
                status = os.stat(path)
                if stat.S_ISREG(status.st_mode) and not self._was_scanned(path):
                    yield path, status
            except OSError as error:
                self.unreadable[path] = describe_error(error)

    def _was_scanned(self, path: str) -> bool:
        """Return whether a file that is a source was also found in a directory."""
        directory, name = os.path.split(path)
        source = self._source_by_directory.get(get_file_identity(directory))
        if source is None or _is_hidden(name) or not _has_image_suffix(name):
            return False
        return not self._exclusions.is_excluded(path, source)

    def _scan_directory(
        self, directory: str, source: str, queue: deque[tuple[str, str]], named_files: set[str]
    ) -> Iterator[tuple[str, os.stat_result]]:
        try:
            if (identity := get_file_identity(directory)) in self._source_by_directory:
                return
            self._source_by_directory[identity] = source
            with os.scandir(directory) as listing:
                entries = deque(sorted(listing, key=lambda entry: entry.name))
        except OSError as error:
            self.unreadable[directory] = describe_error(error)
            return
        subdirectories: list[tuple[str, str]] = []
        while entries:
            entry = entries.popleft()  # a DirEntry caches its stat result, so release each one
            if _is_hidden(entry.name) or self._exclusions.is_excluded(entry.path, source):
                continue
            try:
                if entry.is_dir():
                    (queue if entry.is_symlink() else subdirectories).append((entry.path, source))
                elif not _has_image_suffix(entry.name):
                    if entry.path not in named_files and entry.path not in self._uncounted_files:
                        self.unsupported[_get_suffix(entry.name)] += 1
                elif stat.S_ISREG((status := entry.stat()).st_mode):
                    yield entry.path, status
            except OSError as error:
                if _has_image_suffix(entry.name):
                    self.unreadable[entry.path] = describe_error(error)
        queue.extendleft(reversed(subdirectories))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in SYSTEM_DIRECTORY_NAMES


def _has_image_suffix(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def _get_suffix(name: str) -> str:
    """Return the lowercase suffix; with the preceding one for a compressed file, as `.nii.gz`."""
    stem, suffix = os.path.splitext(name.lower())
    if suffix in COMPRESSION_SUFFIXES:
        return os.path.splitext(stem)[1] + suffix
    return suffix or NO_SUFFIX


def list_images(path: str) -> list[str]:
    """Return the sorted image paths under a directory, prefixed by `path`; or a file itself."""
    if not os.path.isdir(path):
        return [path]
    return sorted(image_path for image_path, _ in DirectoryScan([path]))
