"""Edge attribute processing (Fountain, Tan and Baker, section 2.1)."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.base import Descriptors
from rotex_cli.features.classical.paper_tiles import TiledMethod
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage


def compute_direction_histogram(
    dx: NDArray[np.float32], dy: NDArray[np.float32], bins: int, weighted: bool
) -> NDArray[np.number]:
    """Return the (bins,) histogram of gradient directions, `weighted` by magnitude or not."""
    if not dx.size:
        return np.zeros(bins)
    # OpenCV's angles are accurate to 0.01 degrees, and ten times faster than NumPy's.
    magnitudes, angles = cv2.cartToPolar(dx.reshape(1, -1), dy.reshape(1, -1))
    angles *= bins / math.tau
    angles += 0.5
    counts = np.bincount(angles[0].astype(np.intp), magnitudes[0] if weighted else None, bins + 1)
    counts[0] += counts[bins]
    return counts[:bins]


def smooth_cyclic_histogram(histogram: NDArray[np.number], sigma: float) -> NDArray[np.float64]:
    """Apply a circular Gaussian filter, with `sigma` in bins."""
    gain = np.exp(-2 * (math.pi * sigma * np.fft.rfftfreq(len(histogram))) ** 2)
    return np.fft.irfft(np.fft.rfft(histogram) * gain, len(histogram)).clip(0, None)


@dataclass(frozen=True)
class Edge(TiledMethod):
    name = "edge"
    classifier = "class mean"

    bins: int = declare_setting(360, 16, 3600)
    smoothing: float = declare_setting(3.0, 0, 100)  # sigma, in bins
    magnitudes: int = declare_setting(8, 1, 180)

    def extract(self, image: MaskedImage) -> Descriptors:
        """Return the (1, magnitudes) first Fourier magnitudes of the direction histogram."""
        histogram = np.zeros(self.bins)
        tiles, masks = self.extract_masked_tiles(image, min_side=3)
        for index, tile in enumerate(tiles):
            dx, dy = (axis[1:-1, 1:-1].astype(np.float32) for axis in cv2.spatialGradient(tile))
            if masks is not None:
                valid = cv2.erode(masks[index].view(np.uint8), np.ones((3, 3)))[1:-1, 1:-1] > 0
                dx, dy = dx[valid], dy[valid]
            histogram += compute_direction_histogram(dx, dy, self.bins, weighted=True)
        histogram = smooth_cyclic_histogram(histogram, self.smoothing)
        histogram /= histogram.max() or 1  # equation 1, with h = 1
        magnitudes = np.abs(np.fft.rfft(histogram, norm="forward"))
        return magnitudes[None, : self.magnitudes].astype(np.float32)
