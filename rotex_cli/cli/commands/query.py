"""rotex query"""

from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import inputs, options
from rotex_cli.cli.output import Printer, add_output_options

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command("query", short_help="Find similar images, at any rotation.")
@options.method_option
@options.make_count_option("Results per query.")
@click.option(
    "--metric",
    type=click.Choice(["euclidean", "intersection", "cosine"]),
    help="[default: the method's own]",
)
@options.max_distance_option
@click.option("--exclude-self", is_flag=True, help="Leave the query's own file out of its results.")
@click.option("--angles", is_flag=True, help="Add the rotation between dominant orientations.")
@click.option("--combine", is_flag=True, help="Treat all images as examples of one query.")
@click.option("--same-scale", is_flag=True, help="Compare at equal magnification only.")
@options.expand_option
@options.add_filter_options
@options.report_option
@options.jobs_option
@inputs.add_query_arguments
@add_output_options()
@options.add_index_option
def run_command(index: Index, out: Printer, report: str | None, **arguments: Any) -> int:
    """List the indexed images that look most like each IMAGE, closest first.

    An IMAGE is a file, a directory of them, or - for one image on standard input.

    \b
    Examples:
      rotex query img.png
      rotex query img.png --method gabor -n 5
      rotex query swatches/ --label linen --report matches.html
      rotex query img.png --max-distance 0.2 -0 | xargs -0 ls -l
    """
    results: list[Any] = []
    status = out.print_query_results(
        index.query_each(**arguments),
        results if report else None,
        () if arguments["angles"] else ("angle", "period"),
    )
    if report:
        from rotex_cli.reports import pages, query

        pages.save_report(report, query.render_query_report(results, arguments["region"]))
    return status
