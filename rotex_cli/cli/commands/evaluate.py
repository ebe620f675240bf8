"""rotex evaluate"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import options
from rotex_cli.cli.output import EXIT_SUCCESS, Printer, add_output_options, open_progress_bar

if TYPE_CHECKING:
    from rotex_cli import Index


def _make_strength_option(name: str, help: str) -> Callable[..., Any]:
    return click.option(f"--{name}", multiple=True, metavar="LIST", help=help)


@click.command("evaluate", short_help="Measure each method's accuracy on this collection.")
@options.make_methods_option("Also combinations such as texture+color.  [default: those stored]")
@options.make_count_option("The rank at which precision is measured.")
@_make_strength_option(
    "noise", "Gaussian noise: a sigma in grey levels (50), or a percentage of pixels (10%)."
)
@_make_strength_option("rotate", "Degrees anticlockwise.")
@_make_strength_option("scale", "Scale factors.")
@_make_strength_option(
    "crop", "Keep a random window: a fraction of each side (0.5 or 50%), or pixels (64)."
)
@_make_strength_option("shift", "Pixels to translate the image by, out of its frame.")
@click.option(
    "--queries",
    type=click.IntRange(1),
    metavar="N",
    help="Query with a sample of this size.  [default: 5000]",
)
@options.seed_option
@options.settings_option
@options.expand_option
@options.add_filter_options
@options.report_option
@options.jobs_option
@add_output_options(["table", "tsv", "csv", "jsonl"])
@options.add_index_option
def run_command(index: Index, out: Printer, report: str | None, **arguments: Any) -> int:
    """Score methods on the indexed images, clean and under each listed condition.

    Accuracy trains on half of each class and tests on the rest. The index is never written.

    \b
    Examples:
      rotex evaluate --noise 50
      rotex evaluate -m all --noise 10,30,50 --rotate 45 --report scores.html
      rotex evaluate -m vq --set vq.words=200 --format jsonl
    """
    with open_progress_bar() as progress:
        evaluation = index.evaluate(progress=progress, **arguments)
    out.print_records(score._asdict() for score in evaluation.scores)
    if report:
        from rotex_cli.reports import evaluate, pages

        pages.save_report(report, evaluate.render_evaluate_report(evaluation))
    return EXIT_SUCCESS
