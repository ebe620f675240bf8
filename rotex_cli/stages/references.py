"""Stores the detectors that `outliers` uses by default, so that it reads no reference file.

The model is a cache: `outliers` fits any detector that it lacks, with the same result. Fitting
reads the images again, so it is done in advance only for a few classes that each show one surface.
"""

import contextlib
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from rotex_cli.arrays import sample_evenly
from rotex_cli.errors import InsufficientDataError
from rotex_cli.features.base import Model
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.stages.base import FileStage, ImageFiles

MAX_STORED_DETECTORS = 8
MAX_SURFACE_SPREAD = 0.45  # the median distance of pooled `regions` descriptors from their median


def _shows_one_surface(gallery: Gallery, image_ids: NDArray[np.intp]) -> bool:
    vectors = gallery.pool_descriptors(image_ids[sample_evenly(len(image_ids), 100)])
    distances = np.linalg.norm(vectors - np.median(vectors, 0), axis=1)
    return bool(np.median(distances) <= MAX_SURFACE_SPREAD)


class References(FileStage):
    name = "references"
    version = 5
    tolerates_drift = True

    def select_inputs(self, methods: Collection[str]) -> list[str]:
        return [name for name in ("regions", "dino") if name in methods and "regions" in methods]

    def fit_files(
        self,
        galleries: Sequence[Gallery],
        labels: NDArray[np.integer],
        files: ImageFiles,
        previous: Model,
    ) -> Model:
        from rotex_cli.anomaly.detector import MIN_REFERENCES
        from rotex_cli.anomaly.references import DetectorSettings, ReferenceSet, group_by_class
        from rotex_cli.features.dino.method import Dino

        gallery, method = galleries[0], galleries[-1].method
        dino = method if isinstance(method, Dino) and not method.find_missing_dependency() else None
        image_ids = np.flatnonzero(gallery.counts)
        classes = group_by_class(image_ids, labels)
        groups = [
            ids for label, ids in classes.items() if label >= 0 and len(ids) >= MIN_REFERENCES
        ]
        if len(groups) < len(classes):
            groups.append(image_ids)
        model: dict[str, NDArray[np.generic]] = {}
        if len(groups) > MAX_STORED_DETECTORS or len(image_ids) < MIN_REFERENCES:
            return model
        settings = DetectorSettings(files.loader, dino)
        for group in groups:
            if _shows_one_surface(gallery, group):
                references = ReferenceSet.from_sample(gallery, group, files.get_item, settings)
                if any(name.startswith(references.model_prefix) for name in previous):
                    references = references.load_stored(previous)
                with contextlib.suppress(InsufficientDataError):  # `outliers` reports it
                    model |= references.export_model(files.thread_count)
        return model
