"""Random `texture` descriptors, and a slow reference implementation of their distance."""

import math

import numpy as np

from rotex_cli.features.texture import alignment
from rotex_cli.features.texture.encoding import encode_descriptors

LEVEL_COLUMN, WEIGHT_COLUMN = 126, 127


def make_random_pyramid(rng, vectors):
    """Return up to four levels drawn from `vectors`, sometimes with a foreground descriptor."""
    level_count = rng.integers(1, 5)
    levels, weights = np.arange(level_count) + rng.integers(-1, 2), rng.integers(1, 9, level_count)
    if rng.random() < 0.3:
        levels, weights = np.append(levels, rng.integers(-9, 9)), np.append(weights, 0)
    return encode_descriptors(
        vectors[rng.integers(len(vectors), size=len(levels))], levels, weights
    )


def _compute_vector_distance(first, second):
    return ((first[:LEVEL_COLUMN] - second[:LEVEL_COLUMN]) ** 2).sum() / 2**17


def compute_alignment_costs(query, reference):
    """Yield the cost and the scale, in octaves, of each alignment of two pyramids."""
    query, reference = query.astype(int), reference.astype(int)
    query_levels, reference_levels = (
        {row[LEVEL_COLUMN]: row for row in rows if row[WEIGHT_COLUMN]}
        for rows in (query, reference)
    )
    total_weight = min(query[:, WEIGHT_COLUMN].sum(), reference[:, WEIGHT_COLUMN].sum())
    for shift in {a - b for a in query_levels for b in reference_levels}:
        pairs = [
            (row, reference_levels[level - shift])
            for level, row in query_levels.items()
            if level - shift in reference_levels
        ]
        distances = [_compute_vector_distance(*pair) for pair in pairs]
        weights = [min(first[WEIGHT_COLUMN], second[WEIGHT_COLUMN]) for first, second in pairs]
        gap_weight = alignment.GAP_WEIGHT * (total_weight - sum(weights))
        mean = np.average([*distances, 1], weights=[*weights, gap_weight])
        yield mean * (1 + alignment.SCALE_PENALTY * abs(shift) / 2), shift / 2
    if query[-1, WEIGHT_COLUMN] == reference[-1, WEIGHT_COLUMN] == 0:
        octaves = (query[-1, LEVEL_COLUMN] - reference[-1, LEVEL_COLUMN]) / 8
        yield _compute_vector_distance(query[-1], reference[-1]), octaves


def compute_reference_distance(query, reference, scale=None):
    """Return the minimum cost; given `scale`, of the alignments within a quarter octave of it."""
    costs = [
        cost
        for cost, octaves in compute_alignment_costs(query, reference)
        if scale is None or abs(octaves - math.log2(scale)) <= 0.25
    ]
    return min(costs, default=1.0)
