"""Opening files with Pillow under rotex's limits."""

import contextlib
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import BinaryIO

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import import_extra
from rotex_cli.imaging.formats.signatures import NOT_AN_IMAGE
from rotex_cli.imaging.limits import check_image_size

ORIENTATION_TAG = 0x0112
MAX_PNG_TEXT_BYTES = 2**28  # an editor's XMP history can exceed Pillow's limit of 1 MB
PILLOW_SETTINGS = (
    (Image, "MAX_IMAGE_PIXELS", None),  # `check_image_size` applies instead
    (ImageFile, "LOAD_TRUNCATED_IMAGES", False),
    (PngImagePlugin, "MAX_TEXT_CHUNK", MAX_PNG_TEXT_BYTES),
    (PngImagePlugin, "MAX_TEXT_MEMORY", MAX_PNG_TEXT_BYTES),
)
PLUGIN_PREFIXES = {"JPEG2000": "Jpeg2K", "WEBP": "WebP"}  # otherwise the capitalized format


class _SharedOverride:
    """A reference-counted override of Pillow's process-wide settings.

    The first thread to enter applies it, and the last to leave restores the host program's
    values. The lock guards only the count, so threads decode concurrently.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count = 0
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._user_count += 1
            if self._user_count == 1:
                for module, name, value in PILLOW_SETTINGS:
                    self._restore.callback(setattr, module, name, getattr(module, name))
                    setattr(module, name, value)
                self._restore.enter_context(_ignore_pillow_warnings())

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._user_count -= 1
            if self._user_count == 0:
                self._restore.close()


@contextlib.contextmanager
def _ignore_pillow_warnings() -> Iterator[None]:
    """Unlike `catch_warnings`, this may exit in another thread, and it keeps others' filters."""
    warnings.filterwarnings("ignore", module=r"PIL\.\w+$")
    filters = warnings.filters
    added_filter = filters[0]
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(added_filter)  # type: ignore[attr-defined]


_OVERRIDE = _SharedOverride()


def override_pillow_limits() -> contextlib.AbstractContextManager[None]:
    """Lift Pillow's pixel limit, reject truncated files and silence warnings about metadata."""
    return _OVERRIDE


def open_with_plugin(file: BinaryIO, format_name: str) -> ImageFile.ImageFile:
    """Parse the header with one plugin, and check the image's size.

    Naming the plugin avoids importing fifty, and excludes EPS, which would run another program.
    """
    if format_name == "HEIF":
        import_extra("pillow_heif", "HEIC", "pillow-heif", "heic").register_heif_opener()
    else:
        prefix = PLUGIN_PREFIXES.get(format_name, format_name.capitalize())
        importlib.import_module(f"PIL.{prefix}ImagePlugin")
    try:
        image = Image.open(file, formats=[format_name])
    except UnidentifiedImageError:
        raise UnreadableImageError(NOT_AN_IMAGE) from None
    check_image_size(*image.size)
    return image


def read_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, or 1 if the EXIF block is corrupt, as viewers do."""
    try:
        return int(Image.Image.getexif(image).get(ORIENTATION_TAG, 1)) if image.info else 1
    except Exception:  # the EXIF parser raises many types
        return 1
