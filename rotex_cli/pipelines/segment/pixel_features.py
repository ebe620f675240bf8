"""Multi-scale intensity, color and energy features, on a grid of every second pixel."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

STRIDE = 2  # pixels between grid points
CONTEXT_COUNT = 8  # features after the colors
ENERGY_COUNT = 3  # the last of those are logarithms of band energies
ENERGY_FLOOR = 0.5  # squared intensity levels


class PixelFeatures(NamedTuple):
    """Features of a (C, H, W) image on an (h, w) grid. C is 1 for luma alone, or 3 for YCrCb."""

    # (D, h, w): the C channels at sigma 1 px, the same at sigma 2.4 px, and then context features.
    values: NDArray[np.float32]
    gradient: NDArray[np.float32]  # (h, w) magnitude, in intensity levels per grid step
    roughness: NDArray[np.float32]  # (h, w) RMS luma in the middle bands, which exclude noise


def blur_map(values: NDArray[np.float32], sigma: float) -> NDArray[np.float32]:
    """Return an (h, w) map under a Gaussian filter that is truncated at 2.5 `sigma`."""
    size = 2 * int(2.5 * sigma + 0.5) + 1
    return np.asarray(cv2.GaussianBlur(values, (size, size), sigma))


def downsample_map[T: np.generic](values: NDArray[T], factor: int = STRIDE) -> NDArray[T]:
    """Return the means of the `factor` x `factor` blocks of an (H, W) map, partial ones too."""
    height, width = values.shape
    if height % factor or width % factor:
        values = np.pad(values, [(0, -height % factor), (0, -width % factor)], "edge")
    size = values.shape[1] // factor, len(values) // factor
    return np.asarray(cv2.resize(np.asarray(values), size, interpolation=cv2.INTER_AREA))


def upsample_map[T: np.generic](
    values: NDArray[T], factor: int, shape: tuple[int, ...]
) -> NDArray[T]:
    """Invert `downsample_map` by bilinear interpolation, and crop the result to `shape`."""
    enlarged = cv2.resize(np.asarray(values), None, fx=factor, fy=factor)
    return np.asarray(enlarged)[: shape[0], : shape[1]]


def blur_widely(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return an (h, w) map under a Gaussian filter with a sigma of 16, computed when reduced."""
    return upsample_map(blur_map(downsample_map(values, 4), 4), 4, values.shape)


def dilate_map[T: np.generic](values: NDArray[T], diameter: int = 3) -> NDArray[T]:
    """Return the maximum of an (h, w) map within a disk around each point."""
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (diameter, diameter))
    return np.asarray(cv2.dilate(np.asarray(values), kernel))


def erode_mask(mask: NDArray[np.bool], diameter: int = 3) -> NDArray[np.bool]:
    """Return the points of an (h, w) mask around which a disk lies within the mask."""
    return np.asarray(dilate_map((~mask).view(np.uint8), diameter) == 0)


def compute_pixel_features(channels: NDArray[np.uint8]) -> PixelFeatures:
    """Return the features of a (C, H, W) image whose first channel is luma."""
    originals = channels.astype(np.float32)
    denoised = [blur_map(channel, 1) for channel in originals]
    fine = [downsample_map(channel) for channel in denoised]
    medium = [blur_map(channel, 1) for channel in fine]
    luma = medium[0]
    coarse = blur_map(luma, 1.8)
    surround = blur_map(coarse, 3.5)
    illumination = blur_widely(surround)
    energies = [
        blur_map(downsample_map(np.square(originals[0] - denoised[0])), 1.5),
        blur_map(np.square(fine[0] - luma), 2),
        blur_map(np.square(luma - coarse), 3),
    ]
    context = [
        coarse,
        surround - luma,
        illumination - luma,
        dilate_map(luma, 7),
        -dilate_map(-luma, 7),
        *(np.log(energy + ENERGY_FLOOR) for energy in energies),
    ]
    derivatives = (
        cv2.Sobel(channel, -1, order, 1 - order, scale=1 / 8)
        for channel in medium
        for order in (0, 1)
    )
    return PixelFeatures(
        np.array([*fine, *medium, *context]),
        np.sqrt(sum(np.square(derivative) for derivative in derivatives), dtype=np.float32),
        np.sqrt(energies[1] + energies[2]),
    )
