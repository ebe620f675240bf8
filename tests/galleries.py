"""Synthetic `texture` and `color` galleries."""

import numpy as np

from rotex_cli.features.registry import create_method
from rotex_cli.features.texture.encoding import encode_descriptors
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.storage.schema import FeatureSet


def make_clustered_vectors(rng, labels, noise, dimensions=126):
    """Return a 126-vector per label: its class centroid plus noise, in a subspace."""
    centroids = np.random.default_rng(0).normal(size=(2000, dimensions))
    points = centroids[labels] + noise * rng.normal(size=(len(labels), dimensions))
    return points @ np.linalg.qr(np.random.default_rng(1).normal(size=(126, dimensions))).Q.T


def _make_gallery(method_name, descriptors):
    counts = np.ones(len(descriptors), np.int32)
    return Gallery(create_method(method_name), FeatureSet(counts, descriptors))


def make_texture_gallery(vectors):
    """Return a gallery with one pyramid level per image."""
    levels, weights = np.zeros(len(vectors)), np.full(len(vectors), 8)
    return _make_gallery("texture", encode_descriptors(vectors, levels, weights))


def make_clustered_gallery(rng, labels, noise, dimensions=126):
    return make_texture_gallery(make_clustered_vectors(rng, labels, noise, dimensions))


def make_color_gallery(moments, is_colored=True):
    """Return a gallery with the (images, 8) `moments` and one shared histogram."""
    descriptors = np.full((len(moments), 156), 10, np.int8)
    descriptors[:, -9:-1] = np.clip(moments, -127, 127)
    descriptors[:, -1] = 127 * np.asarray(is_colored)
    return _make_gallery("color", descriptors)
