"""Resampling a reference image on a candidate's pixel grid, one bounded window at a time."""

import dataclasses
import functools
import math
from collections.abc import Callable

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.pipelines.dupes.comparison.channels import (
    ChannelLayout,
    NativeImage,
    Window,
    split_into_windows,
)
from rotex_cli.registration.transform import Transform, make_rectangle, make_scaling

type Interpolator = Callable[[NDArray, NDArray, tuple[int, int]], NDArray]  # plane, matrix, size

MIN_REDUCTION = 1.05  # reference pixels per candidate pixel, from which a copy may be antialiased
SAMPLE_WINDOW_SIDE, MAX_SAMPLE_WINDOWS = 128, 12  # smaller images are sampled whole
MAX_REFERENCE_PIXELS = 2048  # the side of the reference region that one window may need
ANTIALIAS_SIGMAS = 0.25, 0.5  # candidate pixels; the basis of the filter of a reduced copy
FILTER_MARGIN = 4  # candidate pixels that are added on each side of a window
INNER = (slice(FILTER_MARGIN, -FILTER_MARGIN),) * 2  # removes that margin
EDGE_PIXELS = 1.5  # interpolation mixes the image with its padding over this distance


def _interpolate_plane(
    flag: int, sigmas: NDArray | None, plane: NDArray, matrix: NDArray, size: tuple[int, int]
) -> NDArray:
    if sigmas is not None:
        plane = cv2.GaussianBlur(plane, (0, 0), sigmas[0], None, sigmas[1])
    flags = flag | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(plane, matrix, size, None, flags, cv2.BORDER_REPLICATE)


def _average_boxes(plane: NDArray, matrix: NDArray, size: tuple[int, int]) -> NDArray:
    """Average the pixels whose centers lie in each output pixel, for an axis-aligned `matrix`."""
    if not matrix[0, 0]:
        return _average_boxes(plane.T, matrix[::-1], size)
    x, y = (
        np.floor(matrix[axis, axis] * (np.arange(size[axis] + 1) - 0.5) + matrix[axis, 2] + 1)
        .clip(0, plane.shape[1 - axis])
        .astype(int)
        for axis in (0, 1)
    )
    sums = np.diff(np.diff(cv2.integral(plane, sdepth=cv2.CV_64F)[y][:, x], axis=0))
    areas = np.outer(np.diff(y), np.diff(x))
    nearest = _interpolate_plane(cv2.INTER_NEAREST, None, plane, matrix, size)
    return np.divide(sums, areas, out=nearest, where=areas != 0)


class ReferenceWarp:
    """Resamples `reference` on windows of `candidate`, whose pixels `transform` maps onto it."""

    def __init__(
        self,
        candidate: NativeImage,
        reference: NativeImage,
        transform: Transform,
        layout: ChannelLayout | None = None,
    ) -> None:
        self.candidate, self.reference, self.transform = candidate, reference, transform
        self.layout = layout or ChannelLayout.from_images(candidate, reference)
        self._estimate_plain_colors()

    @property
    def is_resampled(self) -> bool:
        """False if every candidate pixel coincides with a reference pixel."""
        matrix = self.transform.matrix
        return not (np.array_equal(matrix, np.rint(matrix)) and (self.steps == 1).all())

    @property
    def steps(self) -> NDArray[np.float64]:
        """Reference pixels per candidate pixel, along the reference's x and y axes."""
        return np.linalg.norm(self.transform.matrix[:2, :2], axis=1)

    @property
    def max_window_side(self) -> int:
        return max(2, int(MAX_REFERENCE_PIXELS / max(4, *self.steps) / 16)) * 16

    def compute_outside_distance(self, index: tuple[slice, slice]) -> NDArray[np.float32]:
        """Return the signed distance of candidate pixels from the reference's frame, (H, W).

        It is in candidate pixels, and negative inside.
        """
        y, x = (
            np.arange(*part.indices(side), dtype=np.float32) + 0.5
            for part, side in zip(index, self.candidate.size[::-1], strict=True)
        )
        horizontal, vertical = (
            (np.abs(a * x + (b * y + c - side / 2)[:, None]) - side / 2) / step
            for (a, b, c), side, step in zip(
                self.transform.matrix[:2].tolist(),
                self.reference.size,
                self.steps.tolist(),
                strict=True,
            )
        )
        return np.maximum(horizontal, vertical)

    @property
    def edge_width(self) -> float:
        return EDGE_PIXELS * (1 + max(0, 1 / self.steps.min() - 1)) if self.is_resampled else 0

    def _estimate_plain_colors(self) -> None:
        """Estimate the candidate's color outside the reference, and under its transparent part."""
        index = self.candidate.sparse_slices
        distance = self.compute_outside_distance(index)
        # A slight rotation leaves only slivers of padding, within the edge's width.
        is_outside = distance > (self.edge_width if distance.max() > self.edge_width else 0)
        self.padding = None
        needs_background = self.reference.has_transparency and not self.layout.has_alpha
        if not (is_outside.any() or needs_background):
            return
        channels = self.layout.read_channels(self.candidate, index)
        if is_outside.any():
            self.padding = np.median(channels[:, is_outside], axis=1)
        if needs_background:
            rows, columns = np.nonzero(distance < 0)
            points = self.transform((columns + 1j * rows) * index[0].step + (0.5 + 0.5j))
            x, y = np.clip([points.real, points.imag], 0, np.c_[list(self.reference.size)] - 1)
            is_clear = self.reference.read_alpha((y.astype(int), x.astype(int))) == 0
            self.layout = self.layout.with_gray_background(255)
            if is_clear.any():
                background = np.median(channels[:, rows[is_clear], columns[is_clear]], axis=1)
                self.layout = dataclasses.replace(self.layout, background=background)

    def select_sample_windows(self) -> list[Window]:
        """Choose windows that are spread over the textured part of the overlap."""
        size = self.candidate.size
        is_small = math.prod(size) <= MAX_SAMPLE_WINDOWS * SAMPLE_WINDOW_SIDE**2
        if is_small and max(size) <= self.max_window_side:
            return [Window(0, 0, *size)]
        index = self.candidate.sparse_slices
        luma = self.layout.read_channels(self.candidate, index).sum(0)
        is_inside = (self.compute_outside_distance(index) < 0).astype(np.uint8)
        contrast = cv2.morphologyEx(luma, cv2.MORPH_GRADIENT, None) * cv2.erode(is_inside, None)
        side = min(SAMPLE_WINDOW_SIDE, self.max_window_side)
        windows = split_into_windows(size, side)
        rows, columns = (np.arange(0, length, index[0].step) // side for length in size[::-1])
        window_ids = rows[:, None] * math.ceil(size[0] / side) + columns
        totals = np.bincount(window_ids.ravel(), contrast.ravel(), len(windows))
        textured = np.flatnonzero(totals >= (totals @ totals) / (totals.sum() + 1e-9) / 2)
        return [windows[textured[i]] for i in sample_evenly(len(textured), MAX_SAMPLE_WINDOWS)]

    def warp_window(self, window: Window, luma_only: bool = False) -> NDArray[np.float32]:
        """Resample the reference on `window` and a `FILTER_MARGIN`, with several interpolators.

        Returns (interpolators, C, H, W). The first is the most typical; with `luma_only`, it is
        the only one.
        """
        width, height = (side + 2 * FILTER_MARGIN for side in window.size)
        corner = complex(window.left - FILTER_MARGIN, window.top - FILTER_MARGIN)
        to_reference = Transform.from_affine(1, 0, corner).compose_with(self.transform)
        points = to_reference(make_rectangle(width, height))
        bounds = points.real.min(), points.imag.min(), points.real.max(), points.imag.max()
        region = Window(*map(int, bounds)).expand_within(5, self.reference.size)
        planes = self.layout.read_channels(self.reference, region.slices)
        planes = planes[:1] if luma_only else planes
        # Block averaging first keeps the antialiasing kernels short.
        factors = np.maximum(1, (self.steps / 3).astype(int))
        if factors.max() > 1:
            reduced_size = np.ceil(region.size / factors).astype(int)
            planes = [cv2.resize(p, reduced_size, interpolation=cv2.INTER_AREA) for p in planes]
        scale = np.divide(planes[0].shape[::-1], region.size)
        offset = -scale * region[:2] - 0.5
        matrix = (
            Transform.from_affine(1, 0, 0.5 + 0.5j)
            .compose_with(to_reference)
            .compose_with(make_scaling(complex(*scale), complex(*offset)))
            .matrix[:2]
        )
        interpolators = self._choose_interpolators(self.steps * scale, factors.max() > 1)
        return np.array(
            [
                [interpolate(plane, matrix, (width, height)) for plane in planes]
                for interpolate in interpolators[: 1 if luma_only else None]
            ]
        )

    def _choose_interpolators(self, steps: NDArray, is_averaged: bool) -> list[Interpolator]:
        """Return a basis whose combinations approximate the common resampling filters."""
        nearest, linear, cubic, lanczos = (
            functools.partial(_interpolate_plane, flag, None)
            for flag in (cv2.INTER_NEAREST, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4)
        )
        if not self.is_resampled:
            return [nearest]
        if self.steps.max() < MIN_REDUCTION:
            return [cubic, lanczos, linear, nearest]
        antialiased = [
            functools.partial(_interpolate_plane, cv2.INTER_CUBIC, sigma * steps)
            for sigma in ANTIALIAS_SIGMAS
        ]
        is_axis_aligned = np.count_nonzero(self.transform.matrix[:2, :2]) == 2
        box = (
            [_average_boxes]
            if is_axis_aligned and self.steps.min() >= 1 and not is_averaged
            else []
        )
        return [*antialiased, linear, nearest, *box]

    def select_fit_pixels(self, window: Window, luma: NDArray, count: int) -> tuple[NDArray, ...]:
        """Return the rows and columns of up to `count` non-flat pixels inside the reference."""
        is_inside = self.compute_outside_distance(window.slices) < -self.edge_width - 1
        rows, columns = np.nonzero(
            is_inside & (cv2.morphologyEx(luma, cv2.MORPH_GRADIENT, None) > 0)
        )
        selected = sample_evenly(len(rows), count)
        return rows[selected], columns[selected]
