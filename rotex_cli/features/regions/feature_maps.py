"""The feature maps of one pyramid level, on a grid of `CELL_SIZE`-pixel cells.

Intensities enter on a fixed scale, and are not standardized per image. A cell's features therefore
depend only on its neighborhood, and are the same in a patch, a mosaic or a block of a large image.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.backbone import weights
from rotex_cli.features.backbone.cell_responses import iterate_band_responses, round_frame_side
from rotex_cli.features.backbone.filter_bank import (
    BAND_COUNT,
    CELL_SIZE,
    ORIENTATION_COUNT,
)
from rotex_cli.features.backbone.layers import TextonLayers
from rotex_cli.features.backbone.local_invariants import (
    CHANNEL_COUNT,
    ENERGY_CHANNELS,
    INTENSITY_CHANNEL,
    NEIGHBORHOOD_OFFSETS,
    ROUGHNESS_CHANNEL,
    compute_local_invariants,
)
from rotex_cli.imaging.image import MaskedImage

WEIGHTS_NAME = "regions"
INTENSITY_SCALE = 50.0  # gray levels per unit of a frame: a typical standard deviation
NORMALIZATION_CELLS = 7  # the side of the neighborhood that defines local contrast
ENERGY_FLOOR = 0.005
AMPLITUDE_BAND_COUNT = 4
BORDER_CELLS = 4  # of reflection around a level, against the FFT's wraparound
FILL_WINDOW = 33, 33  # pixels from which those outside the mask take their intensity
CHUNK_POINTS = 1024  # processed together, so that the intermediate arrays stay in cache


@functools.cache
def get_texton_layers() -> TextonLayers:
    return TextonLayers(weights.load_weights(WEIGHTS_NAME))


def _fill_outside_mask(gray: NDArray[np.uint8], mask: NDArray[np.bool]) -> NDArray[np.float32]:
    """Replace the pixels outside `mask` by the local mean inside, so that its edge is invisible."""
    valid, mean = mask.astype(np.float32), np.float32(gray[mask].mean() if mask.any() else 0)
    sums = cv2.blur((gray - mean) * valid, FILL_WINDOW)
    return np.where(mask, gray, mean + sums / (cv2.blur(valid, FILL_WINDOW) + np.float32(1e-3)))


def _average_cells(image: NDArray[np.uint8]) -> NDArray[np.uint8]:
    bottom, right = (-side % CELL_SIZE for side in image.shape[:2])
    padded = cv2.copyMakeBorder(image, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
    return cv2.resize(
        padded, None, fx=1 / CELL_SIZE, fy=1 / CELL_SIZE, interpolation=cv2.INTER_AREA
    )


def _normalize_by_neighborhood(invariants: NDArray[np.float32], column_step: int) -> None:
    """Make the energy and intensity channels relative to their neighborhood, in place."""
    vertical = np.full(NORMALIZATION_CELLS, 1 / NORMALIZATION_CELLS, np.float32)
    radius = NORMALIZATION_CELLS / column_step / 2  # in columns of points
    offsets = np.arange(-round(radius - 0.25), round(radius - 0.25) + 1, dtype=np.float32)
    horizontal = (radius + 0.5 - np.abs(offsets)).clip(0, 1) / (2 * radius)

    def average_neighborhood(values: NDArray[np.float32]) -> NDArray[np.float32]:
        return cv2.sepFilter2D(values, -1, horizontal, vertical, borderType=cv2.BORDER_REFLECT)

    energy = average_neighborhood(np.exp(invariants[ENERGY_CHANNELS]).sum(0)) + ENERGY_FLOOR
    log_energy, intensity = np.log(energy), invariants[INTENSITY_CHANNEL]
    invariants[ENERGY_CHANNELS] -= log_energy
    invariants[ROUGHNESS_CHANNEL] -= log_energy
    np.tanh((intensity - average_neighborhood(intensity)) / energy, out=intensity)


@dataclass(frozen=True)
class FeatureLevel:
    """An image at one scale, whose feature maps are computed on first use.

    Texture maps have one point per cell. With `is_sparse`, they have one point per horizontal pair
    of cells, on a checkerboard, which halves their cost but adds sampling noise.
    """

    gray: NDArray[np.uint8]
    rgb: NDArray[np.uint8] | None = None
    mask: NDArray[np.bool] | None = None
    is_sparse: bool = False

    @classmethod
    def from_image(cls, image: MaskedImage, is_sparse: bool = False) -> Self:
        return cls(image.intensity, image.rgb, image.mask, is_sparse)

    def rescale_level(self, scale: float) -> Self:
        size = tuple(max(1, round(side * scale)) for side in self.gray.shape[::-1])
        if size == self.gray.shape[::-1]:
            return self
        interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        resize = functools.partial(cv2.resize, dsize=size, interpolation=interpolation)
        if (1 / scale).is_integer() and scale * min(self.gray.shape) >= 1:
            # Block means are five times as fast as the general case, and within half a pixel of it.
            resize = functools.partial(resize, dsize=None, fx=scale, fy=scale)
        rgb = None if self.rgb is None else resize(self.rgb)
        mask = None if self.mask is None else resize(self.mask * np.uint8(255)) == 255
        return replace(self, gray=resize(self.gray), rgb=rgb, mask=mask)

    def crop_level(self, box: tuple[slice, slice]) -> Self:
        rgb = None if self.rgb is None else self.rgb[box]
        mask = None if self.mask is None or self.mask[box].all() else self.mask[box]
        return replace(self, gray=self.gray[box], rgb=rgb, mask=mask)

    @property
    def grid_shape(self) -> tuple[int, int]:
        """The numbers of rows and columns of cells."""
        return math.ceil(len(self.gray) / CELL_SIZE), math.ceil(self.gray.shape[1] / CELL_SIZE)

    @property
    def column_step(self) -> int:
        """The number of columns of cells per column of points."""
        return 2 if self.is_sparse else 1

    def _build_frame(self) -> NDArray[np.float32]:
        """Return the level with reflected borders, at zero mean, in units of `INTENSITY_SCALE`."""
        gray = self.gray if self.mask is None else _fill_outside_mask(self.gray, self.mask)
        border = BORDER_CELLS * CELL_SIZE
        before = border - CELL_SIZE // 2  # puts each sample at the center of its cell
        bottom, right = (round_frame_side(side + 2 * border) - side - before for side in gray.shape)
        padded = cv2.copyMakeBorder(gray, before, bottom, before, right, cv2.BORDER_REFLECT_101)
        frame = np.subtract(padded, cv2.mean(padded)[0], dtype=np.float32)
        frame *= 1 / INTENSITY_SCALE
        return frame

    def compute_invariants(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the (CHANNEL_COUNT, rows, point columns) local invariants, which depend on neither
        brightness nor contrast, and the (rows, point columns) mean amplitude in gray levels."""
        frame, (row_count, column_count) = self._build_frame(), self.grid_shape
        rows = BORDER_CELLS + np.arange(row_count)[:, None]
        columns = (
            BORDER_CELLS + np.arange(0, column_count, self.column_step) + rows % self.column_step
        )
        cell_indices = (rows * (frame.shape[1] // CELL_SIZE) + columns).ravel()
        pixel_indices = (CELL_SIZE * (rows * frame.shape[1] + columns)).ravel()
        neighbor_offsets = NEIGHBORHOOD_OFFSETS @ [[frame.shape[1]], [1]]

        bands = [band.reshape(ORIENTATION_COUNT, -1) for band in iterate_band_responses(frame)]
        invariants = np.empty((CHANNEL_COUNT, columns.size), np.float32)
        energies = np.empty((BAND_COUNT, columns.size), np.float32)
        for start in range(0, columns.size, CHUNK_POINTS):
            chunk = np.s_[..., start : start + CHUNK_POINTS]
            neighborhoods = frame.take(pixel_indices[chunk] + neighbor_offsets, mode="clip")
            responses = np.empty((BAND_COUNT, ORIENTATION_COUNT, neighborhoods.shape[1]), "c8")
            for band, samples in zip(bands, responses, strict=True):
                band.take(cell_indices[chunk], axis=1, out=samples, mode="clip")
            (invariants[chunk],), (energies[chunk],) = compute_local_invariants(
                responses[None], neighborhoods[None]
            )
        invariants = invariants.reshape(CHANNEL_COUNT, *columns.shape)
        _normalize_by_neighborhood(invariants, self.column_step)
        amplitude = energies[:AMPLITUDE_BAND_COUNT].sum(0) * (
            INTENSITY_SCALE / AMPLITUDE_BAND_COUNT
        )
        return invariants, amplitude.reshape(columns.shape)

    @functools.cached_property
    def texture_maps(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """(rows, point columns, textons) activations, and (rows, point columns, 1) amplitudes."""
        layers, (invariants, amplitude) = get_texton_layers(), self.compute_invariants()
        invariants = invariants.reshape(CHANNEL_COUNT, -1)
        activations = np.empty((amplitude.size, layers.texton_count), np.float32)
        for start in range(0, amplitude.size, CHUNK_POINTS):
            chunk = slice(start, start + CHUNK_POINTS)
            layers.compute_activations(invariants[:, chunk], out=activations[chunk])
        return activations.reshape(*amplitude.shape, -1), amplitude[..., None]

    @functools.cached_property
    def lab(self) -> NDArray[np.float32]:
        """(3, rows, columns) CIELAB: lightness from 0 to 255, then a and b (0 for gray)."""
        means = _average_cells(self.gray if self.rgb is None else self.rgb)
        means = cv2.cvtColor(means, cv2.COLOR_GRAY2RGB) if self.rgb is None else means
        lab = (
            cv2.cvtColor(means, cv2.COLOR_RGB2LAB).transpose(2, 0, 1).astype(np.float32, order="C")
        )
        lab[1:] -= 128
        return lab

    @functools.cached_property
    def valid_cells(self) -> NDArray[np.float32] | None:
        """(rows, columns): 1 where a cell and its neighbors are inside the mask, otherwise 0."""
        if self.mask is None:
            return None
        is_inside = (_average_cells(self.mask * np.uint8(255)) == 255).astype(np.uint8)
        return cv2.erode(is_inside, np.ones((3, 3), np.uint8)).astype(np.float32)
