"""Voronoi mosaics of rotated textures, with the true material of every pixel."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from benchmarks import sets
from benchmarks.harness import measure_rotex
from rotex_cli.imaging import resampling

MOSAIC_PIXELS, PATCH_PIXELS, MATERIAL_COUNT = 512, 128, 5
SPLIT_COLUMN = 400  # mosaics come from a page's columns before it, and patches from the others


def save_image(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, compress_level=1)


def build_mosaics(data, count=60, seed=0):
    """Write mosaics/N.png and patches/MATERIAL/0.png. Return each mosaic's map of materials."""
    rng, shape = np.random.default_rng(seed), (MOSAIC_PIXELS, MOSAIC_PIXELS)
    pages = [np.asarray(Image.open(path).convert("L")) for path in sets.list_brodatz_pages(data)]
    y, x = np.indices(shape)
    truths = {}
    for number in range(count):
        centers = rng.uniform(0, MOSAIC_PIXELS, (MATERIAL_COUNT, 2))
        cells = np.argmin([(x - center[0]) ** 2 + (y - center[1]) ** 2 for center in centers], 0)
        truth = rng.choice(len(pages), MATERIAL_COUNT, replace=False).astype(np.uint8)[cells]
        mosaic = np.zeros(shape, np.uint8)
        for material in np.unique(truth):
            source = pages[material][:, :SPLIT_COLUMN]
            rotated = resampling.rotate_image(source, rng.uniform(0, 360), shape)
            np.copyto(mosaic, resampling.equalize_histogram(rotated), where=truth == material)
        save_image(path := f"mosaics/{number:02}.png", mosaic)
        truths[path] = truth
    for material, page in enumerate(pages):
        patch = resampling.sample_rotated_crop(page[:, SPLIT_COLUMN:], PATCH_PIXELS, rng)
        save_image(f"patches/{material}/0.png", resampling.equalize_histogram(patch))
    return truths


def draw_strokes(truth):
    """Return scribbles with one line through the middle of each material, whose value is 1 more."""
    scribbles = np.zeros_like(truth)
    for material in np.unique(truth).tolist():
        padded = np.pad(truth == material, 1).view(np.uint8)
        distances = cv2.distanceTransform(padded, cv2.DIST_L2, 3)[1:-1, 1:-1]
        (y, x), radius = divmod(int(distances.argmax()), len(truth)), int(0.6 * distances.max())
        cv2.line(scribbles, (x - radius, y), (x + radius, y), material + 1, 3)
    return scribbles


def index_directory(directory):
    """Index `directory` with the `regions` method, and return the option that names the index."""
    path = f"{Path(directory).name}.h5"
    measure_rotex("index", directory, "-m", "regions", "--index", path)
    return "--index", path
