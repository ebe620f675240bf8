"""`/api/COMMAND`: the rows that the command prints, for programs."""

from collections.abc import Iterable, Sequence
from typing import Any

from starlette.datastructures import UploadFile
from starlette.requests import Request
from starlette.responses import Response

from rotex_cli.errors import InvalidArgumentError
from rotex_cli.reports import text
from rotex_cli.web.parameters import make_choice_parser, parse_parameters
from rotex_cli.web.requests import CommandRequest, get_command_parsers
from rotex_cli.web.responses import MEDIA_TYPES, AsciiJsonResponse, stream_records
from rotex_cli.web.segmentation import make_mask_response
from rotex_cli.web.service import get_service, limit_body_size


def make_records_response(records: Iterable[text.Record], output_format: str) -> Response:
    if output_format == "json":
        return AsciiJsonResponse(list(records))
    return stream_records(records, output_format)


async def handle_command(request: Request) -> Response:
    service, command = get_service(request), request.path_params["command"]
    parsers = {**get_command_parsers(command), "format": make_choice_parser("json", *MEDIA_TYPES)}
    options = parse_parameters(request.query_params.multi_items(), parsers)
    output_format, command_request = options.pop("format", "json"), CommandRequest(command, options)

    def query_body(body: bytes) -> Sequence[Any] | None:
        command_request.check_image(bool(body))
        if not body:
            return None
        results = service.run_on_image(command_request, body)
        return [row for result in results for row in result.results]

    def describe_index() -> Response:
        if output_format == "paths":
            records = [{"path": path} for path in service.index.paths(**options)]
            return stream_records(records, output_format)
        return make_records_response([service.index.info(**options)], output_format)

    rows = await service.run_query_on_body(request, query_body)
    if command == "info":
        return await service.run_query(describe_index)
    if rows is None:
        job = await service.get_job(command_request)
        await job.wait_until_finished()
        rows = job.results
    records = map(command_request.make_record, rows)
    return await service.run_render(lambda: make_records_response(records, output_format))


async def handle_segment(request: Request) -> Response:
    """The body is an image, or a multipart form with the files `image` and `scribbles`."""
    service, format_parser = get_service(request), make_choice_parser("json", "png", *MEDIA_TYPES)
    parsers = {**get_command_parsers("segment"), "format": format_parser}
    options = parse_parameters(request.query_params.multi_items(), parsers)
    output_format = options.pop("format", "json")
    command_request = CommandRequest("segment", options)

    def segment_image(image: bytes = b"", scribbles: bytes | None = None) -> Response:
        command_request.check_image(bool(image))
        if output_format == "png":
            result = service.index.segment_image(image, scribbles=scribbles, **options)
            objects = result.object_mask
            return make_mask_response(result.mask if objects is None else objects)
        results = service.run_on_image(command_request, image, scribbles=scribbles)
        records = [row._asdict() for result in results for row in result.results]
        return make_records_response(records, output_format)

    if not request.headers.get("content-type", "").startswith("multipart/form-data"):
        return await service.run_query_on_body(request, segment_image)
    async with limit_body_size(request).form(max_files=2) as form:
        files = {name: value.file for name, value in form.items() if isinstance(value, UploadFile)}
        if unknown := form.keys() - (files.keys() & {"image", "scribbles"}):
            raise InvalidArgumentError(
                f"unexpected form field {min(unknown)!r}; send the files image and scribbles, "
                "and put options in the query string"
            )
        return await service.run_query(
            lambda: segment_image(**{name: file.read() for name, file in files.items()})
        )
