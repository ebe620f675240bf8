"""The base classes of a method: a descriptor extractor with a distance function.

A method is a frozen dataclass whose fields are its settings. It must define `name` and `extract`,
and be listed in `registry.REGISTRY`. Optional capabilities are the protocols in `protocols.py`.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from rotex_cli.errors import InvalidArgumentError
from rotex_cli.features import metrics
from rotex_cli.features.settings import parse_setting
from rotex_cli.imaging.image import MaskedImage

# (rows, ...): the descriptors of one image, or of several concatenated along the first axis.
type Descriptors = NDArray[Any]
# Named arrays that were fitted to a collection.
type Model = Mapping[str, NDArray[Any]]
# (concatenated descriptors, (images,) positive row counts) -> (queries, images) distances.
type DistanceFunction = Callable[[Descriptors, NDArray[Any]], NDArray[Any]]
# A `DistanceFunction` with a third argument of shape (queries, images).
type ConditionalDistanceFunction = Callable[[Descriptors, NDArray[Any], NDArray[Any]], NDArray[Any]]


@dataclasses.dataclass(frozen=True)
class Method:
    name: ClassVar[str]
    version: ClassVar[int] = 1  # increment whenever the stored descriptors change
    metrics: ClassVar[tuple[str, ...]] = ("euclidean", "cosine")  # the first is the default
    # The reason that the error for an unsupported metric gives.
    metric_restriction: ClassVar[str] = "its features are not histograms"
    classifier: ClassVar[Literal["nearest image", "class mean", "class model"]] = "nearest image"
    rotation_invariant: ClassVar[bool] = True
    # The channels that `extract` reads. A method that requires "grey" skips constant images.
    required_channels: ClassVar[tuple[Literal["grey", "color", "rgb"], ...]] = ("grey",)
    weight: ClassVar[float] = 1  # in the fused distance of several methods
    min_side_pixels: ClassVar[int] = 1  # of a query region
    # The largest mean distance between samples of one material, under a bounded metric.
    max_material_distance: ClassVar[float] = 0.25

    def extract(self, image: MaskedImage, /) -> Descriptors:
        """Return the descriptors of `image`, independently of any collection."""
        raise NotImplementedError

    def make_distance_function(
        self, queries: Sequence[Descriptors], model: Model, metric: str
    ) -> DistanceFunction:
        """Return a function that computes the distances from `queries` to a block of images.

        `model` is the method's fitted model, if any, and `metric` is one of `metrics`. The default
        is the distance between the closest pair of rows.
        """
        return metrics.make_closest_pair_distance(queries, metric)

    def extract_batch(self, images: Sequence[MaskedImage], /) -> list[Descriptors]:
        """Return exactly what `extract` returns for each image. Override it to share work."""
        return [self.extract(image) for image in images]

    def pool_descriptors(
        self, descriptors: Descriptors, counts: NDArray[Any], /
    ) -> NDArray[np.float32]:
        """Return (images, D) vectors, given concatenated descriptors and (images,) row counts."""
        if len(descriptors) != len(counts) or descriptors.dtype.names:
            raise InvalidArgumentError(
                f"{self.name} has no single vector per image; choose another --method"
            )
        return descriptors.astype(np.float32)

    def resolve_metric(self, requested: str | None) -> str:
        """Return the `requested` metric if it is supported, or the default metric for None."""
        if not self.metrics:
            raise InvalidArgumentError(
                f"{self.name} cannot rank images: {self.metric_restriction}; use `rotex classify`"
            )
        if requested is not None and requested not in self.metrics:
            raise InvalidArgumentError(
                f"the {requested} metric does not suit {self.name}: {self.metric_restriction}; "
                f"use {' or '.join(self.metrics)}"
            )
        return requested or self.metrics[0]

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Create the method from field values, which may be strings, and validate them."""
        fields = {field.name: field for field in dataclasses.fields(cls)}
        values = {}
        for key, value in settings.items():
            if key not in fields:
                raise InvalidArgumentError(
                    f"{cls.name} has no setting {key!r}; "
                    f"its settings are: {', '.join(fields) or 'none'}"
                )
            allowed = fields[key].metadata.get("allowed", ())
            values[key] = parse_setting(f"{cls.name}.{key}", value, fields[key].default, allowed)
        return cls(**values)

    def get_settings(self) -> dict[str, Any]:
        """Return the field values as JSON types."""
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in dataclasses.asdict(self).items()
        }


class FittedMethod(Method):
    """A method whose distance or classifier uses a model that is fitted to the collection."""

    max_training_images: ClassVar[int]

    def fit(self, sample: Sequence[Descriptors], labels: Sequence[int], /) -> Model:
        """Fit the model to non-empty stored descriptors. `labels` are class indices, or -1."""
        raise NotImplementedError


class QuantizedMethod(Method):
    """A method that stores its descriptors encoded with a codebook, trained before indexing."""

    max_training_images: ClassVar[int]

    def train_codebook(self, sample: Sequence[Descriptors], /) -> Model:
        """Return the model for `encode`, given non-empty outputs of `extract`."""
        raise NotImplementedError

    def encode(self, descriptors: Descriptors, model: Model, /) -> Descriptors:
        """Convert the output of `extract` to the form that is stored and compared."""
        raise NotImplementedError
