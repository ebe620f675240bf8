"""The `--region` rectangle: X,Y,W,H in pixels or percentages."""

import re
from collections.abc import Sequence
from numbers import Real

from rotex_cli.errors import InvalidArgumentError, UnreadableImageError

Region = Sequence[int | str]  # x, y, width, height: pixels, or percentages such as "25%"
type Box = tuple[int, int, int, int]  # left, top, right, bottom, in pixels

REGION_FIELD = re.compile(r"-?\d{1,9}|\d{1,9}(\.\d+)?%")


def parse_region(region: Region) -> tuple[int | str, ...]:
    """Return the four fields of a comma-separated string or a sequence, as ints or percentages."""
    try:
        values = region.split(",") if isinstance(region, str) else list(region)
        fields = [str(int(value) if isinstance(value, Real) else value).strip() for value in values]
    except TypeError, ValueError, OverflowError:
        fields = []
    if len(fields) != 4 or not all(map(REGION_FIELD.fullmatch, fields)):
        raise InvalidArgumentError(
            f"{region!r} is not a region; give four whole numbers or percentages, as 0,0,128,50%"
        )
    return tuple(field if field.endswith("%") else int(field) for field in fields)


def resolve_region(region: Region, size: tuple[int, int]) -> Box:
    """Return the region's box in an image of `size` (width, height), which must contain it."""
    x, y, width, height = (
        int(float(field[:-1]) * side / 100) if isinstance(field, str) else field
        for field, side in zip(parse_region(region), size * 2, strict=True)
    )
    if not (0 <= x < x + width <= size[0] and 0 <= y < y + height <= size[1]):
        raise UnreadableImageError(
            f"the region {x},{y},{width},{height} is not inside the {size[0]} x {size[1]} image; "
            "give X,Y,W,H from its top left, in pixels or as percentages",
            transient=True,
        )
    return x, y, x + width, y + height
