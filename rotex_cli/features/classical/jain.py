"""The edge direction histogram of Jain and Vailaya, a baseline of You et al."""

from dataclasses import dataclass

import cv2
import numpy as np

from rotex_cli.features.base import Descriptors
from rotex_cli.features.classical.edge import compute_direction_histogram, smooth_cyclic_histogram
from rotex_cli.features.classical.interest_points import DownscaledMethod, compute_gradients
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

GRADIENT_FULL_SCALE = 10_000  # cv2.Canny takes int16 gradients


@dataclass(frozen=True)
class Jain(DownscaledMethod):
    name = "jain"
    metrics = ("intersection", "euclidean", "cosine")
    metric_restriction = "its features are histograms"
    rotation_invariant = False

    sigma: float = declare_setting(1.0, 0, 8)
    low: float = declare_setting(0.25, 0, 1)  # Canny's thresholds, relative to the maximum gradient
    high: float = declare_setting(0.5, 0, 1)
    bins: int = declare_setting(72, 4, 720)
    smoothing: float = declare_setting(1.0, 0, 50)  # sigma, in bins

    def extract(self, image: MaskedImage) -> Descriptors:
        """Return the (1, bins) normalized histogram of the directions of Canny edges."""
        dx, dy = compute_gradients(self.load_downscaled_gray(image), self.sigma)
        gain = GRADIENT_FULL_SCALE / (np.sqrt((dx * dx + dy * dy).max()) + 1e-6)
        quantized = [(gain * gradient).astype(np.int16) for gradient in (dx, dy)]
        thresholds = self.low * GRADIENT_FULL_SCALE, self.high * GRADIENT_FULL_SCALE
        edges = cv2.Canny(*quantized, *thresholds, L2gradient=True) > 0
        counts = compute_direction_histogram(dx[edges], dy[edges], self.bins, weighted=False)
        histogram = smooth_cyclic_histogram(counts, self.smoothing) / max(1, edges.sum())
        return histogram[None].astype(np.float32)
