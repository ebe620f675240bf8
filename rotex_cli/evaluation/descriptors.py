"""The descriptors for an evaluation: read from the index if stored, and otherwise extracted."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rotex_cli.database import configuration
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import UnreadableImageError
from rotex_cli.extraction.codebooks import train_codebook
from rotex_cli.extraction.tasks import (
    ExtractionTask,
    ImageTransform,
    PageFeatures,
    make_failure_result,
)
from rotex_cli.features.base import Descriptors, Method, Model, QuantizedMethod
from rotex_cli.parallel.executors import Executor, ProgressCallback
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.stages.registry import create_method_stages, fit_stages
from rotex_cli.storage.schema import PENDING

type Galleries = dict[str, Gallery]  # by method name


@dataclass
class DescriptorProvider:
    snapshot: Snapshot
    resolution: int
    executor: Executor
    progress: ProgressCallback | None

    def extract_features(
        self,
        activity: str,
        methods: Sequence[Method],
        image_ids: NDArray[Any],
        codebooks: Mapping[str, Model] | None = None,
        transform: ImageTransform | None = None,
    ) -> Iterator[tuple[int, PageFeatures]]:
        """Decode the files of `image_ids`, and yield each ID with its features, in any order."""
        if not methods:
            return
        scale = self.snapshot.intensity_scale
        task = ExtractionTask(methods, self.resolution, codebooks or {}, None, transform, scale)
        items = (self.snapshot.get_item(int(image_id)) for image_id in image_ids)
        results = self.executor.map_unordered(task, items, len(image_ids), make_failure_result)
        for done_count, result in enumerate(results, 1):
            if not result.pages:
                path, _ = self.snapshot.get_display_path(result.key)
                command = self.snapshot.index_paths.format_index_command()
                raise UnreadableImageError(
                    f"{path}: {result.failure} (this evaluation reads the images; "
                    f"{command} updates the index)"
                )
            if self.progress:
                self.progress(activity, done_count, len(image_ids))
            yield result.key, result.pages[0]

    def _train_codebook(
        self, method: QuantizedMethod, image_ids: NDArray[Any], activity: str
    ) -> Model:
        def read_pages(indices: NDArray[Any]) -> list[PageFeatures]:
            pages = dict(self.extract_features(activity, [method], image_ids[indices]))
            return [pages[image_id] for image_id in image_ids[indices]]

        return train_codebook(method, len(image_ids), read_pages)[0]

    def _extract_galleries(
        self, methods: Sequence[Method], mask: NDArray[np.bool_], activity: str
    ) -> Galleries:
        """Return galleries of the images in `mask`, with codebooks trained on only those."""
        image_ids = np.flatnonzero(mask)
        codebooks = {
            method.name: self._train_codebook(method, image_ids, activity)
            for method in methods
            if isinstance(method, QuantizedMethod)
        }
        per_image: dict[str, list[Descriptors | None]] = {
            method.name: [None] * len(mask) for method in methods
        }
        for image_id, page in self.extract_features(activity, methods, image_ids, codebooks):
            for name, descriptors in page.descriptors.items():
                per_image[name][image_id] = descriptors
        return {
            method.name: Gallery.from_descriptors(
                method, per_image.pop(method.name), codebooks.get(method.name, {})
            )
            for method in methods
        }

    def _fit_method_models(self, galleries: Galleries) -> Galleries:
        stages = create_method_stages([gallery.method for gallery in galleries.values()])
        models = fit_stages(stages, galleries, self.snapshot.reader.labels)
        return {
            name: gallery.with_model(models.get(name, gallery.model))
            for name, gallery in galleries.items()
        }

    def _is_stored(self, method: Method) -> bool:
        manifest = self.snapshot.manifest
        return (
            self.resolution == manifest.resolution
            and configuration.is_current(method, manifest)
            and PENDING not in self.snapshot.reader.open_features(method.name).counts
        )

    def load_galleries(self, methods: Sequence[Method], mask: NDArray[np.bool_]) -> Galleries:
        """Return the galleries that `query` would search for the images in `mask`."""
        stored = {
            method.name: self.snapshot.get_gallery(method.name).apply_mask(mask)
            for method in filter(self._is_stored, methods)
        }
        missing = [method for method in methods if method.name not in stored]
        return stored | self._fit_method_models(self._extract_galleries(missing, mask, "computing"))

    def build_training_galleries(self, galleries: Galleries, mask: NDArray[np.bool_]) -> Galleries:
        """Return the galleries that an index of only the images in `mask` would hold."""
        quantized = [g.method for g in galleries.values() if isinstance(g.method, QuantizedMethod)]
        masked = {name: gallery.apply_mask(mask) for name, gallery in galleries.items()}
        return self._fit_method_models(
            masked | self._extract_galleries(quantized, mask, "training")
        )
