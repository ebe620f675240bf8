"""rotex dupes"""

from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import options
from rotex_cli.cli.output import (
    EXIT_NO_MATCH,
    EXIT_SUCCESS,
    Printer,
    add_output_options,
    open_progress_bar,
)

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command(
    "dupes", short_help="Group copies of images, and find the files that can be deleted."
)
@click.option(
    "--similar",
    is_flag=True,
    help="Also list near-duplicates: overlapping views, and images that differ locally.",
)
@click.option(
    "--redundant", is_flag=True, help="Print only files that can be deleted without loss."
)
@click.option(
    "--move-to",
    type=options.PATH_TYPE,
    metavar="DIR",
    help="Move the redundant files under DIR, and log each move in DIR/rotex-moves.csv.",
)
@click.option(
    "--against",
    type=options.PATH_TYPE,
    metavar="OTHER.h5",
    help="List only matches between the two indexes. Implies --similar.",
)
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    default=0.8,
    show_default=True,
    metavar="P",
    help="Omit matches whose confidence is below P.",
)
@options.add_filter_options
@options.report_option
@options.jobs_option
@add_output_options()
@options.add_index_option
def run_command(
    index: Index, out: Printer, report: str | None, redundant: bool, **arguments: Any
) -> int:
    """List groups of indexed images that are copies of each other. Nothing is deleted.

    A group's first image is the best original. A copy may be rotated, mirrored, resized, cropped or
    recompressed, but shows nothing that the first lacks.

    \b
    Examples:
      rotex dupes --report copies.html
      rotex dupes --redundant --format paths
      rotex dupes --index test.h5 --against train.h5
    """
    with open_progress_bar() as progress:
        all_rows = index.dupes(**arguments, progress=progress)
    rows = [row for row in all_rows if row.redundant or not redundant]
    if redundant and out.output_format == "paths":  # a multi-page file has a row for each page
        rows = list({row.path: row for row in rows}.values())
    omitted = {"corners", "is_copy", *(() if arguments["move_to"] else ["moved_to"])}
    out.print_records(
        {name: value for name, value in row._asdict().items() if name not in omitted}
        for row in rows
    )
    if report:
        from rotex_cli.reports.dupes import render_dupes_report
        from rotex_cli.reports.pages import save_report

        groups = {row.group for row in rows}
        save_report(report, render_dupes_report([row for row in all_rows if row.group in groups]))
    return EXIT_SUCCESS if rows else EXIT_NO_MATCH
