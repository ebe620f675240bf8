"""Records as a table, TSV, CSV, JSON lines or paths. Any string stays one cell of text."""

import csv
import io
import json
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

FORMATS = "table", "tsv", "csv", "jsonl", "paths"
Record = Mapping[str, Any]

_TSV_ESCAPES = str.maketrans({"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"})
_JSON_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def escape_surrogates(text: str) -> str:
    r"""Return `text` with the non-UTF-8 bytes of a file name written as \xff."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def escape_controls(text: str) -> str:
    """Return `text` as one line, with the control characters that a terminal acts on escaped."""
    return _CONTROLS.sub(
        lambda match: match[0].encode("unicode_escape").decode(), escape_surrogates(text)
    )


def _format_cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return repr(value)  # as JSON has it, several times faster
    return _JSON_ENCODER.encode(value)


def _format_tsv_line(record: Record) -> str:
    cells = (_format_cell(value).translate(_TSV_ESCAPES) for value in record.values())
    return escape_surrogates("\t".join(cells)) + "\n"


def _format_csv_line(values: Iterable[Any]) -> str:
    """Prefix a quote to any string that a spreadsheet would evaluate as a formula."""
    cells = [
        f"'{value}"
        if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        else _format_cell(value)
        for value in values
    ]
    line = io.StringIO()
    csv.writer(line).writerow(map(escape_surrogates, cells))
    return line.getvalue().removesuffix("\r\n") + "\n"


def _measure_display_width(text: str) -> int:
    widths = (
        1 + (unicodedata.east_asian_width(character) in "WF")
        for character in text
        if not unicodedata.combining(character)
    )
    return sum(widths)


def _count_decimal_places(values: Sequence[float]) -> int:
    """Return at most 4, or as many as show the largest of `values` to three significant digits."""
    largest = max((abs(value) for value in values if value and math.isfinite(value)), default=1)
    max_places = max(4, 2 - math.floor(math.log10(largest)))
    texts = (f"{value:.{max_places}f}".rstrip("0") for value in values)
    return max((len(text.partition(".")[2]) for text in texts), default=0)


def format_table(records: Sequence[Record]) -> str:
    """Return aligned columns, omitting those that are empty or hold dictionaries."""
    columns = []
    for name in records[0] if records else ():
        values = [record[name] for record in records]
        if all(value is None for value in values) or any(
            isinstance(value, dict) for value in values
        ):
            continue
        is_numeric = all(type(value) in (int, float, type(None)) for value in values)
        decimal_places = _count_decimal_places([value for value in values if type(value) is float])
        cells = [
            f"{value:.{decimal_places}f}"
            if type(value) is float
            else escape_controls(_format_cell(value)) or "-"
            for value in values
        ]
        width = max(map(_measure_display_width, [name, *cells]))
        padded_cells = [
            (cell, " " * (width - _measure_display_width(cell))) for cell in [name, *cells]
        ]
        columns.append(
            [padding + cell if is_numeric else cell + padding for cell, padding in padded_cells]
        )
    return "".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))


def encode_records(
    records: Iterable[Record], output_format: str, null: bool = False, header: bool = True
) -> Iterator[bytes]:
    """Yield the output bytes: one chunk a record, or one in all for `table`."""
    if output_format == "table":
        yield format_table(list(records)).encode()
        return
    for position, record in enumerate(records):
        if output_format == "paths":
            yield os.fsencode(record.get("path") or record["query"]) + (b"\0" if null else b"\n")
        elif output_format == "jsonl":
            yield json.dumps(record).encode() + b"\n"
        elif output_format == "tsv":
            yield _format_tsv_line(record).encode()
        else:
            yield (
                (_format_csv_line(record) if header and not position else "")
                + _format_csv_line(record.values())
            ).encode()
