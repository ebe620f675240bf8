"""Training examples for `tiles`: several views of one location in a generated scene."""

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from rotex_cli.features.backbone.filter_bank import CELL_SIZE
from rotex_cli.features.tiles import embedding
from rotex_cli.features.tiles.embedding import CELLS_PER_TILE, TILE_DIAMETER
from rotex_cli.imaging.resampling import compute_crop_corners
from rotex_cli.synthetic import generate_texture
from rotex_cli.synthetic.patterns import generate_value_noise
from rotex_cli.synthetic.sampler import ParameterSampler

SCENE_SIDE = 256  # pixels
LOCATIONS_PER_SCENE = 4  # so that the network must distinguish locations within one texture
VIEW_COUNT = 3


def generate_scene(scene_index: int, rng: Generator) -> NDArray[np.uint8]:
    """Composite textures of varied scale and contrast, some nearly blank, as in a photograph."""
    sampler = ParameterSampler(scene_index, 0)
    scene = np.zeros((SCENE_SIDE, SCENE_SIDE), np.float32)
    for layer in range(rng.choice([1, 2, 3, 3])):
        side = int(rng.choice([64, 96, 128, 256]))
        texture = generate_texture(int(rng.integers(2**40)), 0, side)
        texture = cv2.resize(texture, scene.shape, interpolation=cv2.INTER_CUBIC)
        contrast, brightness = rng.choice([0.1, 0.5, 1, 1]), rng.uniform(30, 225)
        texture = (texture - np.float32(texture.mean())) * contrast + brightness
        field = generate_value_noise(sampler, SCENE_SIDE, rng.uniform(25, 90))
        field = field + rng.uniform(0, 0.2) * generate_value_noise(sampler, SCENE_SIDE, 8)
        alpha = np.clip(field * rng.uniform(5, 40), 0, 1) if layer else 1
        scene += (texture - scene) * alpha
    if rng.random() < 0.15:  # a two-tone graphic
        blurred = cv2.GaussianBlur(scene, (0, 0), 1.5)
        binary = np.float32(255) * (blurred > np.quantile(blurred, 0.35))
        scene = cv2.GaussianBlur(binary, (0, 0), 0.5)
    return scene.clip(0, 255).astype(np.uint8)


def _sample_view(scene: NDArray[np.uint8], center: NDArray, rng: Generator) -> NDArray[np.float32]:
    """Return the coefficients of a tile near `center`, with a random margin of its surroundings."""
    margins_before, margins_after = rng.choice([-2, -1, 0, 1, 2, 4, 4, 4], (2, 2))  # cells, (y, x)
    margins_after = np.maximum(margins_after, -margins_before)
    height, width = (CELLS_PER_TILE + margins_before + margins_after) * CELL_SIZE
    angle, scale = rng.uniform(0, 360), 2 ** rng.uniform(-0.1, 0.1)
    matrix = cv2.getRotationMatrix2D(center.tolist(), angle, scale)
    target = (margins_before[::-1] + CELLS_PER_TILE / 2) * CELL_SIZE + rng.uniform(-3.2, 3.2, 2)
    matrix[:, 2] += target - center
    view = cv2.warpAffine(scene, matrix, (width, height), None, cv2.INTER_CUBIC, cv2.BORDER_REFLECT)
    view = 255 * (view / np.float32(255)) ** rng.lognormal(0, 0.1)
    if rng.random() < 0.4:
        view = cv2.GaussianBlur(view, (0, 0), rng.uniform(0.3, 1))
    noise_sigma = rng.uniform(0, 36) if rng.random() < 0.3 else rng.uniform(0, 3)
    view += noise_sigma * rng.standard_normal(view.shape, np.float32)
    level = embedding.center_and_taper(view.clip(0, 255).astype(np.uint8))
    sums = embedding.pool_harmonics(embedding.compute_level_maps(level), margins_before[None])
    (coefficients,), _ = embedding.normalize_contrast(sums)
    return coefficients


def generate_examples(scene_index: int, seed: int) -> tuple[NDArray[np.float32], ...]:
    """Return (locations, views, harmonics, 2, channels * rings) coefficients."""
    rng = np.random.default_rng([seed, scene_index, 2])
    scene, inner_side = generate_scene(scene_index, rng), SCENE_SIDE - TILE_DIAMETER
    corners = compute_crop_corners(inner_side, inner_side, TILE_DIAMETER, LOCATIONS_PER_SCENE)
    centers = np.array(corners) + TILE_DIAMETER + rng.uniform(-16, 16, (LOCATIONS_PER_SCENE, 2))
    views = [[_sample_view(scene, center, rng) for _ in range(VIEW_COUNT)] for center in centers]
    return (np.array(views),)
