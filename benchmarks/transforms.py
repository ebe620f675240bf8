"""Crops and copies of images under known transforms. No rotex code is used."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

MIN_STANDARD_DEVIATION = 8  # intensity levels; a crop with less is discarded as blank
CAMERA_DISTANCE = 3  # in widths of the imaged object


class Crop(NamedTuple):
    pixels: np.ndarray
    angle: float  # degrees counterclockwise
    scale: float
    mirrored: bool
    center: tuple[float, float]  # in the source image


def compute_angle_error(first, second, period=360):
    return abs((first - second + period / 2) % period - period / 2)


def sample_log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _resize_image(image, scale):
    return image.resize([round(side * scale) for side in image.size], Image.Resampling.LANCZOS)


def _compute_cos_sin(degrees):
    return math.cos(math.radians(degrees)), math.sin(math.radians(degrees))


def make_rotated_crop(image, rng, side=128, scales=(1, 1), noise=0, mirrored=False):
    """Return a rotated square from inside `image`, or None if none fits or it is blank."""
    angle, scale = rng.uniform(0, 360), sample_log_uniform(rng, *scales)
    resized, (cos, sin) = _resize_image(image, scale), _compute_cos_sin(angle)
    margin = side / 2 * (abs(cos) + abs(sin)) + 1
    if 2 * margin >= min(resized.size):
        return None
    x, y = (rng.uniform(margin, length - margin) for length in resized.size)
    center = x * image.width / resized.width, y * image.height / resized.height
    if mirrored:
        resized, x = ImageOps.mirror(resized), resized.width - x
    matrix = cos, -sin, x - (cos - sin) * side / 2, sin, cos, y - (sin + cos) * side / 2
    pixels = np.asarray(
        resized.transform((side, side), Image.Transform.AFFINE, matrix, Image.Resampling.BICUBIC)
    )
    if pixels.std() < MIN_STANDARD_DEVIATION:
        return None
    pixels = np.clip(np.rint(pixels + rng.normal(0, noise, pixels.shape)), 0, 255).astype(np.uint8)
    return Crop(pixels, angle, scale, mirrored, center)


def _make_rotation(degrees):
    cos, sin = _compute_cos_sin(degrees)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])


def _make_translation(x, y):
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def _make_camera_homography(angle, tilt, azimuth, distance):
    """Return the pinhole projection of a plane rotated by `angle`, then tilted toward `azimuth`.

    Angles are in degrees, and `distance` in pixels.
    """
    cos, sin = _compute_cos_sin(tilt)
    projection = np.array([[cos, 0, 0], [0, 1, 0], [sin / distance, 0, 1]])
    return _make_rotation(-azimuth) @ projection @ _make_rotation(azimuth + angle)


def map_points(matrix, points):
    points = np.column_stack([points, np.ones(len(points))]) @ matrix.T
    return points[:, :2] / points[:, 2:]


def _make_corners(width, height):
    return [(0, 0), (width, 0), (width, height), (0, height)]


def _warp_perspective(image, size, to_source):
    values = (to_source / to_source[2, 2]).ravel()[:8].tolist()
    return image.transform(size, Image.Transform.PERSPECTIVE, values, Image.Resampling.BICUBIC)


def make_tilted_crop(image, rng, side=128, scales=(1, 1), tilts=(0, 40)):
    """Like `make_rotated_crop`, but in perspective, with a tilt in the range `tilts`."""
    angle, scale = rng.uniform(0, 360), sample_log_uniform(rng, *scales)
    resized, distance = _resize_image(image, scale), CAMERA_DISTANCE * side
    camera = _make_camera_homography(angle, rng.uniform(*tilts), rng.uniform(0, 360), distance)
    to_source = np.linalg.inv(camera) @ _make_translation(-side / 2, -side / 2)
    corners = map_points(to_source, _make_corners(side, side))
    low, high = 1 - corners.min(0), resized.size - corners.max(0) - 1
    if (low >= high).any():
        return None
    center = rng.uniform(low, high)
    pixels = np.asarray(
        _warp_perspective(resized, (side, side), _make_translation(*center) @ to_source)
    )
    if pixels.std() < MIN_STANDARD_DEVIATION:
        return None
    return Crop(pixels, angle, scale, False, tuple(center * image.size / resized.size))


def paste_in_perspective(scene, image, center, length, rng, tilts=(0, 30)):
    """Composite `image`, rotated and tilted, onto `scene`, and return its corners there.

    `length` is its longer side before the tilt, in pixels.
    """
    resized = _resize_image(image.convert("RGBA"), length / max(image.size))
    angles = rng.uniform(0, 360), rng.uniform(*tilts), rng.uniform(0, 360)
    camera = _make_camera_homography(*angles, CAMERA_DISTANCE * length)
    centering = _make_translation(-resized.width / 2, -resized.height / 2)
    to_scene = _make_translation(*center) @ camera @ centering
    warped = _warp_perspective(resized, scene.size, np.linalg.inv(to_scene))
    scene.paste(warped, mask=warped)
    return map_points(to_scene, _make_corners(*resized.size))


def sample_crops(paths, count, rng, make_crop=make_rotated_crop, **options):
    """Return `count` (path, `Crop`) pairs from randomly chosen `paths`."""
    crops = []
    while len(crops) < count:
        path = paths[rng.integers(len(paths))]
        if crop := make_crop(Image.open(path).convert("L"), rng, **options):
            crops.append((path, crop))
    return crops


def make_rotated_copy(image, rng):
    """Return `image` at any angle and a scale of 0.6 to 1.4, mirrored with probability 1/3.

    It has black or white corners, in the same frame or an expanded one, or is cropped to have none.
    """
    scale, angle = rng.uniform(0.6, 1.4), rng.uniform(0, 360)
    image = _resize_image(image.convert("RGB"), scale)
    if rng.random() < 1 / 3:
        image = ImageOps.mirror(image)
    framing = rng.choice(["expanded", "unchanged", "cropped"])
    fill = str(rng.choice(["black", "white"]))
    rotated = image.rotate(angle, Image.Resampling.BICUBIC, framing != "unchanged", fillcolor=fill)
    if framing != "cropped":
        return rotated
    radius = min(image.size) / 2 / sum(map(abs, _compute_cos_sin(angle))) - 1
    x, y = rotated.width / 2, rotated.height / 2
    return rotated.crop([round(edge) for edge in (x - radius, y - radius, x + radius, y + radius)])


def make_reshaped_copy(image, rng):
    """Return `image` resized to a square, stretched by up to 20%, or padded to a square."""
    image, kind = image.convert("RGB"), rng.integers(3)
    stretched_size = round(image.width * rng.uniform(1.02, 1.2)), image.height
    if kind == 2:
        return ImageOps.pad(image, (320, 320))
    return image.resize(stretched_size if kind else (224, 224))
