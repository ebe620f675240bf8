"""The physical size of a pixel, from the TIFF tags that instruments and their software write."""

import html
import math
import re

import tifffile

METERS_PER_UNIT = {
    "m": 1, "meter": 1, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "\u00b5m": 1e-6, "\u03bcm": 1e-6,
    "\\u00B5m": 1e-6, "micron": 1e-6, "microns": 1e-6, "nm": 1e-9, "\u00c5": 1e-10,
    "\u212b": 1e-10, "\\u00C5": 1e-10, "pm": 1e-12,
}  # fmt: skip
METERS_PER_INCH = 0.0254
# ImageJ and OME converters copy these print resolutions into their calibration fields.
PRINT_RESOLUTIONS_DPI = 72, 96, 100, 120, 144, 150, 180, 200, 240, 300, 400, 600
ZEISS_REFERENCE_WIDTH = 1024  # the image width, in pixels, that "Pixel Size" assumes


def _read_zeiss_size(tiff: tifffile.TiffFile) -> float:
    tags = tiff.sem_metadata
    if "ap_image_pixel_size" in tags:
        _, size, unit = tags["ap_image_pixel_size"]
        return size * METERS_PER_UNIT[unit]
    _, size, unit = tags["ap_pixel_size"]
    return size * METERS_PER_UNIT[unit] * ZEISS_REFERENCE_WIDTH / tiff.pages.first.imagewidth


def _read_ome_size(tiff: tifffile.TiffFile) -> float:
    sizes = set()
    for element in re.findall(r"<(?:\w+:)?Pixels\s[^>]*>", tiff.ome_metadata):
        attributes = dict(re.findall(r"""(\w+)=["']([^"']*)""", html.unescape(element)))
        unit = attributes.get("PhysicalSizeXUnit", "um")
        sizes.add(float(attributes["PhysicalSizeX"]) * METERS_PER_UNIT[unit])
    (size,) = sizes  # raises ValueError if the file's images disagree
    return size


def _read_imagej_size(tiff: tifffile.TiffFile) -> float:
    pixel_count, unit_count = tiff.pages.first.tags["XResolution"].value
    return METERS_PER_UNIT[tiff.imagej_metadata["unit"]] * unit_count / pixel_count


def read_pixel_size(tiff: tifffile.TiffFile, is_slide: bool) -> float | None:
    """Return meters per pixel, or None. TIFF's own resolution tag alone is never trusted."""
    try:
        if tiff.is_sem:
            size = _read_zeiss_size(tiff)
        elif tiff.is_fei:
            size = tiff.fei_metadata["Scan"]["PixelWidth"]
        elif tiff.is_lsm:
            size = tiff.lsm_metadata["VoxelSizeX"]
        elif tiff.is_ome:
            size = _read_ome_size(tiff)
        elif tiff.is_imagej:
            size = _read_imagej_size(tiff)
        elif is_slide:
            size = max(tiff.series, key=lambda series: series.size).mpp[0] * 1e-6
        else:
            return None
        is_print_resolution = any(
            math.isclose(size * dpi, METERS_PER_INCH, rel_tol=2e-4) for dpi in PRINT_RESOLUTIONS_DPI
        )
    except KeyError, TypeError, ValueError, ZeroDivisionError:
        return None  # a missing or corrupt tag does not make the image unreadable
    return float(size) if 0 < size < math.inf and not is_print_resolution else None
