"""The `export` pipeline: one pooled vector for each image."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database.snapshot import ImageFilter, Snapshot
from rotex_cli.retrieval.gallery import find_common_images

BATCH_SIZE = 4096  # images


class Features(NamedTuple):
    """Parallel columns, with one entry for each image that has descriptors."""

    path: list[str]
    label: list[str | None]
    vector: NDArray[np.float32]  # (images, dimensions)
    page: list[int | None]
    pixel_size_um: list[float | None]  # None if the file does not record it


def iter_feature_batches(
    snapshot: Snapshot, method: str | None, image_filter: ImageFilter
) -> Iterator[Features]:
    """Yield the features of the images of `image_filter`, BATCH_SIZE images at a time.

    If `method` names several methods, their vectors are concatenated.
    """
    galleries = snapshot.get_galleries(method, image_filter)
    pixel_sizes = snapshot.get_pixel_sizes_um()
    for image_ids in itertools.batched(
        find_common_images(galleries).tolist(), BATCH_SIZE, strict=False
    ):
        paths, pages = zip(*map(snapshot.get_display_path, image_ids), strict=True)
        yield Features(
            list(paths),
            [*map(snapshot.get_label, image_ids)],
            np.hstack([gallery.pool_descriptors(np.array(image_ids)) for gallery in galleries]),
            list(pages),
            [pixel_sizes[image_id] for image_id in image_ids],
        )


def concatenate_features(batches: Sequence[Features]) -> Features:
    def concatenate_column(name: str) -> list[Any]:
        return [value for batch in batches for value in getattr(batch, name)]

    vectors = [batch.vector for batch in batches] or [np.zeros((0, 0), np.float32)]
    return Features(
        concatenate_column("path"),
        concatenate_column("label"),
        np.concatenate(vectors),
        concatenate_column("page"),
        concatenate_column("pixel_size_um"),
    )
