"""The route of the page's brush: strokes in; an overlay, tables or a download out."""

import base64
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from starlette.requests import Request
from starlette.responses import Response

from rotex_cli.errors import InvalidArgumentError, LabelError
from rotex_cli.pipelines.segment.palette import PALETTE
from rotex_cli.pipelines.segment.results import Segmentation
from rotex_cli.reports.text import escape_surrogates
from rotex_cli.web.images import ServedImage, encode_png
from rotex_cli.web.parameters import make_choice_parser, parse_parameters
from rotex_cli.web.requests import CommandRequest, get_command_parsers
from rotex_cli.web.responses import AsciiJsonResponse, stream_records
from rotex_cli.web.service import get_service
from rotex_cli.web.warning_capture import capture_warnings

MAX_OVERLAY_SIDE_PIXELS = 2048
MAX_LISTED_OBJECTS = 200  # in the page's table; the CSV has all
MAX_BRUSH_RADIUS_PIXELS = 2000
OBJECT_OUTLINE_RGB = 255, 255, 255


def make_mask_response(labels: NDArray[np.integer]) -> Response:
    """Return (H, W) `labels` as a PNG: with the masks' palette if 8-bit, and otherwise 16-bit."""
    if labels.max() >= 2**16:
        raise InvalidArgumentError("a PNG cannot number over 65,535 objects; use the command")
    if labels.dtype != np.uint8:
        return Response(encode_png(Image.fromarray(labels.astype("u2"))), media_type="image/png")
    image = Image.fromarray(labels)
    image.putpalette(np.array(PALETTE, np.uint8).tobytes())
    return Response(encode_png(image), media_type="image/png")


def _rasterize_strokes(strokes: Any, size: tuple[int, int]) -> NDArray[np.uint8]:
    """Return the (H, W) label image of `strokes`, each `{value, radius, points: [[x, y], ...]}`."""
    labels = Image.new("L", size)
    draw = ImageDraw.Draw(labels)
    for stroke in strokes:
        value, radius = int(stroke["value"]), min(float(stroke["radius"]), MAX_BRUSH_RADIUS_PIXELS)
        # The page's coordinates are of pixel corners, and Pillow's of pixel centers.
        points = (np.array(stroke["points"], float).clip(0, size) - 0.5).tolist()
        draw.line(points, value, round(2 * radius))
        for point in points:
            draw.circle(point, max(0, radius - 0.5), value)
    return np.asarray(labels)


def _read_scribbles(body: bytes, image: ServedImage) -> tuple[NDArray[np.uint8], dict[int, str]]:
    """Return the label image of the JSON `body`, and the name of each value that occurs in it."""
    try:
        drawing = json.loads(body)
        scribbles = _rasterize_strokes(drawing["strokes"], (image.width, image.height))
        values = np.unique(scribbles[scribbles > 0]).tolist()
        names = {value: str(drawing["names"][value - 1]) for value in values}
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise InvalidArgumentError(f"the body is not valid names and strokes: {error}") from None
    if len(names) < 2:  # `segment` would read one class as a binary mask
        raise LabelError("the strokes have fewer than two classes; paint at least two")
    return scribbles, names


def _render_overlay(segmentation: Segmentation, scribble_values: list[int]) -> Image.Image:
    """Color each class like its strokes, and outline the objects."""
    stride = -(-max(segmentation.mask.shape) // MAX_OVERLAY_SIDE_PIXELS)
    grid = np.s_[stride // 2 :: stride, stride // 2 :: stride]
    colors = np.array([PALETTE[value] for value in [0, *scribble_values]], np.uint8)
    rgb = colors[segmentation.mask[grid]]
    if segmentation.object_mask is not None:
        objects = segmentation.object_mask[grid]
        rgb[1:][objects[1:] != objects[:-1]] = OBJECT_OUTLINE_RGB
        rgb[:, 1:][objects[:, 1:] != objects[:, :-1]] = OBJECT_OUTLINE_RGB
    return Image.fromarray(rgb)


async def segment_strokes(request: Request) -> Response:
    service = get_service(request)
    command_parsers = get_command_parsers("segment")
    parsers = {name: command_parsers[name] for name in ("objects", "pixel_size")}
    parsers["format"] = make_choice_parser("scribbles", "mask", "csv")
    options = parse_parameters(request.query_params.multi_items(), parsers)
    output_format = options.pop("format", None)

    def segment_body(body: bytes) -> Response:
        image = service.resolve_image(request.path_params["id"])
        scribbles, names = _read_scribbles(body, image)
        if output_format == "scribbles":
            return make_mask_response(scribbles)
        options["names"] = ",".join(names.values())
        with capture_warnings() as warnings:
            segmentation = service.index.segment_image(
                image.source, page=image.page, scribbles=scribbles, **options
            )
        if output_format == "mask":
            return make_mask_response(segmentation.mask)
        argument = image.format_argument()
        classes, objects = (
            [row._asdict() | {"query": argument} for row in rows]
            for rows in (segmentation.segments, segmentation.objects)
        )
        if output_format == "csv":
            return stream_records(objects if "objects" in options else classes, "csv")
        scribbles_name = f"{image.stem}.scribbles.png"
        command = CommandRequest("segment", options).format_command_line(
            service.index, argument, "--scribbles", f"./{scribbles_name}", "--out", "masks"
        )
        overlay = encode_png(_render_overlay(segmentation, list(names)))
        return AsciiJsonResponse({
            "classes": classes,
            "objects": objects[:MAX_LISTED_OBJECTS],
            "object_count": len(objects),
            "overlay": base64.b64encode(overlay).decode(),
            "stem": image.stem,
            "command": command,
            "warnings": list(map(escape_surrogates, warnings)),
        })  # fmt: skip

    return await service.run_query_on_body(request, segment_body)
