"""The HTML reports of `classify`, `classify --audit` and `group`."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence

from markupsafe import Markup

from rotex_cli.api.index import Index
from rotex_cli.arrays import sample_evenly
from rotex_cli.imaging.discovery import split_page_suffix
from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.results import Member, QueryResult, Verdict
from rotex_cli.reports.pages import MAX_THUMBNAILS, count_fitting_sections, render_template

EXAMPLES_PER_CLASS = 2
MIN_GROUP_THUMBNAILS, MAX_GROUP_THUMBNAILS = 4, 36


def _make_example_lookup(
    index: Index, excluded_paths: Collection[str] = ()
) -> Callable[[str], list[str]]:
    """Return a cached function from a label to the paths of a few of its indexed images."""

    @functools.cache
    def get_examples(label: str) -> list[str]:
        paths = [path for path in index.paths(label=label) if path not in excluded_paths]
        return [paths[position] for position in sample_evenly(len(paths), EXAMPLES_PER_CLASS)]

    return get_examples


def render_classify_report(
    index: Index, results: Sequence[QueryResult[Verdict]], region: Region | None
) -> Markup:
    """Render the unlabeled images and then each class, by ascending confidence."""
    by_label = defaultdict(list)
    for result in sorted(results[:MAX_THUMBNAILS], key=lambda r: r.results[0].confidence or 0):
        by_label[result.results[0].label].append(result)
    with index:
        return render_template(
            "classify",
            sections=sorted(by_label.items(), key=lambda section: section[0] or ""),
            get_examples=_make_example_lookup(index),
            region=region,
            total_count=len(results),
            max_count=MAX_THUMBNAILS,
        )


def render_audit_report(index: Index, suspects: Sequence[Verdict]) -> Markup:
    """Render each suspect beside examples of its predicted and current classes."""
    locations = [split_page_suffix(suspect.query) for suspect in suspects]
    shown_count = count_fitting_sections([1 + 2 * EXAMPLES_PER_CLASS] * len(suspects))
    with index:
        return render_template(
            "audit",
            suspects=list(zip(suspects, locations, strict=True))[:shown_count],
            get_examples=_make_example_lookup(index, {path for path, _ in locations}),
            total_count=len(suspects),
        )


def render_group_report(members: Sequence[Member]) -> Markup:
    """Render a contact sheet. A large group is sampled evenly, from most to least typical."""
    groups = [list(group) for _, group in itertools.groupby(members, lambda member: member.group)]
    max_count = max(MIN_GROUP_THUMBNAILS, min(MAX_GROUP_THUMBNAILS, MAX_THUMBNAILS // len(groups)))
    sections = [
        (
            len(group),
            Counter(member.label for member in group if member.label).most_common(3),
            [group[position] for position in sample_evenly(len(group), max_count)],
        )
        for group in groups
    ]
    return render_template("group", sections=sections, total_count=len(members))
