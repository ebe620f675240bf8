"""The `segment` command: a mask of the classes in each image, with their areas or objects."""

import functools
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from PIL import Image

from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import InvalidArgumentError, UnreadableImageError
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import ImageLoader, ImageSource, fit_intensity_scale
from rotex_cli.parallel.executors import ProgressCallback, count_available_cores
from rotex_cli.pipelines import image_outputs
from rotex_cli.pipelines.inputs import (
    QUERY_BATCH_SIZE,
    PageTask,
    QueryItem,
    batch_queries,
    expand_queries,
    map_query_images,
)
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.pipelines.segment.annotations import exclude_paths, read_annotations
from rotex_cli.pipelines.segment.models import SegmentationModel
from rotex_cli.pipelines.segment.options import SegmentOptions
from rotex_cli.pipelines.segment.palette import PALETTE
from rotex_cli.pipelines.segment.patches import fit_from_patches
from rotex_cli.pipelines.segment.results import Segment, Segmentation, SegmentedObject
from rotex_cli.pipelines.segment.scribbles import fit_from_scribbles
from rotex_cli.pipelines.segment.segmenter import Segmenter

type SnapshotOpener = Callable[[], AbstractContextManager[Snapshot]]
type QueryBatches = Iterable[list[QueryResult[Any]]]


def _is_directory(image: ImageSource) -> bool:
    return isinstance(image, str | os.PathLike) and os.path.isdir(image)


def _learn_from_scribbles(
    batches: QueryBatches, scribbles: ImageSource, names: Sequence[str], first_is_named: bool
) -> tuple[SegmentationModel, ImageLoader, QueryBatches]:
    """Return the model, its loader, and `batches` without the label images among the queries.

    Any query may be annotated, so a stream is read to its end first.
    """
    queries = list(itertools.chain.from_iterable(batches))
    if not (valid_queries := [query for query in queries if not query.error]):
        reason = f"{queries[0].query}: {queries[0].error}" if queries else "no image is named"
        raise UnreadableImageError(f"--scribbles has no image to annotate: {reason}")
    annotations = read_annotations(scribbles, valid_queries, first_is_named)
    queries = exclude_paths(
        queries, [annotation.path for annotation in annotations if annotation.path]
    )
    scale = fit_intensity_scale(annotation.query.source for annotation in annotations)
    loader = ImageLoader(full_color=True, intensity_scale=scale)
    model = fit_from_scribbles(annotations, names, queries, loader)
    return model, loader, map(list, itertools.batched(queries, QUERY_BATCH_SIZE, strict=False))


def _prepare_segmenter(
    open_snapshot: SnapshotOpener,
    batches: QueryBatches,
    options: SegmentOptions,
    first_is_named: bool,
) -> tuple[Segmenter, QueryBatches]:
    if options.scribbles is None:
        with open_snapshot() as snapshot:
            loader = ImageLoader(
                snapshot.manifest.resolution,
                full_color=True,
                intensity_scale=snapshot.intensity_scale,
            )
            thread_count = options.jobs or count_available_cores()
            model = fit_from_patches(snapshot, options.filter, loader, thread_count)
    else:
        model, loader, batches = _learn_from_scribbles(
            batches, options.scribbles, options.names or (), first_is_named
        )
    if options.objects is not None and options.objects not in model.labels:
        raise InvalidArgumentError(
            f"--objects {options.objects!r} is not a class; "
            f"choose from {', '.join(model.labels[:20])}"
        )
    return Segmenter(model, loader, options.region, options.objects, options.pixel_size), batches


def _segment_page(
    segmenter: Segmenter, directory: str | None, item: QueryItem, image: MaskedImage
) -> list[Segment] | list[SegmentedObject]:
    """Return the rows of one page, and write its masks into `directory` if there is one."""
    result = segmenter.segment_image(item.name, item.source, image)
    if directory is None:
        return result.segments if result.object_mask is None else result.objects
    stem = image_outputs.make_output_stem(item, image, segmenter.region)
    mask = Image.fromarray(result.mask)
    mask.putpalette(np.array(PALETTE, np.uint8).tobytes())
    path = image_outputs.find_available_path(directory, stem, "mask.png")
    image_outputs.save_signed_image(path, mask)
    if result.object_mask is None:
        return [row._replace(mask=path) for row in result.segments]
    # The value keeps the objects of different classes apart. A PNG has at most 16 bits.
    value = result.labels.index(str(segmenter.object_label)) + 1
    extension = "png" if result.object_mask.dtype == np.uint16 else "tif"
    path = image_outputs.find_available_path(directory, stem, f"objects-{value}.{extension}")
    image_outputs.save_signed_image(path, result.object_mask)
    return [row._replace(mask=path) for row in result.objects]


def segment_images(
    open_snapshot: SnapshotOpener,
    images: Iterable[ImageSource],
    options: SegmentOptions,
    progress: ProgressCallback | None = None,
) -> Iterator[QueryResult[Any]]:
    """Yield the `Segment` rows of each of `images`, or its `SegmentedObject` rows.

    `open_snapshot` is called only if `options` has no scribbles.
    """
    first_is_named = isinstance(images, Collection) and not any(
        map(_is_directory, itertools.islice(images, 1))
    )
    segmenter, batches = _prepare_segmenter(
        open_snapshot, batch_queries(images), options, first_is_named
    )
    directory = None if options.out is None else image_outputs.prepare_output_directory(options.out)
    task = PageTask(functools.partial(_segment_page, segmenter, directory), segmenter.loader)
    for batch in map_query_images(batches, task, options.jobs, progress, "segmenting"):
        for result, rows in batch:
            result.results = [row._replace(query=result.query) for row in rows or ()]
            yield result


def compute_segmentation(
    open_snapshot: SnapshotOpener, image: ImageSource, page: int | None, options: SegmentOptions
) -> Segmentation:
    """Return the masks and rows of one image, or of its `page`, without writing a file."""
    if _is_directory(image):
        raise InvalidArgumentError(f"image is the directory {image!s}; name one image")
    (query,) = expand_queries([image])
    if query.error:
        raise UnreadableImageError(f"{query.query}: {query.error}")
    query.page = page or query.page
    segmenter, _ = _prepare_segmenter(open_snapshot, [[query]], options, first_is_named=True)
    decoded = segmenter.loader.load_image(query.source, query.page)
    return segmenter.segment_image(query.query, query.source, decoded)
