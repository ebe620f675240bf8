"""rotex find"""

import functools
from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import inputs, options
from rotex_cli.cli.output import Printer, add_output_options, open_progress_bar

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command("find", short_help="Find the images that contain a material, and where.")
@options.make_count_option("Images for each patch.")
@options.max_distance_option
@click.option("--exclude-self", is_flag=True, help="Leave the patch's own file out of its results.")
@options.add_filter_options
@options.report_option
@options.jobs_option
@functools.partial(inputs.add_query_arguments, metavar="PATCH...")
@add_output_options()
@options.add_index_option
def run_command(index: Index, out: Printer, report: str | None, **request: Any) -> int:
    """List the indexed images in which the material of each PATCH appears, at any angle, with
    a box around it and its share of the image.

    \b
    Examples:
      rotex find swatch.png -n 20
      rotex find leopard.jpg --region 106,44,28,28 --report fur.html
    """
    collected: list[Any] = []
    with open_progress_bar() as progress:
        results = index.find_each(**request, progress=None if out.streaming else progress)
        status = out.print_query_results(results, collected if report else None)
    if report:
        from rotex_cli.reports import find, pages

        pages.save_report(report, find.render_find_report(collected, request["region"]))
    return status
