"""The global change of color or intensity between a candidate and its prediction."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.dupes.comparison.channels import ChannelLayout, Channels, Prediction
from rotex_cli.pipelines.dupes.comparison.jpeg import JpegCodec
from rotex_cli.pipelines.dupes.comparison.subpixel import select_quantile, solve_trimmed

BLOCK_SIZE = 4  # pixels; colors are compared as local means, which compression preserves
CHANGE_QUANTILE = 0.99
ROUNDING_STEPS = 1.5  # two truncations to integers can shift the mean by one step
RESIDUAL_FACTOR = 2.0  # times the RMS error of the fit, which a real change must exceed


def _expand_features(channels: Channels) -> Channels:
    """Return the regressors of a color map: the channels, a cubic in luma and a constant."""
    luma = channels[0] / np.float32(128) - 1
    return np.concatenate(
        [channels, [128 * luma**2, 128 * luma * luma * luma, np.full_like(luma, 128)]]
    )


def _average_locally(channels: Channels) -> Channels:
    size = 2 * BLOCK_SIZE + 1
    return np.array([cv2.blur(p, (size, size))[::BLOCK_SIZE, ::BLOCK_SIZE] for p in channels])


class ColorMap(NamedTuple):
    weights: NDArray[np.float32] | None  # (C, features) of the change; None if it is insignificant

    def apply_to(self, prediction: Prediction) -> Prediction:
        if self.weights is None:
            return prediction
        change = np.tensordot(self.weights, _expand_features(prediction.expected), 1)
        return prediction._replace(expected=prediction.expected + change * prediction.is_inside)


def fit_color_map(
    samples: Sequence[Prediction], layout: ChannelLayout, jpeg: JpegCodec | None
) -> ColorMap:
    """Fit the color change from expected to actual pixels, given the candidate's `jpeg` codec."""
    designs, changes, magnitudes = [], [], []
    for _, actual, expected, is_inside in samples:
        mask = is_inside[::BLOCK_SIZE, ::BLOCK_SIZE]
        designs.append(_average_locally(_expand_features(expected) * is_inside)[:, mask])
        residual = (actual - expected) * is_inside
        changes.append(_average_locally(residual)[:, mask])
        magnitudes.append(_average_locally(np.abs(residual))[:, mask])
    design, change = np.hstack(designs), np.hstack(changes)
    if not change.size:
        return ColorMap(None)
    weights = np.array([solve_trimmed(design, row) for row in change], np.float32)
    fitted = weights @ design
    error = select_quantile(np.abs(change - fitted), 0.9)
    tolerance = ROUNDING_STEPS * layout.quantization_step + RESIDUAL_FACTOR * error
    if jpeg:
        tolerance += jpeg.tables[:, 0, 0].max() / 16  # half a step of a block's mean
    # Clipping at black or white turns ringing into a shift of the local mean.
    ringing = np.hstack(magnitudes) - np.abs(change)
    is_changed = select_quantile(np.abs(fitted) - ringing, CHANGE_QUANTILE) > tolerance
    # A change of alpha alone is a local difference, not a change of color.
    weights[layout.band_count :] = 0
    return ColorMap(weights if is_changed[: layout.band_count].any() else None)
