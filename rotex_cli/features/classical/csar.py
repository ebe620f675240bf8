"""The circular simultaneous autoregressive (CSAR) model (Fountain, Tan and Baker, section 2.4)."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.base import Descriptors, DistanceFunction, FittedMethod, Model
from rotex_cli.features.classical.paper_tiles import TiledMethod
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

type Floats = NDArray[np.float64]
type Offsets = tuple[tuple[int, int], ...]  # x, y of each neighbor pair

AXIAL_OFFSETS, DIAGONAL_OFFSETS = ((1, 0), (0, 1)), ((1, 1), (1, -1))
INFEASIBLE_COST = 1e9  # finite, so that the line search can backtrack from it


@functools.lru_cache(maxsize=8)
def _compute_cosine_terms(shape: tuple[int, ...], offsets: Offsets) -> Floats:
    """Return the (offsets, bins) values of 2 cos(w . r) on the half spectrum of a torus."""
    u, v = np.fft.rfftfreq(shape[-1]), np.fft.fftfreq(shape[-2])[:, None]
    return np.array([2 * np.cos(math.tau * (u * x + v * y)).ravel() for x, y in offsets])


def _compute_periodogram(fields: Floats) -> tuple[Floats, Floats]:
    """Return the mean power of (N, H, W) `fields` on the half spectrum, and each bin's weight."""
    power = (np.abs(np.fft.rfft2(fields, norm="ortho")) ** 2).mean(0)
    multiplicities = np.where(np.fft.rfftfreq(fields.shape[-1]) % 0.5, 2.0, 1.0)
    weights = np.tile(multiplicities, len(power))
    weights[0] = 0  # the fields have zero mean
    return power.ravel(), weights / weights.sum()


def estimate_sar_parameters(fields: Floats, offsets: Offsets) -> Floats:
    """Return the maximum-likelihood theta of a symmetric SAR model on a torus, one per offset.

    With the gain A = 1 - theta . 2 cos(w . r) and the periodogram P of the (N, H, W) `fields`,
    minimize log(mean(A^2 P)) / 2 - mean(log A) subject to A > 0.
    """
    from scipy.optimize import minimize

    power, weights = _compute_periodogram(fields)
    used = weights > 0
    cosines = _compute_cosine_terms(fields.shape[1:], offsets)[:, used]
    power, weights = power[used], weights[used]
    terms = np.vstack([np.ones(len(power)), -cosines])
    gram = (terms * (power * weights)) @ terms.T + 1e-12 * np.eye(len(terms))

    def compute_cost_and_gradient(theta: Floats) -> tuple[float, Floats]:
        coefficients = np.append([1], theta)
        gain = coefficients @ terms
        if gain.min() <= 0:
            return INFEASIBLE_COST, np.zeros_like(theta)
        variance = coefficients @ gram @ coefficients
        gradient = (gram @ coefficients)[1:] / variance + cosines @ (weights / gain)
        return math.log(variance) / 2 - weights @ np.log(gain), gradient

    initial = np.zeros(len(offsets))
    return minimize(compute_cost_and_gradient, initial, jac=True, method="SLSQP", tol=1e-10).x


@dataclass(frozen=True)
class Csar(TiledMethod, FittedMethod):
    name = "csar"
    classifier = "class mean"
    max_training_images = 20_000

    axial: float = declare_setting(1.4336, 0, 10)  # neighbor weights, from bilinear interpolation
    diagonal: float = declare_setting(0.4005, 0, 10)

    def estimate_circular_parameters(self, fields: Floats) -> tuple[float, float]:
        """Return the least-squares alpha and beta of equation 9, for (N, H, W) `fields`."""
        vertical = fields[:, :-2] + fields[:, 2:]
        ring = self.axial * (vertical[..., 1:-1] + fields[:, 1:-1, :-2] + fields[:, 1:-1, 2:])
        ring += self.diagonal * (vertical[..., :-2] + vertical[..., 2:])
        center = fields[:, 1:-1, 1:-1]
        alpha = np.sum(center * ring) / (np.sum(ring * ring) + 1e-12)
        return float(alpha), float(np.mean((center - alpha * ring) ** 2))

    def extract(self, image: MaskedImage) -> Descriptors:
        """Return (1, 3): alpha, beta and zeta."""
        fields = self.extract_tiles(image, min_side=4).astype(float)
        fields -= fields.mean((1, 2), keepdims=True)
        zeta = max(
            np.ptp(estimate_sar_parameters(fields, offsets))
            for offsets in (AXIAL_OFFSETS, DIAGONAL_OFFSETS)
        )
        return np.array([[*self.estimate_circular_parameters(fields), zeta]], np.float32)

    def fit(self, sample: Sequence[Descriptors], labels: Sequence[int]) -> Model:
        descriptors = np.concatenate(sample)
        deviation = descriptors.std(0)
        return {"mean": descriptors.mean(0), "deviation": np.where(deviation > 0, deviation, 1)}

    def make_distance_function(
        self, queries: Sequence[Descriptors], model: Model, metric: str
    ) -> DistanceFunction:
        def standardize_descriptors(descriptors: Descriptors) -> Descriptors:
            return (descriptors - model["mean"]) / model["deviation"]

        standardized = [standardize_descriptors(query) for query in queries]
        compute_distances = super().make_distance_function(standardized, model, metric)
        return lambda stored, counts: compute_distances(standardize_descriptors(stored), counts)
