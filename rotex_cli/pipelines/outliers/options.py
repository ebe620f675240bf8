"""The options of `outliers`."""

from dataclasses import dataclass

from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.options import CommandOptions, declare_region
from rotex_cli.validation import declare_integer, declare_number, declare_path, declare_string


@dataclass(frozen=True, kw_only=True)
class OutlierOptions(CommandOptions):
    """`Index.outliers` documents the fields."""

    out: str | None = declare_path()
    region: Region | None = declare_region()
    area: str = declare_string("auto", ("auto", "material", "frame"))
    threshold: float = declare_number(1.0, minimum=0, maximum=1e6)
    method: str | None = declare_string(None, ("regions", "regions+dino", "dino+regions"))
    page: int | None = declare_integer(None, minimum=1)  # of the image of `heat_map`
