"""rotex info"""

from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import options
from rotex_cli.cli.output import EXIT_SUCCESS, Printer, add_output_options, print_message
from rotex_cli.reports.info import format_info

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command("info", short_help="Show what is in the index.")
@click.option("--check", is_flag=True, help="Read the whole index and verify its checksums.")
@options.add_filter_options
@add_output_options()
@options.add_index_option
def run_command(index: Index, out: Printer, check: bool, **filters: Any) -> int:
    """Show the index's images, pixel sizes, labels, methods, settings and skipped files.

    \b
    Examples:
      rotex info
      rotex info --check
      rotex info --format jsonl | jq .skipped
      rotex info --format paths
    """
    info = index.info(check, **filters)
    if check:
        print_message("the index matches its checksums")
    if out.output_format == "table":
        out.write_bytes([format_info(info).encode()])
    elif out.output_format == "paths":
        out.print_records({"path": path} for path in index.paths(**filters))
    else:
        out.print_records([info])
    return EXIT_SUCCESS
