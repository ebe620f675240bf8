"""Resizing, cropping and rotating 8-bit arrays."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MAX_WARP_SIDE = 16_384  # pixels per side in one `warpAffine` call; OpenCV's limit is 32,766
LANCZOS_KERNEL_SIDE = 8


def resize_image(image: NDArray[Any], factor: float) -> NDArray[Any]:
    """Scale an (H, W) or (H, W, 3) image by `factor`, with a Lanczos filter."""
    height, width = (max(1, round(side * factor)) for side in image.shape[:2])
    if (height, width) == image.shape[:2]:
        return image
    return np.asarray(
        Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS, reducing_gap=2)
    )


def limit_image_size(
    gray: NDArray[Any], max_short_side: int, max_long_side: int | None = None
) -> NDArray[Any]:
    """Downscale an (H, W) image as far as the two bounds require."""
    long_side_factor = max_long_side / max(gray.shape) if max_long_side else 1
    return resize_image(gray, min(1, max_short_side / min(gray.shape), long_side_factor))


def subsample_long_axis(gray: NDArray[Any], max_length: int, piece_count: int = 4) -> NDArray[Any]:
    """Shorten a strip to `max_length` by concatenating evenly spaced pieces of it."""
    axis = int(np.argmax(gray.shape))
    if gray.shape[axis] <= max_length:
        return gray
    piece_length = max_length // piece_count
    starts = np.linspace(0, gray.shape[axis] - piece_length, piece_count).astype(int)
    return gray.take(np.add.outer(starts, range(piece_length)).ravel(), axis)


def compute_crop_corners(
    height: int, width: int, side: int, max_count: int
) -> list[tuple[int, int]]:
    """Return the (top, left) of up to `max_count` squares that sample an image evenly."""
    row_count, column_count = (max(1, int(length / side + 0.75)) for length in (height, width))
    while row_count * column_count > max_count:
        if column_count == 1 or (row_count > 1 and height / row_count < width / column_count):
            row_count = min(row_count - 1, max_count)
        else:
            column_count = min(column_count - 1, max_count)

    def compute_starts(length: int, count: int) -> list[int]:
        centers = [(index + 0.5) * length / count for index in range(count)]
        return [max(0, min(length - side, round(center - side / 2))) for center in centers]

    tops, lefts = compute_starts(height, row_count), compute_starts(width, column_count)
    return list(itertools.product(tops, lefts))


def sample_crops(gray: NDArray[Any], side: int, max_count: int) -> NDArray[Any]:
    """Return (N, h, w) evenly spaced squares, smaller than `side` only if the image is."""
    corners = compute_crop_corners(gray.shape[0], gray.shape[1], side, max_count)
    return np.stack([gray[top : top + side, left : left + side] for top, left in corners])


def equalize_histogram(gray: NDArray[Any]) -> NDArray[Any]:
    """Equalize a uint8 array of any shape with one histogram."""
    import cv2

    return cv2.equalizeHist(gray.reshape(-1, gray.shape[-1])).reshape(gray.shape)


def rotate_image(
    image: NDArray[Any],
    angle: float,
    size: tuple[int, int],
    center: tuple[float, float] | None = None,
    background: int | tuple[int, ...] | None = None,
) -> NDArray[Any]:
    """Rotate an image about a point, and return the window centered on that point.

    Args:
        image: (H, W) or (H, W, bands).
        angle: Counterclockwise, in degrees.
        size: The window's (width, height).
        center: (x, y); by default the image's center.
        background: The value outside the image; by default the image is reflected.
    """
    import cv2

    x, y = center or (image.shape[1] / 2, image.shape[0] / 2)
    matrix = cv2.getRotationMatrix2D((x - 0.5, y - 0.5), angle, 1)
    matrix[:, 2] += size[0] / 2 - x, size[1] / 2 - y
    options: dict[str, Any] = {"flags": cv2.INTER_LANCZOS4, "borderMode": cv2.BORDER_REFLECT}
    if background is not None:
        options |= {"borderMode": cv2.BORDER_CONSTANT, "borderValue": background}
    if max(*size, *image.shape) <= MAX_WARP_SIDE:
        return cv2.warpAffine(image, matrix, size, **options)
    # Warp each output block from only the part of the input that it shows.
    result = np.empty((size[1], size[0], *image.shape[2:]), image.dtype)
    inverse, image_size = cv2.invertAffineTransform(matrix), np.array(image.shape[1::-1])
    for left, top in itertools.product(*(range(0, side, MAX_WARP_SIDE) for side in size)):
        block = result[top : top + MAX_WARP_SIDE, left : left + MAX_WARP_SIDE]
        xs, ys = (left, left + block.shape[1]), (top, top + len(block))
        corners = np.array([inverse @ (*corner, 1) for corner in itertools.product(xs, ys)])
        start = (corners.min(0) - LANCZOS_KERNEL_SIDE).astype(int).clip(0, image_size - 1)
        stop = (corners.max(0) + LANCZOS_KERNEL_SIDE).astype(int).clip(start + 1, image_size)
        block_matrix = np.column_stack([matrix[:, :2], matrix @ (*start, 1) - (left, top)])
        source = image[start[1] : stop[1], start[0] : stop[0]]
        block[:] = cv2.warpAffine(source, block_matrix, block.shape[1::-1], **options)
    return result


def compute_rotated_bounds(angle: float, width: float, height: float) -> tuple[float, float]:
    """Return the (width, height) of the bounding box of a rectangle rotated by `angle` degrees."""
    cos, sin = abs(math.cos(math.radians(angle))), abs(math.sin(math.radians(angle)))
    return width * cos + height * sin, width * sin + height * cos


def sample_rotated_crop(image: NDArray[Any], side: int, rng: np.random.Generator) -> NDArray[Any]:
    """Return a square at a random angle and position in an image of at least 1.42 * `side`."""
    angle = rng.uniform(0, 360)
    margin = compute_rotated_bounds(angle, side, side)[0] / 2
    x, y = (rng.uniform(margin, length - margin) for length in image.shape[1::-1])
    return rotate_image(image, angle, (side, side), (x, y))
