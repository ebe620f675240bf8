"""Generated images for the tests."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from rotex_cli.imaging.image import MaskedImage
from rotex_cli.synthetic import generate_texture

STYLES = {"bark": 0, "matting": 1, "ribs": 2, "maze": 72}


@functools.cache
def make_texture(style=0, sample=0, side=256):
    """A texture that uses the whole range of grey levels."""
    pixels = generate_texture(style, sample, side).astype(float)
    return np.rint((pixels - pixels.min()) * 255 / np.ptp(pixels)).astype(np.uint8)


def rotate_and_crop(pixels, angle, side=128):
    """Rotate counterclockwise with Pillow, and crop the central `side` x `side` pixels."""
    top, left = ((length - side) // 2 for length in pixels.shape[:2])
    rotated = np.asarray(Image.fromarray(pixels).rotate(angle, Image.Resampling.BICUBIC))
    return rotated[top : top + side, left : left + side]


def make_scene(seed, width=300, height=220):
    """Overlapping shapes over a faint texture: no two regions are alike."""
    rng = np.random.default_rng(seed)
    image = Image.fromarray(make_texture(1, seed, 400) // 3 + 80).resize((2 * width, 2 * height))
    draw = ImageDraw.Draw(image)
    for _ in range(150):
        corners = rng.random(2) * image.size + rng.normal(0, 26, (3, 2))
        draw.polygon(corners.ravel().tolist(), int(rng.integers(20, 235)))
    return np.asarray(image.reduce(2))


def make_logo(seed):
    """Opacity (128, 128): a few bars and discs in the middle of the frame."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", (512, 512))
    draw = ImageDraw.Draw(image)
    for _ in range(3):
        draw.line(rng.uniform(130, 382, 4).tolist(), 255, int(rng.integers(16, 44)))
        draw.circle(rng.uniform(160, 352, 2).tolist(), rng.uniform(16, 44), 255)
    return np.asarray(image.reduce(4))


def make_masked_image(pixels):
    return MaskedImage(
        np.ascontiguousarray(pixels), pixels.shape[::-1], color=np.dstack([pixels] * 3)
    )


def save_image(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return str(path)


def make_tile(index):
    """One of any number of different small textures."""
    return generate_texture(1000 + index, 0, 64)


def save_stack(path, pages):
    """A TIFF of these pages, each an array or the index of a tile."""
    first, *other_pages = (
        Image.fromarray(page if isinstance(page, np.ndarray) else make_tile(page)) for page in pages
    )
    return save_image(path, first, format="TIFF", save_all=True, append_images=other_pages)


def make_collection(directory, images_per_class=6):
    for name, style in STYLES.items():
        for index in range(images_per_class):
            save_image(
                Path(directory, name, f"{index}.png"),
                rotate_and_crop(make_texture(style, index), 37 * index),
            )


def make_tiles(directory, numbers):
    return [save_image(Path(directory, f"{index}.png"), make_tile(index)) for index in numbers]
