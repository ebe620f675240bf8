#!/usr/bin/env python3
"""Repeat the experiments of You, Shin, Kim, Kim and Park on directories of logos and photographs.

The paper's figures are in parentheses.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

from rotex_shell import format_comparison, print_table, read_records, run_rotex

METHODS = "jain", "zernike", "invariants", "vq", "texture"
PUBLISHED_RANKS = {  # Table 1, in the order of METHODS
    "noise=5%": [2.1, 1.3, 3.6, 1.5],
    "noise=10%": [2.6, 10.6, 4.3, 1.9],
    "noise=15%": [4.2, 41.4, 13.0, 2.2],
    "rotate=5": [None, 3.26, 9.3, 1.3],
    "rotate=10": [None, 6.11, 4.26, 1.4],
    "rotate=15": [None, 5.67, 7.95, 2.0],
    "rotate=45": [None, 13.3, 41.8, 2.1],
    "rotate=90": [None, 1.0, 1.2, 1.0],
    "scale=0.9": [24.7, 22.8, 54.2, 2.3],
    "scale=1.1": [13.7, 20.4, 57.6, 1.4],
    "scale=0.6": [],
    "shift=47": [],  # the partial logo
}
# Table 2: of 27 leopards, and of 30 tigers, which dalmatians replace here.
PUBLISHED_HITS = {"leopard": {"whole": 6, "partial": 16}, "dalmatian": {"whole": 9, "partial": 17}}
REGIONS = {"whole": "0,0,100%,100%", "partial": "30%,30%,40%,40%"}
# The x, y of a point on the fur in ten of Caltech 101's leopards (model-labelled).
FUR_POINTS = {
    "image_0009.jpg": (120, 58),
    "image_0017.jpg": (83, 58),
    "image_0035.jpg": (112, 55),
    "image_0040.jpg": (90, 85),
    "image_0108.jpg": (93, 79),
    "image_0112.jpg": (104, 66),
    "image_0127.jpg": (87, 69),
    "image_0149.jpg": (88, 54),
    "image_0179.jpg": (84, 56),
    "image_0199.jpg": (100, 61),
}
PATCH_SIDE_PIXELS = 28


def rank_logos(directory, index_path, seed):
    run_rotex("index", directory, "--index", index_path, "-m", ",".join(METHODS))
    options = ["--queries", 100, "--seed", seed, *(f"--{name}" for name in PUBLISHED_RANKS)]
    scores = read_records("evaluate", "--index", index_path, *options)
    ranks = {(score["method"], score["condition"]): score["mean_rank"] for score in scores}
    rows = []
    for condition, figures in PUBLISHED_RANKS.items():
        published = dict(zip(METHODS, figures, strict=False))
        cells = (format_comparison(ranks[m, condition], published.get(m), 2) for m in METHODS)
        rows.append([condition, *cells])
    title = "Table 1 and the partial logo: mean rank of the original"
    print_table(title, ["Condition", *METHODS], rows)


def index_photographs(directory, index_path, methods):
    """Return the size of each class, and the paper's number of results: 2% of the images."""
    run_rotex("index", directory, "--index", index_path, "-m", ",".join(methods))
    (info,) = read_records("info", "--index", index_path)
    return info["labels"], max(1, round(0.02 * info["images"]))


def retrieve_photographs(directory, index_path, class_names):
    methods = "vq", "texture"
    class_sizes, result_count = index_photographs(directory, index_path, methods)
    rows = []
    for name in class_names:
        for kind, region in REGIONS.items():
            row = [f"{name} ({class_sizes[name]}), {kind}"]
            for method in methods:
                hit_counts = Counter()
                options = "-m", method, "-n", result_count, "--region", region
                for match in read_records(
                    "query", directory / name, *options, "--index", index_path
                ):
                    hit_counts[match["query"]] += match["label"] == name
                row.append(f"{fmean(hit_counts.values()):.1f}, best {max(hit_counts.values())}")
            rows.append([*row, PUBLISHED_HITS.get(name, {}).get(kind, "")])
    title = f"Table 2: images of the class in the top {result_count}, with each as the query"
    print_table(title, ["Query", *methods, "The paper's one query"], rows)


def find_fur_patches(directory, index_path):
    """Repeat the paper's partial query, a selected patch of fur, with `rotex find`."""
    _, result_count = index_photographs(directory, index_path, ["regions"])
    hit_counts, side = {}, PATCH_SIDE_PIXELS
    for name, (x, y) in FUR_POINTS.items():
        options = "--region", f"{x - side // 2},{y - side // 2},{side},{side}", "-n", result_count
        matches = read_records(
            "find", directory / "leopard" / name, *options, "--index", index_path
        )
        hit_counts[name] = sum(match["label"] == "leopard" for match in matches)
    best = format_comparison(max(hit_counts.values()), PUBLISHED_HITS["leopard"]["partial"], 0)
    rows = [*hit_counts.items(), ["mean, best", f"{fmean(hit_counts.values()):.1f}, {best}"]]
    title = f"Leopards in the top {result_count}, for a patch of fur"
    print_table(title, ["Patch from", "find"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logos", type=Path)
    parser.add_argument("photos", type=Path, nargs="?", help="with one directory per class")
    parser.add_argument("--classes", nargs="+", default=list(PUBLISHED_HITS))
    parser.add_argument("--seed", default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        rank_logos(arguments.logos, Path(directory, "logos.h5"), arguments.seed)
        if photos := arguments.photos:
            retrieve_photographs(photos, Path(directory, "photos.h5"), arguments.classes)
            if all((photos / "leopard" / name).exists() for name in FUR_POINTS):
                find_fur_patches(photos, Path(directory, "fur.h5"))


if __name__ == "__main__":
    main()
