"""The page's routes for the index's overview, and for single images."""

import collections
import functools
import os
import statistics
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from rotex_cli.api.index import Index
from rotex_cli.arrays import sample_evenly
from rotex_cli.database.paths import iter_ancestors
from rotex_cli.features import registry
from rotex_cli.features.protocols import MultiScale
from rotex_cli.pipelines.segment.palette import PALETTE
from rotex_cli.reports.outliers import colorize_heat_map
from rotex_cli.reports.text import escape_surrogates
from rotex_cli.validation import make_argument_error
from rotex_cli.web import images
from rotex_cli.web.parameters import (
    get_keyword_parsers,
    make_integer_parser,
    parse_flag,
    parse_parameters,
)
from rotex_cli.web.responses import AsciiJsonResponse
from rotex_cli.web.service import get_service
from rotex_cli.web.views import unescape_filters

# For a URL whose `revision` parameter changes with the content.
CACHE_CONTROL = "private, max-age=3600"
ASPECT_SAMPLE_COUNT = 31
MAX_BRUSH_CLASSES = 9
LOCAL_METHODS = "tiles", "regions"  # they describe parts of an image, and have their own views


def _list_ranking_methods(stored_names: list[str]) -> list[dict[str, Any]]:
    """Return the stored methods that can rank whole images, the default combination first."""
    methods = {
        name: registry.create_method(name)
        for name in stored_names
        if name in registry.REGISTRY and name not in LOCAL_METHODS
    }
    rankers = {name: method for name, method in methods.items() if method.metrics}
    choices = []
    for name in dict.fromkeys([registry.get_default_method(stored_names), *rankers]):
        parts = [rankers.get(part) for part in registry.split_method_names(name)]
        if all(parts):
            multi_scale = any(isinstance(part, MultiScale) for part in parts)
            choices.append({"name": name, "multi_scale": multi_scale})
    return choices


@functools.lru_cache(1)
def _build_overview(index: Index, version: str) -> dict[str, Any]:
    info = index.info()
    with index.catalog() as catalog:
        direct_counts = catalog.count_images_by_directory()
        sample_ids = sample_evenly(len(catalog), ASPECT_SAMPLE_COUNT).tolist()
        aspects = [entry.width / entry.height for entry in map(catalog.__getitem__, sample_ids)]
    counts: collections.Counter[str] = collections.Counter()
    for directory, count in direct_counts.items():
        counts.update(dict.fromkeys(iter_ancestors(directory), count))
    # List the tree in preorder, from the deepest directory that contains every image.
    root = max((path for path in counts if counts[path] == info["images"]), key=len, default="")
    directories = [path for path in counts if len(path) >= len(root)]
    directories.sort(key=lambda path: path.split(os.sep))
    return {
        "version": version,
        "path": escape_surrogates(index.path),
        "image_count": info["images"],
        "stored_methods": list(info["methods"]),
        "default_method": registry.get_default_method(info["methods"]),
        "ranking_methods": _list_ranking_methods(list(info["methods"])),
        "labels": [(escape_surrogates(label), count) for label, count in info["labels"].items()],
        "directories": [(escape_surrogates(path), counts[path]) for path in directories],
        "aspect": statistics.median(aspects or [1]),
        "class_colors": [f"#{bytes(rgb).hex()}" for rgb in PALETTE[1 : MAX_BRUSH_CLASSES + 1]],
        "separator": os.sep,
        "max_upload_bytes": images.MAX_UPLOAD_BYTES,
    }


async def get_overview(request: Request) -> Response:
    """Describe the index; return only its version if that equals the parameter `version`."""
    service = get_service(request)

    def make_response() -> Response:
        with service.index.catalog() as catalog:
            version = catalog.version
        if version == request.query_params.get("version"):
            return AsciiJsonResponse({"version": version})
        return AsciiJsonResponse(_build_overview(service.index, version))

    return await service.run_render(make_response)


async def add_upload(request: Request) -> Response:
    service = get_service(request)
    name = os.path.basename(request.query_params.get("name", ""))[:255] or "image"
    upload = await service.run_query_on_body(
        request, lambda content: service.uploads.add_upload(content, name)
    )
    return AsciiJsonResponse(upload.make_metadata())


async def get_metadata(request: Request) -> Response:
    service, image_id = get_service(request), request.path_params["id"]
    metadata = await service.run_render(lambda: service.resolve_image(image_id).make_metadata())
    return AsciiJsonResponse(metadata)


async def get_image(request: Request) -> Response:
    service, image_id = get_service(request), request.path_params["id"]
    side_parser = make_integer_parser(16, images.MAX_RENDERED_SIDE_PIXELS)
    parsers = {"side": side_parser, "hatched": parse_flag, "revision": str}
    options = parse_parameters(request.query_params.multi_items(), parsers)
    side, hatched = options.get("side", images.THUMBNAIL_SIDE_PIXELS), options.get("hatched", False)
    response = await service.run_render(
        lambda: images.render_image(service.resolve_image(image_id), side, hatched)
    )
    if "revision" in options:
        response.headers["Cache-Control"] = CACHE_CONTROL
    return response


async def get_heat_map(request: Request) -> Response:
    """Return the anomaly scores as a translucent PNG, which is red above `threshold`."""
    service, image_id = get_service(request), request.path_params["id"]
    parsers = {**get_keyword_parsers(Index.outliers), "revision": str}
    options = parse_parameters(request.query_params.multi_items(), parsers)
    options.pop("revision", None)  # it keeps the page from reusing an outdated decoded image
    if not (threshold := options.pop("threshold", 1)) > 0:
        raise make_argument_error("threshold", threshold, "a positive number")

    def render_heat_map() -> bytes:
        image = service.resolve_image(image_id)
        scores = service.index.heat_map(image.source, page=image.page, **unescape_filters(options))
        return images.encode_png(colorize_heat_map(scores / threshold))

    return Response(await service.run_query(render_heat_map), media_type="image/png")
