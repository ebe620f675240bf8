"""rotex index"""

from typing import TYPE_CHECKING, Any, BinaryIO

import click

from rotex_cli.cli import inputs, options
from rotex_cli.cli.output import EXIT_ERROR, EXIT_SUCCESS, open_progress_bar, print_message
from rotex_cli.features.registry import DEFAULT_INDEX_METHODS

if TYPE_CHECKING:
    from rotex_cli import Index
    from rotex_cli.indexing.summary import Summary

MAX_LISTED_SKIPPED_FILES = 20


def _print_summary(summary: Summary) -> None:
    for path, reason in list(summary.skipped.items())[:MAX_LISTED_SKIPPED_FILES]:
        print_message(f"skipped {path}: {reason}")
    if summary.unsupported:
        suffix_counts = (f"{count} {suffix}" for suffix, count in summary.unsupported.items())
        print_message(f"ignored files of unsupported types: {', '.join(suffix_counts)}")
    counts = {
        "added": summary.added,
        "changed": summary.changed,
        "renamed": summary.renamed,
        "removed": summary.removed,
        "skipped": len(summary.skipped),
    }
    if not any(counts.values()):
        counts[f"file{'s' * (summary.read != 1)} read again"] = summary.read
    changes = ", ".join(f"{count} {kind}" for kind, count in counts.items() if count)
    message = (
        f"{summary.images} image{'s' * (summary.images != 1)} ({changes or 'no files changed'}) "
        f"with {', '.join(summary.methods)}"
    )
    if len(summary.skipped) > MAX_LISTED_SKIPPED_FILES:
        message += "; `rotex info` lists every skipped file"
    print_message(message)


@click.command("index", short_help="Build or update the index from directories and files.")
@click.argument("sources", nargs=-1, type=options.PATH_TYPE, metavar="[SOURCE]...")
@options.make_methods_option(
    f"Added to those stored.  [default for a new index: {', '.join(DEFAULT_INDEX_METHODS)}]"
)
@options.settings_option
@click.option(
    "--exclude",
    multiple=True,
    metavar="GLOB",
    help="Skip matching files and directories. Stored; '' clears the patterns.",
)
@click.option(
    "--label-pattern",
    metavar="REGEX",
    help="Take labels from the path. Stored; '' goes back to directories.",
)
@click.option(
    "--labels",
    type=options.PATH_TYPE,
    metavar="FILE.csv",
    help="Take labels from its columns path and label. Stored; '' goes back to directories.",
)
@click.option("--prune", is_flag=True, help="Drop missing images even if a drive seems unplugged.")
@click.option("--strict", is_flag=True, help="Exit 2 if any file is skipped.")
@click.option(
    "--drop",
    multiple=True,
    metavar="NAME",
    shell_complete=options.complete_method,
    help="Remove a method from the index; repeatable.",
)
@click.option(
    "--forget",
    multiple=True,
    type=options.PATH_TYPE,
    help="Remove a source and its images; repeatable.",
)
@options.jobs_option
@click.option(
    "--scheduler", metavar="tcp://HOST:8786", help="Extract the features on this Dask cluster."
)
@click.option(
    "--wait",
    type=click.FloatRange(0),
    default=0,
    metavar="SECONDS",
    help="Wait this long for another update to end.",
)
@inputs.from_file_option
@click.option("-0", "--null", is_flag=True, help="Paths in --from-file end in NUL.")
@options.add_index_option
def run_command(
    index: Index,
    sources: tuple[str, ...],
    from_file: BinaryIO | None,
    null: bool,
    strict: bool,
    **update_options: Any,
) -> int:
    """Build or update the index. With no SOURCE, refresh the stored ones.

    Only new and changed files are read. An image's label is its directory.

    \b
    Examples:
      rotex index ./images
      rotex index -m tiles -m color
      rotex index scans --exclude thumbs --label-pattern '^([a-z]+)\\.'
      rotex index scans --labels labels.csv
      find . -name '*.tif' -print0 | rotex index -0 --from-file -
    """
    paths = [*inputs.expand_globs(sources), *inputs.read_path_list(from_file, null)]
    with open_progress_bar() as progress:
        summary = index.update(paths, progress=progress, **update_options)
    _print_summary(summary)
    if summary.skipped and not summary.images:
        print_message("error: no image could be read; see the reasons above")
    return EXIT_ERROR if summary.skipped and (strict or not summary.images) else EXIT_SUCCESS
