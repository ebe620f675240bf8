"""Decoding any image source: a path, bytes, an open file, an array or a Pillow image."""

import contextlib
import io
import os
import stat
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging import decode_errors, formats
from rotex_cli.imaging.formats import pillow
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.limits import check_image_size
from rotex_cli.imaging.orientation import resolve_stored_region
from rotex_cli.imaging.region import Region

DecodedImage = np.ndarray | Image.Image  # for `isinstance`
type ImageSource = str | os.PathLike[str] | bytes | NDArray[Any] | Image.Image


@contextlib.contextmanager
def open_binary(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a file as a seekable stream. A pipe, such as a shell's `<(command)`, is buffered."""
    if "\0" in os.fspath(path):
        raise UnreadableImageError("a path cannot hold a null character", transient=True)
    with decode_errors.translate_system_errors(), open(path, "rb") as file:
        yield file if stat.S_ISREG(os.fstat(file.fileno()).st_mode) else io.BytesIO(file.read())


def _check_array(pixels: NDArray[Any]) -> None:
    """Accept (H, W), and (H, W, bands) if the last axis is clearly not an image's width."""
    shape = pixels.shape
    description = f"an array of shape {shape} and type {pixels.dtype}"
    is_stack = (
        pixels.ndim == 3
        and shape[2] > 4
        and (shape[2] >= shape[0] or 2 * shape[2] >= shape[1])
        and not shape[0] == shape[1] != shape[2]  # a square spectral cube
    )
    if pixels.ndim == 4 or (is_stack and shape[0] > 4):
        raise UnreadableImageError(
            f"{description} looks like a batch of images; pass a list of them, as list(array), "
            "or one image as (height, width, bands)"
        )
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif" or is_stack or 0 in shape[2:]:
        raise UnreadableImageError(
            f"{description} is not an image; pass real numbers as (height, width) or "
            "(height, width, bands), or several images as a list"
        )
    check_image_size(shape[1], shape[0])


def _wrap_decoded_image(image: NDArray[Any] | Image.Image) -> DecodedPage:
    if isinstance(image, np.ndarray):
        _check_array(image)
        return DecodedPage(image, "array")
    check_image_size(*image.size)
    with pillow.override_pillow_limits():
        image.load()
        return DecodedPage(image, "Pillow", orientation=pillow.read_orientation(image))


def _crop_page(page: DecodedPage, region: Region) -> DecodedPage:
    box = left, top, right, bottom = resolve_stored_region(region, page.full_size, page.orientation)
    if isinstance(page.pixels, np.ndarray):
        return page._replace(pixels=page.pixels[top:bottom, left:right], size=None)
    with pillow.override_pillow_limits():
        return page._replace(pixels=page.pixels.crop(box), size=None)


def decode_source(source: ImageSource | BinaryIO, request: DecodeRequest) -> Generator[DecodedPage]:
    """Yield the requested pages, cropped to `request.region`, or raise `UnreadableImageError`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(decode_errors.translate_decoder_errors())
        if isinstance(source, np.ndarray | Image.Image):
            request.select_pages(1)
            pages: Iterator[DecodedPage] = iter([_wrap_decoded_image(source)])
        elif isinstance(source, str | os.PathLike):
            pages = formats.decode_pages(stack.enter_context(open_binary(source)), request)
        else:
            file = io.BytesIO(source) if isinstance(source, bytes) else source
            pages = formats.decode_pages(file, request)
        for page in pages:
            yield (
                page
                if request.region is None or page.is_cropped
                else _crop_page(page, request.region)
            )
