"""Search with transformers, as one would script it: `index DIR`, then `query IMAGE`."""

import itertools
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.peers import compute_dinov2_tokens

BATCH_SIZE = 8
INDEX_PATH = "transformers.npz"


def compute_vectors(paths):
    return compute_dinov2_tokens(map(Image.open, paths)).reshape(len(paths), -1)


def build_index(directory):
    paths = sorted(str(path) for path in Path(directory).rglob("*") if path.is_file())
    batches = [
        compute_vectors(batch) for batch in itertools.batched(paths, BATCH_SIZE, strict=False)
    ]
    np.savez(INDEX_PATH, paths=paths, vectors=np.concatenate(batches))


def run_query(path):
    stored = np.load(INDEX_PATH)
    print(
        *stored["paths"][np.argsort(stored["vectors"] @ -compute_vectors([path])[0])[:10]], sep="\n"
    )


if __name__ == "__main__":
    {"index": build_index, "query": run_query}[sys.argv[1]](sys.argv[2])
