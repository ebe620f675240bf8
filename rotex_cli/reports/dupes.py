"""The report of `dupes`."""

import itertools
from collections.abc import Sequence

from markupsafe import Markup

from rotex_cli.pipelines.dupes.results import Duplicate
from rotex_cli.reports import rectified
from rotex_cli.reports.pages import MAX_THUMBNAILS, count_fitting_sections, render_template

THUMBNAILS_PER_ROW = 5


def render_dupes_report(rows: Sequence[Duplicate]) -> Markup:
    """Render whole groups: `rows` must include each group's first."""
    groups = [list(group) for _, group in itertools.groupby(rows, lambda row: row.group)]
    redundant_sizes = {row.path: row.bytes for row in rows if row.redundant}
    return render_template(
        "dupes",
        groups=groups[: count_fitting_sections([THUMBNAILS_PER_ROW * len(g) for g in groups])],
        group_count=len(groups),
        redundant_sizes=list(redundant_sizes.values()),
        is_cross_index=len({row.index_path for row in rows}) > 1,
        max_rows=MAX_THUMBNAILS // THUMBNAILS_PER_ROW,
        rectified=rectified,
    )
