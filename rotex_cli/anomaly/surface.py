"""The inspected pixels of one image, and the grid of cells on which they are scored."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.masking.rectangles import compute_bounding_box
from rotex_cli.imaging.region import Region, resolve_region

type FloatMap = NDArray[np.float32]  # (rows, columns) or (rows, columns, channels)

CELL_PIXELS = 8
MIN_REGION_PIXELS = 16
BLOCK_ALIGNMENT = 32  # pixels; blocks of equal size share their filters
BLOCK_MARGIN = 16  # pixels of context on each side of a block
MAX_BLOCK_SIDE = 480  # pixels, without the margins
MIN_EXPOSURE = 16  # gray levels; limits the gain on a dark image
BLACK_LEVEL = 0.0625  # relative intensity added before a logarithm, against noise in the dark


def downsample_map(values: NDArray[np.generic], factor: int) -> FloatMap:
    """Return the means of (factor, factor) blocks. Partial blocks repeat the last row or column."""
    height, width = values.shape[:2]
    padded = np.asarray(values, np.float32)
    if height % factor or width % factor:
        padding = 0, -height % factor, 0, -width % factor
        padded = cv2.copyMakeBorder(padded, *padding, cv2.BORDER_REPLICATE)
    size = padded.shape[1] // factor, padded.shape[0] // factor
    return np.asarray(cv2.resize(padded, size, interpolation=cv2.INTER_AREA), np.float32)


def compute_upper_median(values: FloatMap) -> FloatMap:
    """Reduce the first axis. A vectorized sort is several times faster than `np.median`."""
    return np.asarray(np.sort(values, 0)[len(values) // 2])


def blur_within(values: FloatMap, mask: NDArray[np.bool_], sigma: float) -> FloatMap:
    """Return the Gaussian-weighted mean of `values` over `mask` (normalized convolution)."""
    weights = mask.astype(np.float32).reshape(mask.shape + (1,) * (values.ndim - 2))
    sums, totals = (
        cv2.GaussianBlur(array, (0, 0), sigma, borderType=cv2.BORDER_REFLECT).reshape(array.shape)
        for array in (values * weights, weights)
    )
    return np.asarray(sums / (totals + np.float32(1e-6)), np.float32)


def compute_edge_proximity(mask: NDArray[np.bool_]) -> FloatMap:
    """Return the fraction of each cell's neighborhood that is outside `mask` or the grid."""
    inside = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 1.25, borderType=cv2.BORDER_CONSTANT)
    return np.asarray(1 - inside, np.float32)


def map_blocks(
    compute: Callable[[FloatMap], FloatMap], pixels: FloatMap, border_type: int
) -> FloatMap:
    """Apply `compute` to equal, overlapping blocks of `pixels`, and stitch the results.

    `compute` maps a block with its margins to (rows, columns, channels) at a stride that divides
    a cell. The result has that stride too, and covers a whole number of cells.
    """
    margin = BLOCK_MARGIN
    counts = -(-np.array(pixels.shape) // MAX_BLOCK_SIDE)
    sides = -(-np.array(pixels.shape) // (counts * BLOCK_ALIGNMENT)) * BLOCK_ALIGNMENT
    bottom, right = (counts * sides - pixels.shape + margin).tolist()
    padded = cv2.copyMakeBorder(pixels, margin, bottom, margin, right, border_type)
    blocks = [
        compute(padded[top:, left:][: sides[0] + 2 * margin, : sides[1] + 2 * margin])
        for top, left in itertools.product(*map(range, (0, 0), counts * sides, sides, strict=True))
    ]
    stride = (sides[0] + 2 * margin) // len(blocks[0])
    inner = slice(margin // stride, -margin // stride)
    blocks = [block[inner, inner] for block in blocks]
    strips = [np.hstack(row) for row in itertools.batched(blocks, counts[1], strict=True)]
    rows, columns = -(-np.array(pixels.shape) // CELL_PIXELS) * (CELL_PIXELS // stride)
    return np.vstack(strips)[:rows, :columns]


@dataclass(frozen=True)
class Surface:
    """An image cropped to the bounding box of its inspection area."""

    gray: NDArray[np.uint8]  # (H, W)
    rgb: NDArray[np.uint8]  # (H, W, 3)
    mask: NDArray[np.bool_]  # (H, W): the inspection area
    origin: tuple[int, int] = (0, 0)  # x and y of the crop in the image

    @classmethod
    def from_image(cls, image: MaskedImage, region: Region | None = None) -> Surface:
        """Return `region` of an image that was loaded with `full_color`, or all of it.

        The image's own mask is ignored, because it would hide a missing piece.
        """
        assert image.rgb is not None
        height, width = image.gray.shape
        left, top, right, bottom = 0, 0, width, height
        if region is not None:
            edges = np.divide(resolve_region(region, image.size), image.downscale_factor)
            left, top, right, bottom = np.rint(edges).astype(int).tolist()
            if min(right - left, bottom - top) < MIN_REGION_PIXELS:
                raise UnreadableImageError(
                    f"--region is too small: {right - left} x {bottom - top} pixels at the working "
                    f"resolution; give {MIN_REGION_PIXELS} or more per side"
                )
        box = np.s_[top:bottom, left:right]
        gray = image.intensity[box].copy()
        return cls(gray, image.rgb[box].copy(), np.ones(gray.shape, bool), (left, top))

    def crop_to(self, mask: NDArray[np.bool_]) -> Surface:
        """Return the surface that inspects only the (H, W) `mask`, which is not empty."""
        rows, columns = box = compute_bounding_box(mask)
        origin = self.origin[0] + int(columns.start), self.origin[1] + int(rows.start)
        return Surface(self.gray[box], self.rgb[box], mask[box], origin)

    @functools.cached_property
    def cell_mask(self) -> NDArray[np.bool_]:
        """(rows, columns): the cells that are scored."""
        coverage = downsample_map(self.mask, CELL_PIXELS)
        return np.asarray(coverage >= coverage.max() / 2)

    @functools.cached_property
    def cell_colors(self) -> FloatMap:
        """(rows, columns, 3): the mean RGB of each cell."""
        return downsample_map(self.rgb, CELL_PIXELS)

    @functools.cached_property
    def exposure(self) -> float:
        """The interquartile mean of the gray levels."""
        levels = np.sort(self.gray[self.mask][::3], kind="stable")
        quarter = len(levels) // 4
        return max(float(levels[quarter : len(levels) - quarter].mean()), MIN_EXPOSURE)

    @functools.cached_property
    def relative_intensity(self) -> FloatMap:
        """(H, W) intensity divided by `exposure`. Outside the mask it is the nearby mean."""
        intensity = self.gray / np.float32(self.exposure)
        if self.mask.all():
            return intensity
        is_inside = downsample_map(self.mask, CELL_PIXELS) == 1
        nearby = 1 + blur_within(downsample_map(intensity, CELL_PIXELS) - 1, is_inside, 1.5)
        return np.where(self.mask, intensity, cv2.resize(nearby, intensity.shape[::-1]))
