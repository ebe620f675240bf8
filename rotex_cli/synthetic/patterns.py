"""Pattern generators. Each takes a sampler and a side length, and returns a float square."""

import functools
import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.synthetic.sampler import ParameterSampler

SUBPIXEL_BITS = 3  # fractional bits in OpenCV's drawing coordinates


def standardize_image(image: NDArray[np.floating]) -> NDArray[np.floating]:
    image = image.astype(np.float32)
    image -= image.mean()
    return image / (image.std() + np.float32(1e-6))


def apply_blur(image: NDArray[np.floating], sigma: float) -> NDArray[np.floating]:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def generate_value_noise(
    sampler: ParameterSampler, size: int, x_spacing: float, y_spacing: float | None = None
) -> NDArray[np.floating]:
    """Return bicubic value noise of about unit variance, with the given grid spacing in pixels."""
    shape = int(size / (y_spacing or x_spacing)) + 3, int(size / x_spacing) + 3
    control_points = sampler.rng.standard_normal(shape, np.float32)
    return cv2.resize(control_points, (size, size), interpolation=cv2.INTER_CUBIC)


@functools.cache
def _compute_polar_frequencies(size: int) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    u, v = np.fft.rfftfreq(size)[None], np.fft.fftfreq(size)[:, None]
    return np.log(np.hypot(u, v) + 2e-3).astype(np.float32), np.arctan2(v, u).astype(np.float32)


def _generate_warped_grid(
    sampler: ParameterSampler, size: int, warp_amplitude: float
) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
    """Return x and y coordinates from a random origin, displaced by smooth noise (in pixels)."""
    wavelength = sampler.draw_log_uniform(14, 120)
    x, y = np.arange(size, dtype=np.float32) + 300 + 300 * sampler.rng.random((2, 1), np.float32)
    warp_amplitude *= min(1, wavelength / 50)
    return x + warp_amplitude * generate_value_noise(sampler, size, wavelength), y[
        :, None
    ] + warp_amplitude * generate_value_noise(sampler, size, wavelength)


def generate_gaussian_field(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return Gaussian noise with a power-law spectrum and up to three peaks."""
    log_radius, theta = _compute_polar_frequencies(size)
    gain = np.exp(-sampler.draw_uniform(0, 2) * log_radius) * (log_radius > -4.9)
    gain *= sampler.draw_uniform(0, 1.3) / np.linalg.norm(gain)
    for _ in range(sampler.draw_choice([1, 1, 2, 3])):
        power = -(
            ((log_radius - sampler.draw_uniform(-4.4, -1.1)) / sampler.draw_uniform(0.1, 1.3)) ** 2
        )
        if sampler.draw_bernoulli(0.55):
            angle = sampler.draw_choice([0, 0, math.pi / 2, sampler.draw_uniform(0, math.pi)])
            power += (np.cos(2 * (theta - angle)) - 1) * sampler.draw_log_uniform(0.3, 90)
        peak = np.exp(np.maximum(power, -30))
        gain += peak * (sampler.draw_uniform(0.2, 1) / np.linalg.norm(peak))
    noise = sampler.rng.standard_normal((*gain.shape, 2), np.float32).view(np.complex64)[..., 0]
    return np.fft.irfft2(gain * noise, (size, size), norm="ortho")


def generate_grains(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return a dead-leaves pattern of flat or domed convex polygons: pebbles, seeds, nuclei."""
    rng = sampler.rng
    median_radius, log_radius_std = (
        sampler.draw_log_uniform(2, 42),
        sampler.draw_uniform(0, 0.85) ** 2,
    )
    aspect_ratio = sampler.draw_choice(
        [1.0, sampler.draw_log_uniform(1, 1.6), sampler.draw_log_uniform(1, 4)]
    )
    extent = size + 2 * median_radius
    count = (
        int(min(900, extent**2 / (3 * median_radius**2) * sampler.draw_log_uniform(0.08, 3))) + 3
    )
    vertex_count = sampler.draw_choice([3, 4, 5, 6, 14, 14, 14])
    vertex_angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    radial_noise = np.exp(
        sampler.draw_uniform(0, 0.7)
        / vertex_count**0.5
        * rng.standard_normal((count, vertex_count))
    )
    outline = (
        np.cos(vertex_angles) * aspect_ratio + 1j * np.sin(vertex_angles) / aspect_ratio
    ) * radial_noise
    angles = sampler.draw_choice([0.1, 0.5, 9, 9]) * rng.standard_normal((count, 1))
    outline *= median_radius * np.exp(
        log_radius_std * rng.standard_normal((count, 1)) + 1j * angles
    )
    centers = rng.random((count, 1, 2)) * extent - median_radius
    polygons = (outline[..., None].view(float) + centers) * 2**SUBPIXEL_BITS
    labels = np.zeros((size, size), np.uint8)
    for number, polygon in enumerate(polygons.astype(np.int32)):
        cv2.fillConvexPoly(labels, polygon, number % 255 + 1, cv2.LINE_8, SUBPIXEL_BITS)
    intensities = sampler.draw_uniform(0, 0.6) * rng.standard_normal(256) + 1
    intensities[0] = sampler.draw_uniform(-0.7, 1)
    return _shade_regions(sampler, labels, intensities, median_radius, labels > 0)


def generate_cells(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return a Voronoi tessellation of a jittered grid: foam, scales, cracks, crystals."""
    pitch, jitter = sampler.draw_log_uniform(6, 70), sampler.draw_choice([0.05, 0.15, 0.3, 1, 1])
    count = int(size / pitch) + 4
    y, x = np.mgrid[:count, :count] - 1 - sampler.rng.random((2, 1, 1))
    seeds = np.stack([y, x + sampler.draw_choice([0, 0.5]) * (np.arange(count)[:, None] % 2)])
    seeds = (seeds + jitter * sampler.rng.standard_normal(seeds.shape)) * pitch
    non_seeds = np.ones((size, size), np.uint8)
    non_seeds[tuple(seeds.reshape(2, -1).clip(0, size - 1).astype(int))] = 0
    _, labels = cv2.distanceTransformWithLabels(non_seeds, cv2.DIST_L2, 5)
    intensities = sampler.draw_choice([0.05, 0.2, 0.6]) * sampler.rng.standard_normal(
        labels.max() + 1
    )
    return _shade_regions(sampler, labels, intensities, pitch / 2, 1)


def _shade_regions(
    sampler: ParameterSampler,
    labels: NDArray[np.integer],
    intensities: NDArray[np.floating],
    radius: float,
    foreground: NDArray[np.bool_] | int,
) -> NDArray[np.floating]:
    """Render each region with its intensity, plus a profile of the distance to its boundary."""
    is_interior = (labels == np.roll(labels, 1, 0)) & (labels == np.roll(labels, 1, 1))
    depth = cv2.distanceTransform(is_interior.view(np.uint8), cv2.DIST_L2, 5)
    dome = 1 - np.exp(-np.minimum(depth / (0.5 + radius * sampler.draw_log_uniform(0.03, 1)), 20))
    height = sampler.draw_choice([0, 1, 1, 1, -1]) * sampler.draw_uniform(0.3, 2)
    image = intensities.astype(np.float32)[labels] + height * (dome - 0.6) * foreground
    return apply_blur(image.astype(np.float32), 0.6)


def generate_strokes(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return random polylines, isotropic or aligned: fibers, grass, scratches, fur."""
    rng = sampler.rng
    length, width = sampler.draw_log_uniform(6, 260), sampler.draw_choice([1, 1, 1, 2, 2, 3, 4, 7])
    extent = size + length
    count = (
        int(min(1300, extent**2 / (length * (width + 1)) * sampler.draw_log_uniform(0.03, 2))) + 6
    )
    centers = rng.random((count, 2)) * extent - length / 2
    orientation_field = generate_value_noise(sampler, 32, sampler.draw_log_uniform(5, 30))[
        tuple((centers * 32 / size).clip(0, 31).astype(int).T)
    ]
    angles = sampler.draw_choice([0.02, 0.1, 0.3, 9]) * rng.standard_normal(count)
    angles += sampler.draw_choice([0, 0, 0.15, 0.7]) * orientation_field
    angles += sampler.draw_choice(
        [0, 0, 0, np.pi / 2, sampler.draw_uniform(0.3, 1.3)]
    ) * rng.integers(2, size=count)
    curvatures = sampler.draw_choice([0, 0.05, 0.2, 0.6]) * rng.standard_normal((count, 6))
    steps = np.exp(1j * (angles[:, None] + curvatures.cumsum(1))) * length / 6
    paths = (steps * rng.uniform(0.5, 1.5, (count, 1))).cumsum(1)
    paths -= paths.mean(1, keepdims=True)
    lines = ((paths[..., None].view(float) + centers[:, None]) * 2**SUBPIXEL_BITS).astype(np.int32)
    image = np.full((size, size), sampler.draw_choice([0, 0, 100]), np.uint8)
    min_intensity, has_shadow = sampler.draw_uniform(20, 255), sampler.draw_bernoulli(0.35)
    for intensity, batch in zip(
        np.linspace(min_intensity, 255, 6), np.array_split(lines, 6), strict=True
    ):
        if has_shadow:
            cv2.polylines(
                image, list(batch), False, intensity / 5, width + 2, cv2.LINE_8, SUBPIXEL_BITS
            )
        cv2.polylines(image, list(batch), False, intensity, width, cv2.LINE_8, SUBPIXEL_BITS)
    return apply_blur(image.astype(np.float32), 0.5 + 0.15 * width)


def generate_lattice(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return a periodic motif on a warped grid: prints, meshes, knits, lace."""
    width = sampler.draw_log_uniform(4.5, 110)
    height = max(4.0, width * sampler.draw_choice([1, 1, sampler.draw_log_uniform(0.4, 2.5)]))
    motif = sampler.draw_normal_matrix(
        *(sampler.draw_choice([2, 3, 4, 5, 8]) for _ in range(2))
    ).astype(np.float32)
    if sampler.draw_bernoulli(0.4):
        motif = np.block([[motif, motif[:, ::-1]], [motif[::-1], motif[::-1, ::-1]]])
    x, y = _generate_warped_grid(sampler, size, sampler.draw_log_uniform(0.2, 4))
    x = (x / width + sampler.draw_choice([0, 0, 0.5]) * y / height) * motif.shape[1]
    y = y / height * motif.shape[0]
    interpolation = sampler.draw_choice([cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_NEAREST])
    image = cv2.remap(motif, x, y, interpolation, borderMode=cv2.BORDER_WRAP)
    return apply_blur(image, 0.6) * (
        1 + sampler.draw_uniform(0, 0.4) * generate_value_noise(sampler, size, width, height)
    )


def generate_weave(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return interlaced threads with irregular spacing: plain weave, twill, matting."""
    pitch = sampler.draw_log_uniform(3, 36)
    x, y = _generate_warped_grid(sampler, size, sampler.draw_log_uniform(0.3, 3.5))
    spacing_noise, intensity_noise, gap = (
        sampler.draw_uniform(0, 0.3),
        sampler.draw_uniform(0, 0.5),
        sampler.draw_uniform(0, 0.6),
    )
    float_length, period = sampler.draw_choice(
        [(1, 2), (1, 2), (1, 2), (2, 3), (2, 4), (3, 4), (4, 5)]
    )
    x = x / pitch + spacing_noise * generate_value_noise(sampler, size, 2 * pitch, 150)
    y = y / max(3, pitch * sampler.draw_log_uniform(0.5, 2)) + spacing_noise * generate_value_noise(
        sampler, size, 150, 2 * pitch
    )
    threads = []
    for across, along, sign in ((x, y, 1), (y, x, -1)):
        number = np.floor(across)
        section = np.sqrt(np.maximum(0, np.sin(np.pi * (across - number)) - gap))
        elevation = np.cos((along + number) * (2 * np.pi / period)) * sign + (
            float_length / period - 0.5
        )
        intensity = (
            1
            + intensity_noise
            * sampler.rng.standard_normal(512, np.float32)[number.astype(int) & 511]
        )
        threads.append(
            section
            * (1 + sampler.draw_uniform(0.1, 0.9) * elevation)
            * intensity
            * sampler.draw_uniform(0.5, 1)
        )
    return apply_blur(np.maximum(*threads), 0.5)


def generate_bricks(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return staggered rectangles with joints: walls, tiles, planks, grids."""
    height = sampler.draw_log_uniform(7, 60)
    x, y = _generate_warped_grid(sampler, size, sampler.draw_log_uniform(0.1, 2))
    row = (y / height).astype(int)
    shift = (
        sampler.draw_choice([0, 0.5, 0.5]) * row
        + sampler.draw_choice([0, 0.1, 1]) * sampler.rng.random(256)[row & 255]
    )
    labels = ((x / (height * sampler.draw_log_uniform(1, 6)) + shift).astype(int) + 37 * row) & 1023
    return _shade_regions(
        sampler, labels, sampler.draw_log_uniform(0.03, 0.6) * sampler.rng.normal(size=1024), 8, 1
    )


def generate_veins(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return a sawtooth wave with a turbulent phase: wood, marble, ripples, ribs."""
    pitch, wavelength = sampler.draw_log_uniform(4, 70), sampler.draw_log_uniform(15, 120)
    phase = np.arange(size, dtype=np.float32) / pitch * sampler.draw_choice([1, 1, 1, 0.2])
    turbulence = generate_value_noise(
        sampler, size, wavelength, wavelength * sampler.draw_log_uniform(1, 8)
    )
    turbulence += sampler.draw_uniform(0, 0.2) * generate_value_noise(sampler, size, wavelength / 4)
    phase = (
        phase
        + sampler.rng.random()
        + turbulence * (0.02 + sampler.draw_log_uniform(0.01, 0.5) * wavelength / pitch)
    )
    phase -= np.floor(phase)
    skew = sampler.draw_uniform(0.5, 0.92)
    wave = np.minimum(phase / skew, (1 - phase) / (1 - skew)) ** sampler.draw_log_uniform(0.4, 4)
    return apply_blur(
        wave
        * (
            1 + sampler.draw_uniform(0, 0.6) * generate_value_noise(sampler, size, pitch, 6 * pitch)
        ),
        0.5,
    )


def generate_spots(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return multi-scale Gaussian shot noise, uniform or clustered: pores, pits, dust."""
    radius, coverage = sampler.draw_log_uniform(0.7, 4), sampler.draw_log_uniform(0.01, 0.6)
    density = np.exp(
        sampler.draw_uniform(0, 1.2)
        * generate_value_noise(sampler, size, sampler.draw_log_uniform(15, 80))
    )
    image = np.zeros((size, size), np.float32)
    aspect_ratio, weight, weight_ratio = (
        sampler.draw_choice([1, 1, sampler.draw_log_uniform(1, 3)]),
        1.0,
        sampler.draw_log_uniform(0.6, 1.6),
    )
    for _ in range(sampler.draw_choice([1, 2, 3])):
        impulses = sampler.rng.random((size, size), np.float32) < density * (
            coverage / (6 * radius**2)
        )
        layer = cv2.GaussianBlur(
            impulses.astype(np.float32), (0, 0), radius, sigmaY=radius * aspect_ratio
        )
        image += layer * (weight * radius**2)
        radius, weight = min(7, radius * 2), weight * weight_ratio
    return image


def generate_folds(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return fractal noise of five octaves, optionally ridged: foil, rock, bark, cloud."""
    wavelength, decay, aspect_ratio = (
        sampler.draw_log_uniform(10, 110),
        sampler.draw_uniform(0.3, 0.9),
        sampler.draw_log_uniform(1, 4),
    )
    aspect_ratio, is_ridged = sampler.draw_choice([1, 1, aspect_ratio]), sampler.draw_bernoulli(0.7)
    image = np.zeros((size, size), np.float32)
    for octave in range(5):
        noise = generate_value_noise(
            sampler,
            size,
            max(1.5, wavelength / 2**octave),
            max(1.5, aspect_ratio * wavelength / 2**octave),
        )
        image += (np.abs(noise) if is_ridged else noise) * decay**octave
    return image


def generate_maze(sampler: ParameterSampler, size: int) -> NDArray[np.floating]:
    """Return a reaction-diffusion pattern after a few iterations: labyrinths, coral, spots."""
    sigma, bias = sampler.draw_log_uniform(0.8, 4), sampler.draw_uniform(0, 0.8)
    image = sampler.rng.standard_normal((size // 2, size // 2), np.float32)
    for _ in range(sampler.draw_choice([2, 3, 6])):
        image = np.tanh(
            2 * (standardize_image(apply_blur(image, sigma) - apply_blur(image, 2 * sigma)) - bias)
        )
    return cv2.resize(image, (size, size), interpolation=cv2.INTER_CUBIC)


PATTERN_GENERATORS: list[Callable[[ParameterSampler, int], NDArray[np.floating]]] = [
    *[generate_gaussian_field, generate_grains] * 3,
    *[generate_cells, generate_strokes, generate_lattice, generate_weave, generate_folds] * 2,
    *[generate_bricks, generate_veins, generate_spots, generate_maze],
]
