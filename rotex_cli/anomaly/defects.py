"""From a score map to boxes."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.surface import FloatMap

type CellBox = tuple[int, int, int, int]  # x, y, width and height, in cells

OUTLINE_LEVEL = 0.5  # of the way from the median score to a peak: the contour that its box bounds


class ScoredRegion(NamedTuple):
    box: CellBox
    score: float


def _outline_peak(scores: FloatMap, peak: tuple[int, int], level: float) -> CellBox:
    """Return the box of the connected cells around the (x, y) `peak` that reach `level`."""
    is_high = (scores >= level).astype(np.uint8)
    x, y, width, height = cv2.floodFill(is_high, None, peak, 2, flags=8)[3]
    return x, y, width, height


def find_regions(
    scores: FloatMap, mask: NDArray[np.bool_], threshold: float, uniform_score: float = 0
) -> list[ScoredRegion]:
    """Return a region for each peak above `threshold`, highest first; or else the highest peak.

    The whole area is one more region if the image as a whole is over the threshold.

    Args:
        scores: (rows, columns), 0 outside `mask`.
        mask: The inspected cells.
        threshold: The score above which a region is a defect.
        uniform_score: The part of every score that is due to the image as a whole.
    """
    median, highest = float(np.median(scores[mask])), float(scores.max())
    is_candidate = scores > max(threshold, min(threshold, 1) + uniform_score)
    if median <= threshold:
        is_candidate.flat[scores.argmax()] = True
    is_peak = is_candidate & (scores == cv2.dilate(scores, np.ones((3, 3), np.uint8)))
    rows, columns = np.nonzero(is_peak)
    regions: list[ScoredRegion] = []
    is_covered = np.zeros(scores.shape, bool)
    for index in np.argsort(-scores[is_peak], kind="stable").tolist():
        row, column = int(rows[index]), int(columns[index])
        if is_covered[row, column]:
            continue
        score = float(scores[row, column])
        level = min(score, median + OUTLINE_LEVEL * (score - median))
        x, y, width, height = _outline_peak(scores, (column, row), level)
        window = np.s_[y : y + height, x : x + width]
        # A contour that encloses a higher peak belongs to that defect.
        if not (is_covered[window] & (scores[window] > score)).any():
            regions.append(ScoredRegion((x, y, width, height), score))
        is_covered[window] = True
    # A strong local defect also raises the median, but by less than half as much.
    if not regions or median - threshold > (highest - threshold) / 2 > 0:
        whole_area = 0, 0, scores.shape[1], len(scores)
        regions.append(ScoredRegion(whole_area, median if regions else highest))
    return regions
