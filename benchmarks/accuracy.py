"""The default search through the command, and LBP and DINOv2-small on the same files."""

import functools
import math
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import peers, sets, transforms
from benchmarks.harness import (
    build_fresh_index,
    choose_sample_size,
    print_table_header,
    print_table_row,
    read_records,
    run_benchmarks,
)
from rotex_cli.arrays import sample_evenly

PEERS = peers.compute_lbp, peers.compute_dinov2
LABEL_BY_DIRECTORY = "--label-pattern", "([^/]+)/[^/]+$"
DISTANCE_LIMITS = 0.1, 0.15, 0.2, 0.3, 0.4
ZOOM_TOLERANCE = 1.25


@functools.cache
def build_index(*sources):
    """Index `sources` with the default query's methods, and return the `--index` option."""
    name = f"accuracy{build_index.cache_info().currsize}.h5"
    build_fresh_index(name, *sources, "-m", "texture,color", *LABEL_BY_DIRECTORY)
    return "--index", name


def query_matches(gallery, queries, count, *options, max_queries=10_000):
    """Return the `count` best matches in `gallery` for up to `max_queries` of `queries`."""
    paths = sets.list_files(queries)
    results = {str(paths[index]): [] for index in sample_evenly(len(paths), max_queries)}
    for match in read_records(
        "query", *results, "-n", count, "--exclude-self", *options, *build_index(gallery)
    ):
        results[match["query"]].append(match)
    return results


def is_correct(match):
    return match["label"] == Path(match["query"]).parent.name


def compute_percentage(values):
    return 100 * float(np.mean(list(values)))


def list_real_sets(data):
    return [
        data / "sets" / name
        for name in choose_sample_size(sets.REAL_SET_NAMES, sets.REAL_SET_NAMES[:2])
    ]


def measure_color_cast_precision(directory):
    """Return the precision at 5, excluding each query's own original."""
    hits = []
    for query, results in query_matches(directory, sets.make_color_cast_set(directory), 6).items():
        others = [
            match
            for match in results
            if sets.get_class_and_stem(match["path"]) != sets.get_class_and_stem(query)
        ]
        hits.append(sum(map(is_correct, others[:5])) / 5)
    return compute_percentage(hits)


def measure_search(data):
    """Rank each image against all the others of its set."""
    directories = list_real_sets(data)
    print_table_header(
        "Precision at 5", *(directory.name for directory in directories), "Mean", "R-precision"
    )
    default = [
        compute_percentage(
            sum(map(is_correct, results)) / 5
            for results in query_matches(directory, directory, 5).values()
        )
        for directory in directories
    ]
    method_options = "-m", "texture+color", "-m", "texture"
    fused, texture_only = zip(
        *(
            read_records("evaluate", *method_options, *build_index(directory))
            for directory in directories
        ),
        strict=True,
    )
    for title, precisions, scores in (
        ("Default `query`", default, fused),
        ("The same, under a colour cast", [*map(measure_color_cast_precision, directories)], ()),
        ("`-m texture`", [score["precision"] for score in texture_only], texture_only),
    ):
        r_precision = np.mean([score["r_precision"] for score in scores]) if scores else None
        print_table_row(title, *precisions, np.mean(precisions), r_precision)


def iterate_protocols(data):
    """Yield each title, its gallery and query directories, and whether to pool the two."""
    for sigma in 0, 50, 90:
        yield f"Brodatz-44 accuracy, noise sigma {sigma}", sets.make_brodatz_44(data, sigma), False
    for name, splits in (
        ("Brodatz-112", sets.make_brodatz_112(data)),
        ("SIPI", sets.make_sipi(data)),
    ):
        yield f"{name}, top-1 accuracy", splits, False
        yield f"{name}, R-precision", splits, True
    if choose_sample_size(True, False):
        yield "KTH-TIPS, R-precision", [data / "kth-tips"], True
        yield "Caltech photographs, R-precision", [data / "photos"], True


def measure_textures(data):
    print_table_header("Percent", "`texture`")
    for title, directories, is_leave_one_out in iterate_protocols(data):
        if is_leave_one_out:
            (score,) = read_records("evaluate", "-m", "texture", *build_index(*directories))
            print_table_row(title, score["r_precision"])
        else:
            print_table_row(
                title,
                compute_percentage(
                    is_correct(best) for (best,) in query_matches(*directories, 1).values()
                ),
            )


@functools.cache
def compute_peer_vectors(peer, directory, mode="L"):
    """Return a directory's vectors by `peer`, cached in the work directory, and its labels."""
    paths = sets.list_files(directory)
    cache_path = Path(f"{peer.__name__}-{'-'.join(Path(directory).parts[-2:])}.npy")
    if not cache_path.exists():
        np.save(cache_path, [peer(np.asarray(Image.open(path).convert(mode))) for path in paths])
    return np.load(cache_path), np.array([path.parent.name for path in paths])


def measure_peer_accuracy(peer, train, test):
    (gallery, labels), (queries, expected) = (
        compute_peer_vectors(peer, train),
        compute_peer_vectors(peer, test),
    )
    return compute_percentage(labels[(queries @ gallery.T).argmax(1)] == expected)


def measure_peer_precisions(*parts):
    """Return the leave-one-out precision at 5 and R-precision of (vectors, labels) pairs."""
    vectors, labels = map(np.concatenate, zip(*parts, strict=True))
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -2)
    hits = labels[np.argsort(-similarities, axis=1)] == labels[:, None]
    return compute_percentage(hits[:, :5]), compute_percentage(
        row[: row.sum() - 1].mean() for row in hits
    )


def measure_peers(data):
    """Measure the peers on `textures` and `search`. DINOv2 takes about half an hour."""
    print_table_header("Percent", *choose_sample_size(["LBP", "DINOv2-small"], ["LBP"]))
    for title, directories, is_leave_one_out in iterate_protocols(data):
        values = (
            measure_peer_precisions(
                *(compute_peer_vectors(peer, directory) for directory in directories)
            )[1]
            if is_leave_one_out
            else measure_peer_accuracy(peer, *directories)
            for peer in choose_sample_size(PEERS, PEERS[:1])
        )
        print_table_row(title, *values)
    directories = choose_sample_size(list_real_sets(data), list_real_sets(data)[:1])
    print_table_header(
        "Precision at 5", *(directory.name for directory in directories), "Mean", "R-precision"
    )
    precisions_at_5, r_precisions = np.transpose(
        [
            measure_peer_precisions(compute_peer_vectors(peers.compute_dinov2, directory, "RGB"))
            for directory in directories
        ]
    )
    print_table_row("DINOv2-small", *precisions_at_5, precisions_at_5.mean(), r_precisions.mean())


def measure_scale_estimation(data):
    """Measure how often a rotated crop ranks its page first, and with the correct `zoom`."""
    sources = sets.list_brodatz_pages(data)
    print_table_header(
        "Rotated crops of 44 whole pages", "Page found first", "And `zoom` within 1.25 times"
    )
    for side, scales in (128, (0.5, 1)), (256, (0.7, 2)):
        rng, count = np.random.default_rng(0), choose_sample_size(880, 110)
        crops = transforms.sample_crops(sources, count, rng, side=side, scales=scales)
        Path(directory := f"crops{side}-{count}").mkdir(exist_ok=True)
        for number, (_, crop) in enumerate(crops):
            Image.fromarray(crop.pixels).save(f"{directory}/{number:04}.png", compress_level=1)
        best_matches = read_records("query", directory, "-n", 1, *build_index(*sources))
        errors = [
            abs(math.log(best["zoom"] / crop.scale)) if path.samefile(best["path"]) else math.inf
            for (path, crop), best in zip(crops, best_matches, strict=True)
        ]
        page_accuracy, scale_accuracy = (
            compute_percentage(np.less(errors, tolerance))
            for tolerance in (math.inf, math.log(ZOOM_TOLERANCE))
        )
        print_table_row(
            f"{side} pixels, zoom {scales[0]} to {scales[1]}", page_accuracy, scale_accuracy
        )


def measure_distances(data):
    """Measure the distances to the nearest image of the same class, and of another class."""
    print_table_header(
        "Percent with a match of their own class / of another, within", *map(str, DISTANCE_LIMITS)
    )
    cases = {
        "Brodatz-44": sets.make_brodatz_44(data, 0),
        "Brodatz-44, sigma 50": sets.make_brodatz_44(data, 50),
        "Brodatz-112": sets.make_brodatz_112(data),
        **{
            directory.name: (directory, directory)
            for directory in choose_sample_size([data / "kth-tips"], [])
        },
        **{directory.name: (directory, directory) for directory in list_real_sets(data)},
    }
    for name, (gallery, queries) in cases.items():
        # A ranking longer than any class includes another class.
        count = 1 + max(Counter(path.parent for path in sets.list_files(gallery)).values())
        rankings = query_matches(
            gallery, queries, count, "--max-distance", max(DISTANCE_LIMITS), max_queries=200
        ).values()
        same_class, other_class = (
            [
                min(
                    (match["distance"] for match in results if is_correct(match) == same),
                    default=math.inf,
                )
                for results in rankings
            ]
            for same in (True, False)
        )
        percentages = (
            [
                compute_percentage(np.less_equal(nearest, limit))
                for nearest in (same_class, other_class)
            ]
            for limit in DISTANCE_LIMITS
        )
        print_table_row(name, *("{:.0f} / {:.0f}".format(*pair) for pair in percentages))


if __name__ == "__main__":
    tables = {
        "search": measure_search,
        "textures": measure_textures,
        "pages": measure_scale_estimation,
        "distances": measure_distances,
    }
    run_benchmarks(__doc__, tables | {"peers": measure_peers})
