"""Printing: results on standard output, everything else on standard error."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from rotex_cli.reports import text

if TYPE_CHECKING:
    from rotex_cli.pipelines.results import QueryResult

EXIT_SUCCESS, EXIT_NO_MATCH, EXIT_ERROR = 0, 1, 2


def print_message(message: str) -> None:
    with contextlib.suppress(OSError):  # no other stream could report this failure
        click.echo(f"rotex: {text.escape_controls(message)}", err=True)


def configure_logging() -> None:
    """Send the `rotex` logger's warnings and notices to standard error."""
    import logging

    class StderrHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            print_message(
                ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()
            )

    logger = logging.getLogger("rotex")
    logger.handlers, logger.propagate = [StderrHandler()], False
    logger.setLevel(logging.INFO)


@dataclass
class Printer:
    """Writes result rows to standard output in one format."""

    output_format: str
    null: bool
    blank_line: bool = False  # ends each query's rows
    streaming: bool = False  # the caller may wait for each result before sending the next query
    is_pipe_closed: bool = False

    def write_bytes(self, chunks: Iterable[bytes]) -> None:
        try:
            for chunk in chunks:
                sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
        except BrokenPipeError:  # as after `| head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self.is_pipe_closed = True

    def print_records(self, records: Iterable[text.Record]) -> None:
        self.write_bytes(text.encode_records(records, self.output_format, self.null))

    def print_query_results(
        self,
        query_results: Iterable[QueryResult[Any]],
        collected: list[QueryResult[Any]] | None = None,
        omitted_fields: Iterable[str] = (),
        is_match: Callable[[Any], bool] = bool,
    ) -> int:
        """Print each query's rows or its error, and return the exit status.

        Args:
            collected: A list to which every result is appended, for a report.
            omitted_fields: The names of fields not to print.
            is_match: Whether a row counts as a match. If none does, the status is 1.
        """
        statuses, omitted, needs_header = set(), set(omitted_fields), True
        is_single_table = self.output_format == "table" and not (self.streaming or self.blank_line)
        terminator = (b"\0" if self.null else b"\n") * self.blank_line
        pending: list[text.Record] = []
        for result in query_results:
            if collected is not None:
                collected.append(result)
            elif self.is_pipe_closed:  # with a report, all results are still needed
                break
            if result.error:
                print_message(f"error: {result.query}: {result.error}")
            elif result.textureless:
                print_message(f"warning: {result.query} has no texture, so nothing can match it")
            statuses.add(
                EXIT_ERROR
                if result.error
                else EXIT_SUCCESS
                if any(map(is_match, result.results))
                else EXIT_NO_MATCH
            )
            # A path alone could not show that it was rejected.
            rows = (
                filter(is_match, result.results)
                if self.output_format == "paths"
                else result.results
            )
            fields = (row._asdict().items() for row in rows)
            pending += ({key: value for key, value in row if key not in omitted} for row in fields)
            if not is_single_table:
                self.write_bytes(
                    [
                        *text.encode_records(pending, self.output_format, self.null, needs_header),
                        terminator,
                    ]
                )
                needs_header, pending = needs_header and not pending, []
        self.print_records(pending)
        return (
            EXIT_ERROR
            if EXIT_ERROR in statuses
            else EXIT_SUCCESS
            if EXIT_SUCCESS in statuses
            else EXIT_NO_MATCH
        )


def add_output_options(
    formats: Iterable[str] = text.FORMATS,
) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Return a decorator that adds --format and -0. The command receives a `Printer` as `out`."""
    choices = list(formats)

    def add_options(command: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(command)
        def run_command(
            output_format: str | None,
            null: bool = False,
            blank_line: bool = False,
            streaming: bool = False,
            **options: Any,
        ) -> int:
            default = "paths" if null else "table" if sys.stdout.isatty() else "tsv"
            return command(
                out=Printer(output_format or default, null, blank_line, streaming), **options
            )

        if "paths" in choices:
            help_text = "Paths end in NUL, both in the output and in --from-file."
            run_command = click.option("-0", "--null", is_flag=True, help=help_text)(run_command)
        help_text = "[default: table on a terminal, tsv in a pipe]"
        return click.option(
            "--format", "output_format", type=click.Choice(choices), help=help_text
        )(run_command)

    return add_options


@contextlib.contextmanager
def open_progress_bar() -> Iterator[Callable[[str, int, int], None] | None]:
    """Yield a callback that draws a progress bar, or None unless standard error is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(unit=" images", leave=False, delay=0.3) as bar:

        def update_bar(activity: str, done: int, total: int) -> None:
            if (activity, total) != (bar.desc, bar.total) or done < bar.n:
                bar.desc = activity
                bar.reset(total)
            bar.update(done - bar.n)

        yield update_bar
