"""The two random sources of a procedural texture: its style, and one sample of that style."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


class ParameterSampler:
    """Draws the parameters of a texture.

    Samplers with the same `style` and different `sample` seeds make the same discrete choices.
    Their continuous parameters differ by about `drift` times each parameter's range.
    """

    def __init__(self, style: int, sample: int, drift: float = 0.0) -> None:
        self._style_rng = np.random.default_rng([style, 0])
        self._drift = float(drift)
        self.rng = np.random.default_rng([style, sample, 1])

    def draw_uniform(self, low: float, high: float) -> float:
        fraction = self._style_rng.random() + self._drift * self.rng.standard_normal()
        return low + (high - low) * min(1.0, max(0.0, fraction))

    def draw_log_uniform(self, low: float, high: float) -> float:
        """Return a value in [low, high] whose logarithm is uniformly distributed."""
        return math.exp(self.draw_uniform(math.log(low), math.log(high)))

    def draw_bernoulli(self, probability: float) -> bool:
        return self._style_rng.random() < probability

    def draw_choice[T](self, options: Sequence[T]) -> T:
        return options[int(self._style_rng.integers(len(options)))]

    def draw_normal_matrix(self, rows: int, columns: int) -> NDArray[np.floating]:
        """Return standard normal values that are fixed by the style, such as a lattice's motif."""
        values = self._style_rng.standard_normal((rows, columns))
        return np.float32(1) * (values + 3 * self._drift * self.rng.standard_normal(values.shape))
