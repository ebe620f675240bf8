"""The `rotex serve` command."""

import importlib.util
from typing import TYPE_CHECKING

import click

from rotex_cli.cli import options
from rotex_cli.cli.output import EXIT_SUCCESS
from rotex_cli.errors import MissingDependencyError

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command("serve", short_help="Serve the index to a browser and over HTTP.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=7683,
    show_default=True,
    metavar="N",
    help="The port on 127.0.0.1; 0 selects a free one.",
)
@options.jobs_option
@options.add_index_option
def run_command(index: Index, port: int, jobs: int | None) -> int:
    """Serve the index to a browser and to programs on this machine, until Ctrl-C.

    Prints the URL to open, which contains a secret token. The server writes no files.

    \b
    Examples:
      rotex serve
      rotex serve --port 0 --index swatches.h5
    """
    if not all(map(importlib.util.find_spec, ["starlette", "uvicorn", "python_multipart"])):
        raise MissingDependencyError("serve needs the web extra; pip install 'rotex-cli[web]'")
    from rotex_cli.web.server import serve_index

    serve_index(index, port, jobs, click.echo)
    return EXIT_SUCCESS
