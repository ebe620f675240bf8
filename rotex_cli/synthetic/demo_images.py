"""The demo's images: generated materials, and queries cropped from other samples of them."""

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.imaging import resampling
from rotex_cli.synthetic import generate_texture
from rotex_cli.synthetic.patterns import standardize_image

STYLES = {
    "bark": 0, "matting": 4, "needles": 14, "ribs": 33, "cells": 40, "pores": 43,
    "marble": 44, "lace": 61, "pebbles": 67, "maze": 72, "zigzag": 78, "bricks": 94,
}  # fmt: skip
SAMPLE_COUNT, REFERENCE_COUNT = 8, 20  # per material; for the inspected material
QUERY_SIZE, PAGE_SIZE = 128, 320
MOSAIC_MATERIALS = "pebbles", "matting", "maze", "cells"


def _generate_page(style: int, sample: int) -> NDArray[np.uint8]:
    page = standardize_image(
        generate_texture(style, sample, PAGE_SIZE, drift=0.01, light_jitter=0.2)
    )
    return np.clip(128 + 48 * page, 0, 255).astype(np.uint8)


def _generate_mosaic() -> NDArray[np.uint8]:
    """Return curved sectors of four materials around an off-center point."""
    y, x = np.mgrid[:PAGE_SIZE, :PAGE_SIZE] - np.array([0.45, 0.55])[:, None, None] * PAGE_SIZE
    revolutions = (np.arctan2(y, x) + np.hypot(y, x) / PAGE_SIZE) / (2 * np.pi) % 1
    pages = [_generate_page(STYLES[name], REFERENCE_COUNT) for name in MOSAIC_MATERIALS]
    return np.choose((revolutions * len(MOSAIC_MATERIALS)).astype(int), pages, mode="clip")


def generate_demo_images() -> dict[str, NDArray[np.uint8]]:
    """Return images by relative path: labelled samples, three noisy queries, a crop of one sample,
    a mosaic of four materials, and a good and a scratched part."""
    rng, images = np.random.default_rng(0), {}
    for name, style in STYLES.items():
        for number in range(REFERENCE_COUNT if name == "ribs" else SAMPLE_COUNT):
            page = _generate_page(style, number)
            images[f"images/{name}/{name}_{number}.png"] = resampling.sample_rotated_crop(
                page, 200, rng
            )
    for name, noise_std in ("bricks", 0), ("matting", 30), ("marble", 60):
        crop = resampling.sample_rotated_crop(
            _generate_page(STYLES[name], REFERENCE_COUNT), QUERY_SIZE, rng
        )
        images[f"queries/{name}.png"] = np.clip(crop + rng.normal(0, noise_std, crop.shape), 0, 255)
    images["piece.png"] = resampling.rotate_image(
        images["images/needles/needles_3.png"], 35, (112, 112), (108, 92)
    )
    images["mosaic.png"] = _generate_mosaic()
    for name, sample in ("sound", REFERENCE_COUNT + 1), ("scratched", REFERENCE_COUNT + 2):
        images[f"parts/{name}.png"] = resampling.sample_rotated_crop(
            _generate_page(STYLES["ribs"], sample), 200, rng
        )
    cv2.line(images["parts/scratched.png"], (110, 50), (160, 95), 250, 6, cv2.LINE_AA)
    return {path: pixels.astype(np.uint8) for path, pixels in images.items()}
