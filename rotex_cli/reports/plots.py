"""Plots of accuracy and rank against the strength of a perturbation."""

import io
from collections.abc import Iterator
from typing import NamedTuple

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from rotex_cli.evaluation.results import Evaluation
from rotex_cli.reports.thumbnails import encode_data_url

# (perturbation kind, is a percentage) -> (axis title, x position of the unperturbed result)
X_AXES = {
    ("noise", False): ("Noise: sigma in grey levels", 0),
    ("noise", True): ("Noise: percent of pixels", 0),
    ("rotate", False): ("Angle in degrees", 0),
    ("scale", False): ("Scale", 1),
    ("scale", True): ("Scale in percent", 100),
    ("crop", False): ("Crop: fraction of each side, or pixels", 1),
    ("crop", True): ("Crop: percent of each side", 100),
    ("shift", False): ("Shift in pixels", 0),
}
Y_AXIS_TITLES = {"accuracy": "Accuracy in percent", "mean_rank": "Mean rank of the original"}
COLORS = [*colormaps["tab10"].colors, *colormaps["Dark2"].colors]
MARKERS = "os^vDP<>X*ph"


class Plot(NamedTuple):
    title: str
    data_url: str


def render_plots(evaluation: Evaluation) -> Iterator[Plot]:
    """Yield one figure for each kind of perturbation in `evaluation`."""
    methods = list(dict.fromkeys(score.method for score in evaluation.scores))
    metrics = [
        name
        for name in Y_AXIS_TITLES
        if any(getattr(score, name) is not None for score in evaluation.scores)
    ]
    for key, (title, clean_position) in X_AXES.items():
        values = [
            trial.condition.value
            for trial in evaluation.trials
            if (trial.condition.kind, trial.condition.percent) == key
        ]
        if not values or not metrics:
            continue
        x_positions = {(*key, value): value for value in values}
        if key != ("crop", False) or max(values) <= 1:  # uncropped images differ in size
            x_positions["clean", False, 0] = clean_position
        figure = Figure((4.6 * len(metrics) + 1.4, 3.3), dpi=130, layout="constrained")
        lines = {}
        for axes, metric in zip(
            figure.subplots(1, len(metrics), squeeze=False)[0], metrics, strict=True
        ):
            for method_index, method in enumerate(methods):
                points = sorted(
                    (x_positions[condition_key], getattr(trial.score, metric))
                    for trial in evaluation.trials
                    if trial.score.method == method and getattr(trial.score, metric) is not None
                    if (
                        condition_key := (
                            trial.condition.kind,
                            trial.condition.percent,
                            trial.condition.value,
                        )
                    )
                    in x_positions
                )
                if points:
                    style = {
                        "color": COLORS[method_index % len(COLORS)],
                        "marker": MARKERS[method_index % len(MARKERS)],
                    }
                    (lines[method],) = axes.plot(*zip(*points, strict=True), markersize=4, **style)
            axes.set(xlabel=title, ylabel=Y_AXIS_TITLES[metric])
            if metric == "accuracy":
                axes.set_ylim(-3, 103)
            else:
                axes.set_yscale("log")
                axes.set_ylim(max(2.2, axes.get_ylim()[1]), 0.9)  # up is better in both plots
                axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
                axes.yaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(lines.values(), lines.keys(), loc="outside right upper", frameon=False)
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", metadata={"Software": None})
        yield Plot(title, encode_data_url(buffer.getvalue(), "png"))
