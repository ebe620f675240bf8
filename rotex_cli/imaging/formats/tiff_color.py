"""Conversion of a TIFF page's samples from its color model to gray or RGB."""

from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from rotex_cli.imaging.formats.page import DecodedPage
from rotex_cli.imaging.formats.tiff_samples import is_decoded_as_rgb, read_nodata
from rotex_cli.imaging.frame import STRIP_PIXELS
from rotex_cli.imaging.intensity import get_full_scale, scale_to_uint8

EXTRA_SAMPLES_TAG = 338
PILLOW_MODES = {  # (mode, band count) of the color models that Pillow converts to RGB
    PHOTOMETRIC.SEPARATED: ("CMYK", 4),
    PHOTOMETRIC.CIELAB: ("LAB", 3),
    PHOTOMETRIC.YCBCR: ("YCbCr", 3),
}
XYZ_TO_RGB = np.array(  # libtiff's matrix for LogLuv: CCIR 709 primaries, equal-energy white
    [[2.690, -1.276, -0.414], [-1.022, 1.978, 0.044], [0.061, -0.224, 1.163]], np.float32
)


def _has_alpha(tags: tifffile.TiffPage, extra_band_count: int) -> bool:
    if EXTRA_SAMPLES_TAG in tags.tags:
        return extra_band_count > 0 and any(tags.extrasamples[:1])
    # OpenCV writes RGBA without the tag. In an LSM file, a fourth band is a fluorescence channel.
    return extra_band_count == 1 and tags.photometric == PHOTOMETRIC.RGB and not tags.parent.is_lsm


def _apply_palette(samples: NDArray[Any], tags: tifffile.TiffPage, has_alpha: bool) -> NDArray[Any]:
    colors, bits = tags.colormap.T, tags.bitspersample
    if bits <= 8:  # a longer palette is a lookup table for deep samples, and keeps its precision
        colors = (colors >> 8 if colors.max() > 255 else colors).astype(np.uint8)
    rgb = colors[samples[..., 0].view(np.uint8) if bits == 1 else samples[..., 0]]
    if not has_alpha:
        return rgb
    alpha = samples[..., 1] * np.float32(get_full_scale(colors) / (2**bits - 1))
    return np.dstack([rgb, alpha.astype(colors.dtype)])


def _convert_with_pillow(
    samples: NDArray[Any], mode: str, band_count: int, has_alpha: bool
) -> NDArray[np.uint8]:
    """Return (H, W, 3) RGB or (H, W, 4) RGBA, converting a strip at a time to bound memory."""
    height, width = samples.shape[:2]
    converted = np.empty((height, width, 3 + has_alpha), np.uint8)
    strip_height = max(1, STRIP_PIXELS // width)
    for top in range(0, height, strip_height):
        rows = slice(top, top + strip_height)
        strip = samples[rows, :, :band_count]
        if mode == "LAB":  # a and b are signed, so shift the bits instead of scaling
            strip = (strip >> 8 * (strip.itemsize - 1)).astype(np.uint8)
        image = Image.frombytes(mode, (width, len(strip)), scale_to_uint8(strip).tobytes())
        converted[rows, :, :3] = image.convert("RGB")
        if has_alpha:
            converted[rows, :, 3] = scale_to_uint8(samples[rows, :, band_count])
    return converted


def apply_color_model(samples: NDArray[Any], tags: tifffile.TiffPage) -> DecodedPage:
    """Interpret (H, W, bands) `samples`, which may be modified, by the page's tags."""
    model, bits = tags.photometric, tags.bitspersample
    if is_decoded_as_rgb(tags):
        return DecodedPage(samples, "TIFF")
    if model in (PHOTOMETRIC.LOGL, PHOTOMETRIC.LOGLUV):
        radiance = samples @ XYZ_TO_RGB.T if samples.shape[2] == 3 else samples
        return DecodedPage(radiance, "TIFF", is_linear=True)
    if model == PHOTOMETRIC.YCBCR and tags.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
        model = PHOTOMETRIC.RGB  # the codec has converted it
    mode, band_count = PILLOW_MODES.get(model, (None, 3 if model == PHOTOMETRIC.RGB else 1))
    if samples.shape[2] < band_count:
        mode, band_count, model = None, 1, PHOTOMETRIC.MINISBLACK
    has_alpha = _has_alpha(tags, samples.shape[2] - band_count)
    if model == PHOTOMETRIC.PALETTE and tags.colormap is not None:
        return DecodedPage(_apply_palette(samples, tags, has_alpha), "TIFF")
    nodata = read_nodata(tags)
    if isinstance(bits, int) and bits < 8:
        lookup_table = np.rint(np.arange(2**bits) * 255 / (2**bits - 1)).astype(np.uint8)
        samples, nodata = lookup_table[samples.view(np.uint8)], None
    if mode:
        converted = _convert_with_pillow(samples, mode, band_count, has_alpha)
        return DecodedPage(converted, "TIFF", is_exhaustive=samples.itemsize == 1)
    if model == PHOTOMETRIC.MINISWHITE:
        invert = np.negative if samples.dtype.kind == "f" else np.invert
        samples[..., 0] = invert(samples[..., 0])
        nodata = None if nodata is None else invert(nodata)
    used_band_count = band_count + has_alpha if has_alpha or model == PHOTOMETRIC.RGB else None
    return DecodedPage(
        samples[..., :used_band_count],
        "TIFF",
        has_alpha=has_alpha,
        is_premultiplied=has_alpha and tags.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,),
        nodata=nodata,
        bit_depth=max(8, int(np.max(bits))),
        is_exhaustive=used_band_count in (None, samples.shape[2]),
    )
