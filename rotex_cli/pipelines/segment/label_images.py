"""Reading label images, as napari, Fiji, ilastik and paint programs save them."""

import collections
import contextlib
import io
import os
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.errors import LabelError, RotexError, describe_error
from rotex_cli.imaging.formats.pillow import override_pillow_limits
from rotex_cli.imaging.limits import check_image_size
from rotex_cli.imaging.loader import ImageSource, open_binary

STRIP_PIXELS = 2**20
MAX_VALUE_COUNT = 254
MIN_ALPHA = 32  # of 255; a fainter pixel is transparent
TRANSPARENT = -1
UNLABELLED_CODE, ZERO_CODE, FIRST_VALUE_CODE = 0, 1, 2
GRAY_TO_COLOR = 0x010101
MIN_PHOTOGRAPH_GRAYS = 64  # distinct values
MIN_SOLID_PIXELS = 16  # of a class, in an image with anti-aliased edges

# Returns some rows as (rows, W) values, or as (rows, W, 4) RGBA.
type StripReader = Callable[[slice], NDArray[Any]]


@dataclass(frozen=True)
class LabelImage:
    shape: tuple[int, int]
    values: list[int]  # of the classes, ascending and without 0; 0xRRGGBB if `is_color`
    is_color: bool
    has_zero: bool  # some opaque pixel is 0 or black
    compressed_codes: bytes

    def decompress_codes(self) -> NDArray[np.uint8]:
        """Return (H, W) codes: `FIRST_VALUE_CODE` plus an index into `values`, or a lower code."""
        codes = zlib.decompress(self.compressed_codes, bufsize=self.shape[0] * self.shape[1])
        return np.frombuffer(codes, np.uint8).reshape(self.shape)


def _wrap_array(array: NDArray[Any]) -> tuple[tuple[int, int], StripReader]:
    array = array[..., 0] if array.shape[2:] == (1,) else array
    if array.ndim == 2 and array.size and array.dtype.kind in "buif":
        return array.shape, array.__getitem__
    if array.ndim == 3 and array.size and array.shape[2] <= 4 and array.dtype == np.uint8:
        return array.shape[:2], lambda rows: np.asarray(
            Image.fromarray(array[rows]).convert("RGBA")
        )
    raise ValueError(
        f"it has shape {array.shape} and type {array.dtype}, where (height, width) integers or "
        "(height, width, 3 or 4) uint8 colors are expected"
    )


def _holds_indices(image: Image.Image) -> bool:
    """Return whether a palette image's indices are its labels, with 0 as unlabelled. They are not
    if exactly one of the indices in use is black or transparent, and it is not 0."""
    palette = image.crop((0, 0, 256, 1))
    palette.putdata(range(256))
    colors = np.asarray(palette.convert("RGBA"))[0]
    is_blank = ~colors[:, :3].any(1) | (colors[:, 3] < MIN_ALPHA)
    blank_indices = np.flatnonzero(is_blank & (np.array(image.histogram()) > 0))
    return bool(len(blank_indices) != 1 or blank_indices[0] == 0)


def _wrap_pillow_image(image: Image.Image) -> tuple[tuple[int, int], StripReader]:
    if image.format in ("JPEG", "MPO"):
        raise ValueError("JPEG compression alters the label values")
    check_image_size(*image.size)
    if image.mode == "P":
        is_scalar = _holds_indices(image)
    else:
        is_scalar = len(image.getbands()) == 1 and not image.has_transparency_data

    def read_strip(rows: slice) -> NDArray[Any]:
        strip = image.crop((0, rows.start, image.width, min(rows.stop, image.height)))
        return np.asarray(strip if is_scalar else strip.convert("RGBA"))

    return image.size[::-1], read_strip


def _iter_file_pages(file: BinaryIO) -> Iterator[tuple[tuple[int, int], StripReader]]:
    signature = file.read(6)
    file.seek(0)
    if signature == b"\x93NUMPY":
        yield _wrap_array(np.load(file).squeeze())
    elif signature[:2] in (b"II", b"MM"):  # Pillow cannot read napari's 64-bit labels
        import tifffile

        with tifffile.TiffFile(file) as tiff:
            for page in tiff.pages:
                check_image_size(page.keyframe.imagewidth, page.keyframe.imagelength)
                array = page.asarray()
                yield _wrap_array(np.moveaxis(array, 0, -1) if page.axes == "SYX" else array)
    else:
        yield _wrap_pillow_image(Image.open(file))


def _iter_value_strips(shape: tuple[int, int], read_strip: StripReader) -> Iterator[NDArray[Any]]:
    """Yield (rows, W) integers: the values, or 0xRRGGBB colors and `TRANSPARENT`."""
    row_count = STRIP_PIXELS // shape[1] + 1
    for top in range(0, shape[0], row_count):
        strip = read_strip(slice(top, top + row_count))
        if strip.ndim == 3:
            colors = (np.ascontiguousarray(strip).view(">u4")[..., 0] >> 8).astype(np.int32)
            yield np.where(strip[..., 3] < MIN_ALPHA, TRANSPARENT, colors)
        elif strip.dtype.kind == "f" and (strip % 1).any():
            raise ValueError("it holds fractions, where labels are integers")
        else:
            yield strip.astype(np.int64 if strip.itemsize > 2 else np.int32)


def _count_values(values: NDArray[Any]) -> dict[int, int]:
    distinct, counts = np.unique(values, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def _find_transitions(strip: NDArray[Any]) -> NDArray[np.bool]:
    """Return the pixels that lie between two other, different values, as anti-aliased ones do."""
    is_transition = np.zeros(strip.shape, bool)
    for values, flags in (strip, is_transition), (strip.T, is_transition.T):
        steps = values[1:] != values[:-1]
        flags[1:-1] |= steps[1:] & steps[:-1] & (values[2:] != values[:-2])
    return is_transition


def _is_gray(color: int) -> bool:
    return color == color % 256 * GRAY_TO_COLOR


def _encode_page(shape: tuple[int, int], read_strip: StripReader) -> LabelImage:
    is_rgb, pixel_count = read_strip(slice(0, 1)).ndim == 3, shape[0] * shape[1]
    counts, transitions, has_zero = collections.Counter[int](), collections.Counter[int](), False
    for strip in _iter_value_strips(shape, read_strip):
        has_zero = has_zero or not strip.all()
        if (is_marked := strip > 0).any():
            counts.update(_count_values(strip[is_marked]))
            transitions.update(_count_values(strip[is_marked & _find_transitions(strip)]))
        if len(counts) > 2**16:
            break
    values = sorted(value for value, count in counts.items() if transitions[value] < count / 2)
    if len(values) < len(counts):
        values = [value for value in values if counts[value] >= MIN_SOLID_PIXELS]
    grays = [counts[value] for value in counts if is_rgb and _is_gray(value)]
    is_color = is_rgb and len(grays) < len(counts)
    if is_color and len(grays) > MIN_PHOTOGRAPH_GRAYS and sum(grays) > pixel_count / 2:
        values = [value for value in values if not _is_gray(value)]  # strokes on the image itself
    elif len(values) > MAX_VALUE_COUNT or transitions.total() > pixel_count / 4:
        raise ValueError(
            f"it has {len(counts)} or more distinct values, where each class should have one"
        )
    keys, compressor, chunks = np.array([0, *values]), zlib.compressobj(1), []
    for strip in _iter_value_strips(shape, read_strip):
        codes = (strip == 0) * np.uint8(ZERO_CODE)
        marked = strip[strip > 0]
        indices = np.searchsorted(keys, marked).clip(max=len(values))
        codes[strip > 0] = np.where(keys[indices] == marked, indices + ZERO_CODE, UNLABELLED_CODE)
        chunks.append(compressor.compress(codes.tobytes()))
    if is_rgb and not is_color:
        values = [value % 256 for value in values]
    return LabelImage(shape, values, is_color, has_zero, b"".join(chunks) + compressor.flush())


def read_label_pages(source: ImageSource, name: str) -> list[LabelImage]:
    """Return each page of a label image. `name` identifies it in a `LabelError`.

    A value that occurs mostly on anti-aliased edges is unlabelled.
    """
    try:
        with override_pillow_limits(), contextlib.ExitStack() as stack:
            if isinstance(source, np.ndarray):
                return [_encode_page(*_wrap_array(source))]
            if isinstance(source, Image.Image):
                return [_encode_page(*_wrap_pillow_image(source))]
            is_path = isinstance(source, str | os.PathLike)
            file = stack.enter_context(open_binary(source) if is_path else io.BytesIO(source))  # type: ignore[arg-type]
            return [_encode_page(*page) for page in _iter_file_pages(file)]
    except Image.UnidentifiedImageError:
        reason = "its format is not supported"
    except (RotexError, OSError, ValueError, RuntimeError, SyntaxError, EOFError) as error:
        reason = describe_error(error)
    raise LabelError(
        f"cannot use --scribbles {name}: {reason}; save the labels alone, as a PNG or a TIFF"
    )
