"""The input and output types of every decoder."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.region import Region


class DecodeRequest(NamedTuple):
    """What the caller needs, so that a decoder can skip the rest."""

    min_short_side: int | None = None  # a decoder may downscale to this; None forbids it
    color: bool = True  # if False, a decoder may return luma only
    page: int | None = None  # 1-based; None for all pages
    region: Region | None = None  # a decoder may crop to it, and then sets `is_cropped`
    native: bool = False  # also decode animation frames, and never return YCbCr

    def select_pages(self, page_count: int) -> Sequence[int]:
        """Return the 0-based indices of the requested pages."""
        if self.page is None:
            return range(page_count)
        if not 1 <= self.page <= page_count:
            raise UnreadableImageError(
                f"the file has no page {self.page}; its pages are 1 to {page_count}"
            )
        return [self.page - 1]


class DecodedPage(NamedTuple):
    """One page or animation frame, in its stored orientation and sample type."""

    pixels: NDArray[Any] | Image.Image  # an array is (H, W) or (H, W, bands)
    format: str
    size: tuple[int, int] | None = None  # (width, height) before downscaling; None if unscaled
    orientation: int = 1  # EXIF code
    has_alpha: bool | None = None  # whether an array's last band is alpha; None: if 2 or 4 bands
    is_premultiplied: bool = False
    is_linear: bool = False  # linear light, which a viewer gamma-encodes
    nodata: np.generic | None = None  # the sample value that marks a missing pixel
    pixel_size: float | None = None  # meters per full-resolution pixel
    bit_depth: int | None = None  # None if it is that of the sample type
    number: int | None = None  # 1-based page number; None unless the file has several pages
    frame_index: int = 0
    frame_count: int = 1
    is_cropped: bool = False
    is_lossy: bool = False
    is_exhaustive: bool = True  # False if the file may hold image data that is not decoded

    @property
    def full_size(self) -> tuple[int, int]:
        """(width, height) at full resolution, in the stored orientation."""
        if isinstance(self.pixels, Image.Image):
            return self.size or self.pixels.size
        return self.size or (self.pixels.shape[1], self.pixels.shape[0])

    def split_alpha(self) -> tuple[NDArray[Any], NDArray[Any] | None]:
        """Return (H, W, bands) samples and (H, W) alpha or None. Booleans become 0 and 255."""
        samples = np.atleast_3d(np.asarray(self.pixels))
        if samples.dtype == bool:
            samples = samples * np.uint8(255)
        if samples.shape[2] in (2, 4) if self.has_alpha is None else self.has_alpha:
            return samples[..., :-1], samples[..., -1]
        return samples, None

    def assign_page_number(self, index: int, page_count: int) -> DecodedPage:
        """Return a copy that is marked as page `index` (0-based) of `page_count`."""
        number = index + 1 if page_count > 1 else None
        return self._replace(number=number, frame_index=index, frame_count=page_count)
