"""Naming and writing masks and heat maps.

Each file's Software tag holds a checksum of its pixels. A later run replaces the file only while
the checksum matches, so a mask that a user has edited is never lost.
"""

import contextlib
import hashlib
import itertools
import os
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from rotex_cli.errors import OutputError, describe_error
from rotex_cli.files import open_replacement
from rotex_cli.imaging.formats.pillow import override_pillow_limits
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.inputs import QueryItem

MAX_STEM_BYTES = 160  # leaves room for the hash and the suffix in a 255-byte file name
STRIP_PIXELS = 2**20
HEAT_MAP_STEPS = 128  # for each unit of score


def prepare_output_directory(directory: str) -> str:
    """Create `directory` if it is absent, and return it. Raise `OutputError` if not writable."""
    try:
        os.makedirs(directory, exist_ok=True)
    except OSError as error:
        raise OutputError(
            f"cannot make the --out directory {directory}: {describe_error(error)}; choose another"
        ) from None
    if not os.access(directory, os.W_OK):
        raise OutputError(f"cannot write in the --out directory {directory}; choose another")
    return directory


def make_output_stem(item: QueryItem, image: MaskedImage, region: Region | None) -> str:
    """Return the input's stem with a hash of its path (or else its pixels), page and `region`."""
    if isinstance(item.source, str):
        stem, identity = Path(item.source).stem, os.fsencode(os.path.realpath(item.source))
    else:
        stem, identity = "image", np.asarray(image.rgb).tobytes()
    stem = os.fsencode(stem)[:MAX_STEM_BYTES].decode(errors="ignore")
    selection = repr([image.page, *map(str, region or ())]).encode()
    page_suffix = f"-p{image.page}" if image.page else ""
    return f"{stem}{page_suffix}-{hashlib.sha256(identity + selection).hexdigest()[:8]}"


def _iter_strips(image: Image.Image) -> Iterator[bytes]:
    row_count = STRIP_PIXELS // image.width + 1
    for top in range(0, image.height, row_count):
        yield image.crop((0, top, image.width, min(image.height, top + row_count))).tobytes()


def _compute_signature(strips: Iterable[Any]) -> str:
    checksum = 0
    for strip in strips:
        checksum = zlib.crc32(strip, checksum)
    return f"rotex {checksum:08x}"


def _has_valid_signature(path: str) -> bool:
    if not os.path.isfile(path) or os.path.islink(path):
        return False
    with contextlib.suppress(Exception):  # a user's file may fail in any way, in any decoder
        if path.endswith(".png"):
            with override_pillow_limits(), Image.open(path) as image:
                return bool(image.info["Software"] == _compute_signature(_iter_strips(image)))
        import tifffile

        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            return page.software == _compute_signature(part[0] for part in page.segments())
    return False


def find_available_path(directory: str, stem: str, suffix: str) -> str:
    """Return the first of STEM.SUFFIX, STEM-2.SUFFIX, ... that is absent or an unedited output."""
    names = (f"{stem}{f'-{number}' * (number > 1)}.{suffix}" for number in itertools.count(1))
    paths = (os.path.join(directory, name) for name in names)
    return next(path for path in paths if not os.path.lexists(path) or _has_valid_signature(path))


def quantize_heat_map(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """Round `scores` to multiples of 1/128, so that they compress."""
    return np.asarray(np.rint(scores * HEAT_MAP_STEPS) / HEAT_MAP_STEPS, np.float32)


def save_signed_image(path: str, image: Image.Image | NDArray[Any]) -> None:
    """Atomically write `image` as a PNG or a Deflate-compressed TIFF, by the suffix of `path`.

    Pass a heat map through `quantize_heat_map` first: exact floats hardly compress.
    """
    with open_replacement(path) as file:
        if path.endswith(".png"):
            image = image if isinstance(image, Image.Image) else Image.fromarray(image)
            text = PngImagePlugin.PngInfo()
            text.add_text("Software", _compute_signature(_iter_strips(image)))
            image.save(file, "PNG", pnginfo=text, compress_level=1)
            return
        import tifffile

        pixels = np.ascontiguousarray(image)
        tifffile.imwrite(
            file,
            pixels,
            photometric="minisblack",
            compression="zlib",
            compressionargs={"level": 4},
            software=_compute_signature([pixels]),
            metadata=None,
            maxworkers=1,
        )
