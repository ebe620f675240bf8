"""Camera RAW files, developed by LibRaw through rawpy."""

from collections.abc import Iterator
from typing import BinaryIO

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import import_extra
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.limits import check_image_size

LIBRAW_TRANSPOSE_FLAG = 4


def decode_camera_raw(
    file: BinaryIO, header: bytes, request: DecodeRequest
) -> Iterator[DecodedPage]:
    """Yield the sensor data as upright 16-bit sRGB, with the camera's white balance.

    Automatic brightness is off, so that intensities are comparable between files.
    """
    rawpy = import_extra("rawpy", "camera RAW", "rawpy", "raw")
    file.seek(0)
    try:
        with rawpy.imread(file) as raw:
            sizes = raw.sizes
            check_image_size(sizes.width, sizes.height, 8)
            size = sizes.width, sizes.height
            # Binning each 2 x 2 cell replaces demosaicing, which takes most of the time.
            half_size = (
                request.region is None
                and sizes.pixel_aspect == 1
                and min(size) >= 2 * (request.min_short_side or min(size))
            )
            samples = raw.postprocess(
                half_size=half_size,
                use_camera_wb=True,
                no_auto_bright=True,
                adjust_maximum_thr=0,
                output_bps=16,
            )
    except rawpy.LibRawFileUnsupportedError, rawpy.LibRawNotImplementedError:
        raise UnreadableImageError(
            "LibRaw does not support this camera RAW file; export it as TIFF"
        ) from None
    upright_size = size[::-1] if sizes.flip & LIBRAW_TRANSPOSE_FLAG else size
    yield DecodedPage(samples, "RAW", upright_size if half_size else None, is_exhaustive=False)
