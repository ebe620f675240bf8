"""The reports of `segment`: class outlines, or numbered objects with their size distribution."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from rotex_cli.imaging.formats.pillow import override_pillow_limits
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.pipelines.segment.palette import PALETTE
from rotex_cli.pipelines.segment.results import Segment, SegmentedObject
from rotex_cli.reports import pages
from rotex_cli.reports.overlays import render_overlay

MASK_SIDE_PIXELS, OBJECTS_SIDE_PIXELS = 560, 1120
MAX_IMAGES = 60
MASK_OPACITY, OBJECT_OPACITY = 0.4, 0.15
MAX_NUMBERED_OBJECTS = 500  # in one image; more numbers would hide it
FONT_PIXELS = 13
PERCENTILES = 10, 50, 90
MIN_BINS, MAX_BINS = 5, 30


class SizeDistribution(NamedTuple):
    """Equivalent diameters of objects that share a `unit`."""

    unit: str
    # For each selection of objects: its name, its count, and its `PERCENTILES`.
    rows: list[tuple[str, int, list[float]]]
    bin_edges: list[float]
    counts: list[int]
    interior_counts: list[int]  # of the objects that do not touch the border


def _draw_outlines(labels: NDArray[Any], opacity: float, image: Image.Image) -> Image.Image:
    """Tint `image` by (H, W) `labels`, and draw the outline of each in its full color."""
    padded = np.pad(labels, 1, "edge")
    is_outline = padded[2:, 1:-1] != padded[:-2, 1:-1]
    is_outline |= padded[1:-1, 2:] != padded[1:-1, :-2]
    alpha = (labels > 0) * np.where(is_outline, 255, opacity * 255)
    colors = np.array(PALETTE[1:], np.uint8)[(labels.astype(int) - 1) % 255]
    return Image.composite(Image.fromarray(colors), image, Image.fromarray(alpha.astype(np.uint8)))


def _read_labels(path: str | None, size: tuple[int, int]) -> tuple[NDArray[Any], float]:
    """Return a mask file resized to `size`, and the scale of that."""
    with override_pillow_limits(), Image.open(path or "") as mask:
        return np.asarray(mask.resize(size, Image.Resampling.NEAREST)), size[0] / mask.width


def _draw_mask(path: str | None, image: Image.Image) -> Image.Image:
    return _draw_outlines(_read_labels(path, image.size)[0], MASK_OPACITY, image)


def _draw_objects(objects: Sequence[SegmentedObject], image: Image.Image) -> Image.Image:
    if not objects:
        return image
    labels, scale = _read_labels(objects[0].mask, image.size)
    image = _draw_outlines(labels, OBJECT_OPACITY, image)
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_PIXELS)
    for row in objects if len(objects) <= MAX_NUMBERED_OBJECTS else ():
        position = np.clip(np.multiply(row.center, scale), FONT_PIXELS, None)
        x, y = np.minimum(position, np.subtract(image.size, FONT_PIXELS)).tolist()
        canvas.text((x, y), str(row.object), "white", font, "mm", stroke_width=2, stroke_fill=0)
    return image


def compute_size_distribution(objects: Sequence[SegmentedObject]) -> SizeDistribution:
    """Summarize one or more `objects` that share a unit."""
    diameters = np.array([row.diameter for row in objects])
    interior = diameters[[not row.touches_border for row in objects]]
    rows = [("All objects", len(diameters), np.percentile(diameters, PERCENTILES).tolist())]
    if len(interior):
        by_volume = np.percentile(interior, PERCENTILES, weights=interior**3, method="inverted_cdf")
        rows += [
            (
                "Not touching the border",
                len(interior),
                np.percentile(interior, PERCENTILES).tolist(),
            ),
            ("The same, by volume of spheres", len(interior), by_volume.tolist()),
        ]
    bin_count = np.clip(round(1.5 * len(diameters) ** 0.5), MIN_BINS, MAX_BINS)
    counts, edges = np.histogram(diameters, bin_count)
    interior_counts = np.histogram(interior, edges)[0]
    return SizeDistribution(
        objects[0].unit, rows, edges.tolist(), counts.tolist(), interior_counts.tolist()
    )


def render_segment_report(results: Sequence[QueryResult[Segment]]) -> Markup:
    def render_views(result: QueryResult[Segment]) -> list[str | None]:
        render = functools.partial(render_overlay, MASK_SIDE_PIXELS, result.source, result.page)
        return [render(), render(draw=functools.partial(_draw_mask, result.results[0].mask))]

    return pages.render_template(
        "segment",
        results=results[:MAX_IMAGES],
        total=len(results),
        render_views=render_views,
        palette=PALETTE,
    )


def render_objects_report(results: Sequence[QueryResult[SegmentedObject]], label: str) -> Markup:
    def render_view(result: QueryResult[SegmentedObject]) -> str | None:
        draw = functools.partial(_draw_objects, result.results)
        return render_overlay(OBJECTS_SIDE_PIXELS, result.source, result.page, draw=draw)

    by_unit: dict[str, list[SegmentedObject]] = {}
    for result in results:
        for row in result.results:
            by_unit.setdefault(row.unit, []).append(row)
    return pages.render_template(
        "objects",
        results=results[:MAX_IMAGES],
        total=len(results),
        label=label,
        distributions=[compute_size_distribution(objects) for objects in by_unit.values()],
        compute_size_distribution=compute_size_distribution,
        render_view=render_view,
        max_numbered=MAX_NUMBERED_OBJECTS,
    )
