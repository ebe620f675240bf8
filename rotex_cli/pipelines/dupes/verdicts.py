"""Comparison of two matching files: reading them, and summarizing how one relates to the other."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.capture_metadata import count_capture_tags
from rotex_cli.imaging.native import read_native_pages
from rotex_cli.pipelines.dupes.collection import IndexedImage
from rotex_cli.pipelines.dupes.comparison.channels import NativeImage
from rotex_cli.pipelines.dupes.comparison.copies import (
    FileVerdict,
    ImageComparison,
    compare_all_frames,
    have_compatible_bands,
)
from rotex_cli.pipelines.dupes.comparison.jpeg import JpegCodec
from rotex_cli.registration.lucas_kanade import refine_transform
from rotex_cli.registration.matching import Registration
from rotex_cli.registration.sampling import ImagePair, ImageSampler
from rotex_cli.registration.transform import AFFINE_DOF, Transform

# A registration is accurate to about a pixel of a 160-pixel grid. Larger images are refined first.
REFINEMENT_GRID_SIDES, MAX_UNREFINED_SIDE = (200, 600), 320
OVERLAP_TOLERANCE = 0.02  # images whose overlaps differ by less are equally complete
MAX_PARTIAL_OVERLAP = 0.999


class QualityOrder(NamedTuple):
    """Criteria for the better original, by priority; positive where the candidate is better."""

    containment: int = 0  # the reference is a copy of the candidate, and not the reverse
    area: int = 0
    frame_count: int = 0
    bit_depth: int = 0
    detail: int = 0
    compression: int = 0
    metadata: int = 0


class Verdict(NamedTuple):
    """How a candidate relates to a reference."""

    is_copy: bool  # of the whole file
    contains_reference: bool  # the reference is a copy of the candidate
    has_same_color: bool
    overlap: float
    difference: tuple[int, int, int, int] | None = None
    quality_order: QualityOrder = QualityOrder()


IDENTICAL = Verdict(is_copy=True, contains_reference=True, has_same_color=True, overlap=1.0)


def _compare_values(first: float, second: float) -> int:
    return (first > second) - (first < second)


def _read_native_image(image: IndexedImage) -> NativeImage:
    page = next(read_native_pages(image.path, image.page))
    return NativeImage(page, JpegCodec.read_header(image.path) if page.format == "JPEG" else None)


def _count_metadata(image: IndexedImage, native: NativeImage) -> int:
    return count_capture_tags(image.path, native.page.format) + bool(native.page.pixel_size)


class PairComparer:
    """Compares indexed images, and caches the verdicts.

    Args:
        load_sampler: Decodes an image at the working resolution.
        describe_similar: Whether a near-duplicate needs its `overlap` and `difference`.
    """

    def __init__(
        self, load_sampler: Callable[[IndexedImage], ImageSampler | None], describe_similar: bool
    ) -> None:
        self._load_sampler, self._describe_similar = load_sampler, describe_similar
        self._read_image = functools.lru_cache(2)(_read_native_image)
        self._verdicts: dict[tuple[int, int], Verdict] = {}
        self._file_verdicts: dict[tuple[bytes, bytes, int], FileVerdict] = {}

    def compare_images(
        self, candidate: IndexedImage, reference: IndexedImage, registration: Registration
    ) -> Verdict:
        """Return how `candidate` relates to `reference`. If either is unreadable, it is no copy."""
        if candidate.is_identical_to(reference):
            return IDENTICAL
        keys = candidate.key, reference.key
        with contextlib.suppress(UnreadableImageError):
            if keys not in self._verdicts:
                self._compare_both_ways(candidate, reference, registration)
        return self._verdicts.get(keys) or Verdict(False, False, False, registration.overlaps[0])

    def _compare_both_ways(
        self, candidate: IndexedImage, reference: IndexedImage, registration: Registration
    ) -> None:
        """Cache the verdict on `candidate`, and the reverse one if the two may swap roles."""
        reference_image, candidate_image = self._read_image(reference), self._read_image(candidate)
        if not have_compatible_bands(candidate_image, reference_image):
            return
        transform = self._refine_registration(candidate, reference, registration.transform)
        comparison = ImageComparison(candidate_image, reference_image, transform)
        forward = self._compare_whole_files(candidate, reference, comparison)
        backward = self._compare_whole_files(reference, candidate, comparison.reverse)
        overlaps = registration.overlaps
        metadata_order = _compare_values(
            _count_metadata(candidate, candidate_image), _count_metadata(reference, reference_image)
        )
        self._verdicts[candidate.key, reference.key] = _build_verdict(
            comparison, forward, backward.is_copy, overlaps, metadata_order, self._describe_similar
        )
        if backward.is_copy or not forward.is_copy:
            self._verdicts[reference.key, candidate.key] = _build_verdict(
                comparison.reverse,
                backward,
                forward.is_copy,
                overlaps[::-1],
                -metadata_order,
                self._describe_similar,
            )

    def _refine_registration(
        self, candidate: IndexedImage, reference: IndexedImage, transform: Transform
    ) -> Transform:
        if min(max(candidate.size), max(reference.size)) <= MAX_UNREFINED_SIDE:
            return transform
        samplers = self._load_sampler(candidate), self._load_sampler(reference)
        if not (samplers[0] and samplers[1]):
            return transform
        pair = ImagePair(samplers[0], samplers[1])
        transform = pair.to_working_resolution(transform)
        for side in REFINEMENT_GRID_SIDES:
            if grid := pair.build_overlap_grid(transform, side):
                transform, _ = refine_transform(pair, transform, grid, AFFINE_DOF)
                if grid.width * grid.height < (0.9 * side) ** 2:  # the images have no finer pixels
                    break
        return pair.to_file_resolution(transform)

    def _compare_whole_files(
        self, candidate: IndexedImage, reference: IndexedImage, comparison: ImageComparison
    ) -> FileVerdict:
        """Extend the comparison of one page or frame to the candidate's whole file."""
        page = comparison.candidate.page
        if not comparison.is_copy or page.frame_count == 1:
            return FileVerdict(comparison.is_copy, comparison.has_same_color)
        offset = comparison.reference.page.frame_index - page.frame_index
        if (key := (candidate.digest, reference.digest, offset)) not in self._file_verdicts:
            self._file_verdicts[key] = compare_all_frames(
                candidate.path, reference.path, comparison
            )
        is_copy, has_same_color = self._file_verdicts[key]
        return FileVerdict(is_copy, has_same_color and comparison.has_same_color)


def _build_verdict(
    comparison: ImageComparison,
    file_verdict: FileVerdict,
    contains_reference: bool,
    overlaps: tuple[float, float],
    metadata_order: int,
    is_described: bool,
) -> Verdict:
    candidate, reference = comparison.candidate, comparison.reference
    box, has_outside_content = comparison.differences if is_described else (None, False)
    order = QualityOrder(
        containment=contains_reference - file_verdict.is_copy,
        area=0
        if file_verdict.is_copy
        else math.trunc((overlaps[1] - overlaps[0]) / OVERLAP_TOLERANCE),
        frame_count=_compare_values(candidate.page.frame_count, reference.page.frame_count),
        bit_depth=_compare_values(candidate.effective_bit_depth, reference.effective_bit_depth),
        detail=comparison.detail_order,
        compression=_compare_values(reference.compression_level, candidate.compression_level),
        metadata=metadata_order,
    )
    return Verdict(
        is_copy=file_verdict.is_copy,
        contains_reference=contains_reference,
        has_same_color=file_verdict.has_same_color,
        overlap=min(overlaps[0], MAX_PARTIAL_OVERLAP) if has_outside_content else 1.0,
        difference=box and (box.left, box.top, *box.size),
        quality_order=order,
    )
