"""The input of every method."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.imaging import masking
from rotex_cli.imaging.masking import rectangles
from rotex_cli.imaging.region import Region as Region

DEFAULT_RESOLUTION = 1024  # the maximum short side, in pixels
COLOR_THUMBNAIL_SIDE = 64
MIN_ROTATED_CROP_GAIN = 1.1  # the area ratio at which `valid_crop` is worth resampling


@dataclass(frozen=True)
class MaskedImage:
    """One upright image at the working resolution, with the mask of its valid pixels."""

    gray: NDArray[np.uint8]  # (H, W); a deep image is stretched to its own range
    size: tuple[int, int]  # upright (width, height) before downscaling
    is_flat: bool = False  # constant, apart from one gray level of noise
    color: NDArray[np.uint8] | None = None  # an (h, w, 3) thumbnail, if requested
    page: int | None = None  # 1-based; None unless the file has several pages
    rgb: NDArray[np.uint8] | None = None  # (H, W, 3), if requested
    pixel_size: float | None = None  # meters per original pixel, if the file records it
    extent: masking.ValidRegion | None = None  # if None, it is detected from `gray`
    shared_gray: NDArray[np.uint8] | None = None  # (H, W), for a deep image; see `intensity`

    @property
    def intensity(self) -> NDArray[np.uint8]:
        """(H, W) gray levels that are comparable between images, as `color` and `rgb` are.

        For a deep image, that needs a loader with `full_color` and an `intensity_scale`.
        Otherwise this is `gray`.
        """
        return self.gray if self.shared_gray is None else self.shared_gray

    @property
    def downscale_factor(self) -> float:
        """Original pixels per pixel of `gray`."""
        return max(self.size) / max(self.gray.shape)

    @functools.cached_property
    def _valid_region(self) -> masking.ValidRegion:
        return self.extent or masking.detect_valid_region(self.gray)

    @property
    def mask(self) -> NDArray[np.bool_] | None:
        """(H, W) valid pixels; None if all are valid."""
        return self._valid_region.mask

    @property
    def background(self) -> int | None:
        """The gray level behind a foreground object such as a logo; None for other images."""
        return self._valid_region.background

    def resize_mask_to(self, image: NDArray[Any]) -> NDArray[np.bool_] | None:
        """Return the entirely valid pixels of a resized copy, such as `color`; or None for all."""
        if self.mask is None or image.shape[:2] == self.mask.shape:
            return self.mask
        coverage = Image.fromarray(self.mask).convert("L")
        size = image.shape[1], image.shape[0]
        resized = np.asarray(coverage.resize(size, Image.Resampling.BOX)) == 255
        return resized if resized.any() else None

    @functools.cached_property
    def bounding_box(self) -> rectangles.Box:
        """The row and column slices that bound the mask."""
        if self.mask is None:
            return slice(0, len(self.gray)), slice(0, self.gray.shape[1])
        return rectangles.compute_bounding_box(self.mask)

    @functools.cached_property
    def inscribed_box(self) -> rectangles.Box:
        """The row and column slices of the largest axis-aligned rectangle inside the mask."""
        return self.bounding_box if self.mask is None else rectangles.find_inscribed_box(self.mask)

    @functools.cached_property
    def valid_crop(self) -> NDArray[np.uint8]:
        """A rectangle of valid pixels, possibly rotated, for methods that take no mask."""
        if self.mask is None or self.mask[self.bounding_box].all():
            return self.gray[self.bounding_box]
        upright = self.gray[self.inscribed_box]
        rotated = rectangles.rectify_rotated_rectangle(self.gray, self.mask)
        if rotated is None or rotated.size < MIN_ROTATED_CROP_GAIN * upright.size:
            return upright
        return rotated

    def compute_cached[T](self, compute: Callable[..., T], *arguments: Hashable) -> T:
        """Return `compute(self, *arguments)`, memoized for all methods. Do not modify it."""
        if (key := (compute, *arguments)) not in self._cache:
            self._cache[key] = compute(self, *arguments)
        result: T = self._cache[key]
        return result

    @functools.cached_property
    def _cache(self) -> dict[Hashable, Any]:
        return {}
