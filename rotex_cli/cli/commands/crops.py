"""rotex crops"""

from typing import Any, BinaryIO

import click

from rotex_cli.cli import inputs, options
from rotex_cli.cli.output import EXIT_ERROR, EXIT_SUCCESS, print_message
from rotex_cli.errors import RotexError


@click.command("crops", short_help="Cut rotated, labelled samples from large images.")
@click.argument("pages", nargs=-1, type=options.PATH_TYPE, metavar="PAGES...")
@click.argument("output_directory", type=options.PATH_TYPE, metavar="OUT")
@click.option(
    "--per-class",
    type=click.IntRange(1),
    default=30,
    show_default=True,
    metavar="N",
    help="Crops from each page.",
)
@click.option(
    "--size",
    type=click.IntRange(8),
    default=128,
    show_default=True,
    metavar="PIXELS",
    help="The side of a crop.",
)
@click.option("--equalize/--no-equalize", help="Equalise each crop's histogram.")
@click.option(
    "--noise", multiple=True, metavar="SIGMA|P%", help="Then add noise, as `evaluate` does."
)
@options.region_option
@options.seed_option
@inputs.from_file_option
@click.option("-0", "--null", is_flag=True, help="Paths in --from-file end in NUL.")
@click.option("--index", hidden=True, expose_value=False, help="Ignored: crops uses no index.")
def run_command(
    pages: tuple[str, ...],
    output_directory: str,
    from_file: BinaryIO | None,
    null: bool,
    **arguments: Any,
) -> int:
    """Cut grey squares at random angles and positions from PAGES, into OUT/PAGE/.

    \b
    Examples:
      rotex crops scans/ samples --per-class 30 --equalize
      rotex crops scans/ noisy --region 64,64,512,512 --noise 50 --seed 1
    """
    from rotex_cli.evaluation.crops import CropOptions, write_crops

    sources = [*inputs.expand_globs(pages), *inputs.read_path_list(from_file, null)]
    if not sources:
        raise click.UsageError("Name the pages, and then the output directory.")
    crop_count, status = 0, EXIT_SUCCESS
    for outcome in write_crops(sources, output_directory, CropOptions(**arguments)):
        if isinstance(outcome, RotexError):
            print_message(f"error: {outcome}")
            status = EXIT_ERROR
        else:
            crop_count += 1
    if crop_count:
        print_message(f"{crop_count} crops in {output_directory}")
    return status
