#!/usr/bin/env python3
"""The Python API. Usage: search.py DIRECTORY IMAGE. It writes ./search.h5."""

import sys

import numpy as np
from PIL import Image

from rotex_cli import Index

directory, image = sys.argv[1:]
index = Index("search.h5")
summary = index.update(directory, methods=["texture", "gabor"])
print(f"{summary.images} images, {len(summary.skipped)} skipped")

for match in index.query(image, n=3, angles=True):
    print(match.rank, match.path, match.distance, match.angle)

rotated = np.rot90(np.asarray(Image.open(image)))
for verdict in index.classify(rotated):
    print("class:", verdict.label)

for score in index.evaluate(noise=[25, 50]).scores:
    print(score.method, score.condition, score.accuracy)
