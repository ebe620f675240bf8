"""Random access to the indexed images by ID, for programs that page through them."""

import collections
import os
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.paths import format_display_path, get_directory_prefix
from rotex_cli.database.snapshot import ImageFilter, Snapshot


class CatalogEntry(NamedTuple):
    image_id: int  # from 0, in order of path and page; an update may change it
    key: int  # CRC-32 of the stored path and the page; stable across updates
    file: str  # absolute path
    page: int | None
    label: str | None
    width: int
    height: int

    @property
    def path(self) -> str:
        """The path as the commands print it."""
        return format_display_path(self.file)


def _compute_key(stored_path: bytes, page: int) -> int:
    return zlib.crc32(b"%b\0%d" % (stored_path, page))


class Catalog:
    """The images of one snapshot. `version` changes whenever the index file does."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._reader = snapshot, snapshot.reader
        file_stat = self._reader.file_stat
        self.version = f"{file_stat.st_ino:x}-{file_stat.st_size:x}-{file_stat.st_mtime_ns:x}"

    def __len__(self) -> int:
        return len(self._snapshot)

    def __getitem__(self, image_id: int) -> CatalogEntry:
        if not 0 <= image_id < len(self):
            raise IndexError(image_id)
        stored_path, page = self._reader.read_path_and_page(image_id)
        metadata = self._reader.get_metadata()[image_id : image_id + 1][0]
        return CatalogEntry(
            image_id,
            _compute_key(stored_path, page),
            self._snapshot.index_paths.to_absolute(stored_path),
            page or None,
            self._snapshot.get_label(image_id),
            int(metadata["width"]),
            int(metadata["height"]),
        )

    def select_image_ids(self, image_filter: ImageFilter) -> NDArray[np.intp]:
        return np.flatnonzero(self._snapshot.select_images(image_filter))

    def find_by_id(self, image_id: int, key: int | None = None) -> CatalogEntry | None:
        """Return the entry at `image_id`; or, given its `key`, wherever an update has moved it."""
        if 0 <= image_id < len(self) and key in (None, (entry := self[image_id]).key):
            return entry
        if key is None:
            return None
        pages = self._reader.read_pages().tolist()
        keys = map(_compute_key, self._reader.iter_paths(), pages, strict=False)
        return next((self[new_id] for new_id, other in enumerate(keys) if other == key), None)

    def find_by_path(self, path: str, page: int | None) -> CatalogEntry | None:
        """Return the entry for a result's `path` and `page`."""
        stored_path = self._snapshot.index_paths.to_stored(os.path.abspath(path))
        first_id = self._reader.bisect_paths(stored_path)
        # Search backwards from the ID that the page has if no earlier page is missing.
        for image_id in reversed(range(first_id, min(first_id + (page or 1), len(self)))):
            if self._reader.read_path_and_page(image_id) == (stored_path, page or 0):
                return self[image_id]
        return None

    def count_images_by_directory(self) -> dict[str, int]:
        """Return the number of images directly in each directory, keyed by absolute path."""
        counts = collections.Counter(map(get_directory_prefix, self._reader.iter_paths()))
        index_paths = self._snapshot.index_paths
        return {index_paths.to_absolute_directory(prefix): n for prefix, n in counts.items()}
