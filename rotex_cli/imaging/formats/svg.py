"""SVG rasterization with resvg, which has no network code and is given no file references."""

import gzip
import io
import re
from collections.abc import Iterator
from typing import BinaryIO
from xml.etree import ElementTree

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.decode_errors import import_extra
from rotex_cli.imaging.formats.common import decode_with_pillow
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.formats.signatures import NOT_AN_IMAGE
from rotex_cli.imaging.limits import MAX_SVG_BYTES

NAMESPACE = "http://www.w3.org/2000/svg"
MIN_LONG_SIDE, MAX_LONG_SIDE = 256, 2048  # bounds on the rasterized size, in pixels
PIXELS_PER_UNIT = {
    "in": 96, "cm": 96 / 2.54, "mm": 96 / 25.4, "pt": 96 / 72, "pc": 16, "px": 1, "": 1,
}  # fmt: skip
INTERNAL_REFERENCE = re.compile(r"#[^/\\]*$|data:[^,#]*,")


def _strip_namespace(qualified_name: str) -> str:
    return qualified_name.rpartition("}")[2]


def _parse_document(file: BinaryIO) -> ElementTree.Element:
    """Parse the document, and remove every external reference."""
    is_gzipped = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    text = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_SVG_BYTES + 1)
    if len(text) > MAX_SVG_BYTES:
        raise UnreadableImageError(
            f"over the limit of {MAX_SVG_BYTES >> 20} MB of SVG; export it as PNG"
        )
    if b"svg" not in text.replace(b"\0", b""):
        raise UnreadableImageError(NOT_AN_IMAGE)
    root = ElementTree.fromstring(text.lstrip())
    if _strip_namespace(root.tag) != "svg":
        raise UnreadableImageError(NOT_AN_IMAGE)
    for element in root.iter():
        if "}" not in element.tag:  # SVG copied from an HTML page has no namespace
            element.tag = f"{{{NAMESPACE}}}{element.tag}"
        for key, value in element.items():
            is_embedded = value.startswith("data:") or _strip_namespace(element.tag) != "image"
            is_internal = INTERNAL_REFERENCE.match(value) and is_embedded
            if _strip_namespace(key) == "href" and not is_internal:
                del element.attrib[key]
    return root


def _compute_long_side(root: ElementTree.Element) -> int:
    lengths = [re.fullmatch(r"([\d.]+)(\w*)", root.get(key, "")) for key in ("width", "height")]
    sides = [float(length[1]) * PIXELS_PER_UNIT.get(length[2], 0) for length in lengths if length]
    sides = sides or [float(side) for side in root.get("viewBox", "").replace(",", " ").split()[2:]]
    return round(min(max([*sides, MIN_LONG_SIDE]), MAX_LONG_SIDE))


def decode_svg(file: BinaryIO, header: bytes, request: DecodeRequest) -> Iterator[DecodedPage]:
    root = _parse_document(file)
    long_side = _compute_long_side(root)
    png = import_extra("resvg_py", "SVG", "resvg-py", "svg").svg_to_bytes(
        ElementTree.tostring(root, "unicode"),
        width=long_side,
        height=long_side,
        dpi=PIXELS_PER_UNIT["in"],
        skip_system_fonts=root.find(f".//{{{NAMESPACE}}}text") is None,
    )
    for page in decode_with_pillow(io.BytesIO(png), png[:32], request, "PNG"):
        yield page._replace(format="SVG", is_exhaustive=False)
