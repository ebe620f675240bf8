"""rotex classify"""

import functools
from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import inputs, options
from rotex_cli.cli.output import (
    EXIT_NO_MATCH,
    EXIT_SUCCESS,
    Printer,
    add_output_options,
    open_progress_bar,
)

if TYPE_CHECKING:
    from rotex_cli import Index


def _run_audit(index: Index, out: Printer, report: str | None, **arguments: Any) -> int:
    if arguments.pop("images") is not None:
        raise click.UsageError("--audit takes no IMAGE; select indexed images with --under.")
    if arguments.pop("link_into") is not None:
        raise click.UsageError("--audit makes no links; remove --link-into.")
    with open_progress_bar() as progress:
        suspects = index.audit(progress=progress, **arguments)
    out.print_records(verdict._asdict() for verdict in suspects)
    if report:
        from rotex_cli.reports import classify, pages

        pages.save_report(report, classify.render_audit_report(index, suspects))
    return EXIT_SUCCESS if suspects else EXIT_NO_MATCH


@click.command("classify", short_help="Predict the label of an image, or find wrong labels.")
@options.method_option
@click.option("--max-distance", type=float, metavar="D", help="Give no label beyond this distance.")
@click.option(
    "--min-confidence",
    type=click.FloatRange(0, 1),
    metavar="P",
    help="Give no label below this confidence.",
)
@click.option("--audit", is_flag=True, help="List the indexed images whose label seems wrong.")
@click.option(
    "--link-into",
    type=options.PATH_TYPE,
    metavar="DIR",
    help="Link the images into DIR/LABEL/. DIR must be new or empty.",
)
@options.add_filter_options
@options.report_option
@options.jobs_option
@functools.partial(inputs.add_query_arguments, metavar="[IMAGE]...", required=False)
@add_output_options()
@options.add_index_option
def run_command(
    index: Index, out: Printer, audit: bool, report: str | None, **arguments: Any
) -> int:
    """Predict which of the index's labels each IMAGE has, with a confidence.

    An indexed image is classified without its own label. --label and --under select the training
    images, or with --audit the images to check.

    \b
    Examples:
      rotex classify img.png
      rotex classify unsorted/ --min-confidence 0.9 --format csv > labels.csv
      rotex classify unsorted/ --link-into sorted/
      rotex classify --audit --report suspects.html
    """
    if audit:
        return _run_audit(index, out, report, **arguments)
    if arguments["images"] is None:
        raise click.UsageError("Name an image or a directory, or - for standard input; or --audit.")
    results: list[Any] = []
    # Collecting the results makes the run finish even if standard output is closed.
    must_finish = report or arguments["link_into"]
    status = out.print_query_results(
        index.classify_each(**arguments),
        results if must_finish else None,
        is_match=lambda verdict: verdict.label is not None,
    )
    if report:
        from rotex_cli.reports import classify, pages

        body = classify.render_classify_report(index, results, arguments["region"])
        pages.save_report(report, body)
    return status
