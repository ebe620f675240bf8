"""Classification, label audit, diffusion and clustering on six real sets.

ROTEX_BENCHMARK_DINO=1 adds the rows that need DINOv2.
"""

import csv
import functools
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.metrics import adjusted_rand_score, roc_auc_score

from benchmarks import sets, transforms
from benchmarks.harness import (
    choose_sample_size,
    measure_rotex,
    print_table_header,
    print_table_row,
    read_records,
    run_benchmarks,
)

SET_NAMES = "steel", "leaves", "leather", "satellite", "usptex", "dtd"
MISLABELED_COUNT = 20
USES_DINO = bool(os.environ.get("ROTEX_BENCHMARK_DINO"))
METHODS = {"Default": "texture+color"}
if USES_DINO:
    METHODS |= {"With `dino`": "texture+color+dino", "`dino` alone": "dino"}


def build_index(directory, labels=None):
    """Index `directory` with `labels` by path, or else by directory; return the index option."""
    index_option, label_file = ["--index", f"{directory.name}.h5"], ""
    if labels:
        with open(label_file := f"{directory.name}.csv", "w", newline="") as file:
            csv.writer(file).writerows([("path", "label"), *labels.items()])
    methods = "texture,color,dino" if USES_DINO and directory.name in SET_NAMES else "texture,color"
    measure_rotex("index", directory, "-m", methods, "--labels", label_file, *index_option)
    return index_option


def get_true_label(record):
    return Path(record["query"]).parent.name


def list_classes(directory):
    """Return the sorted paths of each class."""
    groups = itertools.groupby(sets.list_files(directory), os.path.dirname)
    return [list(paths) for _, paths in groups]


def print_set_table(title, data, measure_set, digits=1):
    """Print a column per set and their mean. `measure_set` returns a value per row title."""
    set_names = choose_sample_size(SET_NAMES, SET_NAMES[:2])
    columns = [measure_set(data / "sets" / name) for name in set_names]
    print_table_header(title, *set_names, "Mean")
    for row_title in columns[0]:
        values = [column[row_title] for column in columns]
        print_table_row(row_title, *(f"{x:.{digits}f}" for x in [*values, np.mean(values)]))


def compute_calibration_error(confidences, is_correct):
    """Return the expected calibration error over ten bins of equal width."""
    bins = np.minimum((10 * confidences).astype(int), 9)
    return np.abs(np.bincount(bins, confidences - is_correct)).sum() / len(is_correct)


def measure_classes(data):
    """Label every other image of each class, and classify the rest."""
    outcomes = {title: [] for title in METHODS}

    def measure_set(directory):
        classes = list_classes(directory)
        labels = {path: path.parent.name for paths in classes for path in paths[::2]}
        index_option = build_index(directory, labels)
        queries = [path for paths in classes for path in paths[1::2]]
        for title, method in METHODS.items():
            rows = read_records("classify", *queries, "-m", method, *index_option)
            pairs = [(row["confidence"], row["label"] == get_true_label(row)) for row in rows]
            outcomes[title].append(np.array(pairs).T)
        return {title: 100 * per_set[-1][1].mean() for title, per_set in outcomes.items()}

    print_set_table("Accuracy", data, measure_set)
    print_table_header(
        "`confidence`", "Mean AUROC, of sets with errors", "Calibration error, pooled"
    )
    for title, per_set in outcomes.items():
        aurocs = [
            roc_auc_score(correct, scores) for scores, correct in per_set if not correct.all()
        ]
        error = compute_calibration_error(*np.hstack(per_set))
        print_table_row(title, f"{np.mean(aurocs):.3f}", f"{error:.3f}")


def measure_unknown_classes(data):
    """Label every other image of every other class, and query with that set and with Brodatz."""
    foreign = sets.make_crop_set(sets.list_brodatz_pages(data), "foreign", 2, sets.CENTER_REGION)

    def measure_set(directory):
        classes = list_classes(directory)
        labels = {path: path.parent.name for paths in classes[::2] for path in paths[::2]}
        options = "-m", "texture+color", "--min-confidence", 0.9, *build_index(directory, labels)
        queries = {
            "Known classes": [path for paths in classes[::2] for path in paths[1::2]],
            "The set's other classes": [path for paths in classes[1::2] for path in paths[1::2]],
            "Brodatz crops": [foreign],
        }
        # One command for all queries: one that rejects every query would exit with status 1.
        rows = read_records("classify", *itertools.chain(*queries.values()), *options)
        boundaries = np.cumsum([len(paths) for paths in queries.values()])[:-1]
        is_accepted = np.split(np.array([row["label"] is not None for row in rows]), boundaries)
        return {title: 100 * part.mean() for title, part in zip(queries, is_accepted, strict=True)}

    print_set_table("Percent accepted at 0.9", data, measure_set)


def measure_robustness(data):
    """Train on clean images, and classify noisy or rescaled crops."""
    pages = sets.list_brodatz_pages(data)
    for page in pages:
        Path("whole", page.stem).mkdir(parents=True, exist_ok=True)
        shutil.copy(page, Path("whole", page.stem))
    for side, scales in (128, (0.5, 1)), (256, (0.7, 2)):
        crops = transforms.sample_crops(
            pages, 220, np.random.default_rng(0), side=side, scales=scales
        )
        for number, (page, crop) in enumerate(crops):
            Path("rescaled", page.stem).mkdir(parents=True, exist_ok=True)
            Image.fromarray(crop.pixels).save(f"rescaled/{page.stem}/{side}-{number}.png")
    cases = {
        f"Brodatz-44, sigma {sigma}": sets.make_brodatz_44(data, sigma)
        for sigma in choose_sample_size((0, 50, 90), (90,))
    }
    cases |= {
        "Brodatz-112": sets.make_brodatz_112(data),
        "Crops of 44 pages": ("whole", "rescaled"),
    }
    print_table_header("Accuracy", "`query`'s first result", "`classify`")
    for title, (training, queries) in cases.items():
        index_option = "--index", f"{training.replace('/', '-')}.h5"
        measure_rotex("index", training, "-m", "texture,color", *index_option)
        accuracies = []
        for command in ["query", "-n", 1], ["classify"]:
            rows = read_records(*command, queries, *index_option)
            accuracies.append(100 * np.mean([row["label"] == get_true_label(row) for row in rows]))
        print_table_row(title, *accuracies)


def measure_audit(data):
    """Give random images wrong labels, and count those at the top of the audit."""

    def measure_recalls(directory, seed):
        rng = np.random.default_rng(seed)
        labels = {path: path.parent.name for path in sets.list_files(directory)}
        class_names = sorted(set(labels.values()))
        for path in rng.choice(list(labels), MISLABELED_COUNT, replace=False):
            labels[path] = rng.choice([name for name in class_names if name != labels[path]])
        index_option = build_index(directory, labels)
        for method in METHODS.values():
            rows = read_records("classify", "--audit", "-m", method, *index_option)
            is_wrong = [row["filed_as"] != get_true_label(row) for row in rows[:MISLABELED_COUNT]]
            yield 100 * sum(is_wrong) / MISLABELED_COUNT

    def measure_set(directory):
        draws = [list(measure_recalls(directory, seed)) for seed in range(choose_sample_size(5, 1))]
        return dict(zip(METHODS, np.mean(draws, 0), strict=True))

    title = f"Of {MISLABELED_COUNT} wrong labels, percent among the first {MISLABELED_COUNT}"
    print_set_table(title, data, measure_set)


@functools.cache
def evaluate_set(directory, titles):
    """Return the `evaluate` row of each of `METHODS` in `titles`, without and with --expand."""
    index_option, scores = build_index(directory), {}
    methods = ",".join(METHODS[title] for title in titles)
    for suffix, options in ("", []), (", `--expand`", ["--expand"]):
        rows = read_records("evaluate", "-m", methods, *options, *index_option)
        scores |= {title + suffix: row for title, row in zip(titles, rows, strict=True)}
    return scores


def measure_expand(data):
    def measure_set(field, directory):
        return {title: row[field] for title, row in evaluate_set(directory, (*METHODS,)).items()}

    for title, field in ("Precision at 5", "precision"), ("R-precision", "r_precision"):
        print_set_table(title, data, functools.partial(measure_set, field))
    print_table_header("KTH-TIPS", "R-precision")
    for title, row in evaluate_set(data / "kth-tips", ("Default",)).items():
        print_table_row(title, row["r_precision"])


def measure_groups(data):
    def measure_set(directory):
        index_option, scores = build_index(directory), {}
        variants = {"true `-k`": ["-k", len(list_classes(directory))], "no `-k`": []}
        for title, variant in itertools.product(METHODS, variants):
            rows = read_records("group", "-m", METHODS[title], *variants[variant], *index_option)
            labels, groups = ([row[field] for row in rows] for field in ("label", "group"))
            scores[f"{title}, {variant}"] = adjusted_rand_score(labels, groups)
        return scores

    print_set_table("Adjusted Rand index", data, measure_set, digits=2)


if __name__ == "__main__":
    tables = {
        "classes": measure_classes,
        "unknown": measure_unknown_classes,
        "robust": measure_robustness,
        "audit": measure_audit,
        "expand": measure_expand,
        "groups": measure_groups,
    }
    run_benchmarks(__doc__, tables)
