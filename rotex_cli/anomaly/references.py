"""Choosing the reference images, and getting the detector that is fitted to them."""

import dataclasses
import functools
import hashlib
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly.detector import MIN_REFERENCES, Detector
from rotex_cli.anomaly.surface import Surface
from rotex_cli.arrays import rank_within_groups
from rotex_cli.errors import InsufficientDataError, UnreadableImageError
from rotex_cli.extraction.tasks import WorkItem
from rotex_cli.features.base import Model
from rotex_cli.features.dino.method import Dino
from rotex_cli.features.regions.encoding import sample_farthest_points
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.imaging.region import Region
from rotex_cli.parallel import blas
from rotex_cli.parallel.threads import open_thread_map
from rotex_cli.retrieval.gallery import Gallery

DETECTOR_VERSION = 3  # raise it whenever `Detector.fit` would give another model
MAX_REFERENCES, MAX_CANDIDATES = 64, 1024
CLUSTER_COUNT, MIN_CLUSTER_SAMPLE = 12, 3
MAX_TOTAL_PIXELS, MIN_LARGE_REFERENCES = 2**25, 10  # large images are limited by the first


def sample_references(gallery: Gallery, image_ids: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return up to `MAX_REFERENCES` of `image_ids` that cover their variety, most needed first.

    Each cluster of similar images gets a few references, unless it is so small that its images may
    be defective. The rest are a stratified sample, in the order of a content hash, not of names.
    """
    if not len(image_ids):
        return image_ids
    candidates = np.sort(np.random.default_rng(0).permutation(image_ids)[:MAX_CANDIDATES])
    hashes = [zlib.crc32(gallery.get_descriptors(i).tobytes()) for i in candidates.tolist()]
    _, order = np.unique(hashes, return_index=True)  # exact copies count once
    vectors = gallery.pool_descriptors(candidates)[order].astype(np.float32)
    _, clusters = sample_farthest_points(vectors, CLUSTER_COUNT)
    by_cluster = np.argsort(clusters, kind="stable")
    ranks = rank_within_groups(clusters[by_cluster])[np.argsort(by_cluster)]
    sizes = np.bincount(clusters)[clusters]
    is_guaranteed = (ranks < MIN_CLUSTER_SAMPLE) & (sizes >= MIN_CLUSTER_SAMPLE)
    quantiles = (ranks + np.linspace(0, 1, len(ranks), endpoint=False)) / sizes
    by_priority = np.argsort(
        np.where(is_guaranteed, ranks - MIN_CLUSTER_SAMPLE, quantiles), kind="stable"
    )
    return np.asarray(candidates[order[by_priority[:MAX_REFERENCES]]])


def group_by_class(
    image_ids: NDArray[np.intp], labels: NDArray[np.integer]
) -> dict[int, NDArray[np.intp]]:
    """Return the ascending `image_ids` of each label index; unlabelled images are under -1."""
    order = image_ids[np.argsort(labels[image_ids], kind="stable")]
    classes, starts = np.unique(labels[order], return_index=True)
    return dict(zip(classes.tolist(), np.split(order, starts)[1:], strict=True))


@dataclass(frozen=True)
class DetectorSettings:
    loader: ImageLoader
    dino: Dino | None = None
    area: str = "auto"
    region: Region | None = None


@dataclass(frozen=True)
class ReferenceSet:
    """A picklable sample of reference images. Equal samples share one fitted detector."""

    key: str  # identifies the content of the images and the settings, apart from `dino`
    dino_fingerprint: str
    items: list[WorkItem] = field(compare=False)
    settings: DetectorSettings = field(compare=False)
    detector: Detector | None = field(default=None, compare=False)  # if it is already fitted

    @classmethod
    def from_sample(
        cls,
        gallery: Gallery,
        image_ids: NDArray[np.intp],
        get_item: Callable[[int], WorkItem],
        settings: DetectorSettings,
    ) -> ReferenceSet:
        """Sample the `image_ids`, which have descriptors in the `regions` gallery."""
        sample = sample_references(gallery, image_ids).tolist()
        identity = DETECTOR_VERSION, dataclasses.replace(settings, dino=None)
        digest = hashlib.blake2b(repr(identity).encode(), digest_size=8)
        for image_id in sample:
            digest.update(gallery.get_descriptors(image_id).tobytes())
        fingerprint = settings.dino.compute_fingerprint()[:16] if settings.dino else ""
        return cls(digest.hexdigest(), fingerprint, [*map(get_item, sample)], settings)

    @property
    def model_prefix(self) -> str:
        return f"{self.key}-{self.dino_fingerprint}."

    def load_stored(self, model: Model) -> ReferenceSet:
        """Return this set with its detector, if the stage's `model` holds a suitable one."""
        prefix = self.model_prefix.rstrip(".")  # any fingerprint, if DINOv2 is not used
        arrays = {name.partition(".")[2]: model[name] for name in model if name.startswith(prefix)}
        return dataclasses.replace(self, detector=Detector.from_model(arrays)) if arrays else self

    def export_model(self, thread_count: int = 1) -> Model:
        """Return the arrays that `load_stored` reads."""
        arrays = self.get_detector(thread_count).export_model()
        return {self.model_prefix + name: array for name, array in arrays.items()}

    def get_detector(self, thread_count: int = 1) -> Detector:
        """Return the stored detector, or else fit one to the files, once per process."""
        if self.detector:
            return self.detector
        if not (cache := _get_detector_cache(self)):
            cache.append(self._fit_detector(thread_count))
        return cache[0]

    def _load_surfaces(self) -> dict[int, Surface]:
        """Return the readable references by index, up to the limit on their total size."""
        surfaces: dict[int, Surface] = {}
        pixel_count, failure = 0, None
        for index, item in enumerate(self.items):
            if pixel_count >= MAX_TOTAL_PIXELS and len(surfaces) >= MIN_LARGE_REFERENCES:
                break
            try:
                image = self.settings.loader.load_image(item.source, item.page)
                surfaces[index] = Surface.from_image(image, self.settings.region)
                pixel_count += surfaces[index].mask.size
            except UnreadableImageError as error:
                failure = f"{item.source!s}: {error}"
        if failure and len(surfaces) < MIN_REFERENCES:
            raise InsufficientDataError(f"cannot use the reference {failure}")
        return surfaces

    def _fit_detector(self, thread_count: int) -> Detector:
        surfaces, settings = self._load_surfaces(), self.settings
        with blas.limit_to_one_thread(), open_thread_map(thread_count) as thread_map:
            detector = Detector.fit([*surfaces.values()], settings.area, settings.dino, thread_map)
        item_indices = np.array([*surfaces])[detector.reference_indices]
        return dataclasses.replace(detector, reference_indices=item_indices)


@functools.lru_cache(maxsize=128)
def _get_detector_cache(_: ReferenceSet) -> list[Detector]:
    return []
