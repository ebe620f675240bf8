"""The inverted file and the shortlist vote of `locate` and `dupes`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rotex_cli.features.metrics import make_cosine_distance, quantize_unit_vectors
from rotex_cli.features.tiles.method import (
    DESCRIPTOR_DTYPE,
    DIMENSIONS,
    KEYPOINT_KIND,
    Tiles,
    assign_visual_words,
)
from rotex_cli.pipelines.dupes import pairs
from rotex_cli.retrieval import inverted_file
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.retrieval.inverted_file import NEIGHBOR, InvertedFile
from rotex_cli.retrieval.shortlist import Shortlists

seeds = st.integers(0, 2**16)


def make_paired_gallery(seed, count=120, tile_count=10):
    """Return a gallery of random tiles, and the ID of the exact duplicate of each image."""
    rng = np.random.default_rng(seed)
    rows = np.zeros((count, tile_count), DESCRIPTOR_DTYPE)
    order = rng.permutation(count).reshape(2, -1)
    rows["vector"][order] = quantize_unit_vectors(
        rng.normal(size=(count // 2, tile_count, DIMENSIONS))
    )
    rows["word"] = assign_visual_words(rows["vector"].reshape(-1, DIMENSIONS)).reshape(
        count, tile_count
    )
    rows["kind"], rows["size"], rows["x"] = KEYPOINT_KIND, 64, 40 * np.arange(tile_count)
    partners = np.empty(count, int)
    partners[order] = order[::-1]
    return Gallery.from_descriptors(Tiles(), list(rows), {}), partners


@given(seeds, st.integers(100, 1500), st.sampled_from([0, 9999]), st.booleans())
def test_shortlist_has_exactly_the_duplicates_for_any_batch_and_shard_size(
    seed, size, max_exact_rows, is_self_search
):
    gallery, partners = make_paired_gallery(seed)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "SHARD_ROWS": size,
            "BLOCK_ROWS": 99,
            "MAX_EXACT_ROWS": max_exact_rows,
        }.items():
            patch.setattr(inverted_file, name, value)
        patch.setattr(pairs, "BATCH_TILES", size)
        batches = list(
            pairs.shortlist_pairs(
                gallery, gallery if is_self_search else make_paired_gallery(seed)[0], 2
            )
        )
    actual = {
        i: {c.image_id for c in candidates} for batch in batches for i, candidates in batch.items()
    }
    assert actual == {
        i: {partner} if is_self_search else {partner, i} for i, partner in enumerate(partners)
    }


@given(seeds, st.integers(1, 9))
def test_search_is_exact_within_the_probed_lists(seed, count):
    rows, query_tiles = (
        make_paired_gallery(seed)[0].descriptors,
        make_paired_gallery(seed + 1)[0].descriptors["vector"][:20],
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inverted_file, "MAX_EXACT_ROWS", 0)
        neighbors = InvertedFile(Gallery.from_descriptors(Tiles(), [rows], {})).search_top_k(
            query_tiles, 30, count, 0.9
        )
    for number, words in enumerate(assign_visual_words(query_tiles, 30)):
        distances = make_cosine_distance(query_tiles[[number]])(
            rows["vector"][np.isin(rows["word"], words)]
        )[0]
        expected = np.sort(distances[distances < 0.9])[:count]
        np.testing.assert_array_equal(
            neighbors["distance"][neighbors["query_index"] == number], expected
        )


@given(seeds, st.booleans())
def test_consistent_rotation_outvotes_closer_inconsistent_matches(seed, mirrored):
    rng, query_tiles, neighbors = (
        np.random.default_rng(seed),
        np.zeros(31, DESCRIPTOR_DTYPE),
        np.zeros(31, NEIGHBOR),
    )
    query_centers, stored_centers = rng.uniform(0, 600, (2, 31, 2)) @ [1, 1j]
    stored_centers[:15] = (query_centers.conj() if mirrored else query_centers)[:15] * np.exp(
        1j * rng.uniform(0, 7)
    )
    for tiles, centers in (query_tiles, query_centers), (neighbors, stored_centers):
        tiles["x"], tiles["y"], tiles["size"] = centers.real, centers.imag, 64
    neighbors["row"], neighbors["image_id"][:15] = np.arange(31), 1
    shortlists = Shortlists(
        neighbors, np.where(neighbors["image_id"], 0.8, 1), query_tiles, np.zeros(31), 32
    )
    consistent, random = shortlists.select_candidates(5)[0]
    assert (consistent.image_id, random.image_id) == (1, 0) and consistent.score == pytest.approx(
        12, 0.2
    )


@given(st.lists(st.integers(0, 19_999), min_size=1))
def test_read_rows_preserves_the_requested_order(rows):
    gallery = Gallery.from_descriptors(Tiles(), [np.arange(20_000)], {})
    assert gallery.read_rows(np.array(rows)).tolist() == rows
