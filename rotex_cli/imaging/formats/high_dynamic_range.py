"""Floating-point formats: OpenEXR, Radiance HDR and color PFM."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import imagecodecs
import numpy as np

from rotex_cli.imaging.formats.common import decode_with_opencv
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.limits import check_image_size

EXR_MULTIPART_FLAG = 0x10  # in the second byte of the version field
LOSSY_EXR_COMPRESSIONS = "PXR24", "B44", "B44A", "DWAA", "DWAB", "LJ2K"
# Radiance's orientation flags (1: flip x, 2: flip y, 4: transpose) as EXIF codes.
EXIF_ORIENTATION_BY_RGBE_FLAGS = 1, 2, 4, 3, 5, 6, 8, 7


def _select_exr_bands(channels: Sequence[str]) -> tuple[list[int], bool]:
    """Return the band indices of the main layer, and whether the last of them is alpha.

    That is the default layer if it has R, G and B, or else Y; otherwise the first named layer
    that has them; otherwise every channel.
    """
    if set(channels) in ({*"RGB"}, {*"RGBA"}, {*"YA"}):  # imagecodecs has reordered these
        return list(range(len(channels))), "A" in channels
    bands_by_layer: dict[str, dict[str, int]] = defaultdict(dict)
    for band, channel in enumerate(channels):
        layer, _, name = channel.rpartition(".")
        bands_by_layer[layer][name.upper()] = band
    for layer in sorted(bands_by_layer, key=lambda name: (name != "", "Combined" not in name)):
        bands = bands_by_layer[layer]
        color_names = "RGB" if {*"RGB"} <= bands.keys() else "" if "X" in bands else "Y"
        if color_names and {*color_names} <= bands.keys():
            return [bands[name] for name in color_names + "A" if name in bands], "A" in bands
    return list(range(len(channels))), False


def decode_exr(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    """Yield the main layer of the first part."""
    data = file.read()
    info = imagecodecs.exr_info(data, index=0)
    height, width = info["shape"][:2]
    channel_count = len(info["channels"])
    check_image_size(width, height, channel_count * info["dtype"].itemsize)
    samples = np.atleast_3d(imagecodecs.exr_decode(data, index=0))
    bands, has_alpha = _select_exr_bands(info["channels"])
    if has_alpha and not samples[..., bands[-1]].any():  # an unused alpha channel
        bands, has_alpha = bands[:-1], False
    yield DecodedPage(
        samples if bands == list(range(channel_count)) else samples[..., bands],
        "EXR",
        has_alpha=has_alpha,
        is_premultiplied=has_alpha,
        is_linear=len(bands) - has_alpha == 3 and samples.dtype.kind == "f",
        is_lossy=info["compression"].name in LOSSY_EXR_COMPRESSIONS,
        is_exhaustive=len(bands) == channel_count and not header[5] & EXR_MULTIPART_FLAG,
    )


def decode_radiance(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    data = file.read()
    info = imagecodecs.rgbe_info(data)
    check_image_size(info["width"], info["height"], 12)
    orientation = EXIF_ORIENTATION_BY_RGBE_FLAGS[info["orientation"]]
    yield DecodedPage(imagecodecs.rgbe_decode(data), "HDR", orientation=orientation, is_linear=True)


def decode_pfm(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    width, height = map(int, header.split()[1:3])
    check_image_size(width, height, 12)
    yield DecodedPage(decode_with_opencv(file.read()), "PFM")
