"""A 64-bit sketch of each material descriptor, from which `find` selects a shortlist.

This is Charikar's SimHash: each bit is the side of a hyperplane on which a vector lies, so the
Hamming distance between two sketches grows with the angle between their vectors.
"""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import compute_offsets
from rotex_cli.features.base import Model
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.stages.base import PreviousFit, Stage

SHORTLIST_SIZE = 5000  # images; a collection of this size or less is scanned exhaustively
BLOCK_SIZE = 2**16  # sketches
IMAGE_BLOCK_SIZE = 250


def compute_sketches(vectors: NDArray[Any]) -> NDArray[np.uint64]:
    """Return the (N,) sketches of (N, D) vectors. The normals are a Hadamard matrix's columns."""
    from rotex_cli.features.regions.material_descriptors import SEARCH_WEIGHTS

    hadamard = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 6)
    normals = hadamard[: len(SEARCH_WEIGHTS)] * SEARCH_WEIGHTS[:, None]
    return np.packbits(vectors.astype(np.float32) @ normals > 0, axis=1).view("<u8")[:, 0]


def _sketch_images(
    gallery: Gallery, image_ids: NDArray[np.intp]
) -> tuple[NDArray[np.uint64], NDArray[np.intp]]:
    """Return the sketches of the material descriptors of `image_ids`, and the count for each."""
    from rotex_cli.features.regions.method import MATERIAL_LAYERS

    descriptors = gallery.read_descriptors(image_ids)
    is_material = descriptors["layer"] < MATERIAL_LAYERS.stop
    owners = np.arange(len(image_ids)).repeat(gallery.counts[image_ids])
    counts = np.bincount(owners[is_material], minlength=len(image_ids))
    return compute_sketches(descriptors["vector"][is_material]), counts


class Sketches(Stage):
    """Stores all `sketches` in image order, and their `counts` for each image."""

    name = "sketches"

    def select_inputs(self, methods: Collection[str]) -> list[str]:
        return ["regions"] if "regions" in methods else []

    def fit(self, galleries: Sequence[Gallery], labels: NDArray[Any]) -> Model:
        return self.refit(galleries, labels, PreviousFit({}, np.empty(0)))

    def refit(
        self, galleries: Sequence[Gallery], labels: NDArray[Any], previous: PreviousFit
    ) -> Model:
        (gallery,) = galleries
        if np.count_nonzero(gallery.counts) <= SHORTLIST_SIZE:
            return {}
        # The sketches of new images are appended to the previous ones, and then put in order.
        model = previous.model
        sources = previous.previous_ids.copy() if model else np.full(len(gallery.counts), -1)
        sketches, counts = ([model[name]] if model else [] for name in ("sketches", "counts"))
        new_ids = np.flatnonzero(sources < 0)
        sources[new_ids] = sum(map(len, counts)) + np.arange(len(new_ids))
        for start in range(0, len(new_ids), IMAGE_BLOCK_SIZE):
            block = _sketch_images(gallery, new_ids[start : start + IMAGE_BLOCK_SIZE])
            sketches.append(block[0])
            counts.append(block[1])
        all_sketches, all_counts = np.concatenate(sketches), np.concatenate(counts, dtype="i4")
        offsets, ordered_counts = compute_offsets(all_counts)[sources], all_counts[sources]
        # Copying runs of consecutive images needs no index for each sketch.
        ends = offsets + ordered_counts
        breaks = np.flatnonzero(offsets[1:] != ends[:-1])
        runs = zip(offsets[[0, *breaks + 1]], ends[[*breaks, -1]], strict=True)
        ordered = np.concatenate([all_sketches[start:stop] for start, stop in runs])
        return {"sketches": ordered, "counts": ordered_counts}


def select_shortlist(
    model: Model, vectors: NDArray[np.float32], image_ids: NDArray[np.intp], count: int
) -> NDArray[np.intp]:
    """Return, in ascending order, the `count` of `image_ids` that are nearest to any of the (N, D)
    `vectors` by Hamming distance. `model` is the fitted `Sketches` stage."""
    sketches, counts = model["sketches"], model["counts"]
    queries, distances = compute_sketches(vectors), np.empty(len(sketches), np.uint8)
    for start in range(0, len(sketches), BLOCK_SIZE):
        block = slice(start, start + BLOCK_SIZE)
        distances[block] = np.bitwise_count(sketches[block] ^ queries[:, None]).min(0)
    min_distances = np.zeros(len(counts), np.uint8)
    min_distances[counts > 0] = np.minimum.reduceat(distances, compute_offsets(counts[counts > 0]))
    return np.sort(image_ids[np.argsort(min_distances[image_ids], kind="stable")[:count]])
