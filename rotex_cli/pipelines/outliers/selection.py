"""Selects the references of each inspected image: all images, or those of the nearest class."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.detector import MIN_REFERENCES, RECOMMENDED_REFERENCES
from rotex_cli.anomaly.references import DetectorSettings, ReferenceSet, group_by_class
from rotex_cli.database.snapshot import Snapshot
from rotex_cli.errors import InsufficientDataError
from rotex_cli.features.base import Descriptors
from rotex_cli.features.dino.method import Dino
from rotex_cli.features.metrics import compute_squared_distances
from rotex_cli.features.regions import method as regions
from rotex_cli.features.regions.encoding import select_layers
from rotex_cli.features.regions.feature_maps import FeatureLevel
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.log import logger
from rotex_cli.parallel.executors import count_available_cores
from rotex_cli.pipelines.outliers.options import OutlierOptions
from rotex_cli.retrieval.gallery import Gallery
from rotex_cli.stages.references import References

MAX_CLASS_EXEMPLARS = 16


@dataclass(frozen=True)
class ReferenceClass:
    label: str | None
    references: ReferenceSet | None  # None if the class is too small, or is the unlabelled images
    exemplars: Descriptors  # windows of a few of its images

    def compute_distance(self, query: Descriptors) -> float:
        """Return the chamfer distance from the query's windows to the exemplars'."""
        squares = compute_squared_distances(query["vector"], self.exemplars["vector"]).min(1)
        return float(np.average(np.sqrt(squares.clip(0)), weights=query["share"]))


@dataclass(frozen=True)
class ReferenceSelector:
    label: str | None  # the one label of all references, if there is one
    all_references: ReferenceSet
    classes: list[ReferenceClass]  # empty unless each image takes its nearest class

    def select_references(self, image: MaskedImage) -> tuple[str | None, ReferenceSet]:
        """Return the label and the references for `image`."""
        if self.classes:
            grids = regions.compute_layer_grids(
                FeatureLevel.from_image(image), [regions.MAIN_LAYER]
            )
            query = regions.encode_layer(*next(grids))
            nearest = min(self.classes, key=lambda entry: entry.compute_distance(query))
            if nearest.references:
                with contextlib.suppress(InsufficientDataError):  # its images are mostly copies
                    nearest.references.get_detector()
                    return nearest.label, nearest.references
        return self.label, self.all_references


def _read_exemplars(gallery: Gallery, image_ids: NDArray[np.intp]) -> Descriptors:
    sample = np.sort(np.random.default_rng(0).permutation(image_ids)[:MAX_CLASS_EXEMPLARS])
    return select_layers(gallery.read_descriptors(sample), regions.MAIN_LAYER)


def _make_settings(snapshot: Snapshot, options: OutlierOptions) -> DetectorSettings:
    uses_dino = "dino" in (options.method or snapshot.manifest.methods)
    dino = cast(Dino, snapshot.get_gallery("dino").method) if uses_dino else None
    if dino:
        with dino.open_network():  # missing weights fail the command, and not each image
            pass
    resolution, scale = snapshot.manifest.resolution, snapshot.intensity_scale
    loader = ImageLoader(resolution, full_color=True, intensity_scale=scale)
    return DetectorSettings(loader, dino, options.area, options.region)


def build_selector(snapshot: Snapshot, options: OutlierOptions) -> ReferenceSelector:
    """Sample the references among the indexed images that pass the filter of `options`."""
    gallery, settings = snapshot.get_gallery("regions"), _make_settings(snapshot, options)
    image_ids = np.flatnonzero(snapshot.select_images(options.filter) & (gallery.counts > 0))
    is_stored = snapshot.manifest.stages.get(References.name)
    stored = snapshot.reader.open_model(References.name) if is_stored else {}

    def sample_references(group: NDArray[np.intp]) -> ReferenceSet:
        return ReferenceSet.from_sample(gallery, group, snapshot.get_item, settings).load_stored(
            stored
        )

    groups = group_by_class(image_ids, snapshot.reader.labels)
    all_references = sample_references(image_ids)
    if len(groups) > 1 and not options.label:
        classes = []
        for group in groups.values():
            label = snapshot.get_label(int(group[0]))
            is_usable = label is not None and len(group) >= MIN_REFERENCES
            references = sample_references(group) if is_usable else None
            classes.append(ReferenceClass(label, references, _read_exemplars(gallery, group)))
        if any(entry.references for entry in classes):
            return ReferenceSelector(None, all_references, classes)
    # Every image needs this detector, so fit it once rather than in each worker.
    detector = all_references.get_detector(options.jobs or count_available_cores())
    label = snapshot.get_label(int(image_ids[0])) if len(groups) == 1 else None
    return ReferenceSelector(label, dataclasses.replace(all_references, detector=detector), [])


def warn_of_few_references(selector: ReferenceSelector, label: str | None) -> None:
    """Log a warning if the references that `select` returns with `label` are few."""
    by_label = {entry.label: entry.references for entry in selector.classes}
    count = len((by_label.get(label) or selector.all_references).items)
    if count < RECOMMENDED_REFERENCES:
        logger.warning(
            "%d references%s are few, so the threshold is approximate; index %d or more",
            *(count, f" of {label}" if label else "", RECOMMENDED_REFERENCES),
        )
