"""Runs the detector on each image, and converts its score map to a row and a heat map."""

import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.defects import CellBox, find_regions
from rotex_cli.anomaly.detector import ScoreMap
from rotex_cli.anomaly.surface import CELL_PIXELS, Surface
from rotex_cli.database.paths import format_display_path
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import InvalidArgumentError, UnreadableImageError
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.parallel.executors import ProgressCallback
from rotex_cli.pipelines import image_outputs
from rotex_cli.pipelines.inputs import (
    QUERY_BATCH_SIZE,
    PageTask,
    QueryItem,
    batch_queries,
    expand_queries,
    map_query_images,
)
from rotex_cli.pipelines.outliers.options import OutlierOptions
from rotex_cli.pipelines.outliers.results import Box, Defect, Inspection
from rotex_cli.pipelines.outliers.selection import (
    ReferenceSelector,
    build_selector,
    warn_of_few_references,
)
from rotex_cli.pipelines.results import QueryResult

SCORE_DECIMALS = 4


def _score_image(
    selector: ReferenceSelector, image: MaskedImage
) -> tuple[ScoreMap, str | None, str]:
    """Return the image's score map, the label of its references, and the most similar one."""
    settings = selector.all_references.settings
    surface = Surface.from_image(image, settings.region)
    label, references = selector.select_references(image)
    score_map = references.get_detector().compute_scores(surface, settings.dino)
    example = references.items[score_map.nearest_reference_index]
    page_suffix = f"#{example.page}" if example.page else ""
    return score_map, label, format_display_path(str(example.source)) + page_suffix


def _convert_box(cell_box: CellBox, surface: Surface, image: MaskedImage) -> Box:
    """Convert a box from the surface's cells to the image's pixels at full size."""
    start = np.array(cell_box[:2]) * CELL_PIXELS
    stop = np.minimum(start + np.array(cell_box[2:]) * CELL_PIXELS, surface.mask.shape[::-1])
    corners = (np.array([start, stop]) + surface.origin) * image.size / image.gray.shape[::-1]
    (left, top), (right, bottom) = np.rint(corners).astype(int).tolist()
    return left, top, right - left, bottom - top


def _render_heat_map(
    score_map: ScoreMap, image: MaskedImage, size: tuple[int, int]
) -> NDArray[np.float32]:
    """Return the scores over the whole image, resized to (width, height) `size`."""
    (left, top), mask = score_map.surface.origin, score_map.surface.mask
    height, width = mask.shape
    enlarged = cv2.resize(score_map.scores, None, fx=CELL_PIXELS, fy=CELL_PIXELS)
    heat_map = np.zeros(image.gray.shape, np.float32)
    heat_map[top : top + height, left : left + width] = enlarged[:height, :width] * mask
    return image_outputs.quantize_heat_map(np.asarray(cv2.resize(heat_map, size), np.float32))


def _inspect_page(
    selector: ReferenceSelector, options: OutlierOptions, item: QueryItem, image: MaskedImage
) -> Inspection:
    score_map, label, example = _score_image(selector, image)
    surface, threshold = score_map.surface, options.threshold
    regions = [
        Defect(_convert_box(box, surface, image), round(score, SCORE_DECIMALS))
        for box, score in find_regions(
            score_map.scores, surface.cell_mask, threshold, score_map.uniform_score
        )
    ]
    path = None
    if options.out:
        stem = image_outputs.make_output_stem(item, image, options.region)
        path = image_outputs.find_available_path(options.out, stem, "heat.tif")
        image_outputs.save_signed_image(path, _render_heat_map(score_map, image, image.size))
    defects = tuple(region for region in regions if region.score > threshold)
    box, score = regions[0]
    return Inspection("", score, bool(defects), box, path, None, defects, label, threshold, example)


def _batch_indexed_images(
    snapshot: Snapshot, options: OutlierOptions
) -> Iterator[list[QueryResult[Any]]]:
    is_selected = snapshot.select_images(options.filter) & (
        snapshot.get_gallery("regions").counts > 0
    )
    paths = map(snapshot.get_display_path, np.flatnonzero(is_selected).tolist())
    results: Iterator[QueryResult[Any]] = (QueryResult(path, path, page) for path, page in paths)
    return map(list, itertools.batched(results, QUERY_BATCH_SIZE, strict=False))


def find_outliers(
    snapshot: Snapshot,
    images: Iterable[ImageSource] | None,
    options: OutlierOptions,
    progress: ProgressCallback | None = None,
) -> Iterator[QueryResult[Inspection]]:
    """Yield a result for each of `images` in order, or for each indexed image if that is None."""
    selector = build_selector(snapshot, options)
    warn_once = functools.cache(functools.partial(warn_of_few_references, selector))
    if options.out:
        image_outputs.prepare_output_directory(options.out)
    batches = _batch_indexed_images(snapshot, options) if images is None else batch_queries(images)
    loader = selector.all_references.settings.loader
    task = PageTask(functools.partial(_inspect_page, selector, options), loader)
    for batch in map_query_images(batches, task, options.jobs, progress, "inspecting"):
        for result, row in batch:
            if row:
                warn_once(row.reference)
                path = result.source if isinstance(result.source, str) else result.query
                result.results = [row._replace(path=path, page=result.page)]
            yield result


def compute_heat_map(
    snapshot: Snapshot, source: ImageSource, options: OutlierOptions
) -> NDArray[np.float32]:
    """Return the scores over one image, at the working resolution."""
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        raise InvalidArgumentError(f"image cannot be the directory {source}; name one image")
    query = next(expand_queries([source]))
    if query.error:
        raise UnreadableImageError(f"{query.query}: {query.error}")
    selector = build_selector(snapshot, options)
    loader = selector.all_references.settings.loader
    image = loader.load_image(query.source, options.page or query.page)
    height, width = image.gray.shape
    return _render_heat_map(_score_image(selector, image)[0], image, (width, height))
