"""Electron microscopy formats, by RosettaSciIO: Gatan DM3 and DM4, and MRC."""

import contextlib
import io
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import TRUNCATED_FILE, import_extra
from rotex_cli.imaging.formats.calibration import METERS_PER_UNIT
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.formats.signatures import detect_mrc_byte_order
from rotex_cli.imaging.limits import check_image_size, check_page_count

type Signal = Mapping[str, Any]  # RosettaSciIO's dictionary of "data", "axes" and metadata

# MRC has no flag for an unknown pixel size: writers store 1 angstrom, or nothing (1 nm here).
UNCALIBRATED_MRC_SCALES_NM = 0.1, 1


def _import_reader(plugin: str, format_name: str) -> Any:
    module = import_extra(f"rsciio.{plugin}", format_name, "rosettasciio", "microscopy")
    logging.getLogger("rsciio").setLevel(logging.CRITICAL)  # it installs its own stream handler
    return module.file_reader


@contextlib.contextmanager
def _provide_path(file: BinaryIO) -> Iterator[str]:
    """RosettaSciIO reads only paths, so copy any other stream to a temporary file."""
    if isinstance(file, io.BufferedReader) and isinstance(file.name, str):
        yield file.name
        return
    with tempfile.TemporaryDirectory() as directory:
        with open(path := os.path.join(directory, "image"), "wb") as copy:
            shutil.copyfileobj(file, copy)
        yield path


def _get_pixel_size(signal: Signal) -> float | None:
    """Return meters per pixel, or None if the x axis has no unit of length."""
    axis = signal["axes"][-1]
    pixel_size = float(axis["scale"]) * METERS_PER_UNIT.get(axis["units"], 0)
    return pixel_size if 0 < pixel_size < math.inf else None


def _decode_planes(
    signals: Sequence[Signal], format_name: str, request: DecodeRequest
) -> Iterator[DecodedPage]:
    """Yield each 2-D plane of the real-valued signals as a page."""
    images = [s for s in signals if s["data"].ndim >= 2 and s["data"].dtype.kind != "c"]
    images = [image for image in images if min(image["data"].shape[-2:]) > 1]
    if not images:
        raise UnreadableImageError(
            f"this {format_name} file holds only spectra or complex data; export an image as TIFF"
        )
    check_page_count(sum(math.prod(image["data"].shape[:-2]) for image in images))
    planes = [(image, index) for image in images for index in np.ndindex(image["data"].shape[:-2])]
    for page_index in request.select_pages(len(planes)):
        image, plane_index = planes[page_index]
        plane = image["data"][plane_index]
        check_image_size(plane.shape[1], plane.shape[0], plane.dtype.itemsize)
        if not isinstance(plane, np.ndarray):
            plane = np.array(plane.compute(scheduler="synchronous"))  # copies out of the mmap
        if plane.dtype.names:
            plane = np.dstack([plane[band] for band in "RGB"])
        page = DecodedPage(
            plane, format_name, pixel_size=_get_pixel_size(image), is_exhaustive=False
        )
        yield page.assign_page_number(page_index, len(planes))


def decode_digital_micrograph(
    file: BinaryIO, header: bytes, request: DecodeRequest
) -> Iterator[DecodedPage]:
    read_signals = _import_reader("digitalmicrograph", "DM3 or DM4")
    with _provide_path(file) as path:
        try:
            signals = read_signals(path, lazy=True)
        except ValueError:  # RGB data cannot be read lazily
            signals = read_signals(path)
        yield from _decode_planes(signals, "DM", request)


def decode_mrc(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    read_signals = _import_reader("mrc", "MRC")
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    byte_order = detect_mrc_byte_order(header, file_size)
    with _provide_path(file) as path:
        (signal,) = read_signals(path, lazy=True, endianness=byte_order, metadata_file=None)
        data, fields = signal["data"], signal["original_metadata"]["std_header"]
        if file_size < 1024 + fields["NEXT"] + data.nbytes:
            raise UnreadableImageError(TRUNCATED_FILE)
        # RosettaSciIO ignores the byte order of the samples, and takes mode 0 as unsigned.
        is_signed_byte = data.dtype == np.uint8 and fields["AMIN"] < 0
        signal["data"] = data.view("i1" if is_signed_byte else data.dtype.newbyteorder(byte_order))
        axis = signal["axes"][-1]
        if not axis["scale"] and fields["MX"]:  # any 128 KiB extended header is taken for FEI's
            axis["scale"] = fields["Xlen"] / fields["MX"] / 10
        if any(math.isclose(axis["scale"], scale) for scale in UNCALIBRATED_MRC_SCALES_NM):
            axis["units"] = None
        yield from _decode_planes([signal], "MRC", request)
