"""Whole-image descriptors of query images, from the index where it has them."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence

from rotex_cli.database.snapshot import Snapshot
from rotex_cli.extraction.tasks import ExtractionTask, PageFeatures
from rotex_cli.features.base import QuantizedMethod
from rotex_cli.imaging.discovery import canonicalize_path
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.inputs import (
    ItemOutput,
    QueryBatch,
    QueryItem,
    batch_queries,
    map_query_images,
)
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.storage.schema import get_stat_signature


def extract_query_descriptors(
    images: Iterable[ImageSource],
    galleries: Sequence[Gallery],
    resolution: int,
    region: Region | None,
    jobs: int | None,
    snapshot: Snapshot | None = None,
) -> Iterator[QueryBatch[PageFeatures]]:
    """Yield the queries in order, with their descriptors under each gallery's method.

    The features are None for a query that failed or is textureless. A file that `snapshot` holds,
    and that is unchanged, is not decoded again.
    """
    methods = [gallery.method for gallery in galleries]
    codebooks = {
        gallery.method.name: gallery.model
        for gallery in galleries
        if isinstance(gallery.method, QuantizedMethod) and gallery.model
    }
    scale = None if snapshot is None else snapshot.intensity_scale
    extraction = ExtractionTask(methods, resolution, codebooks, region, intensity_scale=scale)
    task = functools.partial(_run_extraction, extraction)
    strictest = max(methods, key=lambda method: method.min_side_pixels)

    def find_stored(item: QueryItem) -> ItemOutput[PageFeatures] | None:
        if not snapshot or region is not None:
            return None
        return _read_stored_features(snapshot, [method.name for method in methods], item)

    for batch in map_query_images(batch_queries(images), task, jobs, find_cached=find_stored):
        for result, features in batch:
            if features is None:
                continue
            if region and min(features.size) < strictest.min_side_pixels:
                width, height = features.size
                result.error = (
                    f"a region of {width} x {height} pixels is too small for {strictest.name}; "
                    f"give {strictest.min_side_pixels} or more a side"
                )
            else:
                result.textureless = len(features.descriptors) < len(galleries)
        yield [
            (result, None if result.error or result.textureless else features)
            for result, features in batch
        ]


def _run_extraction(
    task: ExtractionTask, items: Sequence[QueryItem]
) -> list[ItemOutput[PageFeatures]]:
    return [
        ItemOutput(result.key, [(page.number, page) for page in result.pages], result.failure)
        for result in task(items)
    ]


def _read_stored_features(
    snapshot: Snapshot, method_names: Sequence[str], item: QueryItem
) -> ItemOutput[PageFeatures] | None:
    """Return the item's stored features, or None unless it is indexed and unchanged on disk."""
    if not isinstance(item.source, str):
        return None
    try:
        stat_signature = get_stat_signature(os.stat(item.source))
    except OSError, ValueError:
        return None
    reader, path = snapshot.reader, snapshot.index_paths.to_stored(canonicalize_path(item.source))
    first_id = reader.bisect_paths(path) + (item.page or 1) - 1
    pages = []
    for image_id in range(first_id, len(snapshot)):
        stored_path, page = reader.read_path_and_page(image_id)
        if stored_path != path or item.page not in (None, page or 1):
            break
        metadata = reader.get_metadata()[image_id : image_id + 1][0]
        if metadata.item()[:3] != stat_signature:
            return None
        descriptors = {
            name: snapshot.get_gallery(name).get_descriptors(image_id) for name in method_names
        }
        if not all(map(len, descriptors.values())):
            return None  # textureless, or not extracted yet
        size = int(metadata["width"]), int(metadata["height"])
        pixel_size = float(metadata["pixel_size"]) or None
        features = PageFeatures(page or None, size, bool(metadata["flat"]), descriptors, pixel_size)
        pages.append((features.number, features))
    return ItemOutput(item.key, pages) if pages else None
