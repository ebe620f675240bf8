"""JPEG XL, by imagecodecs."""

from collections.abc import Iterator
from typing import BinaryIO

import imagecodecs
import numpy as np

from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.limits import check_image_size


def decode_jpeg_xl(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    """Yield the first frame, upright; and the others if `request.native`."""
    data = file.read()
    info = imagecodecs.jpegxl_info(data, planar=False)
    frame_count = info["frames"]
    height, width = info["shape"][frame_count > 1 :][:2]
    color_count = 1 if info["colorspace"] == imagecodecs.JPEGXL.COLOR_SPACE.GRAY else 3
    extra_channels = [channel.name for channel in info["extrachannels"]]
    check_image_size(width, height, (color_count + len(extra_channels)) * info["dtype"].itemsize)
    alpha_bands = [color_count + extra_channels.index("ALPHA")] if "ALPHA" in extra_channels else []
    for frame_index in range(frame_count if request.native else 1):
        samples = np.atleast_3d(imagecodecs.jpegxl_decode(data, index=frame_index, planar=False))
        if len(extra_channels) > len(alpha_bands):
            samples = samples[..., [*range(color_count), *alpha_bands]]
        yield DecodedPage(
            samples,
            "JXL",
            is_linear=color_count == 3
            and info["transfer"] == imagecodecs.JPEGXL.TRANSFER_FUNCTION.LINEAR
            and samples.dtype.kind == "f",
            frame_index=frame_index,
            frame_count=frame_count,
            is_lossy=info["xyb"] or b"jbrd" in header,  # the box of a recompressed JPEG
            is_exhaustive=len(extra_channels) == len(alpha_bands),
        )
