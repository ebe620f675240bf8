"""Local gray-value invariants with voting (Schmid and Mohr), a baseline of You et al."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.hermite_e import hermeval
from numpy.typing import NDArray

from rotex_cli.arrays import compute_offsets
from rotex_cli.features.base import Descriptors, DistanceFunction, FittedMethod, Model
from rotex_cli.features.classical.interest_points import DownscaledMethod, compute_corner_response
from rotex_cli.features.metrics import compute_squared_distances
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

type Floats = NDArray[np.floating]
type Integers = NDArray[np.integer]

LEVI_CIVITA = np.array([[0.0, 1.0], [-1.0, 0.0]])
# Each invariant's degree in intensity. Its root of that degree is proportional to contrast.
INVARIANT_DEGREES = np.array([1, 2, 3, 1, 2, 4, 4, 4, 4])
UNCONFIRMED_VOTE_WEIGHT = 0.3  # of a match that fails the semi-local constraint
INVARIANT_COLUMNS, NEIGHBOR_COLUMNS = slice(2, 11), slice(11, None)  # after x and y


def compute_local_jets(gray: Floats, points: Floats, sigma: float) -> list[Floats]:
    """Return the Gaussian derivatives of orders 0 to 3 at (P, 2) subpixel x, y `points`.

    Each is a (P, 2, ...) tensor, in which index 0 is x and 1 is y, normalized by sigma ** order.
    """
    radius = int(4 * sigma + 1)
    pixels = np.rint(points).astype(int)
    windows = sliding_window_view(np.pad(gray, radius, "symmetric"), (2 * radius + 1,) * 2)
    offsets = (np.arange(-radius, radius + 1) - (points - pixels)[:, :, None]) / sigma
    gaussian = np.exp(-(offsets**2) / 2)
    kernels = hermeval(offsets, np.eye(4)) * gaussian / gaussian.sum(2, keepdims=True)
    x_kernels, y_kernels = kernels.transpose(2, 1, 0, 3)
    derivatives = y_kernels @ windows[pixels[:, 1], pixels[:, 0]] @ x_kernels.mT
    jets = []
    for order in range(4):
        y_orders = np.array([sum(axes) for axes in itertools.product((0, 1), repeat=order)], int)
        jets.append(derivatives[:, y_orders, order - y_orders].reshape(-1, *[2] * order))
    return jets


def compute_differential_invariants(jets: Sequence[Floats]) -> Floats:
    """Return the (P, 9) complete set of rotation invariants up to third order."""
    intensity, gradient, hessian, third = jets
    tangent = gradient @ LEVI_CIVITA  # epsilon_ij L_i
    trace = np.einsum("pjjk->pk", third)
    squared_norm = np.vecdot(gradient, gradient)
    tangential, normal = (
        np.einsum("pijk,pi,pj,pk->p", third, direction, gradient, gradient)
        for direction in (tangent, gradient)
    )
    return np.column_stack([
        intensity,
        squared_norm,
        np.einsum("pi,pij,pj->p", gradient, hessian, gradient),
        np.einsum("pii->p", hessian),
        np.einsum("pij,pji->p", hessian, hessian),
        tangential - np.vecdot(trace, tangent) * squared_norm,
        np.vecdot(trace, gradient) * squared_norm - normal,
        tangential,
        normal,
    ])  # fmt: skip


def _find_peaks(response: Floats, threshold: float, max_count: int) -> Floats:
    """Return the (P, 2) subpixel x, y of the strongest local maxima above `threshold * max`."""
    is_peak = response >= cv2.dilate(response, np.ones((3, 3)))
    is_peak &= response >= min(threshold * response.max(), response.max())
    indices = np.flatnonzero(is_peak)
    indices = indices[np.argsort(-response.ravel()[indices], kind="stable")[:max_count]]
    y, x = np.divmod(indices, response.shape[1])
    padded = np.pad(response, 1, "edge")

    def interpolate_peak(before: Floats, after: Floats) -> Floats:
        curvature = 2 * response[y, x] - before - after
        return ((after - before) / (2 * curvature + 1e-20)).clip(-0.49, 0.49)

    dx = interpolate_peak(padded[y + 1, x], padded[y + 1, x + 2])
    dy = interpolate_peak(padded[y, x + 1], padded[y + 2, x + 1])
    return np.column_stack([x + dx, y + dy])


@dataclass(frozen=True)
class Invariants(DownscaledMethod, FittedMethod):
    name = "invariants"
    metrics = ("votes",)
    metric_restriction = "it matches points and counts their votes"
    max_training_images = 2000

    sigma: float = declare_setting(5.0, 1, 12)  # of the local jet, in pixels
    threshold: float = declare_setting(0.03, 0, 1)  # relative to the maximum corner response
    points: int = declare_setting(40, 1, 500)
    tolerance: float = declare_setting(2.0, 0.01, 5)  # the maximum Mahalanobis distance of a match
    neighbours: int = declare_setting(5, 1, 16)
    agreement: float = declare_setting(0.4, 0, 1)  # the fraction of neighbors that must also match

    def extract(self, image: MaskedImage) -> Descriptors:
        """Return one row per Harris point: x, y, nine invariants, and its neighbors' indices."""
        gray = self.load_downscaled_gray(image)
        response = compute_corner_response(gray, self.sigma / 2, self.sigma * 0.8)
        points = _find_peaks(response, self.threshold, self.points)
        invariants = compute_differential_invariants(compute_local_jets(gray, points, self.sigma))
        order = np.linalg.norm(points[:, None] - points, axis=2).argsort(1, kind="stable")
        ranks = (np.arange(self.neighbours) % max(1, len(points) - 1) + 1) % len(points)
        roots = np.sign(invariants) * np.abs(invariants) ** (1 / INVARIANT_DEGREES)
        return np.hstack([points, roots, order[:, ranks]]).astype(np.float32)

    def fit(self, sample: Sequence[Descriptors], labels: Sequence[int]) -> Model:
        vectors = np.concatenate(sample)[:, INVARIANT_COLUMNS].astype(float)
        centered = vectors - vectors.mean(0)
        covariance = centered.T @ centered / len(centered) + 1e-6 * np.eye(vectors.shape[1])
        whitening = np.linalg.cholesky(np.linalg.inv(covariance))
        return {"mean": vectors.mean(0).astype("f4"), "whitening": whitening.astype(np.float32)}

    def make_distance_function(
        self, queries: Sequence[Descriptors], model: Model, metric: str
    ) -> DistanceFunction:
        """The distance is one minus the mean vote of the query's points for an image."""

        def whiten_invariants(descriptors: Descriptors) -> Floats:
            return (descriptors[:, INVARIANT_COLUMNS] - model["mean"]) @ model["whitening"]

        def compute_distances(stored: Descriptors, counts: Integers) -> Floats:
            stored_vectors = whiten_invariants(stored)
            image_ids = np.repeat(np.arange(len(counts)), counts)
            offsets = compute_offsets(counts)[image_ids, None]
            stored_neighbors = stored[:, NEIGHBOR_COLUMNS].astype(int) + offsets
            distances = np.empty((len(queries), len(counts)), np.float32)
            for query, output in zip(queries, distances, strict=True):
                squared = compute_squared_distances(whiten_invariants(query), stored_vectors)
                query_neighbors = query[:, NEIGHBOR_COLUMNS].astype(int)
                votes = self._compute_votes(squared, query_neighbors, stored_neighbors, image_ids)
                output[:] = np.round(1 - votes.mean(0), 5)
            return distances

        return compute_distances

    def _compute_votes(
        self,
        squared_distances: Floats,
        query_neighbors: Integers,
        stored_neighbors: Integers,
        image_ids: Integers,
    ) -> Floats:
        """Return (query points, images) votes in [0, 1], by each point's best match per image."""
        is_match = squared_distances < self.tolerance**2
        i, j = np.divmod(np.flatnonzero(is_match), is_match.shape[1])
        neighbor_pairs = query_neighbors[i].T[:, None] * is_match.shape[1] + stored_neighbors[j].T
        is_confirmed = is_match.take(neighbor_pairs).any(1).mean(0) >= self.agreement
        similarities = 1 - squared_distances[i, j].clip(0, None) / self.tolerance**2
        weights = similarities * np.where(is_confirmed, 1, UNCONFIRMED_VOTE_WEIGHT)
        votes = np.zeros((len(is_match), image_ids[-1] + 1), np.float32)
        np.maximum.at(votes, (i, image_ids[j]), weights.astype(np.float32))
        return votes
