"""Which of two registered images holds more real detail, whatever their pixel counts.

Each image is predicted from the other. A reduced, enlarged or recompressed copy is explained by its
original and its own compression, while the original has detail that the copy cannot predict.
"""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.dupes.comparison.prediction import ForwardModel, Prediction
from rotex_cli.pipelines.dupes.comparison.warping import INNER, MIN_REDUCTION
from rotex_cli.registration.transform import make_rectangle

ROUNDING_ENERGY = 0.15  # squared quantization steps; one rounding adds 1/12
MODEL_ERROR = 0.001  # of the Laplacian's energy, from interpolation and clipping
MIN_ENERGY_RATIO = 2.0
BINOMIAL_NOISE_GAIN = (70 / 256) ** 2  # the energy of white noise after a 5 x 5 binomial filter
MIN_WHITENESS, MIN_NOISE_LEAKAGE = 0.85, 0.05
MIN_ERROR_RATIO, MIN_REENCODING_ERROR = 3.0, 1e-3  # the latter in squared 8-bit levels
SHARPNESS_BAND = 0.3, 0.45  # cycles per pixel of the smaller image
MIN_SHARPNESS_RATIO = 1.15
TAPER_PIXELS = 9
MAX_CANVAS_MARGIN = 2.5  # pixels that rounding adds around a rotated image


class _Residual(NamedTuple):
    unexplained: float  # mean square luma, in 8-bit levels, beyond rounding and compression
    is_white: bool  # noise has a flat spectrum, whereas detail that a filter removed is high-pass


def _get_interior(prediction: Prediction, size: int) -> NDArray[np.uint8]:
    return cv2.erode(prediction.is_inside.astype(np.uint8), np.ones((size, size)), borderValue=0)


def _measure_residual(model: ForwardModel) -> _Residual:
    totals, pixel_count, candidate = np.zeros(4), 1e-9, model.candidate
    for sample in model.samples:
        window, actual, expected, _ = model.color_map.apply_to(sample)
        mask = _get_interior(sample, 7)
        residual = (actual[0] - expected[0]) * mask
        images = residual, cv2.GaussianBlur(residual, (5, 5), 0), cv2.Laplacian(expected[0], -1)
        totals[:3] += [cv2.norm(image, cv2.NORM_L2SQR, mask) for image in images]
        if candidate.jpeg:
            totals[3] += candidate.jpeg.compute_excess_energy(residual, window.left, window.top)
        pixel_count += cv2.countNonZero(mask)
    energy, low_pass, laplacian, excess = (totals / pixel_count).tolist()
    white_energy = low_pass / BINOMIAL_NOISE_GAIN
    if not candidate.jpeg:  # a codec with unknown settings can explain any white residual
        excess = energy - white_energy * candidate.page.is_lossy
    excess -= ROUNDING_ENERGY * model.layout.quantization_step**2
    excess -= MODEL_ERROR * laplacian * (model.is_resampled or candidate.page.is_lossy)
    unexplained = max(0, excess) * (255 / model.layout.gain) ** 2
    return _Residual(unexplained, white_energy > MIN_WHITENESS * energy)


def _measure_reencoding_error(model: ForwardModel) -> float:
    """Return the mean square luma error of the prediction after the candidate's compression."""
    samples = map(model.color_map.apply_to, model.samples)
    errors = [(s.actual - model.simulate_compression(s))[0, s.is_inside] for s in samples]
    values = np.concatenate(errors) * (255 / model.layout.gain)
    return float(values @ values) / max(1, len(values)) + MIN_REENCODING_ERROR


def _is_sharper(model: ForwardModel) -> bool:
    """Return whether the candidate has more power than the reference in `SHARPNESS_BAND`.

    Resampling attenuates that band, in either direction. The smaller image is never the sharper.
    """
    if model.steps.max() >= MIN_REDUCTION:
        return False
    powers, (low, high) = np.zeros(2), np.multiply(SHARPNESS_BAND, min(1, *model.steps))
    for sample in model.samples:
        lanczos = sample._replace(expected=model.warp_window(sample.window)[1, :, *INNER])
        taper = _get_interior(sample, 2 * TAPER_PIXELS + 1).astype(np.float32)
        taper = cv2.GaussianBlur(taper, (0, 0), TAPER_PIXELS / 3)
        lumas = np.array([sample.actual[0], model.color_map.apply_to(lanczos).expected[0]])
        spectra = np.fft.rfft2((lumas - lumas.mean()) * taper, norm="ortho")
        radius = np.hypot(np.fft.rfftfreq(taper.shape[1]), np.fft.fftfreq(len(taper))[:, None])
        band = spectra[:, (radius > low) & (radius < high)]
        powers += np.square(np.abs(band)).sum(1)
        rounding = ROUNDING_ENERGY * model.layout.quantization_step**2
        powers[0] -= rounding * band.shape[1] * np.square(taper).mean()
    return bool(powers[0] > MIN_SHARPNESS_RATIO * powers[1])


def _is_expanded_rotation(model: ForwardModel) -> bool:
    """Return whether the candidate's frame is the bounding box of the rotated reference.

    Unless enlarged, such a candidate can hold nothing more than resampling artifacts.
    """
    corners = model.transform.compute_inverse()(make_rectangle(*model.reference.size))
    bounds = corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()
    margin = np.abs(np.subtract(bounds, (0, 0, *model.candidate.size))).max()
    is_oblique = (
        min(np.abs(corners - bound).min() for bound in (0, bounds[2])) > 2 * MAX_CANVAS_MARGIN
    )
    return bool(is_oblique and margin < MAX_CANVAS_MARGIN and model.steps.min() * MIN_REDUCTION > 1)


def compare_detail(first: ForwardModel, second: ForwardModel) -> int:
    """Return 1 if `first`'s candidate holds more real detail, -1 if `second`'s does, or else 0.

    Each model predicts one of the two images from the other.
    """
    if order := _is_expanded_rotation(second) - _is_expanded_rotation(first):
        return order
    residuals = _measure_residual(first), _measure_residual(second)
    for order, poorer_model in (1, second), (-1, first):
        richer, poorer = residuals[::order]
        if richer.unexplained > MIN_ENERGY_RATIO * poorer.unexplained:
            # Added noise is unpredictable too, but it also disturbs the opposite prediction.
            is_noise = (
                richer.is_white
                and poorer.unexplained > MIN_NOISE_LEAKAGE * richer.unexplained
                and not (first.is_resampled or poorer_model.candidate.page.is_lossy)
            )
            return -order if is_noise else order
    if not first.is_resampled:  # encoding the source again reproduces the derived file
        first_error, second_error = map(_measure_reencoding_error, (first, second))
        if (
            max(first_error, second_error) <= MIN_ERROR_RATIO * MIN_REENCODING_ERROR
        ):  # a lossy file was decoded
            return first.candidate.page.is_lossy - second.candidate.page.is_lossy
        return (first_error > MIN_ERROR_RATIO * second_error) - (
            second_error > MIN_ERROR_RATIO * first_error
        )
    first_is_smaller, second_is_smaller = (m.steps.min() >= MIN_REDUCTION for m in (first, second))
    # A larger image that is not sharper is an enlargement.
    return _is_sharper(first) - _is_sharper(second) or int(first_is_smaller) - int(
        second_is_smaller
    )
