"""The result types of `evaluate`."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from rotex_cli.evaluation.perturbations import Perturbation


class Score(NamedTuple):
    """One output row. Rates are percentages, and a field that does not apply is None."""

    method: str
    condition: str
    accuracy: float | None
    per_class: dict[str, float] | None
    precision: float | None
    precision_with_self: float | None
    r_precision: float | None
    mean_rank: float | None
    percent_rank: float | None


class Example(NamedTuple):
    """An indexed image. `path` is absolute, and `row` is the image ID."""

    path: str
    page: int | None
    label: str | None
    row: int


class Miss(NamedTuple):
    """A query with poor results, and its nearest other images."""

    query: Example
    rank: float
    r_precision: float | None
    closest: list[Example]


@dataclass
class Trial:
    """A score with the details that the report shows."""

    score: Score
    condition: Perturbation
    confusion: Counter[tuple[int, int]]  # by (true, predicted) label; -1 for no prediction
    misses: list[Miss]


@dataclass
class Evaluation:
    images: int
    queries: int
    labels: list[str]
    n: int
    seed: int
    resolution: int
    trials: list[Trial] = field(default_factory=list)

    @property
    def scores(self) -> list[Score]:
        return [trial.score for trial in self.trials]
