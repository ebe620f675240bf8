"""HTTP responses: JSON, errors, and records in the commands' output formats."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from starlette.responses import JSONResponse, StreamingResponse

from rotex_cli.reports import text

MEDIA_TYPES = {
    "csv": "text/csv",
    "tsv": "text/tab-separated-values",
    "jsonl": "application/jsonl",
    "paths": "text/plain",
}
RECORDS_PER_CHUNK = 1000


class AsciiJsonResponse(JSONResponse):
    """Escapes non-ASCII text as `--format jsonl` does, which preserves names that are not UTF-8."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content, separators=(",", ":")).encode()


def make_error_response(status: int, message: str, **fields: str) -> AsciiJsonResponse:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return AsciiJsonResponse({"error": message, **fields}, status, headers)


def stream_records(records: Iterable[text.Record], output_format: str) -> StreamingResponse:
    """Send `records` as a command prints them in `output_format`, a key of `MEDIA_TYPES`."""
    lines = text.encode_records(records, output_format)
    chunks = map(b"".join, itertools.batched(lines, RECORDS_PER_CHUNK, strict=False))
    return StreamingResponse(chunks, media_type=MEDIA_TYPES[output_format])
