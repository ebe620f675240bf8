"""`outliers` on fabric strips, on parts beside PatchCore, and on synthesized defects."""

import functools
import resource
import time
from pathlib import Path

import cv2
import numpy as np
import tifffile
from sklearn.metrics import roc_auc_score

from benchmarks.harness import (
    build_fresh_index,
    choose_sample_size,
    format_duration,
    measure_rotex,
    print_table_header,
    print_table_row,
    read_records,
    run_benchmarks,
)
from rotex_cli import Index

PART_SETS = "wood", "magnetic"
BOX_TOLERANCE_PIXELS, MAX_BOX_AREA = 16, 256 * 256
TILE_SIDE, SYNTHETIC_REFERENCE_COUNT = 160, 11
DEFECT_KINDS = "spot", "thread", "stain", "blur", "inclusion"
TUNING_PAGES = 4, 6, 9, 16, 19, 21, 24, 29, 52, 57, 68, 77, 84, 92  # they guided the constants


def read_gray(path):
    return cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)


def measure_cpu_seconds(function):
    """Return the CPU time of the child processes that `function` runs."""
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    function()
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start


def is_on_defect(box, mask):
    """Return whether `box` is near the mask, and no larger than a generous limit."""
    (x, y, width, height), margin = box, BOX_TOLERANCE_PIXELS
    nearby = mask[max(0, y - margin) : y + height + margin, max(0, x - margin) : x + width + margin]
    _, _, mask_width, mask_height = cv2.boundingRect(mask)
    return nearby.any() and width * height <= max(MAX_BOX_AREA, 4 * mask_width * mask_height)


def measure_fabric(data):
    directory = data / "fabric"
    build_fresh_index("fabric.h5", directory / "reference", "-m", "regions")
    rows = read_records(
        "outliers", directory / "good", directory / "defective", "--index", "fabric.h5"
    )
    good = [row for row in rows if Path(row["path"]).parent.name == "good"]
    defective = [row for row in rows if row not in good]
    flagged = [row for row in defective if row["outlier"]]
    located_count = sum(
        is_on_defect(row["box"], read_gray(directory / f"masks/{Path(row['path']).stem}.png"))
        for row in flagged
    )
    print_table_header("Defective", "Flagged", "With `box` on the defect", "Good", "Flagged")
    false_alarm_count = sum(row["outlier"] for row in good)
    print_table_row(len(defective), len(flagged), located_count, len(good), false_alarm_count)


def list_parts(directory):
    return [path for kind in ("good", "defective") for path in sorted(directory.glob(f"{kind}/*"))]


def print_part_table(data, inspect_parts):
    """`inspect_parts(directory)` returns scores, heat maps, and verdicts or None."""
    print_table_header("Set", "Image AUROC", "Pixel AUROC", "Good flagged", "Defective flagged")
    for name in PART_SETS:
        directory = data / "defects" / name
        paths, (scores, heat_maps, verdicts) = list_parts(directory), inspect_parts(directory)
        is_defective = np.array([path.parent.name == "defective" for path in paths])
        masks = np.zeros(np.shape(heat_maps), bool)
        masks[is_defective] = [read_gray(path) > 0 for path in sorted(directory.glob("masks/*"))]
        aurocs = (
            roc_auc_score(is_defective, scores),
            roc_auc_score(masks[:, ::2, ::2].ravel(), np.array(heat_maps)[:, ::2, ::2].ravel()),
        )
        rates = [verdicts and np.array(verdicts)[is_defective == kind].mean() for kind in (0, 1)]
        print_table_row(name, *(value and 100 * float(value) for value in (*aurocs, *rates)))


def measure_parts(data, methods="regions"):
    def inspect_parts(directory):
        build_fresh_index("parts.h5", directory / "reference", "-m", methods)
        paths = list_parts(directory)
        records = read_records("outliers", *paths, "--out", "heat", "--index", "parts.h5")
        rows_by_path = {row["path"]: row for row in records}
        rows = [rows_by_path[str(path)] for path in paths]
        heat_maps = [tifffile.imread(row["heatmap"]) for row in rows]
        return [row["score"] for row in rows], heat_maps, [row["outlier"] for row in rows]

    print_part_table(data, inspect_parts)


def measure_patchcore(data):
    from benchmarks.patchcore import PatchCore

    def inspect_parts(directory):
        model = PatchCore(sorted(directory.glob("reference/*")))
        return *zip(*map(model.score_image, list_parts(directory)), strict=True), None

    print_part_table(data, inspect_parts)


def measure_speed(data):
    """CPU time per image: rotex's whole command, against PatchCore with its model loaded."""
    from benchmarks.patchcore import PatchCore

    model = PatchCore(sorted(data.glob("defects/wood/reference/*"))[:16])  # these fill its bank
    print_table_header("Set", "`outliers`", "PatchCore", "Times faster", "`index`, in all")
    for name in PART_SETS:
        paths = list_parts(data / "defects" / name)
        arguments = data / "defects" / name / "reference", "-m", "regions", "-j", 1
        index_seconds = measure_cpu_seconds(
            functools.partial(build_fresh_index, "speed.h5", *arguments)
        )
        inspect = functools.partial(
            measure_rotex, "outliers", *paths, "-j", 1, "--index", "speed.h5"
        )
        seconds, start = measure_cpu_seconds(inspect) / len(paths), time.process_time()
        for path in paths[::15]:
            model.score_image(path)
        peer_seconds = (time.process_time() - start) / len(paths[::15])
        durations = map(format_duration, (seconds, peer_seconds))
        print_table_row(name, *durations, peer_seconds / seconds, format_duration(index_seconds))


def synthesize_defect(tile, kind, other_tile, rng):
    """Return `tile` with a defect whose contrast is relative to the texture's, and its mask."""
    pixels, mask = tile.astype(np.float32), np.zeros(tile.shape, np.uint8)
    (x, y), offset = rng.integers(30, TILE_SIDE - 30, 2).tolist(), rng.choice([-1, 1]) * tile.std()
    standardized_other = (other_tile - other_tile.mean()) / other_tile.std()
    radius, edge_sigma, replacement = {
        "spot": (4, 1, tile.mean() + 2 * offset),
        "thread": (0, 0.7, pixels + 1.5 * offset),
        "stain": (28, 6, pixels - 0.8 * tile.std()),
        "blur": (32, 5, cv2.GaussianBlur(pixels, (0, 0), 1)),
        "inclusion": (18, 2, tile.mean() + tile.std() * standardized_other),
    }[kind]
    if kind == "thread":
        cv2.line(mask, (x, 0), (y, TILE_SIDE), 1, 2)
    else:
        cv2.circle(mask, (x, y), radius, 1, -1)
    opacity = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), edge_sigma)
    return (pixels + opacity * (replacement - pixels)).clip(0, 255).astype(np.uint8), mask


def measure_synthetic(data):
    """Each Brodatz page gives 11 references, and 5 tiles to score with and without a defect."""
    rng, rows_by_kind = np.random.default_rng(0), {kind: [] for kind in ("good", *DEFECT_KINDS)}
    numbers = [int(name.strip("D")) for name in (data / "brodatz-44.txt").read_text().split()]
    numbers = [number for number in numbers if number not in TUNING_PAGES]
    pages = [read_gray(data / f"brodatz/D{number}.png") for number in numbers]
    for position, page in enumerate(pages[: choose_sample_size(None, 8)]):
        tiles = page.reshape(4, TILE_SIDE, 4, TILE_SIDE).swapaxes(1, 2)
        tiles = rng.permutation(tiles.reshape(-1, TILE_SIDE, TILE_SIDE))
        Path(f"page{position}").mkdir(exist_ok=True)
        for number, tile in enumerate(tiles[:SYNTHETIC_REFERENCE_COUNT]):
            cv2.imwrite(f"page{position}/{number}.png", tile)
        build_fresh_index("page.h5", f"page{position}", "-m", "regions", "-j", 1)
        other_tile = pages[position - 1][:TILE_SIDE, :TILE_SIDE]
        with Index("page.h5") as index:
            for tile, kind in zip(tiles[SYNTHETIC_REFERENCE_COUNT:], DEFECT_KINDS, strict=True):
                defective, mask = synthesize_defect(tile, kind, other_tile, rng)
                rows_by_kind["good"].append((index.outliers(tile)[0], None))
                rows_by_kind[kind].append((index.outliers(defective)[0], mask))
    print_table_header("Defect", "Images", "Flagged", "With `box` on the defect", "Image AUROC")
    good_scores = [row.score for row, _ in rows_by_kind["good"]]
    for kind, rows in rows_by_kind.items():
        flagged = [(row, mask) for row, mask in rows if row.outlier]
        cells = []
        if kind != "good":
            scores = good_scores + [row.score for row, _ in rows]
            auroc = roc_auc_score(np.arange(len(scores)) >= len(good_scores), scores)
            cells = sum(is_on_defect(row.box, mask) for row, mask in flagged), 100 * auroc
        print_table_row(kind, len(rows), len(flagged), *cells)


if __name__ == "__main__":
    tables = {
        "fabric": measure_fabric,
        "parts": measure_parts,
        "dino": functools.partial(measure_parts, methods="regions,dino"),
        "patchcore": measure_patchcore,
        "speed": measure_speed,
        "synthetic": measure_synthetic,
    }
    run_benchmarks(__doc__, tables)
