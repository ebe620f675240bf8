"""Local circular Gabor features, vector-quantized into a histogram (You et al.)."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rotex_cli.features import lbg
from rotex_cli.features.backbone.fourier import compute_full_spectrum
from rotex_cli.features.base import Descriptors, Model, QuantizedMethod
from rotex_cli.features.classical.interest_points import (
    DownscaledMethod,
    FloatImage,
    compute_corner_response,
)
from rotex_cli.features.metrics import compute_squared_distances
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

type Complexes = NDArray[np.complexfloating]

MAX_TRAINING_POINTS = 20_000
PADDING_PIXELS = 16  # limits the wraparound of filtering in the frequency domain
SIZE_MULTIPLE = 32  # of the padded sides, so that images share few distinct filter banks
THRESHOLD_RAMP = 0.2, 3  # the multiples of `threshold` at which a pixel weighs 0 and 1
MAX_DENSE_PIXELS = 160**2  # a larger image is sampled with a stride of 2
BATCH_PIXELS = 30_000  # block pixels per batch, which fit the CPU cache
KERNEL_RADIUS_SIGMAS, MAX_KERNEL_RADIUS_PIXELS = 4.5, 256


def make_circular_gabor_kernel(
    frequency: float, mu: float, radius: NDArray[np.floating]
) -> Complexes:
    """Evaluate equations 4 to 6 at `radius`, minus the Gaussian that makes the mean zero."""
    gaussian = np.exp(-np.minimum(0.5 * (radius * frequency / mu) ** 2, 40))  # denormals are slow
    gaussian /= gaussian.sum()
    phase = math.tau * frequency * radius
    kernel = gaussian * (np.cos(phase) - 1j * np.sin(phase))
    return kernel - gaussian * kernel.sum()


def _transform_even_kernel(quadrant: Complexes, height: int, width: int) -> Complexes:
    """Return the (height, width) DFT of a kernel that is even in x and y, from its x, y >= 0 part.

    G(v, u) = sum over y, x of m(y) cos(2 pi v y) k(y, x) cos(2 pi u x) m(x); m(0) = 1, else 2.
    """
    offsets = np.arange(len(quadrant))
    vertical, horizontal = (
        np.cos(np.outer(math.tau * np.fft.rfftfreq(side), offsets), dtype=np.float32)
        * np.minimum(offsets + 1, 2, dtype=np.float32)
        for side in (height, width)
    )
    gain = vertical @ quadrant.real @ horizontal.T + 1j * (vertical @ quadrant.imag @ horizontal.T)
    v, u = (np.minimum(np.arange(side), side - np.arange(side)) for side in (height, width))
    return gain.take(u, 1).take(v, 0)


@functools.cache
def _make_kernel_quadrant(frequency: float, mu: float) -> Complexes:
    """Return the x, y >= 0 part of a kernel, scaled to a peak gain of one."""
    radius = min(math.ceil(KERNEL_RADIUS_SIGMAS * mu / frequency), MAX_KERNEL_RADIUS_PIXELS)
    offsets = np.arange(-radius, radius + 1)
    kernel = make_circular_gabor_kernel(frequency, mu, np.hypot(offsets, offsets[:, None]))
    quadrant = kernel[radius:, radius:].astype(np.complex64)
    peak_gain = np.abs(_transform_even_kernel(quadrant, 1, 8 * MAX_KERNEL_RADIUS_PIXELS)).max()
    return quadrant / peak_gain


def _crop_baseband(spectrum: Complexes, stride: int) -> Complexes:
    """Return the bins of a 2-D DFT that are below the Nyquist frequency of `stride`."""
    for axis, length in enumerate(spectrum.shape):
        half = length // stride // 2
        spectrum = spectrum.take(np.r_[:half, length - half : length], axis)
    return spectrum


@functools.lru_cache(maxsize=32)
def _build_filter_bank(
    frequencies: tuple[float, ...], mu: float, stride: int, height: int, width: int
) -> list[Complexes]:
    """Return each filter's (height, width) frequency response; only its baseband if that is all."""
    gains = []
    for frequency in frequencies:
        gain = _transform_even_kernel(_make_kernel_quadrant(frequency, mu), height, width)
        cutoff = frequency * (1 + 3 / (math.tau * mu))  # three sigmas above the peak
        gains.append(_crop_baseband(gain, stride) if cutoff < 0.5 / stride else gain)
    return gains


@dataclass(frozen=True)
class Vq(DownscaledMethod, QuantizedMethod):
    name = "vq"
    metrics = ("intersection", "euclidean", "cosine")
    metric_restriction = "its features are histograms"
    max_training_images = 200

    frequencies: tuple[float, ...] = declare_setting((0.04, 0.0737, 0.1357, 0.25), 0.01, 0.5)
    mu: float = declare_setting(0.6, 0.1, 3)
    sigma: float = declare_setting(1.0, 0, 8)  # of the Harris derivatives
    window: float = declare_setting(2.0, 0.5, 16)  # the Harris integration sigma
    threshold: float = declare_setting(0.1, 0, 1)  # relative to the maximum corner response
    points: int = declare_setting(300, 1, 20_000)
    block: int = declare_setting(17, 1, 33)
    tolerance: float = declare_setting(0.25, 0.001, 100)  # relative to the center's feature norm
    words: int = declare_setting(100, 2, 4096)
    trainer: str = declare_setting("lbg", "lbg", "kmeans")
    softness: float = declare_setting(0.7, 0, 10)  # in codeword spacings; 0 is hard assignment
    normalize: bool = True

    def compute_magnitudes(
        self, gray: FloatImage, stride: int = 1, is_object: bool = False
    ) -> NDArray[np.float32]:
        """Return (filters, h, w) response magnitudes, from `PADDING_PIXELS` outside the image.

        Args:
            gray: (H, W) intensities.
            stride: 1, or 2 to evaluate every second row and column.
            is_object: Pad by replication, which extends the background and any cut strokes.
                Reflection suits a texture, but puts a mirror image beside an object.
        """
        shape = [
            SIZE_MULTIPLE * cv2.getOptimalDFTSize(-(-(side + 2 * PADDING_PIXELS) // SIZE_MULTIPLE))
            for side in gray.shape
        ]
        bottom, right = (np.subtract(shape, gray.shape) - PADDING_PIXELS).tolist()
        padding = PADDING_PIXELS, bottom, PADDING_PIXELS, right
        border = cv2.BORDER_REPLICATE if is_object else cv2.BORDER_REFLECT
        padded = cv2.copyMakeBorder(gray, *padding, border)
        spectrum = compute_full_spectrum(padded * np.float32(1 / padded.size))
        baseband = _crop_baseband(spectrum, stride)
        height, width = baseband.shape
        magnitudes = np.empty((len(self.frequencies), height, width), np.float32)
        filter_bank = _build_filter_bank(self.frequencies, self.mu, stride, *shape)
        for gain, output in zip(filter_bank, magnitudes, strict=True):
            if gain.shape == baseband.shape:
                response = baseband * gain
            else:  # decimating a signal by two adds the halves of its spectrum
                response = spectrum * gain
                response = response[:height] + response[height:]
                response = response[:, :width] + response[:, width:]
            channels = response[..., None].view(np.float32)  # OpenCV's layout of complex numbers
            cv2.idft(channels, channels)
            np.abs(response, out=output)
        return magnitudes

    def compute_block_features(
        self,
        magnitudes: NDArray[np.float32],
        y: NDArray[np.integer],
        x: NDArray[np.integer],
        stride: int = 1,
    ) -> NDArray[np.float32]:
        """Return (points, filters) means over the block pixels similar to the center (equation 7).

        Blocks are circular. `y` and `x` are in units of `stride`, as `magnitudes` is.
        """
        radius = self.block // 2 // stride
        origin = PADDING_PIXELS // stride - radius
        offsets = stride * np.arange(-radius, radius + 1)
        disk = (np.hypot(offsets, offsets[:, None]) <= self.block // 2 + 0.5).ravel()
        windows = sliding_window_view(magnitudes, (len(offsets),) * 2, axis=(1, 2))
        windows = windows.transpose(1, 2, 0, 3, 4)
        features = []
        for batch in np.array_split(np.arange(len(y)), len(y) * len(disk) // BATCH_PIXELS + 1):
            blocks = windows[y[batch] + origin, x[batch] + origin]
            blocks = blocks.reshape(len(batch), len(magnitudes), len(disk))
            centers = blocks[:, :, len(disk) // 2].copy()
            blocks -= centers[:, :, None]
            limits = self.tolerance**2 * np.vecdot(centers, centers)[:, None]
            squared_distances = np.einsum("pfk,pfk->pk", blocks, blocks)
            weights = ((squared_distances <= limits) & disk).astype(np.float32)
            features.append(centers + np.vecdot(blocks, weights[:, None]) / weights.sum(1)[:, None])
        return np.concatenate(features)

    def extract(self, image: MaskedImage) -> Descriptors:
        """Return (points, filters + 1): block features, then the pixel count a point represents."""
        gray = self.load_downscaled_gray(image)
        stride = 1 if gray.size <= MAX_DENSE_PIXELS else 2
        response = compute_corner_response(gray, self.sigma, self.window, stride)
        y, x, weights = self._sample_interest_points(response)
        magnitudes = self.compute_magnitudes(gray, stride, is_object=image.background is not None)
        features = self.compute_block_features(magnitudes, y, x, stride)
        return np.column_stack([features, stride**2 * weights]).astype(np.float32)

    def _sample_interest_points(
        self, response: FloatImage
    ) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.floating]]:
        """Return the y, x and weight of at most `points` pixels, by systematic sampling.

        A pixel's weight rises linearly across `threshold`. With a hard threshold, resampling the
        image would switch whole contours on or off.
        """
        start, stop = np.multiply(THRESHOLD_RAMP, self.threshold * response.max()).tolist()
        indices = np.flatnonzero(response > max(start, 0))
        if not len(indices):
            return *np.divmod([response.argmax()], response.shape[1]), np.ones(1)
        weights = np.minimum(response.ravel()[indices], stop) - start + 1e-20
        cumulative = weights.cumsum(dtype=float) / (stop - start + 1e-20)
        interval = cumulative[-1] / self.points
        samples = cumulative.searchsorted((np.arange(self.points) + 0.5) * interval)
        samples, counts = np.unique(samples, return_counts=True)
        return *np.divmod(indices[samples], response.shape[1]), counts * interval

    def train_codebook(self, sample: Sequence[Descriptors]) -> Model:
        points = np.concatenate(sample)[:, :-1]
        points = points[np.random.default_rng(0).permutation(len(points))[:MAX_TRAINING_POINTS]]
        if self.trainer == "lbg":
            codewords = lbg.train_codebook(points, self.words)
        else:
            from sklearn.cluster import KMeans

            cluster_count = min(self.words, len(np.unique(points, axis=0)))
            codewords = KMeans(cluster_count, n_init=1, random_state=0).fit(points).cluster_centers_
        distortion = np.mean((points - codewords[lbg.assign_codewords(points, codewords)]) ** 2)
        spacing = math.sqrt(distortion * points.shape[1]) + 1e-4
        return {"codebook": codewords.astype(np.float32), "spacing": np.array([spacing], "f4")}

    def encode(self, descriptors: Descriptors, model: Model) -> Descriptors:
        """Return the (1, words) histogram, by soft assignment of each point to the codewords."""
        distances = compute_squared_distances(descriptors[:, :-1], model["codebook"])
        distances -= distances.min(1, keepdims=True)
        temperature = 2 * (self.softness * float(model["spacing"][0])) ** 2
        votes = np.exp(np.maximum(distances * (-1 / (temperature + 1e-20)), -30))
        histogram = np.zeros((1, self.words), np.float32)
        histogram[0, : votes.shape[1]] = (descriptors[:, -1] / votes.sum(1)) @ votes
        histogram[histogram < 1e-6] = 0
        return histogram / histogram.sum() if self.normalize else histogram
