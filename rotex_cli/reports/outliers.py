"""The report of `outliers`: each image with its heat map, and each defect beside a good example."""

import functools
import io
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.discovery import split_page_suffix
from rotex_cli.imaging.loader import ImageLoader, ImageSource
from rotex_cli.pipelines.outliers.results import Defect, Inspection, OperatingPoint, get_sort_key
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.reports import pages, thumbnails

type HeatMapFunction = Callable[..., NDArray[np.float32]]
type Corners = tuple[float, float, float, float]  # left, top, right and bottom

MAX_IMAGES, MAX_DEFECTS = 60, 6  # per report and per image; the text output has all
LOAD_RESOLUTION = 2048
OVERVIEW_SIDE, PAGE_WIDTH, CROP_SIDE = 360, 1130, 176  # pixels in the report
MIN_STRIP_RATIO, MAX_STRIP_ROWS = 3, 6  # a longer image is wrapped, like a line of text
MIN_CROP_PIXELS, CROP_CONTEXT = 64, 1.6  # the second is relative to the defect's longer side
MEDIAN_HEAT = 0.85  # at which an image is drawn if it is over the threshold as a whole
# RGBA by score, relative to the threshold.
HEAT_COLORS = {
    0.8: (255, 230, 0, 0), 0.97: (255, 200, 0, 90), 1.05: (255, 80, 0, 140), 2: (230, 0, 60, 190),
}  # fmt: skip


class DefectView(NamedTuple):
    defect: Defect
    crop: str
    example_crop: str | None


class ImageView(NamedTuple):
    """The data URLs that show one inspected image."""

    outlined: str
    heat_map: str
    is_strip: bool
    defects: list[DefectView]


def colorize_heat_map(heat_map: NDArray[np.float32]) -> Image.Image:
    """Return an RGBA overlay of (H, W) scores: transparent, then yellow, and red above 1."""
    channels = zip(*HEAT_COLORS.values(), strict=True)
    bands = [np.interp(heat_map, [*HEAT_COLORS], channel) for channel in channels]
    return Image.fromarray(np.dstack(bands).astype(np.uint8))


def _encode_jpeg(image: Image.Image) -> str:
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=85, subsampling=0)  # chroma subsampling blurs outlines
    return thumbnails.encode_data_url(encoded.getvalue(), "jpeg")


def _draw_box(image: Image.Image, corners: Corners, text: str = "") -> None:
    """Outline `corners` from outside, so that the line hides nothing of the defect."""
    left, top, right, bottom = corners
    outline = (
        max(left - 3, 0),
        max(top - 3, 0),
        min(right + 3, image.width - 1),
        min(bottom + 3, image.height - 1),
    )
    draw = ImageDraw.Draw(image)
    draw.rectangle(outline, outline=thumbnails.OUTLINE_COLOR, width=2)
    position = max(left - 14, 2), max(top - 3, 2)
    draw.text(position, text, "white", font_size=13, stroke_width=2, stroke_fill="black")


def _wrap_strip(strip: Image.Image) -> Image.Image:
    """Cut a horizontal strip into rows of `PAGE_WIDTH`."""
    row_count, pitch = math.ceil(strip.width / PAGE_WIDTH), strip.height + 4
    wrapped = Image.new("RGB", (min(strip.width, PAGE_WIDTH), row_count * pitch - 4), "white")
    for row in range(row_count):
        wrapped.paste(strip, (-row * PAGE_WIDTH, row * pitch))
    return wrapped


def _render_overviews(
    image: Image.Image, boxes: Sequence[Corners], heat_map: NDArray[np.float32]
) -> tuple[str, str, bool]:
    """Return the image with `boxes`, the image with `heat_map`, and whether it is a strip."""
    long_side, short_side = max(image.size), min(image.size)
    scale = OVERVIEW_SIDE / long_side
    if is_strip := long_side > MIN_STRIP_RATIO * short_side:
        row_count = min(math.ceil(long_side / short_side / 10), MAX_STRIP_ROWS)
        scale = row_count * PAGE_WIDTH / long_side
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    outlined = image.resize(size)
    colors = colorize_heat_map(np.asarray(Image.fromarray(heat_map).resize(size)))
    views = [outlined, Image.composite(colors.convert("RGB"), outlined, colors)]
    for number, (left, top, right, bottom) in enumerate(boxes, 1):
        _draw_box(outlined, (left * scale, top * scale, right * scale, bottom * scale), str(number))
    if is_strip and image.height > image.width:
        views = [view.transpose(Image.Transpose.ROTATE_90) for view in views]
    first, second = (_encode_jpeg(_wrap_strip(view) if is_strip else view) for view in views)
    return first, second, is_strip


def _render_crop(image: Image.Image, corners: Corners, has_outline: bool) -> str:
    """Enlarge the surroundings of `corners`, shifted if necessary to lie inside `image`."""
    start, stop = np.reshape(corners, (2, 2))
    side = max(MIN_CROP_PIXELS, CROP_CONTEXT * (stop - start).max())
    sides = np.full(2, min(side, *image.size))
    origin = np.clip((start + stop - sides) / 2, 0, image.size - sides)
    scale = CROP_SIDE / sides.max()
    width, height = np.ceil(sides * scale).astype(int).tolist()
    window = np.minimum([origin, origin + sides], image.size).ravel().tolist()
    crop = image.resize((width, height), Image.Resampling.BICUBIC, tuple(window))
    if has_outline:
        _draw_box(crop, tuple(((np.array([start, stop]) - origin) * scale).ravel().tolist()))
    return _encode_jpeg(crop)


def _load_image(source: ImageSource, page: int | None) -> tuple[Image.Image, float] | None:
    """Return the RGB image and its scale relative to the original, or None if it is unreadable."""
    try:
        image, size = ImageLoader(LOAD_RESOLUTION).load_rgb(source, page)
    except UnreadableImageError:
        return None
    return image, max(image.size) / max(size)


def _scale_box(defect: Defect, scale: float) -> Corners:
    x, y, width, height = defect.box
    return x * scale, y * scale, (x + width) * scale, (y + height) * scale


def _render_views(
    compute_heat_map: HeatMapFunction, result: QueryResult[Inspection]
) -> ImageView | None:
    if not (loaded := _load_image(result.source, result.page)):
        return None
    (image, scale), (row,) = loaded, result.results
    example = _load_image(*split_page_suffix(row.example)) if row.example else None
    defects = row.defects[:MAX_DEFECTS] or (Defect(row.box, row.score),)
    boxes = [_scale_box(defect, scale) for defect in defects]
    views = [
        DefectView(
            defect,
            _render_crop(image, box, has_outline=True),
            example and _render_crop(example[0], _scale_box(defect, example[1]), has_outline=False),
        )
        for defect, box in zip(defects, boxes, strict=True)
    ]
    heat_map = compute_heat_map(result.source, page=result.page) / max(row.threshold, 0.01)
    if (median := np.median(heat_map[heat_map > 0])) > 1:  # otherwise all of it would be red
        heat_map -= median - MEDIAN_HEAT
    return ImageView(*_render_overviews(image, boxes, heat_map), views)


def render_outliers_report(
    results: Sequence[QueryResult[Inspection]],
    compute_heat_map: HeatMapFunction,
    operating_points: Sequence[OperatingPoint] = (),
) -> Markup:
    """Return the report section for `results`.

    Args:
        results: The inspected images, in any order.
        compute_heat_map: `Index.heat_map`, with the options of the inspection.
        operating_points: The table of `--calibrate`, if any.
    """
    inspected = sorted((result for result in results if result.results), key=get_sort_key)
    return pages.render_template(
        "outliers",
        results=inspected[:MAX_IMAGES],
        total_count=len(inspected),
        flagged_count=sum(result.results[0].outlier for result in inspected),
        failed=[result for result in results if result.error],
        operating_points=operating_points,
        render_views=functools.partial(_render_views, compute_heat_map),
    )
