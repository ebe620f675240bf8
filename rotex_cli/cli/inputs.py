"""Image inputs of a command: arguments, a path list, or standard input."""

import functools
import glob
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO

import click

from rotex_cli.cli.options import PATH_TYPE, region_option
from rotex_cli.cli.output import print_message
from rotex_cli.errors import InvalidArgumentError

from_file_option = click.option(
    "--from-file",
    type=click.File("rb"),
    metavar="LIST",
    help="Read paths from a file, or from - for standard input.",
)


def _iter_path_batches(file: io.BufferedReader, null_separated: bool) -> Iterator[list[str]]:
    """Yield the paths of a newline- or NUL-separated list: after each read, the complete ones."""
    remainder = b""
    while data := file.read1(2**16):
        if b"\0" in data and not null_separated:
            raise InvalidArgumentError(
                "--from-file holds NUL bytes; add -0, or save it as UTF-8 and not UTF-16"
            )
        complete, _, remainder = (
            remainder + (data if null_separated else data.replace(b"\r", b"\n"))
        ).rpartition(b"\0" if null_separated else b"\n")
        yield _parse_paths(complete, null_separated)
    yield _parse_paths(remainder, null_separated)


def _parse_paths(data: bytes, null_separated: bool) -> list[str]:
    if null_separated:
        return [os.fsdecode(path) for path in data.split(b"\0") if path]
    lines = data.decode("utf-8-sig", "surrogateescape").split("\n")
    paths = [_normalize_listed_path(line) for line in lines if line.strip()]
    if any(re.search("[\udc80-\udcff]", path) and not os.path.lexists(path) for path in paths):
        print_message("warning: the list names missing files in another encoding; save it as UTF-8")
    return paths


def read_path_list(file: Any, null_separated: bool) -> list[str]:
    """Return all paths in the list `file`, or none if it is None."""
    return [
        path
        for paths in (_iter_path_batches(file, null_separated) if file else ())
        for path in paths
    ]


def expand_globs(arguments: Iterable[str]) -> list[str]:
    """Expand patterns such as *.png on Windows, whose shells leave that to the program."""
    if sys.platform == "win32":
        return [path for name in arguments for path in _expand_glob(name)]
    return list(arguments)


def _expand_glob(name: str) -> list[str]:
    name = os.path.expanduser(name)
    return [name] if os.path.lexists(name) else sorted(glob.glob(name, recursive=True)) or [name]


def _normalize_listed_path(line: str) -> str:
    """Return `line` if it names a file; else without padding, quotes or Windows backslashes."""
    from rotex_cli.imaging.discovery import split_page_suffix

    stripped = line.strip().strip('"')
    candidates = line, stripped, stripped.replace("\\", "/")
    return next(
        (path for path in candidates if os.path.lexists(split_page_suffix(path)[0])), stripped
    )


def _iter_query_batches(
    argument_images: list[Any], file: Any, null_separated: bool
) -> Iterator[list[Any]]:
    """Yield `argument_images`, and then the paths of the list as they arrive."""
    has_queries = bool(argument_images)
    yield argument_images
    for paths in _iter_path_batches(file, null_separated):
        has_queries |= bool(paths)
        yield paths
    if not has_queries:
        print_message("warning: the list of paths is empty")


def add_query_arguments(
    command: Callable[..., int], metavar: str = "IMAGE...", required: bool = True
) -> Callable[..., int]:
    """Add IMAGE..., --region, --from-file and --blank-line to `command`.

    It receives the queries as `images`, which is None if they are not `required` and not given.
    """

    @click.argument("images", nargs=-1, type=PATH_TYPE, metavar=metavar)
    @region_option
    @from_file_option
    @click.option("--blank-line", is_flag=True, help="End each query's rows with an empty line.")
    @functools.wraps(command)
    def run_command(images: Sequence[str], from_file: BinaryIO | None, **options: Any) -> int:
        if required and not images and from_file is None:
            raise click.UsageError("Name an image or a directory, or - for standard input.")
        if images.count("-") + (from_file is not None and from_file.name == "<stdin>") > 1:
            raise click.UsageError("Standard input can be read only once.")
        argument_images = [
            sys.stdin.buffer.read() if image == "-" else image for image in expand_globs(images)
        ]
        if from_file is None:
            return command(images=argument_images or None, **options)
        queries = _iter_query_batches(argument_images, from_file, options["null"])
        return command(images=queries, streaming=not from_file.seekable(), **options)

    return run_command
