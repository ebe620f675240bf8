"""Optional capabilities of a `Method`. A method has one if it defines the protocol's members."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from rotex_cli.features.base import ConditionalDistanceFunction, Descriptors, Method, Model


@runtime_checkable
class MultiScale(Protocol):
    """Has a descriptor per pyramid level. Enables `--same-scale` and the `zoom` field.

    A scale is the query's magnification relative to an image, at the working resolution.
    """

    def make_fixed_scale_distance_function(
        self, queries: Sequence[Descriptors], metric: str, /
    ) -> ConditionalDistanceFunction:
        """Return a distance function whose third argument fixes the scale of each pair."""

    def estimate_scales(
        self, query: Descriptors, descriptors: Descriptors, counts: NDArray[Any], /
    ) -> NDArray[Any]:
        """Return the (images,) scales at which `query` best matches each image."""


@runtime_checkable
class Auxiliary(Protocol):
    """In a combination, adjusts the other methods' distance and adds no term to their mean."""

    def make_fusion_function(
        self, queries: Sequence[Descriptors], primary_weight: float, /
    ) -> ConditionalDistanceFunction:
        """Return a function that adjusts its third argument, the other methods' distances.

        `primary_weight` is the sum of those methods' weights.
        """

    def compute_lower_bound(self, distances: NDArray[Any], /) -> NDArray[Any]:
        """Return an element-wise lower bound of the adjusted `distances`."""

    def compute_presence(self, descriptors: Descriptors, counts: NDArray[Any], /) -> NDArray[Any]:
        """Return (images,) weights in [0, 1]: 0 where the method does not apply to an image."""


@runtime_checkable
class ClassModel(Protocol):
    """Classifies with one fitted model per class."""

    def compute_class_distances(
        self, queries: Sequence[Descriptors], model: Model, /
    ) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the (classes,) labels in `model` and the (queries, classes) distances."""


@runtime_checkable
class Pretrained(Protocol):
    """Depends on network weights."""

    def compute_fingerprint(self) -> str:
        """Return a digest of the weights, or "" if they are unavailable."""


@runtime_checkable
class Downloadable(Protocol):
    """Has weights that do not ship with rotex."""

    path_settings: ClassVar[tuple[str, ...]]  # settings that only locate the weights

    def download_weights(self) -> None:
        """Download the weights if they are missing. Called only if the user names the method."""


@runtime_checkable
class OptionallyInstalled(Protocol):
    """Needs a library or a file that may be absent."""

    def find_missing_dependency(self) -> str | None:
        """Return what must be installed before the method can run, if anything."""


def compute_fingerprint(method: Method) -> str:
    """Return `Pretrained.compute_fingerprint`, or "" for any other method."""
    return method.compute_fingerprint() if isinstance(method, Pretrained) else ""


def find_missing_dependency(method: Method) -> str | None:
    """Return `OptionallyInstalled.find_missing_dependency`, or None for any other method."""
    return method.find_missing_dependency() if isinstance(method, OptionallyInstalled) else None


def compute_presence(
    method: Method, descriptors: Descriptors, counts: NDArray[Any]
) -> NDArray[np.float32]:
    """Return `Auxiliary.compute_presence`, or (images,) ones for any other method."""
    if isinstance(method, Auxiliary):
        return method.compute_presence(descriptors, counts)
    return np.ones(len(counts), np.float32)
