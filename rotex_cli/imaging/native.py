"""Every page and frame of a file at full resolution and depth, for exact comparison."""

from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.imaging.decode_errors import translate_conversion_errors
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.frame import get_8_bit_mode, is_deep_mode
from rotex_cli.imaging.orientation import orient_array
from rotex_cli.imaging.sources import ImageSource, decode_source


class NativePage(NamedTuple):
    """An upright page or frame, neither tone-mapped nor composited onto a background."""

    # (H, W, bands) in the file's sample type; possibly a read-only, non-contiguous view. Palette,
    # YCbCr, CMYK and Lab become RGB, 1 to 7 bits become 8, and multispectral bands are all kept.
    samples: NDArray[Any]
    alpha: NDArray[Any] | None  # (H, W)
    page: int | None  # as in the index: 1-based, and None unless the file has several pages
    bit_depth: int
    format: str
    is_lossy: bool  # whether the codec is lossy
    is_exhaustive: bool  # False if the file may hold more than its pages show, as SVG and RAW do
    frame_index: int  # 0-based position among the file's pages or animation frames
    frame_count: int
    pixel_size: float | None  # meters


@translate_conversion_errors()
def _convert_page(page: DecodedPage) -> NativePage:
    if isinstance(image := page.pixels, Image.Image) and not is_deep_mode(image.mode):
        mode = get_8_bit_mode(image)
        page = page._replace(
            pixels=np.asarray(image if image.mode == mode else image.convert(mode))
        )
    samples, alpha = page.split_alpha()
    return NativePage(
        orient_array(samples, page.orientation),
        None if alpha is None else orient_array(alpha, page.orientation),
        page.number,
        page.bit_depth or 8 * samples.itemsize,
        page.format,
        page.is_lossy,
        page.is_exhaustive,
        page.frame_index,
        page.frame_count,
        page.pixel_size,
    )


def read_native_pages(
    source: ImageSource | BinaryIO, page: int | None = None
) -> Iterator[NativePage]:
    """Lazily decode a file's pages, or an animation's composited frames, the indexed one first.

    Args:
        source: A path, a file's bytes, an open binary file, an array or a Pillow image.
        page: The 1-based page to decode alone. Page 1 of an animation is its first frame.

    Raises:
        UnreadableImageError: A page is corrupt, unsupported, over a size limit or absent.
    """
    return map(_convert_page, decode_source(source, DecodeRequest(page=page, native=True)))
