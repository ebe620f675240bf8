"""Refining the boundaries between texture classes by their colors.

A texture window is about 30 pixels wide, so a high-contrast material spills over a faint one. As
in GrabCut, each class's color histograms are estimated from the image itself, and mean-field
iterations combine them with the neighbors' classes:

    q(class) ~ blur(q(class)) * P(color | class)

Between classes of the same colors, this only smooths the boundary.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.segment.pixel_features import blur_map, upsample_map

# Standard deviations, in cells.
SMOOTHING_SIGMA = 2.5
NEIGHBORHOOD_SIGMA = 5
SPILL_SIGMA = 12  # the range over which a strong edge disturbs the filters
BIN_WIDTH, BIN_COUNT = 4, 64  # in CIELAB units
BIN_FLOOR = 0.1 / BIN_COUNT  # so that no color excludes a class
MAX_IGNORED_RATIO = np.exp(1.2)  # likelihood ratios up to this are attributed to chance
COARSE_STRIDE = 2  # cells between the points of the coarse grid, which is that of the windows
COARSE_ITERATIONS, FINE_ITERATIONS = 2, 2


def _blur_planes(planes: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    return np.array([blur_map(plane, sigma) for plane in planes])


def _bin_colors(lab: NDArray[np.float32]) -> list[NDArray[np.uint8]]:
    """Return the histogram bins of (3, h, w) `lab`: lightness, and any chroma that varies."""
    channels = ((lab + np.array([0, 128, 128], "f4")[:, None, None]) / BIN_WIDTH).astype(np.uint8)
    return [channels[0], *(channel for channel in channels[1:] if np.ptp(channel) > 1)]


def _estimate_histograms(
    bins: list[NDArray[np.uint8]], probabilities: NDArray[np.float32], valid: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return (channels, K, BIN_COUNT) histograms, mostly from the interior of each class."""
    neighborhoods = _blur_planes(probabilities, NEIGHBORHOOD_SIGMA / COARSE_STRIDE)
    weights = probabilities * np.square(np.square(neighborhoods) + 1e-3) * valid
    weights = weights.reshape(len(weights), -1).astype(np.float64)
    indices = [channel.astype(np.intp).ravel() for channel in bins]
    counts = np.array([np.bincount(i, row, BIN_COUNT) for i in indices for row in weights])
    histograms = cv2.GaussianBlur(counts, (9, 1), 1) / (counts.sum(1, keepdims=True) + 1e-6)
    return np.asarray(histograms + BIN_FLOOR, np.float32).reshape(len(bins), -1, BIN_COUNT)


def _compute_likelihoods(
    bins: list[NDArray[np.uint8]], histograms: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Return the (K, h, w) relative likelihood of each point's color `bins`, at most 1."""
    likelihoods = histograms[0].take(bins[0], axis=1)
    for channel, table in zip(bins[1:], histograms[1:], strict=True):
        likelihoods *= table.take(channel, axis=1)
    likelihoods *= np.float32(MAX_IGNORED_RATIO) / likelihoods.max(0)
    return np.minimum(likelihoods, 1, out=likelihoods)


def _update_mean_field(
    probabilities: NDArray[np.float32], likelihoods: NDArray[np.float32], sigma: float
) -> NDArray[np.float32]:
    updated = _blur_planes(probabilities, sigma)
    updated *= likelihoods
    updated /= updated.sum(0)
    return np.maximum(updated, 1e-9, out=updated)  # avoids denormals


class BoundaryRefiner:
    """Refines class probabilities with the (3, h, w) CIELAB colors `lab` of a level's cells."""

    def __init__(self, lab: NDArray[np.float32], valid_cells: NDArray[np.float32] | None) -> None:
        grid = np.s_[::COARSE_STRIDE, ::COARSE_STRIDE]
        self.bins = _bin_colors(lab)
        self.coarse_bins = [channel[grid] for channel in self.bins]
        self.valid = np.ones((1, 1), np.float32) if valid_cells is None else valid_cells[grid]

    def refine_coarsely(
        self, probabilities: NDArray[np.float32]
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Refine (K, rows, columns) `probabilities` on the coarse grid.

        Returns:
            The refined probabilities; and the mixing of each neighborhood, from 0 to about 1/2:
            the fraction of its cells whose color excludes the classes around them.
        """
        histograms = _estimate_histograms(self.coarse_bins, probabilities, self.valid)
        likelihoods = _compute_likelihoods(self.coarse_bins, histograms)
        for _ in range(COARSE_ITERATIONS):
            probabilities = _update_mean_field(
                probabilities, likelihoods, SMOOTHING_SIGMA / COARSE_STRIDE
            )
        neighborhoods = _blur_planes(probabilities, NEIGHBORHOOD_SIGMA / COARSE_STRIDE)
        excluded = 1 - (neighborhoods * likelihoods).sum(0)
        return probabilities, blur_map(excluded, SPILL_SIGMA / COARSE_STRIDE)

    def refine_finely(self, probabilities: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return (K, h, w) probabilities on cells, from those of `refine_coarsely`."""
        histograms = _estimate_histograms(self.coarse_bins, probabilities, self.valid)
        likelihoods, shape = _compute_likelihoods(self.bins, histograms), self.bins[0].shape
        probabilities = np.array([upsample_map(p, COARSE_STRIDE, shape) for p in probabilities])
        for _ in range(FINE_ITERATIONS):
            probabilities = _update_mean_field(probabilities, likelihoods, SMOOTHING_SIGMA)
        return probabilities
