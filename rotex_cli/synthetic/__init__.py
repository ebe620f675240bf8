"""Procedural textures, for the demo, the tests and training."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.synthetic.patterns import (
    PATTERN_GENERATORS,
    apply_blur,
    generate_value_noise,
    standardize_image,
)
from rotex_cli.synthetic.sampler import ParameterSampler


def _generate_layer(sampler: ParameterSampler, size: int, scale: float = 1) -> NDArray[np.floating]:
    """Return one standardized pattern, optionally warped and passed through a tone curve."""
    layer = standardize_image(sampler.draw_choice(PATTERN_GENERATORS)(sampler, round(size / scale)))
    if scale != 1:
        layer = cv2.resize(layer, (size, size), interpolation=cv2.INTER_CUBIC)
    if sampler.draw_bernoulli(0.35):
        wavelength, grid = sampler.draw_log_uniform(4, 50), np.arange(size, dtype=np.float32)
        x, y = (
            sampler.draw_uniform(0.03, 0.2)
            * wavelength
            * generate_value_noise(sampler, size, wavelength)
            for _ in range(2)
        )
        layer = cv2.remap(
            layer, x + grid, y + grid[:, None], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT
        )
    match sampler.draw_choice(range(8)):
        case 0:
            layer = np.tanh(sampler.draw_uniform(1, 5) * (layer - sampler.draw_uniform(-1, 1)))
        case 1:
            layer = np.abs(layer) ** sampler.draw_uniform(0.4, 1.5)
        case 2:
            layer = np.exp(layer.clip(-3, 3) * sampler.draw_uniform(0.3, 1))
    return standardize_image(layer) * sampler.draw_choice([-1, 1])


def _shade_height_map(
    sampler: ParameterSampler, height: NDArray[np.floating], light_jitter: float
) -> NDArray[np.floating]:
    """Return Lambertian shading, with the light displaced by about `light_jitter` radians."""
    azimuth = sampler.draw_uniform(0, 2 * math.pi) + light_jitter * sampler.rng.standard_normal()
    slant = min(
        1.35,
        sampler.draw_uniform(0.2, 1.1)
        * math.exp(0.4 * light_jitter * sampler.rng.standard_normal()),
    )
    height = apply_blur(height, sampler.draw_uniform(0.5, 1.5))
    dx, dy = cv2.Sobel(height, -1, 1, 0), cv2.Sobel(height, -1, 0, 1)
    slope_gain = sampler.draw_log_uniform(0.15, 1.5) / (math.hypot(dx.std(), dy.std()) + 1e-6)
    shading = (dx * math.cos(azimuth) + dy * math.sin(azimuth)) * slope_gain * math.sin(slant)
    shading = (shading + math.cos(slant)) / np.sqrt(1 + (dx * dx + dy * dy) * slope_gain**2)
    shading = shading.clip(0.01, None)
    if sampler.draw_bernoulli(0.25):
        shading += sampler.draw_uniform(0.3, 2) * np.maximum(
            shading, 0.5
        ) ** sampler.draw_log_uniform(6, 60)
    return standardize_image(standardize_image(shading) + sampler.draw_uniform(0, 1.2) * height)


def generate_texture(
    style: int, sample: int, size: int, drift: float = 0, light_jitter: float = 0, scale: float = 1
) -> NDArray[np.uint8]:
    """Return a (size, size) grayscale texture.

    Args:
        style: Seed of the material.
        sample: Seed of this sample of the material.
        size: Side length in pixels.
        drift: Variation of the parameters between samples, as a fraction of each range.
        light_jitter: Variation of the light direction between samples, in radians.
        scale: Magnification of the main layer; the other layers keep their scale.
    """
    sampler = ParameterSampler(style, sample, drift)
    image = _generate_layer(sampler, size, scale)
    for probability in (0.65, 0.15):
        if sampler.draw_bernoulli(probability):
            extra_layer = _generate_layer(sampler, size) * sampler.draw_log_uniform(0.15, 1)
            if sampler.draw_bernoulli(0.35):
                extra_layer *= 1 + np.tanh(
                    2 * sampler.draw_choice([image, generate_value_noise(sampler, size, 50)])
                )
            image = standardize_image(image + extra_layer)
    if sampler.draw_bernoulli(0.4):
        image = _shade_height_map(sampler, image, light_jitter)
    if sampler.draw_bernoulli(0.3):
        image *= np.exp(
            sampler.draw_uniform(0, 0.5)
            * generate_value_noise(sampler, size, sampler.draw_log_uniform(20, 100))
        )
    noise = standardize_image(
        generate_value_noise(sampler, size, sampler.draw_uniform(1, 3))
    ) * sampler.draw_log_uniform(0.02, 0.45)
    image = standardize_image(
        apply_blur(standardize_image(image) + noise, sampler.draw_log_uniform(0.35, 1.3))
    )
    mean, contrast = sampler.draw_uniform(70, 185), sampler.draw_log_uniform(12, 80)
    return np.clip(mean + image * contrast, 0, 255).astype(np.uint8)
