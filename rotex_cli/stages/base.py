"""The base class of a stage."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.features.base import Model
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.retrieval.gallery import Gallery


class PreviousFit(NamedTuple):
    """A stage's model from before an update."""

    model: Model
    previous_ids: NDArray[Any]  # (images,) each image's former ID; -1 if it is new or modified


class ImageFiles(NamedTuple):
    """Access to the indexed images' files during an update."""

    get_item: Callable[[int], WorkItem]  # by image ID
    loader: ImageLoader
    thread_count: int


class Stage:
    name: str
    version = 1  # increment whenever `fit` returns a different model
    optional = False  # if true, the model is stored only after `rotex index -m NAME`
    # If true, the model summarizes a sample and holds no image IDs, so a large index keeps it
    # until 1% of its images have changed.
    tolerates_drift = False

    def select_inputs(self, methods: Collection[str], /) -> list[str]:
        """Return the `methods` whose galleries `fit` needs, or none if the stage does not apply."""
        raise NotImplementedError

    def fit(self, galleries: Sequence[Gallery], labels: NDArray[Any], /) -> Model:
        """Fit the model, given one gallery per input and (images,) class indices, or -1.

        Any image may have no descriptors. Time and memory must be proportional to the others.
        """
        raise NotImplementedError

    def refit(
        self, galleries: Sequence[Gallery], labels: NDArray[Any], previous: PreviousFit, /
    ) -> Model:
        """Return what `fit` would return. Override it to reuse the `previous` model."""
        return self.fit(galleries, labels)


class FileStage(Stage):
    """A stage that also reads a bounded number of image files. Only an update can fit it."""

    def fit(self, galleries: Sequence[Gallery], labels: NDArray[Any], /) -> Model:
        return {}

    def fit_files(
        self, galleries: Sequence[Gallery], labels: NDArray[Any], files: ImageFiles, previous: Model
    ) -> Model:
        """Like `fit`. `previous` is the model from before the update, or is empty."""
        raise NotImplementedError
