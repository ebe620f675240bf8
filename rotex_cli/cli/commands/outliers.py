"""rotex outliers"""

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import inputs, options
from rotex_cli.cli.output import (
    EXIT_ERROR,
    EXIT_SUCCESS,
    Printer,
    add_output_options,
    open_progress_bar,
    print_message,
)

if TYPE_CHECKING:
    from rotex_cli import Index
    from rotex_cli.pipelines.outliers.results import Inspection
    from rotex_cli.pipelines.results import QueryResult

type Results = list[QueryResult[Inspection]]

EXIT_FLAGGED = 1
WIDE_FIELDS = "defects", "threshold", "example"  # omitted from the table format


def _print_inspections(
    printer: Printer, results: Iterable[QueryResult[Inspection]], collected: Results | None
) -> tuple[bool, bool]:
    """Print `results`. Return whether any of them failed, and whether any is flagged."""
    has_error = is_flagged = False

    def track_results() -> Iterator[QueryResult[Inspection]]:
        nonlocal has_error, is_flagged
        for result in results:
            has_error |= bool(result.error)
            is_flagged |= any(row.outlier for row in result.results)
            yield result

    omitted = WIDE_FIELDS if printer.output_format == "table" else ()
    printer.print_query_results(track_results(), collected, omitted, lambda row: row.outlier)
    return has_error, is_flagged


@click.command("outliers", short_help="Find defects: what is unlike the good images, and where.")
@click.option(
    "--threshold", default=1.0, show_default=True, metavar="X", help="Flag scores above X."
)
@click.option("--fail", is_flag=True, help="Exit with status 1 if any image is flagged.")
@click.option(
    "--calibrate",
    type=options.PATH_TYPE,
    metavar="DIR",
    help="Known rejects. Print the rejects caught and the good images (IMAGE..., or else the "
    "indexed ones) flagged, for a range of thresholds.",
)
@click.option(
    "--area",
    type=click.Choice(["auto", "material", "frame"]),
    default="auto",
    show_default=True,
    help="material ignores a backdrop and the margin along it; with frame, missing material is a "
    "defect; auto decides from the references.",
)
@click.option(
    "-m",
    "--method",
    metavar="NAME",
    help="regions or regions+dino.  [default: regions+dino where dino is stored]",
)
@click.option(
    "--out", "directory", type=options.PATH_TYPE, metavar="DIR", help="Write heat maps here."
)
@options.add_filter_options
@options.report_option
@options.jobs_option
@functools.partial(inputs.add_query_arguments, metavar="[IMAGE]...", required=False)
@add_output_options()
@options.add_index_option
def run_command(
    index: Index,
    out: Printer,
    images: Any,
    fail: bool,
    calibrate: str | None,
    report: str | None,
    directory: str | None,
    jobs: int | None,
    threshold: float,
    **detector_options: Any,
) -> int:
    """Score each IMAGE against the indexed images, which are all or mostly good; highest first.

    With no IMAGE, each indexed image is scored against the others. With several labels and no
    --label, the references are the nearest class. --region applies to the references too.
    `--format paths` prints only the flagged images.

    \b
    Examples:
      rotex outliers today/ --report defects.html
      rotex outliers today/ -0 | xargs -0 -I{} mv {} rejects/
      rotex outliers --calibrate known-rejects/
    """
    from rotex_cli.pipelines.outliers.operating_points import compute_operating_points
    from rotex_cli.pipelines.outliers.results import get_sort_key

    if calibrate is not None and (fail or out.output_format == "paths"):
        raise click.UsageError("--calibrate prints thresholds; omit --fail and --format paths.")
    is_streaming = out.streaming and calibrate is None
    inspect = functools.partial(
        index.outliers_each, out=directory, threshold=threshold, jobs=jobs, **detector_options
    )
    with open_progress_bar() as progress:
        rejects = [] if calibrate is None else [*inspect(images=calibrate, progress=progress)]
        results: Iterable[QueryResult[Inspection]]
        results = inspect(images=images, progress=None if is_streaming else progress)
        if not is_streaming:
            results = sorted(results, key=get_sort_key)

    collected: Results = []
    points, is_flagged = [], False
    if calibrate is None:
        has_error, is_flagged = _print_inspections(out, results, collected if report else None)
    else:
        collected = [*rejects, *results]
        if has_error := bool(failed := [result for result in collected if result.error]):
            for result in failed:
                print_message(f"error: {result.query}: {result.error}")
        groups = (
            [row for result in group for row in result.results] for group in (rejects, results)
        )
        points = compute_operating_points(next(groups), next(groups), threshold)
        out.print_records(point._asdict() for point in points)
    if report:
        from rotex_cli.reports import pages
        from rotex_cli.reports.outliers import render_outliers_report

        with index:
            compute_heat_map = functools.partial(index.heat_map, **detector_options)
            pages.save_report(report, render_outliers_report(collected, compute_heat_map, points))
    return EXIT_ERROR if has_error else EXIT_FLAGGED if fail and is_flagged else EXIT_SUCCESS
