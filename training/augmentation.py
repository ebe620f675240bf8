"""The geometric and photometric changes to which the networks must be invariant."""

import math

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rotex_cli.features.texture.statistics import CROP_SIZE
from rotex_cli.synthetic.patterns import generate_value_noise
from rotex_cli.synthetic.sampler import ParameterSampler


def sample_crop(
    image: NDArray[np.uint8],
    rng: Generator,
    scale: float,
    log_aspect: float = 0,
    max_offset: float | None = None,
    side: int = CROP_SIZE,
) -> NDArray[np.uint8]:
    """Return a (side, side) crop of a square image, at a random angle and position.

    Args:
        image: The source.
        rng: The random generator.
        scale: The magnification.
        log_aspect: The logarithm of the foreshortening ratio, along a random axis.
        max_offset: Pixels from the image center, per axis. By default, as far as the crop fits.
        side: The size of the crop in pixels.
    """

    def sample_rotation() -> NDArray[np.float64]:
        return cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]

    foreshortening = np.diag([math.exp(log_aspect / 2), math.exp(-log_aspect / 2)])
    linear = sample_rotation() @ foreshortening @ sample_rotation() / scale
    margins = np.maximum(0, len(image) / 2 - np.abs(linear).sum(1) * side / 2)
    center = len(image) / 2 + rng.uniform(-1, 1, 2) * (
        margins if max_offset is None else max_offset
    )
    matrix = np.column_stack([linear, center - linear.sum(1) * side / 2])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (side, side), flags=flags, borderMode=cv2.BORDER_REFLECT)


def _round_to_uint8(values: NDArray) -> NDArray[np.uint8]:
    return np.clip(values + 0.5, 0, 255).astype(np.uint8)


def augment_photometric(
    crop: NDArray[np.uint8], rng: Generator, equalization_probability: float = 0.5
) -> NDArray[np.uint8]:
    """Randomly change a square crop's focus, illumination, gamma, compression and noise."""
    values = crop.astype(np.float32)
    if rng.random() < 0.25:
        blurred = cv2.GaussianBlur(values, (0, 0), rng.uniform(0.3, 1.2))
        values = blurred if rng.random() < 0.75 else 2 * values - blurred
    if rng.random() < 0.4:
        strength, sampler = 0.1 * rng.random(), ParameterSampler(0, rng.integers(2**31))
        values *= 1 + strength * generate_value_noise(sampler, len(crop), 150)
    values = 255 * (values.clip(0, None) * rng.lognormal(0, 0.15) / 255) ** rng.lognormal(0, 0.2)
    crop = _round_to_uint8(values + rng.standard_normal(crop.shape, np.float32) * rng.uniform(0, 2))
    if rng.random() < 0.12:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(45, 95))]
        crop = cv2.imdecode(cv2.imencode(".jpg", crop, quality)[1], cv2.IMREAD_GRAYSCALE)
    if rng.random() < equalization_probability:
        crop = cv2.equalizeHist(crop)
    if rng.random() < 0.3:
        noise = rng.standard_normal(crop.shape, np.float32)
        if rng.random() < 0.85:
            max_sigma = 1.45 * crop.std() if rng.random() < 0.7 else min(80, 3 * crop.std())
            noise *= rng.uniform(0, max_sigma)
        else:  # impulse noise
            noise *= 64 * (rng.random(crop.shape) < rng.uniform(0, 0.2))
        crop = _round_to_uint8(crop + noise)
    return crop
