"""Result types. Their fields are in the order of the commands' output."""

from dataclasses import dataclass, field
from typing import NamedTuple

from rotex_cli.imaging.loader import ImageSource

Point = tuple[float, float]


def round_distance(distance: float) -> float:
    """Round to six significant digits, the precision of float32 descriptors."""
    return float(f"{distance:.6g}") + 0.0


class Match(NamedTuple):
    query: str
    rank: int
    path: str
    distance: float
    label: str | None
    method: str
    angle: float | None = None
    period: int | None = None
    page: int | None = None
    zoom: float | None = None


class Verdict(NamedTuple):
    query: str
    label: str | None  # None if the image is rejected by distance or confidence
    distance: float | None
    method: str
    confidence: float | None = None
    runner_up: str | None = None
    filed_as: str | None = None


class Member(NamedTuple):
    group: int | None  # None for a textureless image
    path: str
    distance: float | None  # from the group's first, which is its most typical image
    label: str | None
    page: int | None = None


class Location(NamedTuple):
    query: str
    rank: int
    path: str
    angle: float
    scale: float
    mirrored: bool
    center: Point
    corners: tuple[Point, ...]  # where the query's top left, top right, ... corners lie
    confidence: float
    page: int | None = None
    perspective: bool = False  # no similarity transform fits
    query_corners: tuple[Point, ...] = ()  # where the indexed image's corners lie in the query


@dataclass
class QueryResult[T]:
    """One query's result rows, or the reason that it has none."""

    query: str
    source: ImageSource = field(repr=False)
    page: int | None = None
    results: list[T] = field(default_factory=list)
    error: str | None = None
    textureless: bool = False
    examples: list[QueryResult[T]] = field(default_factory=list, repr=False)  # of a combined query
