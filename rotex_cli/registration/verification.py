"""Statistics that separate two aligned images of the same object from merely similar ones.

Each function takes both images on one grid, and the mask where both are valid.
"""

import functools
import itertools
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.registration.lucas_kanade import compute_gradients, compute_steepest_descent_images
from rotex_cli.registration.sampling import Samples, ValidMask

SIGNAL_BAND = 0.03, 0.22  # cycles per pixel; resampling and JPEG decorrelate higher frequencies
NOISE_BAND = 0.25, 0.4
HALF_WEIGHT_SNR = 3.0  # a frequency at this multiple of the noise power has half weight
SPECTRAL_LEAKAGE = 0.004  # of the band's mean power
MIN_NOISE_POWER = 2.0  # intensity levels, squared
WINDOW_INSET_PIXELS, WINDOW_RAMP_PIXELS = 1.5, 6  # from the edge of the valid mask
MIN_WINDOW_PIXELS = 256

DEFOCUS_SIGMAS = 1.2, 1.7, 2.4
GRADIENT_SIGMA = 1.2

STROKE_SIGMAS = 1.0, 2.2  # their difference of Gaussians passes the strokes of small text
BLOCK_SIZE = 12  # pixels: about one letter
MIN_BLOCK_ENERGY = 0.25  # relative to a typical block
MAX_ENERGY_RATIO = 2.5  # between the two images, in one block
MIN_MEDIAN_CORRELATION, MAX_CONFLICT_CORRELATION = 0.98, 0.5


class Coherence(NamedTuple):
    common_fraction: float  # of the detail; 1 for a copy
    frequency_count: float  # the effective number of independent frequencies


class Conflicts(NamedTuple):
    block_count: int  # blocks in which the images have different content
    region_count: int  # connected components of those blocks
    compared_count: int  # blocks in which both images have content
    max_extent: float = 0  # the largest width or height of a region, relative to the grid's


def _erode_mask(mask: ValidMask, radius: int) -> ValidMask:
    return cv2.erode(mask, np.ones((2 * radius + 1,) * 2), borderValue=0)


@functools.lru_cache(maxsize=64)
def _get_frequency_bins(height: int, width: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the flat indices of `SIGNAL_BAND` and `NOISE_BAND` in an `rfft2` spectrum."""
    radius = np.hypot(np.fft.rfftfreq(width), np.fft.fftfreq(height)[:, None]).ravel()
    signal, noise = ((radius >= low) & (radius <= high) for low, high in (SIGNAL_BAND, NOISE_BAND))
    return np.flatnonzero(signal), np.flatnonzero(noise)


def _estimate_noise_power(spectrum: NDArray) -> float:
    """Estimate the mean of |spectrum|^2 from its median, which is robust to spectral peaks."""
    return float(np.median(np.abs(spectrum) ** 2)) / np.log(2)


def compute_coherence(first: Samples, second: Samples, valid: ValidMask) -> Coherence:
    """Compute the whitened cross-correlation at zero shift, with a noise floor.

    Plain correlation is dominated by the strongest structure, such as one edge or the period of a
    weave, which other regions share. Here every frequency above the floor has equal weight. With A
    and B the spectra, B scaled to A's power, and N the noise power that only one of them has:

        weight = 1 / (|A|^2 + |B|^2 + 2 floor)
        common_fraction = sum(weight * 2 Re(A conj B)) / sum(weight * (|A|^2 + |B|^2 - N))

    The denominator, times the fraction of the grid in the window, is `frequency_count`.
    """
    edge_distance = cv2.distanceTransform(np.pad(valid, 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    ramp = np.clip((edge_distance - WINDOW_INSET_PIXELS) / WINDOW_RAMP_PIXELS, 0, 1)
    window = np.sin(np.float32(np.pi / 2) * ramp) ** 2
    if (area := window.sum()) < MIN_WINDOW_PIXELS:
        return Coherence(0, 0)
    shape = tuple(cv2.getOptimalDFTSize(side) for side in valid.shape)
    windowed = [(image - np.vdot(image, window) / area) * window for image in (first, second)]
    a, b = np.fft.rfft2(np.array(windowed), shape).reshape(2, -1) / np.linalg.norm(window)
    signal_bins, noise_bins = _get_frequency_bins(*shape)
    a_power, b_power = (
        np.vdot(each[signal_bins], each[signal_bins]).real + 1e-9 for each in (a, b)
    )
    b *= np.sqrt(a_power / b_power)
    a_noise, b_noise = a[noise_bins], b[noise_bins]
    noise_gap = abs(_estimate_noise_power(a_noise) - _estimate_noise_power(b_noise))
    noise = min(_estimate_noise_power(a_noise - b_noise), noise_gap)
    a, b = a[signal_bins], b[signal_bins]
    power = np.abs(a) ** 2 + np.abs(b) ** 2
    floor = HALF_WEIGHT_SNR * noise + SPECTRAL_LEAKAGE * power.mean() + MIN_NOISE_POWER
    weights = 1 / (power + 2 * floor)
    signal = float((power - noise) @ weights)
    if signal <= 0:
        return Coherence(0, 0)
    common = 2 * float((a * b.conj()).real @ weights)
    return Coherence(common / signal, signal * float(area) / (shape[0] * shape[1]))


def match_sharpness(first: Samples, second: Samples, valid: ValidMask) -> Samples:
    """Blur `second` by the largest of `DEFOCUS_SIGMAS` that leaves it as sharp as `first`.

    Sharpness is the energy of the Laplacian divided by that of the gradient.
    """
    interior = _erode_mask(valid, 4)

    def measure_sharpness(image: Samples) -> float:
        gradient = sum(cv2.norm(g, cv2.NORM_L2SQR, interior) for g in compute_gradients(image))
        laplacian = cv2.norm(cv2.Laplacian(image, -1), cv2.NORM_L2SQR, interior)
        return float(laplacian / (gradient + 1e-9))

    min_sharpness = measure_sharpness(first)
    blurred = (cv2.GaussianBlur(second, (0, 0), sigma) for sigma in DEFOCUS_SIGMAS)
    sharp_enough = itertools.takewhile(lambda x: measure_sharpness(x) >= min_sharpness, blurred)
    return [second, *sharp_enough][-1]


def compute_conditioning(first: Samples, second: Samples, valid: ValidMask, dof: int) -> float:
    """Measure how well the common detail constrains `dof` parameters (the aperture problem).

    It is the generalized eigenvalue

        min over motions m of sum((g1 . m) (g2 . m)) / sum((g1 . g2) |m|^2)

    where g1 and g2 are the two images' gradients, whose independent noise cancels. A texture gives
    up to 0.5. A single line, arc or corner gives 0, and would also align with any other.
    """
    interior = _erode_mask(valid, 4)
    (first_dx, first_dy), (second_dx, second_dy) = (
        [g * interior for g in compute_gradients(cv2.GaussianBlur(image, (0, 0), GRADIENT_SIGMA))]
        for image in (first, second)
    )
    normal = (
        compute_steepest_descent_images(first_dx, first_dy, dof)
        @ compute_steepest_descent_images(second_dx, second_dy, dof).T
    ).astype(float)
    tangential = (
        compute_steepest_descent_images(first_dy, -first_dx, dof)
        @ compute_steepest_descent_images(second_dy, -second_dx, dof).T
    ).astype(float)
    total = normal + tangential
    return float(
        np.linalg.eigvals(np.linalg.pinv(total + total.T) @ (normal + normal.T)).real.min()
    )


def count_conflicts(first: Samples, second: Samples, valid: ValidMask) -> Conflicts:
    """Count the blocks in which otherwise identical images both have content, and it differs.

    This rejects differently filled forms of one template. Blocks overlap by half, and are compared
    by normalized correlation.
    """
    interior = _erode_mask(valid, 3)
    a, b = (
        np.subtract(*(cv2.GaussianBlur(image, (0, 0), sigma) for sigma in STROKE_SIGMAS)) * interior
        for image in (first, second)
    )
    centers = (slice(BLOCK_SIZE // 2, None, BLOCK_SIZE // 2),) * 2
    a_energy, b_energy, cross_energy = (
        cv2.blur(product, (BLOCK_SIZE, BLOCK_SIZE))[centers] for product in (a * a, b * b, a * b)
    )
    correlation = cross_energy / np.sqrt(np.maximum(a_energy * b_energy, 1e-12))
    b_energy = b_energy * (a_energy.sum() / (b_energy.sum() + 1e-9))
    weaker, stronger = np.minimum(a_energy, b_energy), np.maximum(a_energy, b_energy)
    typical_energy = (a_energy * b_energy).sum() / (a_energy.sum() + 1e-9)
    is_compared = (weaker > MIN_BLOCK_ENERGY * typical_energy) & (
        stronger < MAX_ENERGY_RATIO * weaker
    )
    compared_count = int(is_compared.sum())
    if not compared_count or np.median(correlation[is_compared]) <= MIN_MEDIAN_CORRELATION:
        return Conflicts(0, 0, compared_count)
    is_conflict = (is_compared & (correlation < MAX_CONFLICT_CORRELATION)).astype(np.uint8)
    boxes = cv2.connectedComponentsWithStats(cv2.dilate(is_conflict, np.ones((5, 5))))[2][1:]
    extents = boxes[:, [cv2.CC_STAT_HEIGHT, cv2.CC_STAT_WIDTH]] / is_conflict.shape
    return Conflicts(int(is_conflict.sum()), len(boxes), compared_count, extents.max(initial=0))
