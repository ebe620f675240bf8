"""Generated materials and particle images, for the tests of `find` and `segment`."""

import cv2
import numpy as np
from PIL import Image

from samples import make_texture

STYLES = {"bark": 0, "ribs": 33, "maze": 72, "bricks": 94, "pebbles": 67}
BOUNDARY_X, WIDTH, HEIGHT = 160, 256, 192


def make_material(name, sample=0):
    return make_texture(STYLES[name], sample)


def make_two_material_image(left, right):
    """Return an image in which the material `left` ends at `BOUNDARY_X`."""
    is_left = np.arange(WIDTH) < BOUNDARY_X
    return np.where(is_left, make_material(left), make_material(right))[:HEIGHT]


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def add_data_bar(pixels):
    bar = np.zeros((40, pixels.shape[1]), np.uint8)
    cv2.putText(bar, "10 um  5.0 kV", (20, 28), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 255)
    return np.vstack([pixels, bar])


def draw_ellipses(ellipses, shape=(192, 256)):
    """Return each pixel's coverage by ellipses of (x, y, semi-major, semi-minor, radians)."""
    y, x = (np.indices(np.multiply(shape, 4)) + 0.5) / 4
    is_inside = np.zeros(x.shape, bool)
    for center_x, center_y, major, minor, angle in ellipses:
        offsets = (x - center_x + 1j * (y - center_y)) * np.exp(-1j * angle)
        is_inside |= np.hypot(offsets.real / major, offsets.imag / minor) <= 1
    return is_inside.reshape(shape[0], 4, shape[1], 4).mean((1, 3))


def draw_disks(disks, shape=(192, 256)):
    return draw_ellipses([(x, y, radius, radius, 0) for x, y, radius in disks], shape)


def render_particles(coverage, background=180, foreground=60, noise=5, seed=0):
    pixels = background + float(foreground - background) * coverage
    return np.random.default_rng(seed).normal(pixels, noise).round().clip(0, 255).astype(np.uint8)


def make_scribbles(x, y, shape=(192, 256)):
    """Return a stroke of value 1 along the top, and a dot of value 2 at (`x`, `y`)."""
    scribbles = np.zeros(shape, np.uint8)
    scribbles[5:8, 10:120] = 1
    scribbles[y - 2 : y + 3, x - 2 : x + 3] = 2
    return scribbles
