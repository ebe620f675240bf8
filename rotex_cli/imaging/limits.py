"""Size limits, each of which is checked from a file's header."""

from rotex_cli.errors import UnreadableImageError

MAX_PIXELS = 400_000_000
MAX_SIDE = 100_000
MAX_PAGE_BYTES = 4 * 2**30  # decoded
MAX_PAGES = 50_000
MAX_SVG_BYTES = 64 * 2**20  # decompressed


def check_image_size(width: int, height: int, bytes_per_pixel: int = 1) -> None:
    """Raise `UnreadableImageError` if a page of this size is empty or exceeds a limit."""
    if width * height > MAX_PIXELS or width * height * bytes_per_pixel > MAX_PAGE_BYTES:
        raise UnreadableImageError(
            f"{width} x {height} pixels is over the limit of {MAX_PIXELS // 10**6} megapixels "
            f"and {MAX_PAGE_BYTES >> 30} GiB per page; downscale or split the image"
        )
    if max(width, height) > MAX_SIDE:
        raise UnreadableImageError(
            f"{width} x {height} pixels is over the limit of {MAX_SIDE} per side; split the image"
        )
    if min(width, height) <= 0:
        raise UnreadableImageError("the image has no pixels")


def check_page_count(page_count: int) -> None:
    if page_count > MAX_PAGES:
        raise UnreadableImageError(
            f"{page_count} pages is over the limit of {MAX_PAGES} pages; split the file"
        )
