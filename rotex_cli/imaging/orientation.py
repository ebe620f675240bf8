"""EXIF orientation: between stored pixels and the upright image that a viewer displays."""

from typing import Any

from numpy.typing import NDArray
from PIL import Image

from rotex_cli.imaging.region import Box, Region, resolve_region

# Each code flips the stored x axis, flips the stored y axis, and then transposes.
FLIPS_X, FLIPS_Y, TRANSPOSES = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)
PILLOW_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def orient_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in TRANSPOSES else size


def orient_image(image: Image.Image, orientation: int) -> Image.Image:
    transposition = PILLOW_TRANSPOSITIONS.get(orientation)
    return image if transposition is None else image.transpose(transposition)


def orient_array(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return an upright view of (H, W, ...) `samples`."""
    y_step, x_step = (-1 if orientation in flips else 1 for flips in (FLIPS_Y, FLIPS_X))
    flipped = samples[::y_step, ::x_step]
    return flipped.swapaxes(0, 1) if orientation in TRANSPOSES else flipped


def resolve_stored_region(region: Region, stored_size: tuple[int, int], orientation: int) -> Box:
    """Return the box of stored pixels that `region` covers in the upright image."""
    left, top, right, bottom = resolve_region(region, orient_size(stored_size, orientation))
    if orientation in TRANSPOSES:
        left, top, right, bottom = top, left, bottom, right
    if orientation in FLIPS_X:
        left, right = stored_size[0] - right, stored_size[0] - left
    if orientation in FLIPS_Y:
        top, bottom = stored_size[1] - bottom, stored_size[1] - top
    return left, top, right, bottom
