"""Cutting an image of any size into overlapping blocks, at the scale of the classifier."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.features.regions.feature_maps import FeatureLevel
from rotex_cli.imaging.formats.pillow import override_pillow_limits
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import ImageLoader, ImageSource
from rotex_cli.imaging.rendering import convert_to_rgb

MAX_UNSPLIT_PIXELS = 1120  # side of an image
MAX_CORE_PIXELS = 928  # side of a block without its margins
MARGIN_PIXELS = 32
# The filters pad a block by this much, and transform a multiple of it.
FRAME_STEP_PIXELS = 32

type Box = tuple[slice, slice]


def _split_axis(length: int) -> Iterator[tuple[slice, slice, slice]]:
    count = 1 if length <= MAX_UNSPLIT_PIXELS else math.ceil(length / MAX_CORE_PIXELS)
    core = math.ceil(length / count)
    step_count = math.ceil((core + 2 * MARGIN_PIXELS) / FRAME_STEP_PIXELS) + 1
    side = min(length, (cv2.getOptimalDFTSize(step_count) - 1) * FRAME_STEP_PIXELS)
    for start in range(0, length, core):
        stop, first = min(length, start + core), max(0, start - (side - core) // 2)
        first = min(first, length - side)
        yield slice(start, stop), slice(first, first + side), slice(start - first, stop - first)


def split_into_blocks(height: int, width: int) -> Iterator[tuple[Box, Box, Box]]:
    """Yield each block's core, the block with its margins, and the core relative to that.

    All blocks have one size, which suits the Fourier transform, so they share their filters.
    """
    for rows, columns in itertools.product(_split_axis(height), _split_axis(width)):
        yield (rows[0], columns[0]), (rows[1], columns[1]), (rows[2], columns[2])


def load_at_scale(
    loader: ImageLoader, source: ImageSource, image: MaskedImage, downscale_factor: float
) -> Image.Image:
    """Return `source` reduced by `downscale_factor`. `image` is what `loader` made of it, and is
    reused if it has that size."""
    side = max(1, round(min(image.size) / max(1, downscale_factor)))
    if side == min(image.gray.shape):
        return Image.fromarray(np.asarray(image.rgb))
    return replace(loader, resolution=side).load_pillow_image(source, image.page)


def crop_level(image: Image.Image, box: Box, mask: NDArray[np.bool] | None = None) -> FeatureLevel:
    """Return the rows and columns `box` of `image`. `mask` has the shape of the box."""
    rows, columns = box
    with override_pillow_limits():
        block = image.crop((columns.start, rows.start, columns.stop, rows.stop))
    if block.mode == "L":
        return FeatureLevel(np.asarray(block), None, mask, is_sparse=True)
    rgb = np.asarray(convert_to_rgb(block))
    return FeatureLevel(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), rgb, mask, is_sparse=True)


def crop_scaled_mask(mask: NDArray[np.bool], shape: tuple[int, ...], box: Box) -> NDArray[np.bool]:
    """Return `box` of `mask` as if it had been resized to `shape` by nearest neighbors."""
    rows, columns = (
        ((np.arange(span.start, span.stop) + 0.5) * (mask_side / side)).astype(int)
        for span, mask_side, side in zip(box, mask.shape, shape, strict=True)
    )
    return mask.take(rows, 0).take(columns, 1)
