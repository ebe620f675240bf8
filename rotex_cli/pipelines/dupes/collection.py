"""The indexed images that `dupes` works on, with byte-identical files merged."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.paths import format_display_path
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import UnreadableImageError, describe_error
from rotex_cli.extraction.tasks import WorkItem, compute_digest
from rotex_cli.features.tiles.method import Tiles
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.log import logger
from rotex_cli.registration.sampling import ImageSampler
from rotex_cli.storage.schema import get_stat_signature


@dataclass(frozen=True, kw_only=True)
class IndexedImage(WorkItem):
    """An image whose file is as it was indexed. `weight` is the file's size in bytes."""

    digest: bytes
    size: tuple[int, int]
    mtime_ns: int
    is_symlink: bool
    resolution: int  # the working resolution of its index
    is_foreign: bool  # it belongs to the index of --against, so it is never a group's first

    @property
    def path(self) -> str:
        return str(self.source)

    def is_identical_to(self, other: IndexedImage) -> bool:
        return (self.digest, self.page) == (other.digest, other.page)

    def has_name_derived_from(self, other: IndexedImage) -> bool:
        """Return whether this file's stem extends `other`'s, as "a (copy)" extends "a"."""
        stem, other_stem = Path(self.path).stem, Path(other.path).stem
        return stem != other_stem and (stem.startswith(other_stem) or stem.endswith(other_stem))

    def load_sampler(self) -> ImageSampler | None:
        """Decode the image at the working resolution, or return `None` if it is unreadable."""
        try:
            return ImageSampler(ImageLoader(self.resolution).load_image(self.source, self.page))
        except UnreadableImageError:
            return None


def _order_identical_files(images: Sequence[IndexedImage]) -> list[IndexedImage]:
    """Put the file to keep first: no symlink, then no derived name, then the earliest path."""
    best, *others = sorted(images, key=lambda image: image.is_symlink)
    for image in others:
        if image.is_symlink == best.is_symlink and best.has_name_derived_from(image):
            best = image
    return [best, *(image for image in images if image is not best)]


class Collection:
    """The selected images of one index. An image's key is `first_key` plus its image ID.

    Attributes:
        identical_files: Each set of byte-identical images, by the key of its first.
        image_ids: The selected images, with only the first of each such set.
        gallery: The tiles of `image_ids`.
        content_ids: The digest and page number of every image in the index, as 20 bytes.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        is_selected: NDArray[np.bool_],
        first_key: int = 0,
        is_foreign: bool = False,
    ) -> None:
        self.snapshot, self.first_key, self._is_foreign = snapshot, first_key, is_foreign
        gallery = snapshot.get_gallery(Tiles.name)
        self.get_image = functools.cache(self._check_image)
        pages = snapshot.reader.read_pages().astype("<u4")[:, None].view(np.uint8)
        self.content_ids = np.hstack([snapshot.get_metadata_column("digest"), pages]).view("V20")[
            :, 0
        ]
        self.identical_files: dict[int, list[IndexedImage]] = {}
        is_selected = is_selected.copy()
        for image_ids in self._find_repeated_content(np.flatnonzero(is_selected)):
            is_selected[image_ids] = False
            if images := list(filter(None, map(self.get_image, image_ids))):
                images = _order_identical_files(images)
                is_selected[images[0].key - first_key] = True
                self.identical_files[images[0].key] = images
        self.image_ids, self.gallery = np.flatnonzero(is_selected), gallery.apply_mask(is_selected)

    def _find_repeated_content(self, image_ids: NDArray[np.intp]) -> list[list[int]]:
        _, labels, counts = np.unique(
            self.content_ids[image_ids], return_inverse=True, return_counts=True
        )
        groups = defaultdict(list)
        for index in np.flatnonzero(counts[labels] > 1):
            groups[labels[index]].append(int(image_ids[index]))
        return list(groups.values())

    def _check_image(self, image_id: int) -> IndexedImage | None:
        """Return the image, or warn and return `None` if its file is missing or has changed."""
        item = self.snapshot.get_item(image_id)
        (metadata,) = self.snapshot.reader.get_metadata()[image_id : image_id + 1]
        path, digest = str(item.source), metadata["digest"].tobytes()
        try:
            status = os.stat(path)
            if get_stat_signature(status) != metadata.item()[:3] and read_digest(path) != digest:
                command = self.snapshot.index_paths.format_index_command()
                raise OSError(f"it has changed since it was indexed; run {command}")
        except OSError as error:
            reason = describe_error(error)
            logger.warning("cannot compare with %s: %s", format_display_path(path), reason)
            return None
        return IndexedImage(
            *(self.first_key + image_id, path, item.page, status.st_size),
            digest=digest,
            size=(int(metadata["width"]), int(metadata["height"])),
            mtime_ns=status.st_mtime_ns,
            is_symlink=os.path.islink(path),
            resolution=self.snapshot.manifest.resolution,
            is_foreign=self._is_foreign,
        )


def read_digest(path: str | Path) -> bytes:
    with open(path, "rb") as file:
        return compute_digest(file)
