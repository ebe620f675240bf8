"""Parsing a label file: a CSV table of paths and labels, as spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rotex_cli.errors import LabelError

DELIMITERS = ",;\t|"
PATH_COLUMNS = "path", "query"  # by priority; `classify` writes the second
MAX_TITLE_ROWS = 50
MAX_REPORTED_ROWS = 5
END_MARKER = "\0"  # appended as a last line, which an unclosed quote consumes
# Three decimals are left out, since "1.000" and "1,000" can be a thousand.
PAGE_NUMBER_PATTERN = re.compile(r"\d{1,9}([.,]00?|(\.\d+)?[eE]\+?0*\d)?")
MISSING_VALUES = frozenset({"", "-", "na", "n/a", "#n/a", "<na>", "nan", "none", "null"})
UNCLOSED_QUOTE_MESSAGE = "a quoted cell runs past the end of the line; close every quote"


class LabelRow(NamedTuple):
    line_number: int
    path: str
    page: int | None  # None for all pages
    label: str


def _clean_cell(text: str) -> str:
    """Strip spaces, and the apostrophe that stops a spreadsheet from evaluating a formula."""
    return re.sub(r"^'(?=[=+\-@])", "", unicodedata.normalize("NFC", text.strip()))


class LabelFile:
    """The rows of a label file with the content `data`. `name` is its path in messages."""

    def __init__(self, name: str, data: bytes) -> None:
        self.name = name
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise LabelError(f"{name} is not UTF-8 text; save it as CSV UTF-8") from None
        # A note may span lines, but so does a cell between two stray quotes. These are the line
        # numbers of such cells, with the path that each of their lines would have as a row.
        self.quoted_paths: list[tuple[int, str]] = []
        self.rows = self._parse_rows(text)

    def make_error(self, line_number: int, message: str) -> LabelError:
        return LabelError(f"{self.name}, line {line_number}: {message}")

    def _iter_records(self, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
        """Yield each CSV record with the number of its first line."""
        lines = io.StringIO(f"{text}\n{END_MARKER}", newline="")
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        line_number = 1
        try:
            for record in reader:
                yield line_number, record
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise self.make_error(line_number, f"{error}; close every quote") from None

    def _parse_rows(self, text: str) -> list[LabelRow]:
        for delimiter in DELIMITERS:
            records = self._iter_records(text, delimiter)
            for line_number, record in itertools.islice(records, MAX_TITLE_ROWS):
                header = [_clean_cell(cell).lower() for cell in record]
                path_column = next((name for name in PATH_COLUMNS if name in header), None)
                if path_column and "label" in header:
                    columns = path_column, "page", "label"
                    if repeated := [name for name in columns if header.count(name) > 1]:
                        message = f"there are two columns named {repeated[0]}; rename one"
                        raise self.make_error(line_number, message)
                    self._check_quotes(line_number, record, header, columns, delimiter)
                    return list(self._parse_body(records, header, columns, delimiter))
        raise LabelError(
            f"{self.name} has no header with the columns path and label; add one, and save it "
            "as CSV UTF-8"
        )

    def _parse_body(
        self,
        records: Iterator[tuple[int, list[str]]],
        header: list[str],
        columns: Sequence[str],
        delimiter: str,
    ) -> Iterator[LabelRow]:
        for line_number, record in records:
            if record == [END_MARKER]:
                continue
            self._check_quotes(line_number, record, header, columns, delimiter)
            if any(map(str.strip, record[len(header) :])):
                raise self.make_error(
                    line_number,
                    f"the row has {len(record)} cells and the header has {len(header)}; "
                    f"put quotes around a cell that contains {delimiter!r}",
                )
            cells = dict(zip(header, record, strict=False))
            path, page, label = (_clean_cell(cells.get(name, "")) for name in columns)
            is_repeated_header = (path.lower(), label.lower()) == (columns[0], "label")
            if (path or label) and not is_repeated_header:
                label = label.replace("\N{NO-BREAK SPACE}", " ").strip("\0")
                yield LabelRow(line_number, path, self._parse_page(line_number, page), label)

    def _check_quotes(
        self,
        line_number: int,
        record: list[str],
        header: list[str],
        columns: Sequence[str],
        delimiter: str,
    ) -> None:
        """Reject an unclosed quote, and add the lines of multi-line cells to `quoted_paths`."""
        path_index = header.index(columns[0])
        for index, cell in enumerate(record):
            if "\n" not in cell and "\r" not in cell:
                continue
            is_used = index < len(header) and header[index] in columns
            if cell.endswith(END_MARKER) or (is_used and len(cell.strip().splitlines()) > 1):
                raise self.make_error(line_number, UNCLOSED_QUOTE_MESSAGE)
            for line in cell.splitlines():
                if len(cells := line.split(delimiter)) > max(1, path_index):
                    self.quoted_paths.append((line_number, cells[path_index].strip(' "')))

    def _parse_page(self, line_number: int, cell: str) -> int | None:
        if cell.lower() in MISSING_VALUES:
            return None
        if PAGE_NUMBER_PATTERN.fullmatch(cell) and (page := float(cell.replace(",", "."))) % 1 == 0:
            return int(page)
        raise self.make_error(
            line_number,
            f"page is {cell!r}; give one page number a row, or leave it empty for all pages",
        )

    def iter_warnings(self) -> Iterator[str]:
        """Yield warnings about the labels themselves: none at all, or near-identical ones."""
        first_lines = {row.label: row.line_number for row in reversed(self.rows) if row.label}
        if not first_lines:
            yield f"{self.name} holds no labels, so no image has one"
        spellings = defaultdict(list)
        for label in sorted(first_lines, key=first_lines.__getitem__):
            normalized = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
            spellings[" ".join(normalized.split())].append(f"{label!r} (line {first_lines[label]})")
        for group in [group for group in spellings.values() if len(group) > 1][:MAX_REPORTED_ROWS]:
            yield f"{self.name} has {' and '.join(group)}, which count as different classes"
