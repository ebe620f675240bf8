"""The options of `segment`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rotex_cli.errors import InvalidArgumentError
from rotex_cli.imaging.loader import DecodedImage, ImageSource
from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.options import CommandOptions, declare_region
from rotex_cli.validation import (
    convert_strings,
    declare_field,
    declare_path,
    declare_string,
    make_argument_error,
)

LENGTH_PATTERN = re.compile(r"\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*([^\s/]+)(?:/px)?\s*")


def _convert_scribbles(name: str, value: Any) -> ImageSource:
    if isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, bytes | DecodedImage):
        raise make_argument_error(name, value, "a path, a file's bytes, an array or a Pillow image")
    return value


def _convert_names(name: str, value: Any) -> tuple[str, ...]:
    parts = value.split(",") if isinstance(value, str) else convert_strings(name, value)
    names = tuple(part.strip() for part in parts)
    if not all(names) or len(set(names)) < len(names):
        raise make_argument_error(name, value, "distinct names, such as background,particle")
    return names


def _convert_length(name: str, value: Any) -> float:
    """Return a string such as "7.3nm" in meters."""
    from rotex_cli.imaging.formats.calibration import METERS_PER_UNIT

    match = LENGTH_PATTERN.fullmatch(value) if isinstance(value, str) else None
    if not match or match[2] not in METERS_PER_UNIT or not 0 < float(match[1]) < 1e9:
        raise make_argument_error(name, value, "a positive length with its unit, such as 7.3nm")
    return float(match[1]) * METERS_PER_UNIT[match[2]]


@dataclass(frozen=True, kw_only=True)
class SegmentOptions(CommandOptions):
    """See `Index.segment`."""

    out: str | None = declare_path()
    region: Region | None = declare_region()
    scribbles: ImageSource | None = declare_field(_convert_scribbles, None)
    names: Sequence[str] | None = declare_field(_convert_names, None)
    objects: str | None = declare_string()
    pixel_size: float | None = declare_field(_convert_length, None)  # in meters

    def check_combinations(self) -> None:
        if self.scribbles is None and self.names:
            raise InvalidArgumentError("--names names the classes of --scribbles; give that too")
        if self.scribbles is not None and (self.label or self.under):
            raise InvalidArgumentError(
                "--label and --under select indexed images, which --scribbles does not use; "
                "give one or the other"
            )
