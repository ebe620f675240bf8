"""Rendering a frame as a viewer displays it: downscaled and upright."""

import functools

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.imaging.frame import Frame
from rotex_cli.imaging.orientation import orient_image

BLUR_VARIANCE = 0.13  # of the anti-aliasing kernel, per unit of (downscale factor ** 2 - 1)
MAX_THUMBNAIL_SAMPLES = 8  # per side of each thumbnail pixel
# JFIF's matrix, with offsets. Pillow's own conversion truncates, unlike any JPEG decoder's.
YCBCR_TO_RGB = (1, 0, 1.402, -179.456, 1, -0.344136, -0.714136, 135.458816, 1, 1.772, 0, -226.816)


def _make_blur_kernel(variance: float) -> NDArray[np.float64]:
    """Return a short kernel with exactly this variance, which a narrow sampled Gaussian lacks."""
    pass_count = int(variance / 0.4) + 1
    side_weight = variance / pass_count / 2
    kernel = np.array([side_weight, 1 - 2 * side_weight, side_weight])
    return functools.reduce(np.convolve, [kernel] * pass_count)


def _limit_short_side(size: tuple[int, int], max_short_side: int) -> tuple[int, int]:
    short_side = min(max_short_side, *size)
    return round(size[0] * short_side / min(size)), round(size[1] * short_side / min(size))


def downscale_image(
    image: Image.Image, full_size: tuple[int, int], max_short_side: int
) -> Image.Image:
    """Resize `image`, a possibly downscaled copy of a `full_size` original, to the working size.

    Box averaging, a slight blur and cubic interpolation approximate Lanczos resampling in a
    fraction of its time.
    """
    if min(full_size) <= max_short_side:
        return image
    import cv2

    width, height = _limit_short_side(full_size, max_short_side)
    decoder_factor = round(full_size[0] / image.width)
    if image.size != tuple(-(-side // decoder_factor) for side in full_size):
        # A pyramid level that is not a grid of whole blocks spans the full image exactly.
        return image.resize((width, height), Image.Resampling.LANCZOS, reducing_gap=2)
    box_factor = max(1, image.width // (2 * width))
    pixels = np.asarray(image.reduce(box_factor) if box_factor > 1 else image)
    step = box_factor * decoder_factor  # the last row and column may cover fewer original pixels
    x_scale, y_scale = width * step / full_size[0], height * step / full_size[1]
    kernel = _make_blur_kernel(BLUR_VARIANCE * max(0, x_scale**-2 - 1))
    blurred = cv2.sepFilter2D(pixels, -1, kernel, kernel)
    resized = cv2.resize(blurred, None, fx=x_scale, fy=y_scale, interpolation=cv2.INTER_CUBIC)
    resized = np.ascontiguousarray(resized[:height, :width])
    size = resized.shape[1], len(resized)
    return Image.frombuffer(image.mode, size, resized, "raw", image.mode, 0, 1)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "YCbCr":
        return Image.merge("RGB", image.split()).convert("RGB", YCBCR_TO_RGB)
    return image if image.mode == "RGB" else image.convert("RGB")


def render_image(frame: Frame, max_short_side: int) -> Image.Image:
    """Return the upright, downscaled image in the frame's own mode."""
    return orient_image(downscale_image(frame.image, frame.size, max_short_side), frame.orientation)


def render_gray(frame: Frame, max_short_side: int) -> NDArray[np.uint8]:
    gray = frame.image if frame.image.mode == "L" else frame.image.convert("L")
    return np.asarray(render_image(frame._replace(image=gray), max_short_side))


def render_rgb(frame: Frame, max_short_side: int) -> Image.Image:
    return convert_to_rgb(render_image(frame, max_short_side))


def render_rgb_thumbnail(frame: Frame, max_short_side: int) -> NDArray[np.uint8]:
    """Downscale by area averaging, which is fast and preserves color, though not detail."""
    image = frame.image
    width, height = _limit_short_side(frame.size, max_short_side)
    width, height = min(width, image.width), min(height, image.height)
    if image.width > 2 * MAX_THUMBNAIL_SAMPLES * width:
        sampled_size = MAX_THUMBNAIL_SAMPLES * width, MAX_THUMBNAIL_SAMPLES * height
        image = image.resize(sampled_size, Image.Resampling.NEAREST)
    image = image.resize((width, height), Image.Resampling.BOX, reducing_gap=1)
    return np.asarray(orient_image(image, frame.orientation).convert("RGB"))
