"""Applying `--region` to a decoded image, for the commands that compare windows."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from rotex_cli.errors import UnreadableImageError
from rotex_cli.features.regions.method import Regions
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.masking import ValidRegion
from rotex_cli.imaging.region import Region, resolve_region


def get_region_bounds(image: MaskedImage, region: Region | None) -> NDArray[np.int64]:
    """Return the left, top, right and bottom of `region`, or of `image`, in original pixels."""
    bounds = np.array(resolve_region(region, image.size) if region else (0, 0, *image.size))
    width, height = bounds[2:] - bounds[:2]
    if min(width, height) < Regions.min_side_pixels:
        raise UnreadableImageError(
            f"{width} x {height} pixels is too small to show a material; "
            f"give {Regions.min_side_pixels} or more a side"
        )
    return bounds


def restrict_to_region(image: MaskedImage, region: Region | None) -> MaskedImage:
    """Return `image` with everything outside `region` masked."""
    if region is None:
        return image
    bounds = get_region_bounds(image, region) / image.downscale_factor
    left, top, right, bottom = np.rint(bounds).astype(int)
    mask = np.zeros(image.gray.shape, bool)
    mask[top:bottom, left:right] = True
    if image.mask is not None:
        mask &= image.mask
    if not mask.any():
        raise UnreadableImageError("--region lies wholly in the masked border; choose another")
    return replace(image, extent=ValidRegion(mask))
