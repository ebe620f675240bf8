"""Training examples for `texture`: several views of one generated material or logo."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rotex_cli.features.texture.embedding import compute_fixed_features
from rotex_cli.features.texture.pyramid import Crop
from rotex_cli.features.texture.statistics import CROP_SIZE
from rotex_cli.synthetic import generate_texture
from training.augmentation import augment_photometric, sample_crop

SOURCE_SIDE = 208  # pixels
VIEW_COUNT = 4
POINTS_PER_VIEW = 256  # at which textons are trained
LOGO_PROBABILITY = 0.08


def _generate_material_views(style: int, rng: Generator) -> list[NDArray[np.uint8]]:
    """Crop different samples of one style, so that the network cannot match their content."""
    parameter_jitter, illumination = rng.choice([0.01, 0.03, 0.06]), rng.choice([0.1, 0.5])
    # In a close-up, only the fine structure distinguishes materials.
    magnification = rng.uniform(1.5, 4) if rng.random() < 0.25 else 1
    sources = [
        generate_texture(style, sample, SOURCE_SIDE, parameter_jitter, illumination, magnification)
        for sample in range(VIEW_COUNT - 1)
    ]
    views = []
    for index in range(VIEW_COUNT):
        scale, log_aspect = rng.lognormal(0.05, 0.12), rng.normal(0, 0.1)
        crop = sample_crop(sources[index % len(sources)], rng, scale, log_aspect)
        crop = augment_photometric(crop, rng)
        side = rng.integers(72, CROP_SIZE) if rng.random() < 0.1 else CROP_SIZE  # a small image
        views.append(crop[:side, : rng.choice([side, CROP_SIZE])])
    return views


def _generate_logo_views(style: int, rng: Generator) -> list[NDArray[np.uint8]]:
    """Crop one black shape on white: a thresholded texture inside a superellipse."""
    pattern = cv2.GaussianBlur(generate_texture(style, 0, SOURCE_SIDE), (0, 0), rng.uniform(1, 4))
    y, x = (np.mgrid[:SOURCE_SIDE, :SOURCE_SIDE] - SOURCE_SIDE / 2) / rng.uniform(34, 50)
    exponent, height = rng.choice([1, 2, 2, 8]), rng.choice([1, 1, rng.uniform(0.2, 1)])
    is_foreground = pattern > np.quantile(pattern, rng.uniform(0.2, 0.7))
    is_foreground &= abs(x) ** exponent + abs(y / height) ** exponent < 1
    source = cv2.GaussianBlur(np.uint8(255) * ~is_foreground, (0, 0), 0.5)
    views = [
        sample_crop(source, rng, rng.lognormal(0, 0.08), max_offset=rng.choice([6, 6, 6, 45]))
        for _ in range(VIEW_COUNT)
    ]
    return [augment_photometric(view, rng, equalization_probability=0) for view in views]


def generate_examples(scene_index: int, seed: int) -> tuple[NDArray[np.float32], ...]:
    """Return (1, views, 330) statistics, and (1, views, points, channels) local invariants."""
    rng = np.random.default_rng([seed, scene_index, 3])
    is_logo = rng.random() < LOGO_PROBABILITY
    generate_views = _generate_logo_views if is_logo else _generate_material_views
    views = generate_views(int(rng.integers(2**40)), rng)
    statistics, invariants = compute_fixed_features([Crop(view) for view in views])
    points = rng.choice(invariants.shape[2], POINTS_PER_VIEW, replace=False)
    return statistics[None], invariants[..., points].mT[None]
