"""Puts anomaly maps on one scale, and fuses them into scores.

Each map is standardized by the maxima that the references reach on it. This also weights the
evidence: a map on which good images vary widely, such as self-contrast on wood, gets a small gain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.surface import FloatMap, compute_edge_proximity

EDGE_ZONE_LIMITS = 0.03, 0.12, 0.25, 0.36, 0.5  # of edge proximity; zone 0 is the interior
EDGE_PERCENTILE = 98
MAD_TO_STD = 1.4826
MAP_STD_OFFSET, FUSED_STD_OFFSET = 0.08, 0.3  # added to estimates from few or identical references
TEMPERATURE = 3.0  # of the soft maximum over maps, in standard deviations
SMALL_SAMPLE_INFLATION = 4  # the fused deviation is multiplied by 1 + this / reference_count
THRESHOLD_STDS = 1.6  # above the median of the references' maxima, where the score is 1
SCORE_SLOPE = 0.2


class Evidence(NamedTuple):
    """The anomaly maps of one image."""

    log_maps: dict[str, FloatMap]  # each (rows, columns)
    mask: NDArray[np.bool_]  # (rows, columns)

    def stack_values(self) -> FloatMap:
        """Return the (map_count, cell_count) values inside the mask."""
        return np.array([values[self.mask] for values in self.log_maps.values()])

    def compute_edge_zones(self) -> NDArray[np.intp]:
        return np.digitize(compute_edge_proximity(self.mask)[self.mask], EDGE_ZONE_LIMITS)


def estimate_distribution(values: FloatMap, std_offset: float) -> FloatMap:
    """Return the stacked median and robust standard deviation along the first axis."""
    median = np.median(values, 0)
    return np.stack([median, MAD_TO_STD * np.median(np.abs(values - median), 0) + std_offset])


def _fit_edge_offsets(values: FloatMap, zones: NDArray[np.intp]) -> FloatMap:
    """Return (map_count, zone_count): how much higher good images score in each edge zone."""
    present = np.unique(zones)
    levels = np.array([np.percentile(values[:, zones == z], EDGE_PERCENTILE, 1) for z in present])
    all_zones = range(len(EDGE_ZONE_LIMITS) + 1)
    offsets = [np.interp(all_zones, present, level - level[0]) for level in levels.T]
    return np.array(offsets, np.float32).clip(0)


def _fuse_maps(values: FloatMap, map_distribution: FloatMap) -> FloatMap:
    """Return the soft maximum over the first axis of the standardized (map_count, cells) values."""
    medians, stds = map_distribution[..., None]
    logits = (values - medians) / (stds * TEMPERATURE)
    peak = logits.max(0)
    return np.asarray(TEMPERATURE * (peak + np.log(np.exp(logits - peak).mean(0))), np.float32)


def convert_to_score(deviation: NDArray[np.floating] | float) -> FloatMap:
    """Map standard deviations above the references' median maximum to scores, by a softplus."""
    logit = SCORE_SLOPE * (np.asarray(deviation) - THRESHOLD_STDS)
    return np.asarray(np.logaddexp(0, logit) / np.log(2), np.float32)


@dataclass(frozen=True)
class Calibration:
    edge_offsets: FloatMap  # (map_count, zone_count)
    max_medians: FloatMap  # (map_count,): the highest median of each map in a reference
    map_distribution: FloatMap  # (2, map_count): median and deviation of each map's maximum
    fused_distribution: FloatMap  # (2,): the same for the fused map

    @classmethod
    def fit(cls, references: Sequence[Evidence]) -> Calibration:
        """Fit to the evidence of each reference against the other references."""
        values = [evidence.stack_values() for evidence in references]
        zones = [evidence.compute_edge_zones() for evidence in references]
        edge_offsets = _fit_edge_offsets(np.hstack(values), np.hstack(zones))
        values = [own - edge_offsets[:, zone] for own, zone in zip(values, zones, strict=True)]
        max_medians = np.max([np.median(own, 1) for own in values], 0)
        distribution = estimate_distribution(np.array([v.max(1) for v in values]), MAP_STD_OFFSET)
        maxima = np.array([_fuse_maps(own, distribution).max() for own in values])
        fused_distribution = estimate_distribution(maxima, FUSED_STD_OFFSET)
        fused_distribution[1] *= 1 + SMALL_SAMPLE_INFLATION / len(references)
        return cls(edge_offsets, max_medians, distribution, fused_distribution)

    def _score_cells(self, values: FloatMap) -> FloatMap:
        median, std = self.fused_distribution
        return convert_to_score((_fuse_maps(values, self.map_distribution) - median) / std)

    def compute_scores(self, evidence: Evidence) -> tuple[FloatMap, float]:
        """Return (rows, columns) scores, which are 0 outside the mask, and their uniform part.

        If the whole image differs from the references, as after a change of focus, the soft
        maximum would see only that. So the excess is removed from each map before fusion, and is
        added to the scores afterwards as a constant.
        """
        values = evidence.stack_values()
        values -= self.edge_offsets[:, evidence.compute_edge_zones()]
        excess = (np.median(values, 1) - self.max_medians).clip(0)
        local = self._score_cells(values - excess[:, None])
        uniform_score = float(np.median(self._score_cells(values)) - np.median(local))
        scores = np.zeros(evidence.mask.shape, np.float32)
        scores[evidence.mask] = local + uniform_score
        return scores, uniform_score
