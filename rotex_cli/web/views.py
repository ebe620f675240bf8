"""`/view/COMMAND`, for the page: one page of a command's rows, each with its image's metadata."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from rotex_cli.database.catalog import Catalog, CatalogEntry
from rotex_cli.database.snapshot import ImageFilter
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.reports.text import escape_surrogates
from rotex_cli.web.images import ServedImage, make_indexed_image
from rotex_cli.web.jobs import Job
from rotex_cli.web.parameters import (
    Parsers,
    make_choice_parser,
    make_integer_parser,
    parse_parameters,
)
from rotex_cli.web.requests import CommandRequest, format_shell_command, get_command_parsers
from rotex_cli.web.responses import AsciiJsonResponse, stream_records
from rotex_cli.web.service import get_service
from rotex_cli.web.warning_capture import capture_warnings

MAX_PAGE_SIZE = 500
MAX_WARNING_COUNT = 100
POLL_TIMEOUT_SECONDS = 0.5  # a request waits this long for a job, then returns its progress
UNGROUPED = 0  # stands for the null group of textureless images
VIEW_PARSERS: Parsers = {
    "image": str,  # the ID of a query image
    "among": str,  # the ID of the only image to compare with
    "group": make_integer_parser(0, 2**32),
    "start": make_integer_parser(0, 2**32),
    "count": make_integer_parser(0, MAX_PAGE_SIZE),
    "format": make_choice_parser("csv", "paths"),  # all rows, instead of one page of JSON
    "job": str,
}


def unescape_filters(options: Mapping[str, Any]) -> dict[str, Any]:
    """Reverse `escape_surrogates` on `label` and `under`, which the page has only as displayed."""

    def unescape_name(name: str) -> str:
        return re.sub(r"\\x([89a-f][0-9a-f])", lambda match: chr(0xDC00 + int(match[1], 16)), name)

    return {
        key: tuple(map(unescape_name, value)) if key in ("label", "under") else value
        for key, value in options.items()
    }


class ListingRow(NamedTuple):
    path: str
    label: str | None
    page: int | None


def _find_entry(catalog: Catalog, row: Any) -> CatalogEntry | None:
    """Return the indexed image that a row names: its `path`, or else its `query`."""
    if hasattr(row, "path"):
        return catalog.find_by_path(row.path, row.page)
    path, _, page = row.query.rpartition("#")
    entry = catalog.find_by_path(path, int(page)) if page.isdecimal() else None
    return entry or catalog.find_by_path(row.query, None)


def _serialize_row(row: Any, entry: CatalogEntry | None) -> dict[str, Any]:
    return row._asdict() | {"image": entry and make_indexed_image(entry).make_metadata()}


def _serialize_warnings(warnings: Sequence[str]) -> list[str]:
    messages = list(map(escape_surrogates, dict.fromkeys(warnings)))
    if (excess := len(messages) - MAX_WARNING_COUNT) > 0:
        messages[MAX_WARNING_COUNT:] = [f"{excess} more warnings are in the server's terminal"]
    return messages


class View:
    """One request of the page."""

    def __init__(self, request: Request) -> None:
        self.service, command = get_service(request), request.path_params["command"]
        parsers = {**get_command_parsers(command), **VIEW_PARSERS}
        options = unescape_filters(parse_parameters(request.query_params.multi_items(), parsers))
        self.parameters = {key: options.pop(key) for key in VIEW_PARSERS if key in options}
        if command == "dupes":  # the redundant rows are filtered from the job that lists all rows
            self.parameters["redundant"] = options.pop("redundant", False)
        self.request = CommandRequest(command, options)
        self.request.check_image("image" in self.parameters)

    def _get_page_slice(self, item_count: int) -> slice:
        """Return the requested page, or the last page if `start` is past the end."""
        start, count = self.parameters.get("start", 0), self.parameters.get("count", MAX_PAGE_SIZE)
        if start >= item_count:
            start = max(0, item_count - 1) // max(1, count) * count
        return slice(start, start + count)

    def _make_response(
        self,
        items: Sequence[Any],
        resolve_item: Callable[[Any], tuple[Any, CatalogEntry | None]],
        **fields: Any,
    ) -> Response:
        """`resolve_item` returns an item's row and its indexed image."""
        output_format = self.parameters.get("format")
        if output_format == "csv":
            records = (self.request.make_record(resolve_item(item)[0]) for item in items)
            return stream_records(records, output_format)
        if output_format == "paths":
            paths = dict.fromkeys(entry.file for _, entry in map(resolve_item, items) if entry)
            return stream_records(({"path": path} for path in paths), output_format)
        page = self._get_page_slice(len(items))
        rows = [_serialize_row(*resolve_item(item)) for item in items[page]]
        return AsciiJsonResponse({"rows": rows, "start": page.start, "total": len(items), **fields})

    def _respond_with_rows(
        self, rows: Sequence[Any], warnings: Sequence[str], **fields: Any
    ) -> Response:
        fields["warnings"] = _serialize_warnings(warnings)
        with self.service.index.catalog() as catalog:
            return self._make_response(rows, lambda row: (row, _find_entry(catalog, row)), **fields)

    def list_images(self) -> Response:
        index = self.service.index
        with index.catalog() as catalog:

            def resolve_id(image_id: int) -> tuple[ListingRow, CatalogEntry]:
                entry = catalog[int(image_id)]
                return ListingRow(entry.path, entry.label, entry.page), entry

            image_ids: Any = catalog.select_image_ids(ImageFilter(**self.request.options))
            command = self.request.format_command_line(index, "--format", "paths")
            return self._make_response(image_ids, resolve_id, command=command)

    def search_images(self) -> Response:
        """Run the command on one image, or on several examples of one combined query."""
        service, options = self.service, dict(self.request.options)
        images = [service.resolve_image(image_id) for image_id in self.parameters["image"]]
        if "among" in self.parameters:
            options["under"] = (service.resolve_image(self.parameters["among"]).format_argument(),)
        if any(image.is_upload for image in images):
            # An upload has no path to exclude, but the file that the copied command reads has one.
            options.pop("exclude_self", None)
        request = CommandRequest(self.request.command, options)
        is_combined = len(images) > 1
        arguments = [image.format_argument(is_combined and image.is_upload) for image in images]
        with capture_warnings() as warnings:
            sources = [image.api_argument for image in images]
            results = request.run_on_images(service.index, sources, jobs=service.core_count)
        results = results if is_combined else results[:1]  # the first page of an uploaded stack
        for result in results:
            name = _get_query_name(result, images)
            if result.error and not is_combined:
                raise HTTPException(422, f"{name}: {result.error}")
            if result.error or result.textureless:
                warnings.append(f"{name} is not used: {result.error or 'it has no texture'}")
        rows = [
            row._replace(**{row._fields[0]: _get_query_name(result, images)})
            if any(image.is_upload for image in images)
            else row
            for result in results
            for row in result.results
        ]
        command = request.format_command_line(service.index, *arguments)
        is_textureless = all(result.textureless for result in results)
        return self._respond_with_rows(rows, warnings, command=command, textureless=is_textureless)

    def _serialize_first_rows(self, rows: Sequence[Any], groups: Sequence[int]) -> list[Any]:
        first_rows = {row.group or UNGROUPED: row for row in reversed(rows)}
        selected = [first_rows[group] for group in dict.fromkeys(groups)]
        with self.service.index.catalog() as catalog:
            return [_serialize_row(row, _find_entry(catalog, row)) for row in selected]

    def show_job_results(self, job: Job) -> Response:
        rows, command = job.results, self.request.command
        fields: dict[str, Any] = {
            "job": job.id,
            "command": self.request.format_command_line(self.service.index),
        }
        if command == "group" and (group := self.parameters.get("group")) is not None:
            rows = [row for row in rows if (row.group or UNGROUPED) == group]
            awk_arguments = ["awk", "-F", r"\t", f'$1 == "{group or ""}"']
            fields["command"] += f" | {format_shell_command(awk_arguments)}"
        elif command == "group":
            sizes = collections.Counter(row.group or UNGROUPED for row in rows)
            fields["group_sizes"] = list(sizes.items())
            fields["first_rows"] = self._serialize_first_rows(rows, list(sizes)[:MAX_PAGE_SIZE])
        elif command == "dupes" and self.parameters["redundant"]:
            rows = [row for row in rows if row.redundant]
        elif command == "dupes" and "format" not in self.parameters:
            # Paginate the copies. Each page repeats the keepers of its groups.
            keepers = {row.group: row for row in reversed(rows)}
            rows = [row for row in rows if row is not keepers[row.group]]
            page_groups = [row.group for row in rows[self._get_page_slice(len(rows))]]
            fields["keepers"] = self._serialize_first_rows(job.results, page_groups)
            fields["group_count"] = len(keepers)
            fields["redundant_count"] = len({row.path for row in rows if row.redundant})
        elif command == "outliers":
            fields["flagged_count"] = sum(row.outlier for row in rows)
        return self._respond_with_rows(rows, job.warnings, **fields)


def _get_query_name(result: QueryResult[Any], images: Sequence[ServedImage]) -> str:
    """Return the name that the copied command prints. `Index` names every upload "-"."""
    if result.examples:
        return "+".join(_get_query_name(example, images) for example in result.examples)
    for image in images:
        if image.is_upload and image.source is result.source:
            return image.format_argument(all_pages=True) + result.query.removeprefix("-")
    return result.query


async def handle_view(request: Request) -> Response:
    """An unfinished job returns status 202 with its progress. DELETE cancels the job.

    An export is refused unless the job that the page shows is still current.
    """
    view = View(request)
    service = view.service
    if request.method == "DELETE":
        service.jobs.cancel_job(view.request.cache_key)
        return Response(status_code=204)
    if view.request.command == "info":
        return await service.run_render(view.list_images)
    if "image" in view.parameters:
        return await service.run_query(view.search_images)
    job_id, is_export = view.parameters.get("job"), "format" in view.parameters
    job = await service.get_job(view.request, None if is_export else job_id)
    if is_export and job_id not in (None, job.id):
        raise HTTPException(409, "the files or the index may have changed; reload the page")
    if not await job.wait_until_finished(None if is_export else POLL_TIMEOUT_SECONDS):
        return AsciiJsonResponse({"job": job.id, **job.progress}, 202)
    return await service.run_render(lambda: view.show_job_results(job))
