"""rotex group"""

from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import options
from rotex_cli.cli.output import EXIT_SUCCESS, Printer, add_output_options, open_progress_bar

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command("group", short_help="Cluster the collection by appearance, without labels.")
@click.option(
    "-k", type=click.IntRange(1), metavar="N", help="Number of groups.  [default: estimated]"
)
@options.method_option
@click.option(
    "--link-into",
    type=options.PATH_TYPE,
    metavar="DIR",
    help="Link the images into DIR/GROUP/. DIR must be new or empty.",
)
@options.add_filter_options
@options.report_option
@options.jobs_option
@add_output_options()
@options.add_index_option
def run_command(index: Index, out: Printer, report: str | None, **arguments: Any) -> int:
    """Cluster the indexed images by appearance, largest first. No file is moved.

    \b
    Examples:
      rotex group --report groups.html
      rotex group -k 12 --format csv > groups.csv
      rotex group --link-into sorted/
    """
    with open_progress_bar() as progress:
        members = index.group(progress=progress, **arguments)
    out.print_records(member._asdict() for member in members)
    if report:
        from rotex_cli.reports import classify, pages

        pages.save_report(report, classify.render_group_report(members))
    return EXIT_SUCCESS
