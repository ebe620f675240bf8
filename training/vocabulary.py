"""The visual vocabulary of `tiles`: k-means centers of the tiles of generated scenes.

The words only partition tiles into the lists of an inverted file, so one vocabulary serves every
collection.
"""

import numpy as np
from numpy.typing import NDArray
from sklearn.cluster import KMeans

from rotex_cli.features.metrics import quantize_unit_vectors
from rotex_cli.features.tiles.method import ImageRegion, Tiles, extract_index_features
from rotex_cli.imaging.image import MaskedImage
from training.tile_examples import generate_scene

WORD_COUNT, SCENE_COUNT, MAX_ITERATIONS = 2048, 500, 12


def train_vocabulary(seed: int, max_scenes: int | None = None) -> dict[str, NDArray[np.int8]]:
    """Return the arrays of the vocabulary file, for the `tiles` weights that are now loaded."""
    rng, vectors = np.random.default_rng(seed), []
    for index in range(min(SCENE_COUNT, max_scenes or SCENE_COUNT)):
        scene = generate_scene(index, rng)
        region = ImageRegion.from_image(MaskedImage(scene, scene.shape))
        vectors.append(extract_index_features(region, Tiles.most)["vector"])
    kmeans = KMeans(WORD_COUNT, init="random", n_init=1, max_iter=MAX_ITERATIONS, random_state=seed)
    kmeans.fit(np.concatenate(vectors, dtype=np.float32))
    return {"words": quantize_unit_vectors(kmeans.cluster_centers_)}
