"""Inference in numpy for the layers that the networks of `training` have in common."""

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.backbone.weights import Weights

POOLING_FLOOR = 0.01  # added to a mean texton activation before its square root


class TextonLayers:
    """The pointwise network relu(W2 relu(W1 x + b1) + b2) over local invariants x.

    Since relu(z + b) = max(z, -b) + b, each bias is folded into the next step. The last one is
    added after pooling, by `compute_pooled_roots`.
    """

    def __init__(self, weights: Weights) -> None:
        self._first, self._second = weights["local1"].T.copy(), weights["local2"].T.copy()
        self._first_floor = -weights["local1_bias"]
        self._second_floor = self._first_floor @ self._second - weights["local2_bias"]
        self.texton_count = len(self._second_floor)

    def compute_activations(
        self, invariants: NDArray[np.float32], out: NDArray[np.float32] | None = None
    ) -> NDArray[np.float32]:
        """Map (channels, points) invariants to (points, texton_count) activations less the bias."""
        hidden = invariants.T @ self._first
        np.maximum(hidden, self._first_floor, out=hidden)
        activations = np.matmul(hidden, self._second, out=out)
        return np.maximum(activations, self._second_floor, out=activations)

    def compute_pooled_roots(self, means: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return sqrt(mean activation + POOLING_FLOOR) for (..., texton_count) pooled outputs."""
        shifted = means + (POOLING_FLOOR - self._second_floor)
        return np.sqrt(shifted, out=shifted)


def apply_projection_head(features: NDArray[np.float32], weights: Weights) -> NDArray[np.float32]:
    """Map (..., features) to unit vectors by one hidden layer and a linear skip connection."""
    features = (features - weights["centre"]) / weights["spread"]
    hidden = features @ weights["hidden"]
    hidden += weights["hidden_bias"]
    np.maximum(hidden, 0, out=hidden)
    vectors = hidden @ weights["out"] + features @ weights["skip"] + weights["out_bias"]
    return vectors / (np.sqrt(np.vecdot(vectors, vectors))[..., None] + np.float32(1e-12))
