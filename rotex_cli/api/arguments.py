"""Conversions between the arguments and results of `Index` and those of the pipelines."""

import dataclasses
import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.loader import ImageSource
from rotex_cli.pipelines.inputs import QUERY_BATCH_SIZE, wrap_single
from rotex_cli.pipelines.results import QueryResult

type Path = str | os.PathLike[str]
type Paths = Path | Iterable[Path]
type Names = str | Iterable[str]
type Images = ImageSource | Iterable[ImageSource]


def make_options[T](options_type: type[T], arguments: Mapping[str, Any]) -> T:
    """Construct `options_type` from the `arguments` that have the names of its fields."""
    names = {field.name for field in dataclasses.fields(options_type)}  # type: ignore[arg-type]
    return options_type(**{name: arguments[name] for name in names & arguments.keys()})


def get_arguments(method_locals: Mapping[str, Any], images_name: str = "images") -> dict[str, Any]:
    """Return the arguments for a method's `_each` form, given `locals()` at the method's start.

    An iterator under `images_name` is batched: a caller who receives all results as one list
    cannot depend on one result to supply the next image.
    """
    arguments = {name: value for name, value in method_locals.items() if name != "self"}
    if (images := arguments.pop(images_name)) is not None:
        images = wrap_single(images)
        if not isinstance(images, Collection):
            images = itertools.batched(images, QUERY_BATCH_SIZE, strict=False)
    return arguments | {"images": images}


def collect_rows[T](results: Iterable[QueryResult[T]]) -> list[T]:
    """Concatenate the rows of all `results`, or raise the error of the first failed query."""
    rows = []
    for result in results:
        if result.error:
            raise UnreadableImageError(f"{result.query}: {result.error}")
        rows += result.results
    return rows
