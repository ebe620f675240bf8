"""The rows that `outliers` returns. Fields are in the order of the command's output."""

import math
from typing import Any, NamedTuple

from rotex_cli.pipelines.results import QueryResult

type Box = tuple[int, int, int, int]  # x, y, width and height in the upright image at full size


class Defect(NamedTuple):
    box: Box
    score: float


class _InspectionFields(NamedTuple):
    path: str
    score: float
    outlier: bool
    box: Box
    heatmap: str | None = None
    page: int | None = None
    defects: tuple[Defect, ...] = ()
    reference: str | None = None  # the label of the references
    threshold: float = 1.0
    example: str | None = None  # the most similar reference, as FILE or FILE#PAGE


class Inspection(_InspectionFields):
    """The verdict on one image."""

    __slots__ = ()

    def _asdict(self) -> dict[str, Any]:
        """Convert the defects too, so that JSON has `{box, score}` objects."""
        return super()._asdict() | {"defects": [defect._asdict() for defect in self.defects]}


class OperatingPoint(NamedTuple):
    """What one threshold does to known rejects and to good images."""

    threshold: float
    caught: int
    rejects: int
    flagged: int
    good: int


def get_sort_key(result: QueryResult[Inspection]) -> float:
    """Sort errors first, then by descending score."""
    return -result.results[0].score if result.results else -math.inf
