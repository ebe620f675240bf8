"""Detection of local differences that resampling, compression and noise cannot explain.

The residual of the forward model is tested per channel on a Gaussian pyramid, against

    tolerance = rounding + max(resampling, compression + noise)

`compression` is the local error of recompressing the prediction with the candidate's JPEG settings.
`noise` is a quantile of the remaining residual over all pixels of similar local contrast, so one
small region cannot raise its own tolerance.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.dupes.comparison.channels import Channels, Window, split_into_windows
from rotex_cli.pipelines.dupes.comparison.jpeg import DCT_SIZE, MCU_SIZE
from rotex_cli.pipelines.dupes.comparison.prediction import ForwardModel, Prediction
from rotex_cli.pipelines.dupes.comparison.subpixel import select_quantile

# One value per pyramid level, finest first. Intensities are in the units of `ChannelLayout`.
ROUNDING_STEPS = 2.5, 1.75, 1.5, 1.5
RESAMPLING_FRACTIONS = 0.25, 0.05, 0.02, 0.012  # of the local contrast
MAX_NOISE = 90, 20, 10, 8
UNKNOWN_CODEC_ERRORS = 40, 5, 2, 0  # of a lossy codec that is not simulated, such as WebP
COMPRESSION_FACTORS = 3.0, 1.8, 1.6, 1.6
NOISE_FACTORS = 5.0, 2.8, 2.6, 2.6
NOISE_QUANTILE = 0.8
EXPLAINED_FRACTION = 0.7  # of the simulated compression error, which does not count as noise
CHROMA_FACTOR = 1.3  # subsampling and gamut clipping give chroma errors a heavier tail
MIN_NOISE_FRACTION = 0.4  # of the noisiest bin: block codecs spread errors into flat areas
CONTRAST_BINS = np.array([2, 4, 8, 16, 32, 64, 128], np.float32)  # upper bounds
MIN_BIN_PIXELS = 2000  # sparser bins take the noise of the next lower contrast
RINGING_PIXELS, RINGING_FRACTION = 15, 0.4  # how far and how much an edge raises the contrast
BOX_FRACTION = 0.25  # of a region's peak; the coarse levels surround it with weaker values
WINDOW_MARGIN = 16  # pixels of context around each scanned window


class Differences(NamedTuple):
    box: Window | None  # of the largest difference within the overlap, in candidate pixels
    has_outside_content: bool  # the candidate is not plain padding outside the reference


class _Level(NamedTuple):
    residual: Channels  # absolute values
    compression: Channels | float
    contrast: NDArray[np.float32]  # (H, W)


def _dilate_planes(planes: Channels, size: int) -> Channels:
    return np.array([cv2.dilate(plane, np.ones((size, size), np.uint8)) for plane in planes])


def _reduce_planes(planes: Channels) -> Channels:
    return np.array([cv2.pyrDown(plane) for plane in planes])


def _measure_contrast(channels: Channels) -> NDArray[np.float32]:
    ranges = np.max([cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, None) for plane in channels], 0)
    nearby = cv2.dilate(ranges, np.ones((RINGING_PIXELS,) * 2, np.uint8))
    return np.maximum(cv2.dilate(ranges, None), RINGING_FRACTION * nearby)


def _build_levels(model: ForwardModel, prediction: Prediction) -> Iterator[_Level]:
    _, actual, expected, _ = prediction = model.color_map.apply_to(prediction)
    residual = actual - expected
    codec_error = (
        model.simulate_compression(prediction) - expected if model.candidate.jpeg else None
    )
    # The smaller contrast of the two: an added object must not raise its own tolerance.
    contrast = np.minimum(_measure_contrast(actual), _measure_contrast(expected))
    for level in range(len(MAX_NOISE)):
        if level:
            residual = _reduce_planes(residual)
            codec_error = None if codec_error is None else _reduce_planes(codec_error)
            contrast = cv2.dilate(contrast, None)[::2, ::2]
        compression: Channels | float = 0.0
        if codec_error is not None:
            luma, chroma = np.split(np.abs(codec_error), [1])
            luma_size, chroma_size = (max(3, size // 2**level + 1) for size in (DCT_SIZE, MCU_SIZE))
            compression = np.array(
                [*_dilate_planes(luma, luma_size), *_dilate_planes(chroma, chroma_size)]
            )
        yield _Level(np.abs(residual), compression, contrast)


def _estimate_noise(levels: Sequence[_Level], masks: Sequence[NDArray], level: int) -> NDArray:
    """Return the noise tolerance, (C, contrast bins), from one level of the sample windows."""
    stride = 2 if level < 2 else 1
    index = slice(None, None, stride), slice(None, None, stride)
    masks = [mask[:: 2**level, :: 2**level][index] for mask in masks]
    pairs = list(zip(levels, masks, strict=True))
    excesses = [
        _dilate_planes(each.residual, 3) - EXPLAINED_FRACTION * each.compression for each in levels
    ]
    peaks = np.hstack([e[:, *index][:, m] for e, m in zip(excesses, masks, strict=True)]).clip(0)
    contrast = np.concatenate([each.contrast[index][mask] for each, mask in pairs])
    bins = np.searchsorted(CONTRAST_BINS, contrast)
    min_count = min(MIN_BIN_PIXELS * 2**level / (stride * 2**level) ** 2, len(bins) / 4)
    noise = np.zeros((len(peaks), len(CONTRAST_BINS) + 1), np.float32)
    first = 0
    for last in range(noise.shape[1]):
        selected = peaks[:, (bins >= first) & (bins <= last)]
        if selected.shape[1] > min_count:
            noise[:, first:] = select_quantile(selected, NOISE_QUANTILE)[:, None]
            first = last + 1
    noise = np.maximum(noise, MIN_NOISE_FRACTION * noise.max(1, keepdims=True))
    return np.minimum(NOISE_FACTORS[level] * noise, MAX_NOISE[level])


def _compute_tolerance(model: ForwardModel, level: int, maps: _Level, noise: NDArray) -> Channels:
    local_noise = noise[:, np.searchsorted(CONTRAST_BINS, maps.contrast)]
    tolerance = np.maximum(
        COMPRESSION_FACTORS[level] * maps.compression,
        local_noise + 2 * EXPLAINED_FRACTION * maps.compression,
    )
    if model.layout.band_count == 3:
        tolerance[1:3] *= CHROMA_FACTOR
    if model.candidate.page.is_lossy and not model.candidate.jpeg:
        np.maximum(tolerance, UNKNOWN_CODEC_ERRORS[level], out=tolerance)
    if model.is_resampled:
        np.maximum(tolerance, RESAMPLING_FRACTIONS[level] * maps.contrast, out=tolerance)
    return tolerance + ROUNDING_STEPS[level] * model.layout.quantization_step


def find_differences(model: ForwardModel) -> Differences:
    """Test every pixel of the candidate against its prediction, one window at a time."""
    sample_levels = {sample.window: list(_build_levels(model, sample)) for sample in model.samples}
    masks = [sample.is_inside for sample in model.samples]
    noise = [
        _estimate_noise(levels, masks, level)
        for level, levels in enumerate(zip(*sample_levels.values(), strict=True))
    ]
    size, regions, has_outside_content = model.candidate.size, [], False
    for core in split_into_windows(size, model.max_window_side):
        window = core.expand_within(WINDOW_MARGIN, size)
        prediction = model.predict_window(window)
        levels = sample_levels.get(window) or _build_levels(model, prediction)
        excess = np.zeros(window.size[::-1], np.float32)
        for level, maps in enumerate(levels):
            tolerance = _compute_tolerance(model, level, maps, noise[level])
            if (level_excess := (maps.residual - tolerance).max(0)).max() > 0:
                enlarged = level_excess.repeat(2**level, 0).repeat(2**level, 1)
                np.maximum(excess, enlarged[: len(excess), : excess.shape[1]], out=excess)
        if excess[~prediction.is_inside].any():
            has_outside_content = True
            # The coarse levels spread that content's residual into the overlap.
            excess *= cv2.erode(
                prediction.is_inside.astype(np.uint8), None, iterations=WINDOW_MARGIN
            )
        if excess.any():
            regions.append(_find_largest_region(excess, window))
    return Differences(max(regions)[1] if regions else None, has_outside_content)


def _find_largest_region(excess: NDArray[np.float32], window: Window) -> tuple[float, Window]:
    """Join nearby pixels of positive `excess`, and return the largest sum and its region's box."""
    joined = cv2.dilate((excess > 0).astype(np.uint8), np.ones((9, 9), np.uint8))
    labels = cv2.connectedComponents(joined)[1]
    energies = np.bincount(labels.ravel(), excess.ravel())
    region_excess = excess * (labels == energies.argmax())
    in_region = region_excess > BOX_FRACTION * region_excess.max()
    x, y, width, height = cv2.boundingRect(in_region.astype(np.uint8))
    left, top = window.left + x, window.top + y
    return float(energies.max()), Window(left, top, left + width, top + height)
