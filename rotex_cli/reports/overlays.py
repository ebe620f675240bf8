"""Report images with a box or another overlay drawn on them."""

import io
from collections.abc import Callable

from PIL import Image, ImageDraw

from rotex_cli.errors import RotexError
from rotex_cli.imaging.loader import ImageLoader, ImageSource
from rotex_cli.reports import thumbnails


def render_overlay(
    side: int,
    source: ImageSource,
    page: int | None,
    box: tuple[int, int, int, int] | None = None,
    draw: Callable[[Image.Image], Image.Image] | None = None,
) -> str | None:
    """Return an image as a JPEG data URL, or `None` if it is no longer readable.

    Args:
        side: The longer side of the result, in pixels.
        source: The image.
        page: Its page number, if it has several.
        box: The x, y, width and height to outline, in pixels of the original.
        draw: Returns the resized RGB image with an overlay.
    """
    try:
        image, (width, height) = ImageLoader(side).load_rgb(source, page)
        scale = side / max(width, height)
        image = image.resize((max(1, round(width * scale)), max(1, round(height * scale))))
        image = draw(image) if draw else image
    except RotexError, OSError:
        return None
    if box:
        x, y, box_width, box_height = (value * scale for value in box)
        corners = x, y, x + box_width, y + box_height
        ImageDraw.Draw(image).rectangle(corners, outline=thumbnails.OUTLINE_COLOR, width=3)
    encoded = io.BytesIO()
    image.save(encoded, "JPEG", quality=88, subsampling=0)  # chroma subsampling blurs outlines
    return thumbnails.encode_data_url(encoded.getvalue(), "jpeg")
