"""The preprocessing and the Harris detector that the methods of You et al. share."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.features.base import Method
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging import rendering, resampling
from rotex_cli.imaging.image import MaskedImage

type FloatImage = NDArray[np.float32]  # (H, W)

MAX_RELATIVE_AREA = 6  # a strip is subsampled to this multiple of `side` squared


@dataclass(frozen=True)
class DownscaledMethod(Method):
    version = 3

    side: int = declare_setting(256, 32, 1024)  # the maximum shorter side, in pixels

    def load_downscaled_gray(self, image: MaskedImage) -> FloatImage:
        """Return the valid crop, downscaled to `side`, with intensities in [0, 1]."""
        return image.compute_cached(_downscale_valid_crop, self.side)


def _downscale_valid_crop(image: MaskedImage, side: int) -> FloatImage:
    gray = image.valid_crop
    if min(gray.shape) > side:
        pillow_image = Image.fromarray(gray)
        gray = np.asarray(rendering.downscale_image(pillow_image, pillow_image.size, side))
    max_length = min(MAX_RELATIVE_AREA * side**2 // min(gray.shape), resampling.MAX_WARP_SIDE)
    return np.divide(resampling.subsample_long_axis(gray, max_length), 255, dtype=np.float32)


def apply_gaussian_blur(gray: FloatImage, sigma: float) -> FloatImage:
    return cv2.GaussianBlur(gray, (0, 0), sigma) if sigma else gray


def compute_gradients(gray: FloatImage, sigma: float) -> tuple[FloatImage, FloatImage]:
    """Return the Gaussian derivatives along x and y, in intensity per pixel."""
    blurred = apply_gaussian_blur(gray, sigma)
    return cv2.Scharr(blurred, -1, 1, 0, scale=1 / 32), cv2.Scharr(blurred, -1, 0, 1, scale=1 / 32)


def compute_corner_response(
    gray: FloatImage, sigma: float, window: float, stride: int = 1
) -> FloatImage:
    """Return the smaller eigenvalue of the structure tensor (equation 1).

    Args:
        gray: (H, W) intensities.
        sigma: Of the derivatives, in pixels.
        window: The integration sigma, in pixels.
        stride: 1, or 2 to evaluate every second row and column.
    """
    dx, dy = compute_gradients(gray, sigma)
    products = [dx * dx, dx * dy, dy * dy]
    if stride == 2:  # pyrDown already blurs with sigma 1
        products = [cv2.pyrDown(product) for product in products]
        window = math.sqrt(max(0, window**2 - 1)) / 2
    xx, xy, yy = (apply_gaussian_blur(product, window) for product in products)
    return (xx + yy) / 2 - np.sqrt(((xx - yy) / 2) ** 2 + xy * xy)
