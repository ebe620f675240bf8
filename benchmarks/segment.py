"""`segment`: particles and mosaics beside a random forest, and images of 100 megapixels."""

import os
import time
from collections import defaultdict
from statistics import fmean, median

import cv2
import numpy as np
from PIL import Image
from skimage.feature import multiscale_basic_features
from sklearn.ensemble import RandomForestClassifier

from benchmarks import harness, mosaics, sets
from benchmarks.harness import choose_sample_size, print_table_header, print_table_row
from rotex_cli import Index
from rotex_cli.pipelines.segment.objects import label_objects


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("L") if image.mode == "RGB" else image)


def predict_with_forest(image, scribbles):
    """The peer: scikit-image's multiscale features under a random forest, as in ilastik."""
    features = multiscale_basic_features(image, sigma_min=1, sigma_max=16, workers=1)
    forest = RandomForestClassifier(50, max_depth=10, class_weight="balanced", random_state=0)
    forest.fit(features[scribbles > 0], scribbles[scribbles > 0])
    return forest.predict(features.reshape(image.size, -1)).reshape(image.shape).astype(np.uint8)


def run_timed(function, *arguments, **options):
    """Return the result of a call, and its CPU seconds."""
    start_time = time.process_time()
    return function(*arguments, **options), time.process_time() - start_time


def score_objects(objects, instances):
    """Return the relative error of the count, and the F1 of objects matched at an IoU over 1/2."""
    counts = int(objects.max()), int(instances.max())
    overlaps = np.zeros(np.add(counts, 1))
    np.add.at(overlaps, (objects, instances), 1)
    unions = overlaps.sum(0) + overlaps.sum(1, keepdims=True) - overlaps
    match_count = np.count_nonzero((2 * overlaps > unions)[1:, 1:])
    return abs(counts[0] / counts[1] - 1), 2 * match_count / sum(counts)


def measure_particles(data):
    """Accuracy is that of the command's files. Time is in process, and includes rotex's file
    input and output, but not the splitting. The forest's objects are split by rotex."""
    scores = defaultdict(list)
    for path in sets.list_files(data / "particles/images")[:: choose_sample_size(1, 5)]:
        scribbles, instances = (
            data / "particles" / name / f"{path.stem}.png" for name in ("scribbles", "instances")
        )
        options = "--scribbles", scribbles, "--objects", 2, "--out", "masks"
        objects = read_pixels(harness.read_records("segment", path, *options)[0]["mask"])
        rows, seconds = run_timed(Index().segment, path, "masks", scribbles=scribbles, jobs=1)
        image, truth = read_pixels(path), read_pixels(instances)
        forest_mask, forest_seconds = run_timed(predict_with_forest, image, read_pixels(scribbles))
        for name, mask, numbers, duration in (
            ("`segment`", read_pixels(rows[0].mask), objects, seconds),
            ("Random forest", forest_mask, label_objects(forest_mask, 2, image), forest_seconds),
        ):
            iou = ((mask == 2) & (truth > 0)).sum() / ((mask == 2) | (truth > 0)).sum()
            scores[name].append((iou, *score_objects(numbers, truth), duration))
    print_table_header("", "Mean IoU", "Count error: median", "Mean", "Object F1", "CPU time")
    for name, rows in scores.items():
        ious, errors, f1_scores, durations = zip(*rows, strict=True)
        percentages = fmean(ious), median(errors), fmean(errors), fmean(f1_scores)
        duration = harness.format_duration(median(durations))
        print_table_row(name, *(100 * value for value in percentages), duration)


def predict_materials(path, *options):
    """Return the number in each pixel's label by the command, or -1 for no class."""
    rows = harness.read_records("segment", path, "--out", "masks", *options)
    table = np.full(256, -1)
    table[[row["value"] for row in rows]] = [int(row["label"] or -1) for row in rows]
    return table[read_pixels(rows[0]["mask"])]


def measure_mosaics(data):
    truths, matches = mosaics.build_mosaics(data, choose_sample_size(60, 10)), defaultdict(list)
    index_option = mosaics.index_directory("patches")
    for number, (path, truth) in enumerate(truths.items()):
        present = np.unique(truth)
        labels = [f"--label={material}" for material in present]
        actual = predict_materials(path, *labels, *index_option)
        matches["Correct, from a patch of each of its five classes"].append(actual == truth)
        if number % 3:
            continue
        actual = predict_materials(path, *index_option)
        matches["Correct, from a patch of each of 44 classes"].append(actual == truth)
        actual = predict_materials(path, *labels[1:], *index_option)
        matches["Left at 0, of a material with no class"].append(actual[truth == present[0]] < 0)
        mosaics.save_image("strokes.png", strokes := mosaics.draw_strokes(truth))
        actual = predict_materials(path, "--scribbles", "strokes.png") - 1
        matches["Correct, from one stroke a class"].append(actual == truth)
        actual = predict_with_forest(read_pixels(path), strokes) - 1
        matches["The same, by the random forest"].append(actual == truth)
    print_table_header("Pixels", "%")
    for name, values in matches.items():
        print_table_row(name, 100 * np.concatenate(values, None).mean())


def save_tiled_jpeg(path, tile, side):
    """Save a color JPEG of `side` x `side` pixels that repeats the gray `tile`."""
    tinted = tile[..., None] | np.uint8([1, 0, 0])
    padding = [(0, side - length) for length in tile.shape]
    Image.fromarray(np.pad(tinted, [*padding, (0, 0)], "wrap")).save(path)


def measure_large_images(data):
    mosaics.build_mosaics(data, 1)
    side = choose_sample_size(10_000, 3000)
    save_tiled_jpeg("mosaic.jpg", read_pixels("mosaics/00.png"), side)
    tile = np.full((500, 500), 180, np.uint8)
    for y, x in np.ndindex(5, 5):
        cv2.circle(tile, (100 * x + 50, 100 * y + 50), 12 + 3 * (x + y), 60, -1, cv2.LINE_AA)
    noisy = np.random.default_rng(0).normal(tile, 6).astype(np.uint8)
    save_tiled_jpeg("disks.jpg", noisy, side)
    strokes = np.zeros((side, side), np.uint8)
    strokes[99:102, :400], strokes[445:455, 445:455] = 1, 2
    mosaics.save_image("strokes.png", strokes)
    commands = {
        "44 textures, from patches": ["mosaic.jpg", *mosaics.index_directory("patches")],
        "Disks, from strokes, with `--objects`": [
            "disks.jpg",
            "--scribbles=strokes.png",
            "--objects=2",
        ],
    }
    print_table_header(f"{side**2 // 10**6} megapixels", "Rows", "CPU time", "Megabytes")
    for name, arguments in commands.items():
        start_time = sum(os.times()[2:4])
        result = harness.measure_rotex("segment", *arguments, "--out", "masks")
        duration = harness.format_duration(sum(os.times()[2:4]) - start_time)
        print_table_row(name, len(result.output.splitlines()), duration, result.megabytes)


if __name__ == "__main__":
    harness.run_benchmarks(
        __doc__,
        {"particles": measure_particles, "mosaics": measure_mosaics, "large": measure_large_images},
    )
