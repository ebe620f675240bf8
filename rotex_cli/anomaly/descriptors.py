"""Cell descriptors in which a defect stands out.

The descriptors of `regions` are trained to ignore a spot or a scratch. These are measurements: log
band amplitudes, log intensity and chroma, followed by the deviation of each from its median along
the texture's dominant orientation. Orientations are relative to that one, and intensities to the
exposure, so neither a rotation nor the exposure changes them.
"""

import itertools
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.surface import (
    BLACK_LEVEL,
    CELL_PIXELS,
    FloatMap,
    Surface,
    blur_within,
    compute_upper_median,
    downsample_map,
    map_blocks,
)
from rotex_cli.features.backbone.cell_responses import iterate_band_responses
from rotex_cli.features.backbone.filter_bank import ANGLES, CELL_SIZE, ORIENTATION_COUNT
from rotex_cli.features.dino.method import Dino

# For each grid: its stride in cells, and the floor of its amplitudes, relative to the exposure.
GRIDS = {"fine": (1, 0.024), "coarse": (2, 0.008)}
ORIENTATION_BANDS = 3  # the finest bands, which determine the dominant orientation
COLOR_WEIGHT = 1.2  # of log intensity and log color ratios, against log amplitudes
SOLID_PATCH_SIDES = 3, 5  # pixels
POOLING_SIGMA = 0.75  # in strides
# Merges the orientations that a reflection about the dominant orientation exchanges.
MIRROR_FOLD = np.equal.outer(range(4), [0, 1, 2, 3, 2, 1]) / np.sqrt([[1], [2], [2], [1]])

TOKEN_PIXELS = 12.8  # of the image, per side of a DINOv2 patch
MIN_TOKENS_PER_SIDE, MAX_TOKEN_COUNT = 4, 600
TOKEN_DEPTHS = 0.25, 0.5, 0.75  # the layers that are used, as fractions of the network's depth


class DescriptorGrid(NamedTuple):
    values: FloatMap  # (rows, columns, dimensions)
    mask: NDArray[np.bool_]  # (rows, columns): the descriptors inside the inspection area


def _compute_amplitudes(block: FloatMap) -> FloatMap:
    """Return the (rows, columns, bands * orientations) mean filter amplitudes of the cells."""
    centered = np.roll(block - block.mean(), -(CELL_SIZE // 2), (0, 1))
    stacks = (np.abs(band).reshape(-1, band.shape[2]) for band in iterate_band_responses(centered))
    means = np.concatenate([downsample_map(stack, CELL_PIXELS // CELL_SIZE) for stack in stacks])
    return means.reshape(-1, len(block) // CELL_PIXELS, means.shape[1]).transpose(1, 2, 0)


def _estimate_orientation(amplitudes: FloatMap) -> float:
    """Return the direction of strongest variation in radians, from (cells, channels) amplitudes."""
    fine = amplitudes.reshape(len(amplitudes), -1, ORIENTATION_COUNT)[:, :ORIENTATION_BANDS]
    return float(np.angle(np.sqrt(fine).sum((0, 1)) @ np.exp(2j * ANGLES)) / 2)


def _build_steering_matrix(orientation: float) -> FloatMap:
    """Return the (6, 4) trigonometric interpolation to angles relative to `orientation`."""
    offsets = ANGLES[:, None] + orientation - ANGLES
    kernel = 1 + 2 * np.cos(2 * offsets) + 2 * np.cos(4 * offsets) + np.cos(6 * offsets)
    return np.asarray((MIRROR_FOLD @ kernel).T / ORIENTATION_COUNT, np.float32)


def _subtract_line_medians(grid: DescriptorGrid, orientation: float) -> FloatMap:
    """Subtract from each descriptor the median of its line of cells, normal to `orientation`.

    A defect that fills most of a line shifts its median. The line's good cells, which are much
    nearer to the median of the whole grid, use that one.
    """
    rows, columns = np.nonzero(grid.mask)
    distances = columns * np.cos(orientation) + rows * np.sin(orientation)
    lines = np.rint(distances - distances.mean() % 1).astype(np.intp)
    order = np.argsort(lines, kind="stable")
    values = grid.values[grid.mask]
    values -= compute_upper_median(values[:: len(values) // 1024 + 1])
    line_medians = np.empty_like(values)
    for members in np.split(order, np.flatnonzero(np.diff(lines[order])) + 1):
        line_medians[members] = compute_upper_median(values[members])
    line_medians[np.vecdot(line_medians, line_medians) > 4 * np.vecdot(values, values)] = 0
    residuals = np.zeros_like(grid.values)
    residuals[grid.mask] = values - line_medians
    return residuals


def _compute_log_color(surface: Surface) -> FloatMap:
    """Return (rows, columns, 3): log intensity and two opponent log ratios of the channels."""
    log_rgb = np.log(surface.cell_colors / surface.exposure + 2 * BLACK_LEVEL)
    red, green, blue = log_rgb.transpose(2, 0, 1)
    intensity = np.log(downsample_map(surface.relative_intensity, CELL_PIXELS) + BLACK_LEVEL)
    return np.dstack([intensity, red - green, blue - (red + green) / 2])


def compute_filter_descriptors(surface: Surface) -> dict[str, DescriptorGrid]:
    """Return the "fine" grid, at a stride of one cell, and the "coarse" one, at two."""
    amplitudes = map_blocks(_compute_amplitudes, surface.relative_intensity, cv2.BORDER_REFLECT_101)
    measurements = np.dstack([amplitudes, _compute_log_color(surface)])
    orientation = _estimate_orientation(measurements[surface.cell_mask][:, :-3])
    steering, grids = _build_steering_matrix(orientation), {}
    for name, (stride, amplitude_floor) in GRIDS.items():
        mask = downsample_map(surface.cell_mask, stride) > 0
        pooled = blur_within(downsample_map(measurements, stride), mask, POOLING_SIGMA)
        log_amplitudes = np.log(pooled[..., :-3] + amplitude_floor)
        steered = (log_amplitudes.reshape(-1, ORIENTATION_COUNT) @ steering).reshape(
            *mask.shape, -1
        )
        absolute = DescriptorGrid(np.dstack([steered, pooled[..., -3:] * COLOR_WEIGHT]), mask)
        relative = _subtract_line_medians(absolute, orientation)
        grids[name] = DescriptorGrid(np.dstack([absolute.values, relative]), mask)
    return grids


def compute_intensity_descriptors(surface: Surface) -> DescriptorGrid:
    """Return each cell's color, and the levels of its darkest and its brightest solid patches.

    On a rough texture a solid mark adds no contrast, but no good patch of its size is as dark.
    """
    cell, center = np.ones((CELL_PIXELS, CELL_PIXELS), np.uint8), CELL_PIXELS // 2
    gray = cv2.convertScaleAbs(surface.relative_intensity, alpha=surface.exposure)
    intensity = np.pad(gray, (0, center), "edge")
    rows, columns = surface.cell_mask.shape
    levels = []
    for side in SOLID_PATCH_SIDES:
        patch = np.ones((side, side), np.uint8)
        darkest = cv2.erode(cv2.dilate(intensity, patch), cell)
        brightest = cv2.dilate(cv2.erode(intensity, patch), cell)
        levels += [
            level[center::CELL_PIXELS, center::CELL_PIXELS] for level in (darkest, brightest)
        ]
    log_levels = np.log(
        np.dstack(levels)[:rows, :columns] / np.float32(surface.exposure) + BLACK_LEVEL
    )
    return DescriptorGrid(np.dstack([log_levels, _compute_log_color(surface)]), surface.cell_mask)


def compute_token_descriptors(surface: Surface, dino: Dino) -> DescriptorGrid:
    """Return DINOv2's patch tokens at `TOKEN_DEPTHS`, each standardized, concatenated."""
    sides = np.array(surface.mask.shape) / TOKEN_PIXELS
    sides *= min(1, np.sqrt(MAX_TOKEN_COUNT / sides.prod()))
    rows, columns = (
        np.rint(sides).clip(MIN_TOKENS_PER_SIDE, MAX_TOKEN_COUNT // 4).astype(int).tolist()
    )
    coverage = cv2.resize(
        surface.mask.astype(np.float32), (columns, rows), interpolation=cv2.INTER_AREA
    )
    mask = coverage >= coverage.max() / 2
    with dino.open_network() as network:
        size = columns * network.patch_size, rows * network.patch_size
        interpolation = cv2.INTER_CUBIC if size[0] > surface.mask.shape[1] else cv2.INTER_AREA
        rgb = cv2.resize(surface.rgb, size, interpolation=interpolation)
        layers = {int(np.ceil(depth * network.layer_count)) for depth in TOKEN_DEPTHS}
        outputs = itertools.islice(network.iterate_layers(rgb, mask), max(layers))
        tokens = np.vstack(
            [
                output[:, 1:] / output[:, 1:].std(0)
                for layer, output in enumerate(outputs, 1)
                if layer in layers
            ]
        )
    values = np.zeros((rows, columns, len(tokens)), np.float32)
    values[mask] = tokens.T
    return DescriptorGrid(values, mask)
