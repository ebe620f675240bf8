"""Accuracy of `dupes`, through the command."""

import io
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import edits, sets, transforms
from benchmarks.harness import (
    build_fresh_index,
    choose_sample_size,
    measure_rotex,
    print_table_header,
    print_table_row,
    read_records,
    run_benchmarks,
)
from benchmarks.matching import build_photo_index, recreate_directory

LOSSY_OPERATIONS = "recompressed", "reduced", "rotated"


def encode_original(image, rng):
    """Return (suffix, bytes): JPEG of quality 92 with probability 0.4, and otherwise PNG."""
    if rng.random() < 0.4:
        return "jpg", edits.encode_image(image, "JPEG", quality=92)
    return "png", edits.encode_image(image, compress_level=1)


def write_pair(directory, files, rng):
    """Write an original and an export, each (suffix, bytes), under names in random order."""
    Path(directory).mkdir(parents=True)
    paths = [
        f"{directory}/{n}.{file[0]}" for n, file in zip(rng.permutation(2), files, strict=True)
    ]
    for path, (_, data) in zip(paths, files, strict=True):
        Path(path).write_bytes(data)
    return paths


def read_dupes(directory, *options):
    build_fresh_index(f"{directory}.h5", directory, "-m", "tiles")
    return read_records("dupes", "--index", f"{directory}.h5", *options)


def measure_edited_pairs(data):
    """Each pair differs by one local edit, in either file; one of the two is then exported."""
    recreate_directory("edited")
    pairs_by_kind, operations = defaultdict(list), ["lossless", *LOSSY_OPERATIONS]
    for kind, images in edits.load_sources(data, choose_sample_size(250, 50)).items():
        for index, image in enumerate(images):
            rng = np.random.default_rng([index, ord(kind[0])])
            if kind == "documents" and index % 3 == 0:
                edit, edited = "digits", edits.draw_document(index, "40916")
            else:
                edit, edited = edits.apply_local_edit(image, rng)
            first, second = (image, edited) if rng.random() < 0.5 else (edited, image)
            operation = operations[index % len(operations)]
            export = edits.export_image(second, operation, rng, (75, 95), (0.6, 0.9))
            directory = f"edited/{kind}-{index}-{edit}-{operation}"
            pairs_by_kind[kind].append(
                write_pair(directory, [encode_original(first, rng), export], rng)
            )
    rows = {row["path"]: row for row in read_dupes("edited", "--similar")}
    print_table_header("Edited pairs", "Pairs", "Redundant", "Listed with a `difference`")
    for kind, pairs in pairs_by_kind.items():
        listed = [[rows[path] for path in pair if path in rows] for pair in pairs]
        redundant = [row["path"] for pair in listed for row in pair if row["redundant"]]
        boxed_count = sum(any(row["difference"] for row in pair) for pair in listed)
        print_table_row(kind.capitalize(), len(pairs), len(redundant), boxed_count)
        print(*(f"<!-- {path} -->\n" for path in redundant), sep="", end="")


def measure_true_copies(data):
    recreate_directory("exported")
    pairs = defaultdict(list)
    for kind, images in edits.load_sources(data, choose_sample_size(75, 30)).items():
        for index, image in enumerate(images):
            rng = np.random.default_rng([index, ord(kind[0]), 1])
            original, operation = encode_original(image, rng), LOSSY_OPERATIONS[index % 3]
            decoded = Image.open(io.BytesIO(original[1]))
            export = edits.export_image(decoded, operation, rng, (50, 95), (0.4, 0.9))
            directory = f"exported/{kind}-{index}-{operation}"
            pairs[kind, operation].append(write_pair(directory, [original, export], rng))
    redundant = {row["path"] for row in read_dupes("exported", "--redundant")}
    print_table_header("Redundant copies", *map(str.capitalize, LOSSY_OPERATIONS))
    for kind in dict.fromkeys(kind for kind, _ in pairs):
        cells = (pairs[kind, operation] for operation in LOSSY_OPERATIONS)
        counts = (f"{sum(copy in redundant for _, copy in c)} of {len(c)}" for c in cells)
        print_table_row(kind.capitalize(), *counts)
    all_pairs = [pair for cell in pairs.values() for pair in cell]
    totals = Counter((original in redundant, copy in redundant) for original, copy in all_pairs)
    percent = 100 * totals[False, True] / len(all_pairs)
    print(f"\nRedundant: {percent:.1f}% of the copies, and {totals[True, False]} originals.")
    for original, copy in all_pairs:
        if copy not in redundant:
            print(f"<!-- {copy}{' replaces its original' * (original in redundant)} -->")


def group_paths(rows):
    groups = defaultdict(set)
    for row in rows:
        groups[row["group"]].add(Path(row["path"]).resolve())
    return list(groups.values())


def print_groups(groups):
    for group in groups:
        print(f"<!-- {' '.join(sorted('/'.join(path.parts[-2:]) for path in group))} -->")


def write_copies(data, directory, count, make_copy):
    """Write JPEG copies of `count` photographs, and return each copy's original by its path."""
    rng, photos, originals = np.random.default_rng(7), sets.list_files(data / "photos"), {}
    Path(directory).mkdir(exist_ok=True)
    for index in rng.permutation(len(photos))[:count]:
        path = Path(directory, f"{index}.jpg").resolve()
        make_copy(Image.open(photos[index]), rng).save(path, quality=80)
        originals[path] = photos[index]
    return originals


def measure_similar_recall(data):
    print_table_header("`--similar` among 1,100 photographs", "Found", "Groups of the set's own")
    for name, count, make_copy in (
        ("rotated", choose_sample_size(300, 60), transforms.make_rotated_copy),
        ("reshaped", choose_sample_size(150, 30), transforms.make_reshaped_copy),
    ):
        originals = write_copies(data, name, count, make_copy)
        index_option = build_photo_index(data, "copies.h5", *originals)
        groups = group_paths(read_records("dupes", "--similar", *index_option))
        missed = [{*pair} for pair in originals.items() if not any({*pair} <= g for g in groups)]
        others = [group for group in groups if len({originals.get(p, p) for p in group}) > 1]
        print_table_row(name.capitalize(), f"{count - len(missed)} of {count}", len(others))
        print_groups(missed)


def measure_distinct_images(data):
    corners = [(0, 0), (440, 0), (220, 220), (0, 440), (440, 440)]
    for page in sets.list_files(data / "brodatz")[: choose_sample_size(None, 30)]:
        Path("disjoint", page.stem).mkdir(parents=True, exist_ok=True)
        for index, (x, y) in enumerate(corners):
            if not (path := Path("disjoint", page.stem, f"{index}.png")).exists():
                Image.open(page).crop((x, y, x + 200, y + 200)).save(path)
    print_table_header("Sets without planted copies", "Groups with `--similar`", "Redundant")
    for name, directory in (
        ("Five disjoint crops of each Brodatz page", Path("disjoint")),
        ("480 USPTex crops", data / "sets/usptex"),
        ("1,100 logos", data / "logos"),
    ):
        measure_rotex("index", directory, "-m", "tiles", "--index", f"{directory.name}.h5")
        rows = read_records("dupes", "--similar", "--index", f"{directory.name}.h5")
        print_table_row(name, len(group_paths(rows)), sum(row["redundant"] for row in rows))
        print_groups(group_paths(rows))


if __name__ == "__main__":
    tables = {
        "edits": measure_edited_pairs,
        "copies": measure_true_copies,
        "similar": measure_similar_recall,
        "distinct": measure_distinct_images,
    }
    run_benchmarks(__doc__, tables)
