"""`find`: accuracy on mosaics, the cost of the shortlist, and time on large indexes."""

import functools
import itertools
from pathlib import Path
from statistics import fmean
from unittest import mock

import numpy as np
from PIL import Image

from benchmarks import harness, mosaics, sets
from benchmarks.harness import choose_sample_size, print_table_header, print_table_row
from benchmarks.large_index import build_large_index
from rotex_cli import Index
from rotex_cli.imaging import resampling
from rotex_cli.stages import sketches

PATCH_TRANSFORMS = {
    "128 pixels": lambda patch: patch,
    "Its middle 64 pixels": lambda patch: patch[32:96, 32:96],
    "Its middle 32 pixels": lambda patch: patch[48:80, 48:80],
    "Enlarged twice": lambda patch: resampling.resize_image(patch, 2),
    "Reduced to half": lambda patch: resampling.resize_image(patch, 0.5),
    "At half the contrast": lambda patch: patch // 2 + 30,
}


def measure_accuracy(data):
    truths = mosaics.build_mosaics(data, choose_sample_size(60, 20))
    index_option = mosaics.index_directory("mosaics")
    print_table_header("Patch", "R-precision", "Box's center in the material", "Error of `share`")
    for number, (name, transform) in enumerate(PATCH_TRANSFORMS.items()):
        for path in sets.list_files("patches"):
            patch = transform(np.asarray(Image.open(path)))
            mosaics.save_image(f"queries{number}/{path.parent.name}.png", patch)
        records = harness.read_records("find", f"queries{number}", "-n", 20, *index_option)
        precisions, box_hits, share_errors = [], [], []
        for query, rows in itertools.groupby(records, lambda row: row["query"]):
            masks = {path: truth == int(Path(query).stem) for path, truth in truths.items()}
            if relevant_count := sum(mask.any() for mask in masks.values()):
                hits = [row for row in [*rows][:relevant_count] if masks[row["path"]].any()]
                precisions.append(len(hits) / relevant_count)
                for row in hits:
                    (x, y, width, height), mask = row["box"], masks[row["path"]]
                    box_hits.append(mask[y + height // 2, x + width // 2])
                    share_errors.append(abs(row["share"] - mask.mean()))
        print_table_row(name, *(100 * fmean(x) for x in (precisions, box_hits, share_errors)))


def measure_shortlist(data):
    """A shortlist of 55 of 1,100 photographs is the same fraction as that of 100,000 images."""
    _, path = mosaics.index_directory(data / "photos")
    patches = sets.list_files(data / "photos")[:: choose_sample_size(11, 55)]
    options = {"region": ("35%", "35%", "30%", "30%"), "exclude_self": True, "jobs": 1}
    expected = {row.query: row.path for row in Index(path).find(patches, 1, **options)}
    print_table_header("Shortlist", "Queries that keep their best match, %")
    for size in 55, 220:
        with (
            mock.patch.object(sketches, "SHORTLIST_SIZE", size),
            mock.patch.object(sketches.Sketches, "version", 0),  # invalidates the stored stage
        ):
            rows = Index(path).find(patches, 1, **options)
        print_table_row(f"{size} of 1,100", 100 * fmean(r.path == expected[r.query] for r in rows))


def measure_scale(data):
    mosaics.build_mosaics(data, 0)
    print_table_header("Images", "Bare imports", "`find`", "Megabytes")
    for count in choose_sample_size((10_000, 100_000), (10_000,)):
        if not Path(path := f"photos{count}.h5").exists():
            build_large_index(data / "photos", path, count, ["regions"])
        imports, search = harness.measure_interleaved(
            5,
            functools.partial(harness.measure_command, *harness.IMPORT_BASELINE),
            functools.partial(harness.measure_rotex, "find", "patches/0/0.png", "--index", path),
        )
        durations = (harness.format_duration(result.seconds) for result in (imports, search))
        print_table_row(count, *durations, search.megabytes)


if __name__ == "__main__":
    tables = {"accuracy": measure_accuracy, "shortlist": measure_shortlist, "scale": measure_scale}
    harness.run_benchmarks(__doc__, tables)
