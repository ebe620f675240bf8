"""rotex locate"""

from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import inputs, options
from rotex_cli.cli.output import Printer, add_output_options

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command(
    "locate", short_help="Find the image that a crop comes from, with its position and rotation."
)
@options.make_count_option("Maximum number of matches for each query.")
@options.add_filter_options
@options.report_option
@options.jobs_option
@inputs.add_query_arguments
@add_output_options()
@options.add_index_option
def run_command(index: Index, out: Printer, report: str | None, **arguments: Any) -> int:
    """Find the indexed images that each IMAGE is a crop, a copy or a view of, or that it contains.

    Every match is verified on the pixels.

    \b
    Examples:
      rotex locate fragment.png
      rotex locate page.jpg --region 40,40,200,200 --report found.html
    """
    results: list[Any] = []
    status = out.print_query_results(index.locate_each(**arguments), results if report else None)
    if report:
        from rotex_cli.reports.locate import render_locate_report
        from rotex_cli.reports.pages import save_report

        save_report(report, render_locate_report(results, arguments["region"]))
    return status
