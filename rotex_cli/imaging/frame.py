"""Conversion of a decoded page to an opaque 8-bit image."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter, ImageStat

from rotex_cli.imaging.bit_depth import ToneMap, fit_tone_map
from rotex_cli.imaging.formats.page import DecodedPage
from rotex_cli.imaging.intensity import MAX_LABEL_VALUE, get_full_scale, scale_to_uint8
from rotex_cli.imaging.intensity_scale import FLOAT, IntensityScale, SampleStatistics

LIGHT_FOREGROUND_LEVEL = 230  # a lighter foreground would be invisible on white
STRIP_PIXELS = 2**20  # converted at a time, so that a large image is never held twice


class Frame(NamedTuple):
    image: Image.Image  # L, RGB or YCbCr, in the stored orientation, possibly downscaled
    size: tuple[int, int]  # (width, height) before downscaling
    orientation: int = 1
    alpha: Image.Image | None = None  # None if every pixel is opaque
    background: int = 255  # the gray level that transparent pixels were composited onto


def is_deep_mode(mode: str) -> bool:
    return mode in ("I", "F") or mode.startswith("I;")


def get_8_bit_mode(image: Image.Image) -> str:
    """Return the mode that holds an 8-bit image without loss: L, LA, RGB or RGBA."""
    color_mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    return color_mode + "A" * image.has_transparency_data


def _is_foreground_light(image: Image.Image, alpha: Image.Image) -> bool:
    """Return whether the opaque pixels are light, and have no darker outline."""
    gray = image.convert("L")

    def is_light_under(mask: Image.Image) -> bool:
        statistics = ImageStat.Stat(gray, mask)
        return bool(statistics.count[0] and statistics.mean[0] > LIGHT_FOREGROUND_LEVEL)

    return is_light_under(alpha) and is_light_under(alpha.filter(ImageFilter.FIND_EDGES))


def _composite_alpha(frame: Frame, background: int | None) -> Frame:
    """Composite onto `background`: by default white, or black if the foreground is light."""
    image = frame.image
    if image.mode not in ("LA", "RGBA"):
        return frame
    alpha = image.getchannel("A")
    if alpha.getextrema() == (255, 255):
        return frame._replace(image=image.convert(image.mode[:-1]))
    if background is None:
        background = 0 if _is_foreground_light(image, alpha) else 255
    composite = Image.new(image.mode[:-1], image.size, "white" if background else "black")
    composite.paste(image, mask=alpha)
    return frame._replace(image=composite, alpha=alpha, background=background)


def _assemble_strips(
    size: tuple[int, int], convert_rows: Callable[[slice], Image.Image], min_short_side: int | None
) -> Image.Image:
    """Join converted strips, box-averaged while the short side stays twice `min_short_side`."""
    width, height = size
    factor = max(1, min(size) // (2 * min_short_side)) if min_short_side else 1
    strip_height = max(1, STRIP_PIXELS // (width * factor)) * factor
    strip = convert_rows(slice(0, min(strip_height, height)))
    if strip_height >= height and factor == 1:
        return strip
    image = Image.new(strip.mode, (-(-width // factor), -(-height // factor)))
    for top in range(0, height, strip_height):
        strip = convert_rows(slice(top, min(top + strip_height, height))) if top else strip
        image.paste(strip.reduce(factor), (0, top // factor))
    return image


def _replace_nodata(samples: NDArray[Any], nodata: np.generic) -> NDArray[Any]:
    """Replace no-data samples with NaN; or, in an 8-bit image, such pixels with the mean color."""
    is_missing = samples == nodata
    if samples.dtype != np.uint8:
        return np.where(is_missing, np.float32("nan"), samples) if is_missing.any() else samples
    is_missing = is_missing.all(2, keepdims=True)
    if is_missing.all() or not is_missing.any():
        return samples
    return np.where(is_missing, samples.mean((0, 1), where=~is_missing).astype(np.uint8), samples)


def _unpremultiply_alpha(samples: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    full_scale = get_full_scale(samples)
    max_value = np.inf if samples.dtype.kind == "f" else full_scale
    straight = np.empty_like(samples)
    strip_height = max(1, STRIP_PIXELS // samples.shape[1])
    for top in range(0, len(samples), strip_height):
        rows = slice(top, top + strip_height)
        opacity = alpha[rows, :, None] / np.float32(full_scale)
        straight[rows] = np.minimum(samples[rows] / np.where(opacity > 0, opacity, 1), max_value)
    return straight


def _encode_srgb(radiance: NDArray[Any]) -> NDArray[np.float32]:
    """Apply the sRGB transfer function, extended beyond [0, 1]."""
    encoded = radiance.astype(np.float32)
    is_above_toe = encoded > 0.0031308
    np.power(encoded, 1 / 2.4, out=encoded, where=is_above_toe)
    encoded *= np.where(is_above_toe, np.float32(1.055), np.float32(12.92))
    return np.subtract(encoded, 0.055, out=encoded, where=is_above_toe)


def _needs_tone_map(image: Image.Image, format_name: str) -> bool:
    """Return whether the image is deep, or dark enough to be a label image."""
    if image.mode not in ("L", "RGB") or image.has_transparency_data or format_name == "JPEG":
        return is_deep_mode(image.mode)
    corner = image.getpixel((0, 0)) or 0
    return bool(np.max(corner) <= MAX_LABEL_VALUE and np.max(image.getextrema()) <= MAX_LABEL_VALUE)


class PageConverter:
    """Converts one page to 8 bits, on its own intensity scale or on a collection's."""

    def __init__(self, page: DecodedPage, min_short_side: int | None = None) -> None:
        self._page, self._min_short_side = page, min_short_side
        self._samples: NDArray[Any] | None = None  # (H, W, 1 or 3); None for 8-bit Pillow images
        self._alpha: NDArray[Any] | None = None
        self._sample_type = "uint8"
        self._tone_map: ToneMap | None = None
        if isinstance(page.pixels, Image.Image) and not _needs_tone_map(page.pixels, page.format):
            return
        samples, self._alpha = page.split_alpha()
        self._sample_type = FLOAT if samples.dtype.kind == "f" else samples.dtype.name
        if page.nodata is not None:
            samples = _replace_nodata(samples, page.nodata)
        if page.is_premultiplied and self._alpha is not None:
            samples = _unpremultiply_alpha(samples, self._alpha)
        if page.is_linear:
            samples = _encode_srgb(samples)
        if samples.shape[2] not in (1, 3):
            mean = samples.mean(2, np.result_type(samples, np.float32), keepdims=True)
            samples = mean if samples.dtype.kind == "f" else np.rint(mean).astype(samples.dtype)
        self._samples = samples
        # A dark 8-bit foreground whose shape is in its alpha band is not a label image.
        if self._alpha is None or samples.dtype != np.uint8:
            self._tone_map = fit_tone_map(samples)

    @property
    def statistics(self) -> SampleStatistics | None:
        """The input for fitting an `IntensityScale`; None if the page needs no shared scale."""
        if self._tone_map is None or self._sample_type == "uint8":
            return None
        statistics = SampleStatistics.from_tone_map(self._sample_type, self._tone_map)
        return statistics if statistics.is_representable else None

    def make_frame(
        self, scale: IntensityScale | None = None, background: int | None = None
    ) -> Frame:
        """Convert the page, with a deep page's levels on `scale` if that is given."""
        page, tone_map = self._page, self._tone_map
        if scale is not None and tone_map is not None and self.statistics is not None:
            tone_map = scale.adapt_tone_map(self._sample_type, tone_map)
        if self._samples is not None:
            size = self._samples.shape[1], len(self._samples)
            convert_rows = functools.partial(self._convert_rows, self._samples, tone_map)
            image = _assemble_strips(size, convert_rows, self._min_short_side)
        else:
            assert isinstance(page.pixels, Image.Image)
            image = self._convert_mode(page.pixels)
        return _composite_alpha(Frame(image, page.full_size, page.orientation), background)

    def subsample_page(self, min_short_side: int) -> PageConverter:
        """Return a converter for every n-th row and column of a deep page, with its tone map."""
        assert self._samples is not None
        step = max(1, min(self._samples.shape[:2]) // min_short_side)
        subsampled = copy.copy(self)
        subsampled._samples = self._samples[::step, ::step]
        subsampled._alpha = None if self._alpha is None else self._alpha[::step, ::step]
        return subsampled

    def _convert_mode(self, image: Image.Image) -> Image.Image:
        if image.mode in ("L", "RGB") and not image.has_transparency_data:
            return image
        if image.mode == "YCbCr" and self._page.format == "JPEG":
            return image
        mode = get_8_bit_mode(image)
        return _assemble_strips(
            image.size,
            lambda rows: image.crop((0, rows.start, image.width, rows.stop)).convert(mode),
            self._min_short_side,
        )

    @functools.cached_property
    def _opaque_alpha(self) -> float:
        """The alpha value of an opaque pixel. A deep band need not reach its type's maximum."""
        assert self._alpha is not None
        return (
            255 if self._alpha.dtype == np.uint8 else float(np.fmax.reduce(self._alpha, None)) or 1
        )

    def _convert_rows(
        self, samples: NDArray[Any], tone_map: ToneMap | None, rows: slice
    ) -> Image.Image:
        levels = samples[rows] if tone_map is None else tone_map.map_rows(samples, rows)
        strip = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0])
        if self._alpha is not None:
            strip.putalpha(Image.fromarray(scale_to_uint8(self._alpha[rows], self._opaque_alpha)))
        return strip
