"""How much each cell differs from the rest of the same image.

A uniform texture is close to a stationary Gaussian field, which its power spectrum describes
completely. Dividing the image's spectrum by the root of that power cancels the weave or grain, at
this image's own focus and lighting, and leaves white noise plus the defects.
"""

import functools

import cv2
import numpy as np

from rotex_cli.anomaly.surface import (
    BLACK_LEVEL,
    CELL_PIXELS,
    FloatMap,
    Surface,
    blur_within,
    downsample_map,
    map_blocks,
)
from rotex_cli.features.backbone.fourier import compute_full_spectrum

HIGH_PASS_PIXELS = 33
SPECTRUM_SMOOTHING = 1 / 40  # cycles per pixel over which the periodogram is averaged
POWER_FLOOR = 1e-3  # relative to the mean power
NOISE_VARIANCE = 2e-5  # of log intensity: about the rounding of 8-bit samples
# For each map: the Gaussian sigma of the residual in pixels, and that of its energy in half cells.
SCALES = {"self_spot": (1.3, 0.7), "self_patch": (0.7, 2.0)}
NORMALIZATION_SIGMA = 3.6  # cells over which the residual's usual amplitude is estimated


@functools.lru_cache(maxsize=16)
def _build_low_pass_filters(height: int, width: int) -> FloatMap:
    """Return (height, width) complex gains, whose real and imaginary parts are the two `SCALES`."""
    squares = np.fft.fftfreq(height)[:, None] ** 2 + np.fft.fftfreq(width) ** 2
    first, second = (np.exp(-2 * (np.pi * sigma) ** 2 * squares) for sigma, _ in SCALES.values())
    return np.asarray(first + 1j * second, np.complex64)


def _compute_residual_moments(block: FloatMap) -> FloatMap:
    """Whiten a block. Return its mean absolute and mean squared residual at both `SCALES`."""
    height, width = block.shape
    spectrum = compute_full_spectrum(block)
    kernel = [max(3, int(side * SPECTRUM_SMOOTHING)) | 1 for side in (width, height)]
    periodogram = np.fft.fftshift(np.square(np.abs(spectrum)))
    power = np.fft.ifftshift(cv2.blur(periodogram, kernel))
    power += POWER_FLOOR * power.mean() + NOISE_VARIANCE * block.size
    # Both residuals are real, so one complex transform gives the two.
    spectrum *= _build_low_pass_filters(height, width)
    spectrum *= 1 / np.sqrt(power * block.size)
    residuals = np.abs(cv2.idft(spectrum[..., None].view(np.float32)))
    return np.dstack(
        [downsample_map(moment, CELL_PIXELS // 2) for moment in (residuals, residuals**2)]
    )


def compute_self_contrast(surface: Surface) -> dict[str, FloatMap]:
    """Return a (rows, columns) map for each of `SCALES`: residual amplitude over the usual one."""
    log_intensity = np.log(surface.relative_intensity + np.float32(BLACK_LEVEL))
    detail = log_intensity - cv2.blur(log_intensity, (HIGH_PASS_PIXELS, HIGH_PASS_PIXELS))
    moments = map_blocks(_compute_residual_moments, detail * surface.mask, cv2.BORDER_CONSTANT)
    usual = blur_within(downsample_map(moments[..., :2], 2), surface.cell_mask, NORMALIZATION_SIGMA)
    maps = {}
    for index, (name, (_, sigma)) in enumerate(SCALES.items()):
        energy = cv2.GaussianBlur(moments[..., 2 + index], (0, 0), sigma)
        peak_energy = cv2.dilate(energy, np.ones((2, 2), np.uint8))[1::2, 1::2]
        # The offset makes the ratio 1 on a constant image.
        maps[name] = (np.sqrt(peak_energy) + 0.01) / (usual[..., index] + 0.01)
    return maps
