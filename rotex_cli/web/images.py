"""The images that a request can name, and their rendering for a browser.

An ID is an indexed image's number and key, as in `12-9f3a1c22`, or the digest of an upload. No
request names a file.
"""

import hashlib
import io
import os
import re
import threading
from typing import Any, NamedTuple

from PIL import Image
from starlette.exceptions import HTTPException
from starlette.responses import Response

from rotex_cli.database.catalog import Catalog, CatalogEntry
from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.reports import text
from rotex_cli.reports.thumbnails import hatch_masked_area, resize_to_fit
from rotex_cli.storage.schema import get_stat_signature

MAX_UPLOAD_BYTES = 128 * 2**20
MAX_CACHED_UPLOADS, MAX_CACHED_UPLOAD_BYTES = 200, 256 * 2**20
THUMBNAIL_SIDE_PIXELS, MAX_RENDERED_SIDE_PIXELS = 320, 4096  # the longer side
MIN_LOSSLESS_SIDE_PIXELS, MAX_LOSSLESS_PIXELS = 1024, 2**22  # other renderings are JPEG


def get_file_revision(path: str) -> str | None:
    """Return a string that changes whenever the file does, or None if it is missing."""
    try:
        return "-".join(f"{value:x}" for value in get_stat_signature(os.stat(path)))
    except OSError:
        return None


class ServedImage(NamedTuple):
    """An indexed image or an upload."""

    id: str
    source: str | bytes  # an absolute path, or the content of an upload
    path: str  # the absolute path, or the file name of an upload
    page: int | None
    label: str | None
    width: int
    height: int

    @property
    def is_upload(self) -> bool:
        return isinstance(self.source, bytes)

    @property
    def stem(self) -> str:
        """The stem for downloads, without the characters that a browser would replace."""
        return re.sub(r"[^\w.+ -]|^\.", "_", os.path.splitext(os.path.basename(self.path))[0])

    @property
    def api_argument(self) -> str | bytes:
        """The image as `Index` takes it. For an upload this includes all pages."""
        return self.source if self.is_upload else self.format_argument()

    def format_argument(self, all_pages: bool = False) -> str:
        """Return the image as the command line takes it."""
        path = os.path.join(os.curdir, self.path) if self.path.startswith("-") else self.path
        return f"{path}#{self.page}" if self.page and not all_pages else path

    def make_metadata(self) -> dict[str, Any]:
        """Describe the image for the page. `revision` is None if its file is missing."""
        return {
            "id": self.id,
            "name": text.escape_surrogates(os.path.basename(self.path)),
            "path": text.escape_surrogates(self.path),
            "page": self.page,
            "label": self.label and text.escape_surrogates(self.label),
            "width": self.width,
            "height": self.height,
            "revision": self.id if self.is_upload else get_file_revision(self.path),
        }


def make_indexed_image(entry: CatalogEntry) -> ServedImage:
    image_id, size = f"{entry.image_id}-{entry.key:08x}", (entry.width, entry.height)
    return ServedImage(image_id, entry.file, entry.file, entry.page, entry.label, *size)


class UploadCache:
    """The most recent uploads, kept in memory so that Back and reload work."""

    def __init__(self) -> None:
        self._uploads: dict[str, ServedImage] = {}  # oldest first
        self._lock = threading.Lock()

    def add_upload(self, content: bytes, name: str) -> ServedImage:
        try:
            image = ImageLoader(THUMBNAIL_SIDE_PIXELS).load_image(content)
        except UnreadableImageError as error:
            raise HTTPException(422, f"{name}: {error}") from None
        digest = hashlib.sha256(content)
        digest.update(b"\0" + name.encode())  # copies under two names are two uploads
        image_id = "u" + digest.hexdigest()[:24]
        upload = ServedImage(image_id, content, name, image.page, None, *image.size)
        with self._lock:
            uploads = self._uploads
            uploads.pop(image_id, None)
            uploads[image_id] = upload
            while (
                len(uploads) > MAX_CACHED_UPLOADS
                or sum(len(cached.source) for cached in uploads.values()) > MAX_CACHED_UPLOAD_BYTES
            ):
                del uploads[next(iter(uploads))]
        return upload

    def resolve_id(self, image_id: str, catalog: Catalog) -> ServedImage:
        """Return the uploaded or indexed image with this ID, or raise a 404 error."""
        if upload := self._uploads.get(image_id):
            return upload
        if image_id.startswith("u"):
            raise HTTPException(404, "the server no longer has this upload; drop the file again")
        match = re.fullmatch("([0-9]{1,10})(?:-([0-9a-f]{8}))?", image_id)
        entry = match and catalog.find_by_id(int(match[1]), int(match[2], 16) if match[2] else None)
        if not entry:
            raise HTTPException(404, "the index has no such image; it may have been removed")
        return make_indexed_image(entry)


def encode_png(pixels: Image.Image) -> bytes:
    pixels.save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def render_image(image: ServedImage, side: int, hatched: bool = False) -> Response:
    """Render the image upright in 8 bits, at most `side` long, and `hatched` outside its mask."""
    try:
        pixels, _ = ImageLoader(side).load_rgb(image.source, image.page)
        mask = ImageLoader().load_image(image.source, image.page).mask if hatched else None
    except UnreadableImageError as error:
        raise HTTPException(404, f"{image.path}: {error}") from None
    pixels = hatch_masked_area(resize_to_fit(pixels, side), mask)
    pixels.info.clear()  # the loader has applied the orientation and the color profile
    if side >= MIN_LOSSLESS_SIDE_PIXELS and pixels.width * pixels.height <= MAX_LOSSLESS_PIXELS:
        return Response(encode_png(pixels), media_type="image/png")
    pixels.save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return Response(buffer.getvalue(), media_type="image/jpeg")
