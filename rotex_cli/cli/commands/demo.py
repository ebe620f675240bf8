"""rotex demo"""

import functools
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

import rotex_cli
from rotex_cli.cli import options
from rotex_cli.cli.output import EXIT_SUCCESS, Printer, configure_logging
from rotex_cli.errors import OutputError
from rotex_cli.features.registry import DEFAULT_INDEX_METHODS
from rotex_cli.reports import text

METHODS = *DEFAULT_INDEX_METHODS, "tiles", "regions"
PATCH_REGION, REFERENCE_LABEL = ("220", "220", "80", "80"), "ribs"
PERTURBATIONS = {"noise": "25,50", "rotate": "45", "scale": "0.7,1.4"}


@click.command("demo", short_help="Try rotex on textures that it generates.")
@click.argument("directory_name", default="rotex-demo", type=options.PATH_TYPE, metavar="[DIR]")
@click.option(
    "--index", "index_path", type=options.PATH_TYPE, help="A new index.  [default: DIR/rotex.h5]"
)
def run_command(directory_name: str, index_path: str | None) -> int:
    """Make a small collection in DIR, try the main commands on it, and write a report to open.

    \b
    Examples:
      rotex demo
      rotex demo /tmp/try-rotex
    """
    from rotex_cli.database.paths import format_display_path
    from rotex_cli.imaging.discovery import canonicalize_path
    from rotex_cli.imaging.save import save_png
    from rotex_cli.reports import evaluate, find, locate, outliers, pages, query, segment
    from rotex_cli.synthetic.demo_images import generate_demo_images

    configure_logging()
    directory, printer = Path(directory_name), Printer("table", False)
    index_path = index_path or str(directory / "rotex.h5")
    index, report_path = rotex_cli.Index(index_path), directory / "report.html"
    if Path(index_path).exists() and index.info()["sources"] != [
        format_display_path(canonicalize_path(directory / "images"))
    ]:
        raise OutputError(
            f"{index_path} is an index of other images; give the demo an empty directory"
        )
    if report_path.exists() and not (directory / "piece.png").exists():
        raise OutputError(f"{report_path} is not the demo's own; give the demo an empty directory")
    for name, pixels in generate_demo_images().items():
        save_png(directory / name, pixels)

    def print_command(*arguments: object) -> None:
        line = shlex.join(["rotex", *map(str, arguments), "--index", index_path])
        printer.write_bytes([f"\n$ {text.escape_controls(line)}\n".encode()])

    def print_rows(results: Iterable[Any], *fields: str) -> None:
        printer.print_records(
            {field: getattr(result, field) for field in fields} for result in results
        )

    print_command("index", directory / "images", "-m", ",".join(METHODS))
    printer.write_bytes([f"{index.update(directory / 'images', METHODS).images} images\n".encode()])

    print_command("query", directory / "queries", "--angles")
    matches = list(index.query_each(directory / "queries", angles=True))
    top_matches = (match for result in matches for match in result.results[:3])
    print_rows(top_matches, "query", "rank", "path", "distance", "angle")

    print_command("locate", directory / "piece.png")
    locations = list(index.locate_each(directory / "piece.png"))
    print_rows(locations[0].results, "path", "angle", "scale", "mirrored", "center", "confidence")

    print_command("find", directory / "mosaic.png", "--region", ",".join(PATCH_REGION), "-n", 3)
    occurrences = list(index.find_each(directory / "mosaic.png", 3, region=PATCH_REGION))
    print_rows(occurrences[0].results, "rank", "path", "distance", "box", "share")

    print_command("segment", directory / "mosaic.png", "--out", directory / "masks")
    segmentations = list(index.segment_each(directory / "mosaic.png", directory / "masks"))
    print_rows(segmentations[0].results, "label", "share", "mask", "value")

    print_command("outliers", directory / "parts", "--label", REFERENCE_LABEL)
    inspections = list(index.outliers_each(directory / "parts", label=REFERENCE_LABEL))
    print_rows((result.results[0] for result in inspections), "path", "score", "outlier", "box")

    flags = [flag for kind, values in PERTURBATIONS.items() for flag in (f"--{kind}", values)]
    print_command("evaluate", "-m", ",".join(DEFAULT_INDEX_METHODS), *flags)
    evaluation = index.evaluate(DEFAULT_INDEX_METHODS, **PERTURBATIONS)  # type: ignore[arg-type]
    print_rows(evaluation.scores, "method", "condition", "accuracy", "r_precision", "mean_rank")

    pages.save_report(
        str(report_path),
        query.render_query_report(matches),
        locate.render_locate_report(locations),
        find.render_find_report(occurrences, PATCH_REGION),
        segment.render_segment_report(segmentations),
        outliers.render_outliers_report(
            inspections, functools.partial(index.heat_map, label=REFERENCE_LABEL)
        ),
        evaluate.render_evaluate_report(evaluation),
    )
    printer.write_bytes([f"\nOpen the report: {text.escape_controls(str(report_path))}\n".encode()])
    return EXIT_SUCCESS
