"""Thumbnails for reports, as data URLs."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.image import Region
from rotex_cli.imaging.loader import ImageLoader, ImageSource
from rotex_cli.pipelines.results import Point

THUMBNAIL_SIDE_PIXELS, OVERVIEW_SIDE_PIXELS = 200, 420
OUTLINE_COLOR = "#ff2d55"
HATCH_COLOR, HATCH_OPACITIES, HATCH_PERIOD_PIXELS = "#6f86b3", (200, 110), 8


def encode_data_url(data: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def resize_to_fit(image: Image.Image, side: int) -> Image.Image:
    """Downscale to fit `side` x `side`. Pillow's `thumbnail` can give a strip a size of zero."""
    scale = min(1, side / max(image.size))
    width, height = (max(1, round(length * scale)) for length in image.size)
    return image.resize((width, height), reducing_gap=2)


def encode_thumbnail(image: Image.Image, side: int) -> str:
    data = io.BytesIO()
    resize_to_fit(image, side).save(data, "JPEG", quality=85)
    return encode_data_url(data.getvalue(), "jpeg")


def make_thumbnail(
    source: ImageSource, page: int | None = None, region: Region | None = None
) -> str | None:
    """Return a thumbnail with the masked area hatched, or None if `source` is unreadable."""
    try:
        masked_image = ImageLoader(region=region, full_color=True).load_image(source, page)
    except UnreadableImageError:
        return None
    assert masked_image.rgb is not None
    image = resize_to_fit(Image.fromarray(masked_image.rgb), THUMBNAIL_SIDE_PIXELS)
    return encode_thumbnail(hatch_masked_area(image, masked_image.mask), THUMBNAIL_SIDE_PIXELS)


def hatch_masked_area(image: Image.Image, mask: np.ndarray | None) -> Image.Image:
    """Hatch the RGB `image` where `mask`, which may have another size, is false."""
    if mask is None:
        return image
    outside = np.asarray(Image.fromarray(~mask).resize(image.size, Image.Resampling.NEAREST))
    is_stripe = (
        np.add.outer(range(image.height), range(image.width)) % HATCH_PERIOD_PIXELS
        < HATCH_PERIOD_PIXELS // 2
    )
    opacity = (outside * np.where(is_stripe, *HATCH_OPACITIES)).astype(np.uint8)
    return Image.composite(
        Image.new("RGB", image.size, HATCH_COLOR), image, Image.fromarray(opacity)
    )


def make_outlined_thumbnail(
    source: ImageSource, page: int | None, corners: Sequence[Point]
) -> str | None:
    """Return an overview with the polygon `corners` drawn, and a dot at the first corner."""
    try:
        image, size = ImageLoader(OVERVIEW_SIDE_PIXELS).load_rgb(source, page)
    except UnreadableImageError:
        return None
    scale = OVERVIEW_SIDE_PIXELS / max(size)
    image = image.resize((max(1, round(size[0] * scale)), max(1, round(size[1] * scale))))
    points = [(x * scale, y * scale) for x, y in corners]
    draw = ImageDraw.Draw(image)
    draw.line([*points, *points[:2]], OUTLINE_COLOR, 3, joint="curve")
    draw.circle(points[0], 6, OUTLINE_COLOR)
    return encode_thumbnail(image, OVERVIEW_SIDE_PIXELS)


def make_array_thumbnail(pixels: np.ndarray) -> str:
    return encode_thumbnail(Image.fromarray(pixels), THUMBNAIL_SIDE_PIXELS)
