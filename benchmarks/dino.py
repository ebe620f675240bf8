"""The `dino` method beside a script that uses transformers: speed, agreement, and patch counts."""

import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks import dino_script
from benchmarks.harness import (
    build_fresh_index,
    choose_sample_size,
    format_duration,
    measure_command,
    measure_interleaved,
    measure_rotex,
    print_table_header,
    print_table_row,
    read_records,
    run_benchmarks,
)
from rotex_cli.features import registry
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.parallel.executors import count_available_cores


def sample_paths(directory, count):
    paths = sorted(path for path in directory.rglob("*") if path.is_file())
    return [paths[n] for n in np.linspace(0, len(paths) - 1, count, dtype=int)]


def measure_script(*arguments):
    """Time the peer script on all cores, with no hub requests."""
    command = sys.executable, "-m", "benchmarks.dino_script", *arguments
    return measure_command(
        *command, env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": str(count_available_cores())}
    )


def measure_speed(data):
    registry.create_method("dino").download_weights()
    photos = sample_paths(data / "photos", choose_sample_size(400, 60))
    Path("dino-photos").mkdir(exist_ok=True)
    for number, path in enumerate(photos):
        shutil.copy(path, f"dino-photos/{number}{path.suffix}")
    indexing = measure_interleaved(
        1,
        lambda: build_fresh_index("dino.h5", "dino-photos", "-m", "dino"),
        lambda: measure_script("index", "dino-photos"),
    )
    querying = measure_interleaved(
        choose_sample_size(7, 3),
        lambda: measure_rotex("query", photos[0], "--index", "dino.h5"),
        lambda: measure_script("query", photos[0]),
    )
    print_table_header("Work", "rotex", "transformers", "Times faster", "Peak MB of one process")
    for operation, (actual, peer) in (
        (f"`index`, {len(photos)} photos", indexing),
        ("`query`", querying),
    ):
        times = format_duration(actual.seconds), format_duration(peer.seconds)
        memory = f"{actual.megabytes:.0f} against {peer.megabytes:.0f}"
        print_table_row(operation, *times, f"{peer.seconds / actual.seconds:.2f}", memory)


def measure_agreement(data):
    """Stored vectors against transformers', on images without a mask."""
    print_table_header("Minimum cosine", "Images", "Class token", "Mean patch token")
    for directory in [data / "photos", *sorted((data / "sets").iterdir())]:
        paths = [
            p
            for p in sample_paths(directory, choose_sample_size(16, 4))
            if ImageLoader().load_image(p).mask is None
        ]
        build_fresh_index("agreement.h5", *paths, "-m", "dino")
        stored = read_records("export", "-m", "dino", "--index", "agreement.h5")
        actual = np.array([record["vector"] for record in stored])
        products = actual * dino_script.compute_vectors([record["path"] for record in stored])
        min_cosines = products.reshape(len(actual), 2, -1).sum(2).min(0)
        print_table_row(directory.name, len(actual), *(f"{cosine:.4f}" for cosine in min_cosines))


def measure_patch_counts(data):
    """Precision at 5 of `dino` alone, each image against the others of its set."""
    directories = [data / "sets" / name for name in choose_sample_size(["dtd", "steel"], ["dtd"])]
    print_table_header("`dino.patches`", *(directory.name for directory in directories))
    for count in choose_sample_size([8, 16], [8]):
        precisions = []
        for directory in directories:
            build_fresh_index(
                "patches.h5", directory, "-m", "dino", "--set", f"dino.patches={count}"
            )
            stored = read_records("export", "-m", "dino", "--index", "patches.h5")
            vectors = np.array([record["vector"] for record in stored])
            labels = np.array([record["label"] for record in stored])
            nearest = np.argsort(9 * np.eye(len(vectors)) - vectors @ vectors.T, axis=1)[:, :5]
            precisions.append(100 * float((labels[nearest] == labels[:, None]).mean()))
        print_table_row(count, *precisions)


if __name__ == "__main__":
    run_benchmarks(
        __doc__,
        {"speed": measure_speed, "agreement": measure_agreement, "patches": measure_patch_counts},
    )
