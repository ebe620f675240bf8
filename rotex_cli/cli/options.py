"""The options that several commands share."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import click

import rotex_cli
from rotex_cli.cli.missing_methods import run_adding_methods
from rotex_cli.cli.output import configure_logging
from rotex_cli.errors import RotexError
from rotex_cli.features.registry import REGISTRY
from rotex_cli.imaging.region import Region, parse_region
from rotex_cli.reports import files

METHOD_NAMES = ", ".join(REGISTRY)
PATH_TYPE = click.Path(readable=False)  # for shell completion; the API validates the path


def add_index_option(command: Callable[..., int]) -> Callable[..., int]:
    """Add --index to `command`, which receives an `Index` as `index`."""

    @click.option(
        "--index", "path", type=PATH_TYPE, help="[default: $ROTEX_INDEX, else ./rotex.h5]"
    )
    @functools.wraps(command)
    def run_command(path: str | None, **options: Any) -> int:
        configure_logging()
        path = path or click.get_current_context().find_root().params["index_path"]
        return run_adding_methods(command, path, {"index": rotex_cli.Index(path), **options})

    return run_command


def complete_method(context: click.Context, parameter: click.Parameter, prefix: str) -> list[str]:
    last_name = re.split("[+,]", prefix)[-1]
    return [
        prefix + name.removeprefix(last_name) for name in REGISTRY if name.startswith(last_name)
    ]


def _parse_region_option(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> Region | None:
    try:
        return None if text is None else parse_region(text)
    except RotexError as error:
        raise click.BadParameter(f"{error}.") from None


def _parse_settings(
    context: click.Context, parameter: click.Parameter, values: Sequence[str]
) -> dict[str, str]:
    for text in values:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not METHOD.KEY=VALUE, such as vq.words=200.")
    return {key.strip(): value for key, _, value in (text.partition("=") for text in values)}


def _parse_method_list(
    context: click.Context, parameter: click.Parameter, values: Sequence[str]
) -> list[str]:
    return [name.strip() for text in values for name in text.split(",")]


def _parse_single_method(
    context: click.Context, parameter: click.Parameter, names: Sequence[str]
) -> str | None:
    if len(set(names)) > 1:
        raise click.BadParameter(f"give it once; -m {'+'.join(names)} ranks by them together.")
    return names[0] if names else None


def _check_report_option(
    context: click.Context, parameter: click.Parameter, path: str | None
) -> str | None:
    """Check the path before the work starts, so that a typo cannot overwrite an image or index."""
    if path is not None and not context.resilient_parsing:
        if os.path.lexists(path) and not path.lower().endswith((".html", ".htm")):
            raise click.BadParameter(f"{path} exists and is not an HTML file; name a FILE.html.")
        files.check_report_path(path)
    return path


def add_filter_options(command: Callable[..., int]) -> Callable[..., int]:
    """Add --label and --under to `command`."""
    help_text = "Only the indexed images under this directory; repeatable."
    command = click.option("--under", multiple=True, type=PATH_TYPE, help=help_text)(command)
    help_text = "Only the indexed images with this label; repeatable."
    return click.option("--label", multiple=True, metavar="NAME", help=help_text)(command)


def make_methods_option(help: str) -> Callable[..., Any]:
    return click.option(
        "-m",
        "--method",
        "methods",
        multiple=True,
        metavar="NAME",
        callback=_parse_method_list,
        shell_complete=complete_method,
        help=f"Repeatable: {METHOD_NAMES}, or all. {help}",
    )


def make_count_option(help: str) -> Callable[..., Any]:
    return click.option(
        "-n", type=click.IntRange(1), default=5, show_default=True, metavar="N", help=help
    )


method_option = click.option(
    "-m",
    "--method",
    multiple=True,
    metavar="NAME",
    callback=_parse_single_method,
    shell_complete=complete_method,
    help=f"One of {METHOD_NAMES}; or several joined by +.  "
    "[default: texture, with color and dino where stored]",
)
settings_option = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="METHOD.KEY=VALUE",
    callback=_parse_settings,
    help="Change a setting; repeatable. `rotex info` shows them.",
)
region_option = click.option(
    "--region",
    metavar="X,Y,W,H",
    callback=_parse_region_option,
    help="Use only this part of each image: pixels or percentages.",
)
report_option = click.option(
    "--report",
    type=PATH_TYPE,
    metavar="FILE.html",
    callback=_check_report_option,
    help="Also write an HTML report.",
)
jobs_option = click.option(
    "-j",
    "--jobs",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Cores to use.  [default: all]",
)
seed_option = click.option(
    "--seed",
    type=click.IntRange(0),
    default=0,
    show_default=True,
    metavar="N",
    help="The random seed.",
)
expand_option = click.option(
    "--expand",
    is_flag=True,
    help="Rank by diffusion over the neighbor graph, to find a whole class.",
)
max_distance_option = click.option(
    "--max-distance",
    type=float,
    metavar="D",
    help="Omit results farther than this. For the default method, start with 0.2; "
    "0.15 suits similar materials, and 0.3 varied photographs.",
)
