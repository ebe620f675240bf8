"""The report of `find`: each patch beside its results, with their boxes."""

import functools
from collections.abc import Sequence

from markupsafe import Markup

from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.find import Occurrence
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.reports import pages
from rotex_cli.reports.overlays import render_overlay

IMAGE_SIDE_PIXELS = 360
MAX_IMAGES = 600


def render_find_report(
    results: Sequence[QueryResult[Occurrence]], region: Region | None = None
) -> Markup:
    max_rows = min(MAX_IMAGES, max((len(result.results) for result in results), default=0))
    return pages.render_template(
        "find",
        results=results[: MAX_IMAGES // max(1, max_rows)],
        total=len(results),
        region=region,
        max_rows=max_rows,
        render_overlay=functools.partial(render_overlay, IMAGE_SIDE_PIXELS),
    )
