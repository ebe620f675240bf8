"""Zernike moment magnitudes (Khotanzad and Hong), a baseline of You et al."""

import functools
import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.base import Descriptors
from rotex_cli.features.classical.interest_points import DownscaledMethod, apply_gaussian_blur
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

type Floats = NDArray[np.floating]

GRID_SIDE_PIXELS = 64


def list_moment_orders(max_order: int) -> list[tuple[int, int]]:
    """Return every (n, m) except (0, 0) and (1, 1), which normalization makes constant."""
    return [(n, m) for n in range(2, max_order + 1) for m in range(n % 2, n + 1, 2)]


def evaluate_radial_polynomial(n: int, m: int, rho: Floats) -> Floats:
    """Return R_nm(rho)."""
    total = np.zeros_like(rho)
    for s in range((n - m) // 2 + 1):
        coefficient = (-1) ** s * math.comb(n - s, s) * math.comb(n - 2 * s, (n - m) // 2 - s)
        total += coefficient * rho ** (n - 2 * s)
    return total


@functools.cache
def _build_basis(max_order: int) -> NDArray[np.complex64]:
    """Return the (moments, pixels) conjugate Zernike polynomials, with their normalization."""
    coordinates = (np.arange(GRID_SIDE_PIXELS) + 0.5) * 2 / GRID_SIDE_PIXELS - 1
    points = (coordinates + 1j * coordinates[:, None]).ravel()
    rho, theta = np.abs(points), np.angle(points)
    polynomials = [
        (n + 1) * evaluate_radial_polynomial(n, m, rho) * np.exp(-1j * m * theta)
        for n, m in list_moment_orders(max_order)
    ]
    pixel_area = (2 / GRID_SIDE_PIXELS) ** 2
    return (np.array(polynomials) * (rho <= 1) * pixel_area / math.pi).astype(np.complex64)


def compute_moment_magnitudes(grid: Floats, max_order: int) -> Floats:
    """Return |A_nm| of a square `grid` of `GRID_SIDE_PIXELS`, which circumscribes the unit disk."""
    return np.abs(_build_basis(max_order) @ grid.ravel().astype(np.complex64))


def _compute_mean_and_variance(masses: Floats) -> tuple[float, float]:
    """Return the moments of the index, weighted by the 1-D `masses`."""
    weights, indices = masses / (masses.sum() + 1e-9), np.arange(len(masses))
    mean = weights @ indices
    return float(mean), float(weights @ (indices - mean) ** 2)


@dataclass(frozen=True)
class Zernike(DownscaledMethod):
    name = "zernike"

    order: int = declare_setting(12, 2, 24)
    reach: float = declare_setting(1.8, 1, 4)  # the disk's radius, in radii of gyration

    def extract(self, image: MaskedImage) -> Descriptors:
        """Return the (1, moments) magnitudes of the centered and scaled foreground."""
        gray = self.load_downscaled_gray(image)
        background = np.median(np.concatenate([gray[0], gray[-1], gray[:, 0], gray[:, -1]]))
        contrast = np.abs(apply_gaussian_blur(gray, 1) - background)
        contrast /= contrast.max() + 1e-6
        foreground = np.clip(2.5 * contrast - 0.5, 0, 1)  # suppresses low-contrast noise
        moments = [_compute_mean_and_variance(foreground.sum(axis, float)) for axis in (0, 1)]
        centroid, variances = np.transpose(moments)
        radius = self.reach * math.sqrt(variances.sum()) + 1e-3
        spacing = 2 * radius / GRID_SIDE_PIXELS
        origin = centroid - spacing * (GRID_SIDE_PIXELS - 1) / 2
        grid = cv2.warpAffine(
            apply_gaussian_blur(foreground, spacing / 2),
            np.column_stack([spacing * np.eye(2), origin]),
            (GRID_SIDE_PIXELS, GRID_SIDE_PIXELS),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        )
        return compute_moment_magnitudes(grid, self.order)[None]
