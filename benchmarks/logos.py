"""The rank of each logo for its rotated or scaled copy, with the mask detected anew in the copy."""

from pathlib import Path

import cv2
import numpy as np

from benchmarks import harness
from rotex_cli import Index
from rotex_cli.imaging.loader import ImageLoader

METHODS = "texture", "vq"
TRANSFORMS = {  # name: (degrees, scale, inverted)
    "Rotated by 45 degrees": (45, 1, False),
    "Scaled by 1.1": (0, 1.1, False),
    "Rotated by 20 degrees, scaled by 0.95, white on black": (20, 0.95, True),
}


def transform_logo(gray, degrees, scale, inverted):
    """Transform a logo on white within its frame, with a Lanczos filter."""
    height, width = gray.shape
    matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, scale)
    pixels = cv2.warpAffine(
        gray, matrix, (width, height), flags=cv2.INTER_LANCZOS4, borderValue=255
    )
    return 255 - pixels if inverted else pixels


def measure_ranks(data_directory):
    paths = sorted((data_directory / "logos").glob("*.png"))
    harness.build_fresh_index(
        "logos.h5", data_directory / "logos", "-m", ",".join(METHODS), "--jobs", 1
    )
    query_paths = paths[:: harness.choose_sample_size(1, 5)]
    originals = [ImageLoader().load_image(path).gray for path in query_paths]
    harness.print_table_header("Query", "Masked", *(f"{name}: mean, worst" for name in METHODS))
    with Index("logos.h5") as index:
        for title, transform in TRANSFORMS.items():
            queries = [transform_logo(gray, *transform) for gray in originals]
            masked_count = sum(ImageLoader().load_image(gray).mask is not None for gray in queries)
            cells = []
            for method in METHODS:
                ranks = list(iter_ranks(index, method, queries, query_paths, len(paths)))
                cells.append(f"{np.mean(ranks):.2f}, {max(ranks)}")
            harness.print_table_row(title, masked_count, *cells)


def iter_ranks(index, method, queries, original_paths, image_count):
    """Yield each original's rank. Only a query whose best match is wrong ranks all images."""
    best_matches = index.query(queries, method, n=1, jobs=1)
    for query, best_match, path in zip(queries, best_matches, original_paths, strict=True):
        is_correct = Path(best_match.path).name == path.name
        matches = [best_match] if is_correct else index.query(query, method, n=image_count)
        yield next(match.rank for match in matches if Path(match.path).name == path.name)


if __name__ == "__main__":
    harness.run_benchmarks(__doc__, {"ranks": measure_ranks})
