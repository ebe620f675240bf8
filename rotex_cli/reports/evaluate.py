"""The report of `evaluate`: scores, plots, the best method, and where each method fails."""

import os
from collections import Counter
from statistics import fmean
from typing import Any

from markupsafe import Markup

from rotex_cli.database.paths import format_display_path
from rotex_cli.errors import UnreadableImageError
from rotex_cli.evaluation.results import Evaluation, Example, Trial
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.reports import thumbnails
from rotex_cli.reports.pages import render_template
from rotex_cli.reports.plots import render_plots

MAX_MATRIX_CLASSES = 120
CRITERIA = {"accuracy": "accuracy", "r_precision": "R-precision", "mean_rank": "mean rank"}


def render_evaluate_report(evaluation: Evaluation) -> Markup:
    criterion, ranking = rank_methods(evaluation)
    worst_trials = [find_worst_trial(evaluation, method) for method, _ in ranking]
    details = [
        (
            trial.score,
            build_confusion_matrix(trial, evaluation.labels),
            describe_worst_queries(trial, evaluation.resolution),
        )
        for trial in worst_trials
    ]
    return render_template(
        "evaluate",
        evaluation=evaluation,
        plots=list(render_plots(evaluation)),
        criterion=criterion,
        ranking=ranking,
        details=details,
    )


def rank_methods(evaluation: Evaluation) -> tuple[str, list[tuple[str, float]]]:
    """Return the first available criterion, and each method's mean of it, best first.

    The mean is over all perturbations. The other criteria break ties.
    """
    means: dict[str, dict[str, float]] = {}
    for method in dict.fromkeys(score.method for score in evaluation.scores):
        rows = [score._asdict() for score in evaluation.scores if score.method == method]
        means[method] = {
            name: fmean(make_matrix_row[name] for make_matrix_row in rows)
            for name in CRITERIA
            if rows[0][name] is not None
        }
    criterion = next(
        (name for name in CRITERIA if any(name in method_means for method_means in means.values())),
        "accuracy",
    )

    def get_sort_key(method: str) -> tuple[float, ...]:
        method_means = means[method]
        return (
            -method_means.get("accuracy", 0),
            -method_means.get("r_precision", 0),
            method_means.get("mean_rank", float("inf")),
        )

    ranked = sorted((method for method in means if criterion in means[method]), key=get_sort_key)
    return CRITERIA[criterion], [(method, means[method][criterion]) for method in ranked]


def find_worst_trial(evaluation: Evaluation, method: str) -> Trial:
    """Return the trial in which `method` scored lowest."""
    trials = [trial for trial in evaluation.trials if trial.score.method == method]
    return min(
        trials,
        key=lambda trial: (
            trial.score.accuracy or 0,
            trial.score.r_precision or 0,
            -(trial.score.mean_rank or 0),
        ),
    )


def build_confusion_matrix(trial: Trial, labels: list[str]) -> dict[str, Any] | None:
    """Return the matrix as rows of (count, fraction) cells, and the most frequent errors."""
    if not trial.confusion:
        return None
    query_counts, error_counts = Counter[int](), Counter[int]()
    confusions = Counter(
        {pair: count for pair, count in trial.confusion.items() if pair[0] != pair[1]}
    )
    for (true_label, _), count in trial.confusion.items():
        query_counts[true_label] += count
    for pair, count in confusions.items():
        error_counts.update(dict.fromkeys(pair, count))
    all_classes = sorted(
        {*query_counts, *error_counts} - {-1}, key=lambda label: (-error_counts[label], label)
    )
    classes = sorted(all_classes[:MAX_MATRIX_CLASSES])

    def make_matrix_row(true_label: int) -> list[tuple[int, float]]:
        counts = (trial.confusion[true_label, predicted_label] for predicted_label in classes)
        return [(count, count / max(1, query_counts[true_label])) for count in counts]

    return {
        "labels": [labels[label] for label in classes],
        "rows": [make_matrix_row(true_label) for true_label in classes],
        "omitted": len(all_classes) - len(classes),
        "mistakes": [
            (
                labels[true_label],
                labels[predicted_label] if predicted_label >= 0 else "(textureless)",
                count,
                query_counts[true_label],
            )
            for (true_label, predicted_label), count in confusions.most_common(8)
        ],
    }


def describe_worst_queries(trial: Trial, resolution: int) -> list[dict[str, Any]]:
    """Return cards for the lowest-scoring queries, as perturbed, with their nearest images."""

    def make_card(example: Example, data_url: str | None) -> dict[str, Any]:
        name = os.path.basename(example.path)
        return example._asdict() | {
            "path": format_display_path(example.path),
            "name": name,
            "data_url": data_url,
        }

    def render_perturbed_query(query: Example) -> str | None:
        try:
            image = ImageLoader(resolution).load_image(query.path, query.page)
        except UnreadableImageError:
            return None
        return thumbnails.make_array_thumbnail(trial.condition(image, query.row).gray)

    return [
        miss._asdict()
        | {"query": make_card(miss.query, render_perturbed_query(miss.query))}
        | {
            "closest": [
                make_card(other, thumbnails.make_thumbnail(other.path, other.page))
                for other in miss.closest
            ]
        }
        for miss in trial.misses
    ]
