"""rotex segment"""

from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import inputs, options
from rotex_cli.cli.output import Printer, add_output_options, open_progress_bar

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command("segment", short_help="Map materials or particles, and measure them.")
@click.option(
    "--out",
    "directory",
    required=True,
    type=options.PATH_TYPE,
    metavar="DIR",
    help="The directory for masks.",
)
@click.option(
    "--scribbles",
    type=options.PATH_TYPE,
    help="Learn from a label image, or a directory of them matched by stem. Needs no index.",
)
@click.option("--names", metavar="A,B", help="The classes of --scribbles, by ascending value.")
@click.option("--objects", metavar="LABEL", help="Split this class into objects; one row for each.")
@click.option("--pixel-size", metavar="LENGTH", help="Such as 7.3nm.  [default: each file's own]")
@options.add_filter_options
@options.report_option
@options.jobs_option
@inputs.add_query_arguments
@add_output_options()
@options.add_index_option
def run_command(
    index: Index, out: Printer, report: str | None, directory: str, **request: Any
) -> int:
    """Write a mask of the classes in each IMAGE, and print the area of each class or the size of
    each object.

    The classes come from strokes or masks (--scribbles), or else from the index's labelled patches.

    \b
    Examples:
      rotex segment scans/ --scribbles strokes/ --names resin,grain --out masks
      rotex segment a.tif --scribbles strokes.png --objects 2 --out masks --report sizes.html
      rotex segment scans/ --label ferrite --label pearlite --out masks
    """
    collected: list[Any] = []
    with open_progress_bar() as progress:
        results = index.segment_each(
            out=directory, progress=None if out.streaming else progress, **request
        )
        status = out.print_query_results(
            results, collected if report else None, is_match=lambda row: row.label is not None
        )
    if report:
        from rotex_cli.reports import pages, segment

        if (label := request["objects"]) is None:
            pages.save_report(report, segment.render_segment_report(collected))
        else:
            pages.save_report(report, segment.render_objects_report(collected, label))
    return status
