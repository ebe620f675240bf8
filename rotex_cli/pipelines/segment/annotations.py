"""Pairing the label images of `--scribbles` with the images that they annotate."""

import collections
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rotex_cli.errors import LabelError
from rotex_cli.imaging.discovery import list_images
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.pipelines.results import QueryResult
from rotex_cli.pipelines.segment.label_images import LabelImage, read_label_pages

# What may follow an image's stem in that of its label image. The last form is rotex's own mask.
STEM_SUFFIX = re.compile(
    r"([-_. ]+(labels?|scribbles?|strokes?|masks?|annotations?)|-[0-9a-f]{8}\.mask)$", re.IGNORECASE
)


class Annotation(NamedTuple):
    name: str  # of the label image
    path: str | None  # `None` for one in memory
    labels: LabelImage
    query: QueryResult[Any]
    page: int | None


def exclude_paths(
    queries: Sequence[QueryResult[Any]], paths: Iterable[str]
) -> list[QueryResult[Any]]:
    """Return the `queries` that are not one of the files `paths`."""
    excluded = set(map(os.path.realpath, paths))
    return [
        query
        for query in queries
        if not isinstance(query.source, str) or os.path.realpath(query.source) not in excluded
    ]


def _match_stems(
    paths: Sequence[str], queries: Sequence[QueryResult[Any]]
) -> list[tuple[str, QueryResult[Any]]]:
    """Return the label files among `paths` that have the stem of a query, each with that query."""
    by_stem = collections.defaultdict(list)
    for query in queries:
        if isinstance(query.source, str):
            for stem in {Path(query.source).stem, Path(query.source).name}:
                by_stem[stem].append(query)
    pairs = []
    for path in paths:
        stem, own_path = Path(path).stem, os.path.realpath(path)
        for candidate in stem, STEM_SUFFIX.sub("", stem):
            matches = {(os.path.realpath(str(q.source)), q.page): q for q in by_stem[candidate]}
            others = [query for (real_path, _), query in matches.items() if real_path != own_path]
            if len(others) > 1:
                raise LabelError(
                    f"--scribbles {path} matches both {others[0].query} and {others[1].query}; "
                    "give the images distinct stems"
                )
            if others:
                pairs.append((path, others[0]))
                break
    return pairs


def _pair_with_queries(
    scribbles: ImageSource, queries: Sequence[QueryResult[Any]], first_is_named: bool
) -> list[tuple[ImageSource, QueryResult[Any]]]:
    if not isinstance(scribbles, str | os.PathLike):
        return [(scribbles, queries[0])]
    path = os.fspath(scribbles)
    if not os.path.exists(path):
        raise LabelError(f"--scribbles {path} does not exist; check the path")
    is_directory = os.path.isdir(path)
    paths = [*list_images(path), *map(str, sorted(Path(path).glob("*.npy")))]
    if pairs := _match_stems(paths, queries):
        return list(pairs)
    others = exclude_paths(queries, [path])
    if not is_directory and others and (first_is_named or len(others) == 1):
        return [(path, others[0])]
    raise LabelError(
        f"--scribbles {path} matches the stem of no image; give a label image its image's stem, "
        "and include that image"
    )


def read_annotations(
    scribbles: ImageSource, queries: Sequence[QueryResult[Any]], first_is_named: bool
) -> list[Annotation]:
    """Return each page of each label image of `scribbles` that annotates one of `queries`.

    Files are matched by stem. A single label image with no such match annotates the only query, or
    the first if `first_is_named`, which means that it was not found in a directory.
    """
    annotations = []
    for source, query in _pair_with_queries(scribbles, queries, first_is_named):
        path = source if isinstance(source, str) else None
        name = path or f"<{type(source).__name__}>"
        pages = read_label_pages(source, name)
        for number, labels in enumerate(pages, 1):
            page = number if len(pages) > 1 else query.page
            if labels.values:
                annotations.append(Annotation(name, path, labels, query, page))
    if not annotations:
        raise LabelError(f"--scribbles {name} has no marks; mark two or more classes, and save it")
    return annotations
