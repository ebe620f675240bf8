#!/usr/bin/env python3
"""Repeat the experiments of Fountain, Tan and Baker on a directory of large texture images.

Figures are percentages, with the paper's in parentheses. People's scores are the paper's. Brodatz
pages named D1 to D112 are used as in the paper; otherwise the first 10 and 44 images are.
"""

import argparse
import tempfile
from pathlib import Path

from rotex_shell import format_comparison, print_table, read_records, run_rotex

SMALL_DATABASE = [104, 15, 16, 17, 20, 31, 34, 53, 56, 84]
# The paper shows its other 34 pages only in a figure, so these are our choice.
LARGE_DATABASE = [
    *SMALL_DATABASE,
    1, 3, 4, 5, 6, 9, 11, 18, 19, 21, 22, 24, 28, 29, 32, 37, 46,
    47, 49, 52, 55, 57, 64, 65, 68, 74, 75, 77, 82, 87, 92, 95, 101, 111,
]  # fmt: skip
METHODS = "hmm1", "csar", "hmm2", "edge", "gabor", "texture"
COLUMNS = *METHODS, "people"
NOISE_SIGMAS = 10, 30, 50, 70, 90

PUBLISHED_CLASS_ACCURACY = {  # Table 1, in the order of SMALL_DATABASE
    "edge": [100, 54, 83, 100, 100, 39, 100, 67, 98, 100],
    "hmm1": [44, 78, 91, 78, 48, 74, 78, 48, 76, 15],
    "hmm2": [63, 87, 83, 37, 72, 100, 80, 76, 67, 46],
    "csar": [30, 61, 67, 87, 13, 100, 41, 100, 100, 100],
    "gabor": [100] * 10,
}
PUBLISHED_SCORES = {  # Table 2, in the order of COLUMNS
    ("small", "accuracy"): [64, 64, 71, 84, 100, None, 100],
    ("large", "accuracy"): [20, 26, 45, 53, 94, None, 85],
    ("large", "precision"): [None, 40, None, 63, 98, None, 84],
    ("large", "precision_with_self"): [None, 40, None, 63, 98, None, 84],
}
PUBLISHED_NOISE_ACCURACY = {  # by sigma
    "small": {"gabor": {0: 100}, "people": {0: 100, 90: 95}},
    "large": {"gabor": {0: 94, 50: 45, 90: 29}, "people": {0: 85, 50: 80, 90: 55}},
}


def evaluate_database(pages, crop_count, state_count, crop_options, directory):
    """Return the rows of `rotex evaluate` by (method, noise sigma)."""
    run_rotex("crops", *pages, directory, "--per-class", crop_count, "--equalize", *crop_options)
    settings = [f"--set={name}.states={state_count}" for name in ("hmm1", "hmm2")]
    index_option = "--index", directory / "rotex.h5"
    run_rotex("index", directory, *index_option, "-m", ",".join(METHODS), *settings)
    rows = read_records("evaluate", *index_option, "--noise", ",".join(map(str, NOISE_SIGMAS)))
    return {(row["method"], int(row["condition"].partition("=")[2] or 0)): row for row in rows}


def print_class_accuracy(scores, class_names):
    rows = []
    for method in METHODS:
        figures = zip(SMALL_DATABASE, PUBLISHED_CLASS_ACCURACY.get(method, []), strict=False)
        published = {f"D{number}": figure for number, figure in figures}
        measured = scores[method, 0]["per_class"]
        cells = (format_comparison(measured.get(n), published.get(n), 0) for n in class_names)
        rows.append([method, *cells])
    print_table("Table 1: accuracy by class, small database", ["Method", *class_names], rows)


def print_summary(scores_by_database):
    rows = []
    for (database, measure), published in PUBLISHED_SCORES.items():
        measured = (scores_by_database[database].get((m, 0), {}).get(measure) for m in COLUMNS)
        cells = map(format_comparison, measured, published, strict=True)
        rows.append([f"{measure}, {database}", *cells])
    print_table("Table 2: classification, and retrieval of 5 images", ["Measure", *COLUMNS], rows)


def print_noise_accuracy(title, database, scores):
    rows, sigmas = [], (0, *NOISE_SIGMAS)
    for method in COLUMNS:
        measured = (scores.get((method, sigma), {}).get("accuracy") for sigma in sigmas)
        published = map(PUBLISHED_NOISE_ACCURACY[database].get(method, {}).get, sigmas)
        rows.append([method, *map(format_comparison, measured, published, strict=True)])
    print_table(f"{title}: accuracy by noise sigma, {database} database", ["Method", *sigmas], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", type=Path)
    parser.add_argument("--crops", type=int, help="per page, instead of the paper's 45 and 30")
    parser.add_argument("--seed", default=0)
    arguments = parser.parse_args()
    paths = {path.stem: path for path in sorted(arguments.pages.glob("[!.]*.*"))}
    names = [f"D{number}" for number in LARGE_DATABASE]
    is_brodatz = paths.keys() >= set(names)
    pages = [paths[name] for name in (names if is_brodatz else list(paths)[:44])]
    options = ["--seed", arguments.seed, *(["--region", "10%,10%,80%,80%"] if is_brodatz else [])]
    with tempfile.TemporaryDirectory() as directory:
        small_directory, large_directory = Path(directory, "small"), Path(directory, "large")
        scores = {
            "small": evaluate_database(
                pages[:10], arguments.crops or 45, 9, options, small_directory
            ),
            "large": evaluate_database(pages, arguments.crops or 30, 20, options, large_directory),
        }
    print_class_accuracy(scores["small"], [page.stem for page in pages[:10]])
    print_summary(scores)
    print_noise_accuracy("Figure 2", "small", scores["small"])
    print_noise_accuracy("Table 3", "large", scores["large"])


if __name__ == "__main__":
    main()
