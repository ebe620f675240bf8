"""The result type of `dupes`."""

from typing import NamedTuple

from rotex_cli.pipelines.results import Point


class Duplicate(NamedTuple):
    """One image of a group, described relative to the group's first."""

    group: int
    path: str
    angle: float
    scale: float
    mirrored: bool
    corners: tuple[Point, ...]  # in the first's pixels; not printed by the command
    page: int | None = None
    confidence: float = 1
    identical: bool = False  # it has the first's bytes
    same_color: bool = False
    width: int = 0
    height: int = 0
    bytes: int = 0
    index_path: str = ""
    redundant: bool = False  # the whole file can be deleted without loss
    overlap: float = 1  # the fraction of this image that lies within the first
    difference: tuple[int, int, int, int] | None = None  # x, y, width and height in this image
    is_copy: bool = True  # false for a near-duplicate; not printed by the command
    moved_to: str | None = None  # printed only with --move-to
