"""The stage that fits a `FittedMethod`'s model, such as a scaler or one HMM per class."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.features.base import FittedMethod, Model
from rotex_cli.features.protocols import ClassModel
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.stages.base import Stage


class MethodModelStage(Stage):
    def __init__(self, method: FittedMethod) -> None:
        self.name, self._method = method.name, method
        self.tolerates_drift = not isinstance(method, ClassModel)  # a small class changes quickly

    def select_inputs(self, methods: Collection[str]) -> list[str]:
        return [self.name]

    def fit(self, galleries: Sequence[Gallery], labels: NDArray[Any]) -> Model:
        (gallery,), method = galleries, self._method
        is_usable = gallery.counts > 0
        if isinstance(method, ClassModel):
            is_usable &= labels >= 0
        image_ids = np.flatnonzero(is_usable)
        image_ids = image_ids[sample_evenly(len(image_ids), method.max_training_images)]
        if not len(image_ids):
            return {}
        boundaries = gallery.counts[image_ids].cumsum()[:-1]
        sample = np.split(gallery.read_descriptors(image_ids), boundaries)
        return method.fit(sample, labels[image_ids].tolist())
