"""The options that the commands which read an index have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rotex_cli.database.snapshot import ImageFilter
from rotex_cli.imaging.region import parse_region
from rotex_cli.validation import ValidatedOptions, declare_field, declare_integer, declare_strings


@dataclass(frozen=True, kw_only=True)
class CommandOptions(ValidatedOptions):
    """Base class of a command's options. Field names are the keywords of its `Index` method."""

    label: Sequence[str] = declare_strings()
    under: Sequence[str] = declare_strings()
    jobs: int | None = declare_integer(None, minimum=1, maximum=1024)

    @property
    def filter(self) -> ImageFilter:
        return ImageFilter(self.label, self.under)


def declare_region() -> Any:
    """Declare an optional X,Y,W,H rectangle, given as a string or a sequence."""
    return declare_field(lambda _, value: parse_region(value), None)
