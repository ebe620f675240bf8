"""The extraction task: decode each file once, and run every requested method on it.

Tasks and results are picklable, so the same code runs in this process, in a worker or on Dask.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

from rotex_cli.errors import UnreadableImageError
from rotex_cli.features.base import Descriptors, Method, Model, QuantizedMethod
from rotex_cli.imaging.image import MaskedImage, Region
from rotex_cli.imaging.intensity_scale import IntensityScale
from rotex_cli.imaging.loader import ImageLoader, ImageSource, open_binary

EXTRACTION_BATCH_SIZE = 12  # decoded images that are in memory together
DIGEST_BYTES = 16

type ImageTransform = Callable[[MaskedImage, int], MaskedImage]  # takes the item's key too


def compute_digest(file: BinaryIO) -> bytes:
    """Return the first DIGEST_BYTES of the file's SHA-256."""
    return hashlib.file_digest(file, "sha256").digest()[:DIGEST_BYTES]  # type: ignore[call-overload]


@dataclass(frozen=True)
class WorkItem:
    """One input of a task. A task that needs more data for each input defines a subclass."""

    key: int  # the caller's identifier, returned with the result
    source: ImageSource
    page: int | None = None  # None selects all pages
    weight: int = 0  # estimated cost in bytes, which limits the batch size


class PageFeatures(NamedTuple):
    """The descriptors and metadata of one image."""

    number: int | None  # from 1; None in a single-page file
    size: tuple[int, int]  # width and height in pixels
    flat: bool
    descriptors: dict[str, Descriptors]  # by method name; absent if the method gave none
    pixel_size: float | None = None  # meters


@dataclass
class ExtractionResult:
    """One work item's pages, or the reason for its failure."""

    key: int
    digest: bytes = b""
    pages: list[PageFeatures] = field(default_factory=list)
    failure: str | None = None
    transient: bool = False  # the failure's cause is not the file's content


@dataclass(frozen=True)
class ExtractionTask:
    """Extracts the descriptors of `methods` from work items, at the working `resolution`.

    A method's descriptors are encoded if `codebooks` has an entry for it. `region` crops each
    image, and `transform` changes it before extraction. `intensity_scale` is the index's.
    """

    methods: Sequence[Method]
    resolution: int
    codebooks: Mapping[str, Model] = field(default_factory=dict)
    region: Region | None = None
    transform: ImageTransform | None = None
    intensity_scale: IntensityScale | None = None

    def __call__(self, items: Sequence[WorkItem]) -> list[ExtractionResult]:
        results = [ExtractionResult(item.key) for item in items]
        decoded = (
            (result, image)
            for item, result in zip(items, results, strict=True)
            for image in self._load_images(item, result)
        )
        for batch in itertools.batched(decoded, EXTRACTION_BATCH_SIZE, strict=False):
            pages = self.extract_pages([image for _, image in batch])
            for (result, _), page in zip(batch, pages, strict=True):
                result.pages.append(page)
        for result in results:
            if result.failure:
                result.pages = []
        return results

    def _load_images(self, item: WorkItem, result: ExtractionResult) -> Iterator[MaskedImage]:
        """Yield the item's images, and record its digest and any failure in `result`."""
        channels = {channel for method in self.methods for channel in method.required_channels}
        loader = ImageLoader(
            self.resolution,
            "color" in channels,
            self.region,
            "rgb" in channels,
            self.intensity_scale,
        )

        def decode_pages() -> Iterator[MaskedImage]:
            if isinstance(item.source, str):
                with open_binary(item.source) as file:
                    result.digest = compute_digest(file) if item.page is None else b""
                    yield from loader.load_pages(file, item.page)
            else:
                yield from loader.load_pages(item.source, item.page)

        image_count = 0
        try:
            for image in decode_pages():
                if item.page in (None, image.page or 1):
                    image_count += 1
                    yield self.transform(image, item.key) if self.transform else image
            if not image_count:
                raise UnreadableImageError(f"the file has no page {item.page}; pages count from 1")
        except UnreadableImageError as error:
            result.failure, result.transient = str(error), error.transient

    def extract_pages(self, images: Sequence[MaskedImage]) -> list[PageFeatures]:
        """Run every method on decoded `images`. Methods that read intensity skip flat ones."""
        pages = [
            PageFeatures(image.page, image.size, image.is_flat, {}, image.pixel_size)
            for image in images
        ]
        for method in self.methods:
            indices = [
                index
                for index, image in enumerate(images)
                if "grey" not in method.required_channels or not image.is_flat
            ]
            codebook = self.codebooks.get(method.name)
            extracted = method.extract_batch([images[index] for index in indices])
            for index, descriptors in zip(indices, extracted, strict=True):
                if len(descriptors):
                    if isinstance(method, QuantizedMethod) and codebook is not None:
                        descriptors = method.encode(descriptors, codebook)
                    pages[index].descriptors[method.name] = descriptors
        return pages


def make_failure_result(item: WorkItem, reason: str) -> ExtractionResult:
    return ExtractionResult(item.key, failure=reason, transient=True)
