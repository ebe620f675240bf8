"""The report of `query`: each query beside its matches."""

from collections.abc import Sequence

from markupsafe import Markup

from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.results import Match, QueryResult
from rotex_cli.reports.pages import MAX_THUMBNAILS, count_fitting_sections, render_template


def render_query_report(
    results: Sequence[QueryResult[Match]], region: Region | None = None
) -> Markup:
    section_count = count_fitting_sections([1 + len(result.results) for result in results])
    method = next((match.method for result in results for match in result.results), "texture")
    return render_template(
        "query",
        results=results[:section_count],
        total=len(results),
        method=method,
        region=region,
        max_matches=MAX_THUMBNAILS,
    )
