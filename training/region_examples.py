"""Training examples for `regions`: small windows on different parts of one generated material."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rotex_cli.features.backbone.filter_bank import CELL_SIZE
from rotex_cli.features.regions.feature_maps import FeatureLevel
from rotex_cli.synthetic import generate_texture
from training.augmentation import augment_photometric, sample_crop

SOURCE_SIDE, VIEW_SIDE = 160, 64  # pixels
VIEW_COUNT = 4
WINDOW_SIDE_RANGE = 7, 13  # cells
POINTS_PER_VIEW = 48
OCCLUSION_PROBABILITY = 0.3  # that another surface borders on the window
AUGMENTATION_PROBABILITY = 0.4


def _sample_view(source: NDArray[np.uint8], rng: Generator) -> NDArray[np.uint8]:
    scale, log_aspect = rng.lognormal(0, 0.1), rng.normal(0, 0.1)
    view = sample_crop(source, rng, scale, log_aspect, (SOURCE_SIDE - VIEW_SIDE) / 2.5, VIEW_SIDE)
    if rng.random() < AUGMENTATION_PROBABILITY:
        view = augment_photometric(view, rng, equalization_probability=0.3)
    if rng.random() < OCCLUSION_PROBABILITY:
        angle = rng.uniform(0, 2 * np.pi)
        y, x = np.mgrid[:VIEW_SIDE, :VIEW_SIDE] - VIEW_SIDE / 2
        view[x * np.cos(angle) + y * np.sin(angle) > rng.uniform(16, 28)] = rng.integers(30, 225)
    return view


def generate_examples(scene_index: int, seed: int) -> tuple[NDArray[np.float32], ...]:
    """Return (1, views, points, channels) local invariants."""
    rng = np.random.default_rng([seed, scene_index, 5])
    source = generate_texture(int(rng.integers(2**40)), 0, SOURCE_SIDE)
    if rng.random() < 0.3:
        source = cv2.equalizeHist(source)
    views = []
    for _ in range(VIEW_COUNT):
        invariants, _ = FeatureLevel(_sample_view(source, rng)).compute_invariants()
        side = rng.integers(*WINDOW_SIDE_RANGE)
        start = (VIEW_SIDE // CELL_SIZE - side) // 2
        points = invariants[:, start : start + side, start : start + side].reshape(-1, side**2).T
        views.append(points[rng.choice(len(points), POINTS_PER_VIEW, replace=False)])
    return (np.stack(views)[None],)
