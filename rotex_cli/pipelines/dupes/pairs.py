"""Finding matching image pairs: stored tiles give a shortlist, and registration verifies it."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import rank_within_groups
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.features.tiles.method import GLOBAL_KIND, GRID_KIND
from rotex_cli.pipelines.dupes.collection import IndexedImage
from rotex_cli.registration.initial_estimates import (
    TileMatch,
    estimate_from_expanded_frames,
    estimate_from_frames,
    estimate_from_tiles,
)
from rotex_cli.registration.matching import MatchCriteria, Registration, find_best_registration
from rotex_cli.registration.sampling import ImagePair
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.retrieval.inverted_file import InvertedFile
from rotex_cli.retrieval.shortlist import Candidate, Shortlists

TILES_PER_IMAGE = 32  # that are searched for: the global tile, then keypoints from coarse to fine
BATCH_TILES = 2**18  # per scan of the index
NPROBE = 3
NEIGHBORS_PER_SIDE = 2
MAX_TILE_DISTANCE = 0.25
GLOBAL_TILE_WEIGHT = 3  # of a match between two whole images, relative to one between local tiles
# Registering a pair costs more than indexing both images. Every pair with a strong score is
# registered, but only a limited number with a weak one: a fraction of the batch's images.
STRONG_SCORE, WEAK_SCORE = 2.5, 0.5
WEAK_PAIR_FRACTION, MIN_WEAK_PAIRS = 0.15, 300
CANDIDATES_PER_IMAGE, TILE_MATCHES_PER_CANDIDATE = 4, 2


def _batch_query_tiles(gallery: Gallery) -> Iterator[tuple[NDArray, NDArray[np.intp]]]:
    """Yield about `BATCH_TILES` query tiles at a time, with the image ID of each."""
    pending, blocks = [], gallery.split_into_blocks(BATCH_TILES // 8)
    for block in blocks:
        tiles = gallery.read_descriptors(block)
        image_ids = np.repeat(np.arange(block.start, block.stop), gallery.counts[block])
        selected = np.flatnonzero(tiles["kind"] != GRID_KIND)
        selected = selected[rank_within_groups(image_ids[selected]) < TILES_PER_IMAGE]
        pending.append((tiles[selected], image_ids[selected]))
        if sum(len(ids) for _, ids in pending) >= BATCH_TILES or block is blocks[-1]:
            tiles, image_ids = map(np.concatenate, zip(*pending, strict=True))
            pending = []
            yield tiles, image_ids


def shortlist_pairs(
    queries: Gallery, references: Gallery, thread_count: int
) -> Iterator[dict[int, list[Candidate]]]:
    """Yield the candidates among `references` by query image ID, one batch of queries at a time.

    The two galleries may be the same object. A tile match of an image with n query tiles has weight

        (1 - distance / MAX_TILE_DISTANCE)^2 * sqrt(TILES_PER_IMAGE / n)
    """
    if not queries.offsets[-1] or not references.offsets[-1]:
        return
    inverted_file = InvertedFile(references, thread_count)
    for tiles, image_ids in _batch_query_tiles(queries):
        if queries is references:
            neighbors = inverted_file.search_before_and_after(
                tiles["vector"], image_ids, NPROBE, NEIGHBORS_PER_SIDE, MAX_TILE_DISTANCE
            )
        else:
            neighbors = inverted_file.search_top_k(
                tiles["vector"], NPROBE, 2 * NEIGHBORS_PER_SIDE, MAX_TILE_DISTANCE
            )
        query_tiles, query_ids = (each[neighbors["query_index"]] for each in (tiles, image_ids))
        weights = np.square(1 - neighbors["distance"] / MAX_TILE_DISTANCE)
        is_global = (query_tiles["kind"] == GLOBAL_KIND) & (neighbors["kind"] == GLOBAL_KIND)
        weights[is_global] *= GLOBAL_TILE_WEIGHT
        weights *= np.sqrt(TILES_PER_IMAGE / np.bincount(image_ids)[query_ids])
        shortlists = Shortlists(neighbors, weights, query_tiles, query_ids, TILES_PER_IMAGE)
        weak_count = max(MIN_WEAK_PAIRS, int(WEAK_PAIR_FRACTION * len(np.unique(image_ids))))
        min_score = shortlists.choose_min_score(WEAK_SCORE, STRONG_SCORE, weak_count)
        yield shortlists.select_candidates(
            CANDIDATES_PER_IMAGE, TILE_MATCHES_PER_CANDIDATE, min_score
        )


@dataclass(frozen=True, kw_only=True)
class PairsItem(WorkItem):
    """A query image, and the shortlisted images to register it with."""

    query: IndexedImage
    candidates: Sequence[tuple[IndexedImage, list[TileMatch]]]


def register_pairs(
    criteria: MatchCriteria, items: Sequence[PairsItem]
) -> list[tuple[int, dict[int, Registration]]]:
    """Return each item's key, and its matches in file pixels by the other image's key."""
    load_sampler = functools.lru_cache(CANDIDATES_PER_IMAGE + 1)(IndexedImage.load_sampler)

    def register_item(item: PairsItem) -> Iterator[tuple[int, Registration]]:
        for other, tile_matches in item.candidates:
            if (query := load_sampler(item.query)) and (reference := load_sampler(other)):
                pair = ImagePair(query, reference)
                tile_estimates = (estimate_from_tiles(pair, match) for match in tile_matches)
                estimates = itertools.chain(
                    estimate_from_frames(pair), estimate_from_expanded_frames(pair), *tile_estimates
                )
                if registration := find_best_registration(pair, estimates, criteria):
                    yield other.key, registration.to_file_resolution(pair)

    return [(item.key, dict(register_item(item))) for item in items]
