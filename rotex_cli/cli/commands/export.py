"""rotex export"""

import itertools
from typing import TYPE_CHECKING, Any

import click

from rotex_cli.cli import options
from rotex_cli.cli.output import (
    EXIT_NO_MATCH,
    EXIT_SUCCESS,
    Printer,
    add_output_options,
    open_progress_bar,
    print_message,
)

if TYPE_CHECKING:
    from rotex_cli import Index


@click.command("export", short_help="Export one vector an image, for pandas or scikit-learn.")
@options.method_option
@click.option(
    "--out",
    "archive_path",
    type=options.PATH_TYPE,
    metavar="FILE.npz",
    help="Write one array a field to this file, and print no rows.",
)
@options.add_filter_options
@add_output_options()
@options.add_index_option
def run_command(
    index: Index, out: Printer, method: str | None, archive_path: str | None, **filters: Any
) -> int:
    """Print each indexed image's path, label, vector, page and pixel size in micrometres.

    Textureless images have no vector, and are left out.

    \b
    Examples:
      rotex export --out vectors.npz
      rotex export -m gabor --label linen --format jsonl
    """
    from rotex_cli.pipelines.export import concatenate_features
    from rotex_cli.reports import vectors

    if archive_path:
        if not archive_path.lower().endswith(".npz"):
            raise click.UsageError("--out takes a FILE.npz; for text, use --format csv > FILE.")
        vectors.check_export_path(archive_path)
    remaining_batches = index.features_each(method, **filters)
    batches = list(itertools.islice(remaining_batches, 1))
    if archive_path:
        with open_progress_bar() as progress:
            image_count = index.info(**filters)["images"] if progress else 0
            for batch in remaining_batches:
                batches.append(batch)
                if progress:
                    progress("exporting", sum(len(b.path) for b in batches), image_count)
        vectors.save_archive(archive_path, features := concatenate_features(batches))
        vector_count, dimension_count = features.vector.shape
        print_message(f"{vector_count} vectors of {dimension_count} numbers in {archive_path}")
    else:
        out.print_records(vectors.iter_records(itertools.chain(batches, remaining_batches)))
    return EXIT_SUCCESS if batches else EXIT_NO_MATCH
