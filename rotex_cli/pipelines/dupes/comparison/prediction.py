"""A forward model: the candidate's pixels as the reference would give them if it were a copy.

The model is an affine warp, a linear resampling filter of unit gain, a constant padding color and a
global color map. It is fitted by least squares on a bounded sample of windows.
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.dupes.comparison.channels import (
    ChannelLayout,
    Channels,
    NativeImage,
    Prediction,
    Window,
)
from rotex_cli.pipelines.dupes.comparison.colors import fit_color_map
from rotex_cli.pipelines.dupes.comparison.subpixel import MAX_FIT_PIXELS, solve_trimmed
from rotex_cli.pipelines.dupes.comparison.warping import FILTER_MARGIN, INNER, ReferenceWarp
from rotex_cli.registration.transform import Transform

MAX_RECOMPRESSION_EXCESS = 1.0  # mean square levels beyond quantization, which clipping can cause
_IDENTITY = np.array([0, 0, 1, 0, 0], np.float32)
_SECOND = np.array([0, 1, -2, 1, 0], np.float32)
_FOURTH = np.array([1, -4, 6, -4, 1], np.float32)
# Symmetric 5 x 5 kernels of zero sum, which express blur and sharpening on the candidate's grid.
DIFFERENCE_KERNELS = np.array(
    [
        np.outer(_SECOND, _IDENTITY),
        np.outer(_IDENTITY, _SECOND),
        np.outer(_SECOND, _SECOND),
        np.outer(_FOURTH, _IDENTITY),
        np.outer(_IDENTITY, _FOURTH),
    ]
)


class ForwardModel(ReferenceWarp):
    """Predicts `candidate` from `reference`. `samples` holds the windows that it was fitted on."""

    def __init__(
        self,
        candidate: NativeImage,
        reference: NativeImage,
        transform: Transform,
        layout: ChannelLayout | None = None,
    ) -> None:
        super().__init__(candidate, reference, transform, layout)
        windows = self.select_sample_windows()
        actual = [self.layout.read_channels(candidate, window.slices) for window in windows]
        warps = [self.warp_window(window) for window in windows]
        self._weights = np.zeros((len(actual[0]), len(DIFFERENCE_KERNELS)), np.float32)
        # Quantization would bias a filter that a merely recompressed JPEG does not need.
        if not self._is_only_recompressed(windows, actual, warps):
            self._fit_filter(windows, actual, warps)
        self.samples = list(map(self._apply_filter, windows, actual, warps, strict=True))
        self.color_map = fit_color_map(self.samples, self.layout, candidate.jpeg)

    def predict_window(self, window: Window) -> Prediction:
        for sample in self.samples:
            if sample.window == window:
                return sample
        actual = self.layout.read_channels(self.candidate, window.slices)
        return self._apply_filter(window, actual, self.warp_window(window))

    def simulate_compression(self, prediction: Prediction) -> Channels:
        """Return the expected pixels after the candidate's JPEG compression, if it has any."""
        window, _, expected, _ = prediction
        if not (jpeg := self.candidate.jpeg):
            return expected
        pixels = np.rint(self.layout.convert_to_bands(expected)).clip(0, 255).astype(np.uint8)
        decoded = jpeg.simulate_compression(pixels, window.left, window.top)
        return self.layout.convert_from_bands(decoded)

    def _is_only_recompressed(
        self, windows: Sequence[Window], actual: Sequence[Channels], warps: Sequence[NDArray]
    ) -> bool:
        if self.is_resampled or not (jpeg := self.candidate.jpeg):
            return False
        excess = sum(
            jpeg.compute_excess_energy(channels[0] - warp[0, 0, *INNER], window.left, window.top)
            for window, channels, warp in zip(windows, actual, warps, strict=True)
        )
        return excess < MAX_RECOMPRESSION_EXCESS * sum(channels[0].size for channels in actual)

    def _fit_filter(
        self, windows: Sequence[Window], actual: Sequence[Channels], warps: Sequence[NDArray]
    ) -> None:
        """Fit each channel's weights of the interpolators and of `DIFFERENCE_KERNELS`."""
        designs, targets = [], []
        for window, channels, warp in zip(windows, actual, warps, strict=True):
            count = MAX_FIT_PIXELS // len(windows)
            rows, columns = self.select_fit_pixels(window, channels.sum(0), count)
            if self.candidate.page.samples.dtype == np.uint8:  # clipped pixels are not linear
                is_linear = np.abs(channels[0, rows, columns] - 127.5) < 127
                rows, columns = rows[is_linear], columns[is_linear]
            index = rows + FILTER_MARGIN, columns + FILTER_MARGIN
            values = warp[:, :, *index]
            filtered = [
                [cv2.filter2D(p, -1, k)[index] for p in warp[0]] for k in DIFFERENCE_KERNELS
            ]
            constant = np.ones_like(values[:1])
            designs.append(np.concatenate([values[:1], constant, values[1:] - values[0], filtered]))
            targets.append(channels[:, rows, columns])
        design = np.concatenate(designs, 2).swapaxes(0, 1)
        weights = np.array(list(map(solve_trimmed, design, np.hstack(targets), strict=True)))
        # The fitted gain and offset are discarded, so that a change of intensity stays visible.
        self._weights = (weights[:, 2:] / max(weights[0, 0], 1e-2)).astype(np.float32)

    def _apply_filter(self, window: Window, actual: Channels, warps: NDArray) -> Prediction:
        expected = np.empty_like(actual)
        for output, planes, weights in zip(
            expected, warps.swapaxes(0, 1), self._weights, strict=True
        ):
            mix, kernel_weights = np.split(weights, [len(planes) - 1])
            kernel = np.tensordot(kernel_weights, DIFFERENCE_KERNELS, 1)
            kernel[2, 2] += 1 - mix.sum()
            output[:] = (cv2.filter2D(planes[0], -1, kernel) + np.tensordot(mix, planes[1:], 1))[
                INNER
            ]
        if self.is_resampled:  # resamplers differ in how they extend an image's border
            border, (width, height) = int(self.edge_width), self.candidate.size
            x, y = np.arange(window.left, window.right), np.arange(window.top, window.bottom)
            rows = np.s_[:, (y < border) | (y >= height - border)]
            columns = np.s_[..., (x < border) | (x >= width - border)]
            expected[rows], expected[columns] = actual[rows], actual[columns]
        is_inside = np.ones(actual.shape[1:], bool)
        if self.padding is not None:
            distance = self.compute_outside_distance(window.slices)
            is_inside = distance < -self.edge_width
            outside = np.where(distance > self.edge_width, self.padding[:, None, None], actual)
            expected = np.where(is_inside, expected, outside)
        if self.candidate.page.samples.dtype == np.uint8:
            color = expected[: self.layout.band_count]
            color[:] = self.layout.convert_from_bands(
                self.layout.convert_to_bands(color).clip(0, 255)
            )
            expected[self.layout.band_count :] = expected[self.layout.band_count :].clip(0, 255)
        return Prediction(window, actual, expected, is_inside)
