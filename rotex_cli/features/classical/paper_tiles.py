"""The equalized 128-pixel tiles that the methods of Fountain, Tan and Baker share."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.base import Method
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging import resampling
from rotex_cli.imaging.image import MaskedImage

TILE_SIDE_PIXELS = 128
MIN_CROP_COVERAGE = 0.9  # of the mask's or the requested tiles' area, for the valid crop to suffice


@dataclass(frozen=True)
class TiledMethod(Method):
    version = 3

    equalize: bool = True
    tiles: int = declare_setting(9, 1, 256)

    def extract_tiles(self, image: MaskedImage, min_side: int = 1) -> NDArray[np.uint8]:
        """Return (N, h, w) tiles of the valid crop, padded by reflection to `min_side`."""
        tiles = image.compute_cached(_sample_tiles, self.tiles, self.equalize)
        if min(tiles.shape[1:]) >= min_side:
            return tiles
        padding = [(0, max(0, min_side - side)) for side in tiles.shape[1:]]
        return np.pad(tiles, [(0, 0), *padding], "symmetric")

    def extract_masked_tiles(
        self, image: MaskedImage, min_side: int = 1
    ) -> tuple[NDArray[np.uint8], NDArray[np.bool_] | None]:
        """Return (N, h, w) tiles and their masks, or None for the masks if all pixels are valid.

        If the valid crop omits much of a small field of view, the tiles cover the whole field, and
        invalid pixels take their tile's mean intensity.
        """
        if image.mask is not None:
            required_area = min(np.count_nonzero(image.mask), self.tiles * TILE_SIDE_PIXELS**2)
            if image.valid_crop.size < MIN_CROP_COVERAGE * required_area:
                return image.compute_cached(_sample_masked_tiles, self.tiles, self.equalize)
        return self.extract_tiles(image, min_side), None


def _sample_masked_tiles(
    image: MaskedImage, max_count: int, equalize: bool
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    assert image.mask is not None
    tiles = resampling.sample_crops(image.gray[image.bounding_box], TILE_SIDE_PIXELS, max_count)
    masks = resampling.sample_crops(image.mask[image.bounding_box], TILE_SIDE_PIXELS, max_count)
    if equalize and masks.any():
        tiles[masks] = resampling.equalize_histogram(tiles[masks])
    for tile, mask in zip(tiles, masks, strict=True):
        tile[~mask] = round(tile[mask].mean()) if mask.any() else 0
    return tiles, masks


def _sample_tiles(image: MaskedImage, max_count: int, equalize: bool) -> NDArray[np.uint8]:
    tiles = resampling.sample_crops(image.valid_crop, TILE_SIDE_PIXELS, max_count)
    return resampling.equalize_histogram(tiles) if equalize else tiles
