"""The report of `locate`."""

from collections.abc import Sequence

from markupsafe import Markup

from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.results import Location, QueryResult
from rotex_cli.reports import rectified
from rotex_cli.reports.pages import count_fitting_sections, render_template

THUMBNAILS_PER_ROW = 4  # two, of which one is large


def render_locate_report(
    results: Sequence[QueryResult[Location]], region: Region | None = None
) -> Markup:
    sizes = [1 + THUMBNAILS_PER_ROW * len(result.results) for result in results]
    return render_template(
        "locate",
        results=results[: count_fitting_sections(sizes)],
        query_count=len(results),
        region=region,
        rectified=rectified,
    )
