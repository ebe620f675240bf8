"""The decision that one image is a copy of another: it shows nothing that the other lacks."""

import functools
import itertools
import weakref
from typing import NamedTuple, cast

from rotex_cli.imaging.native import read_native_pages
from rotex_cli.pipelines.dupes.comparison.channels import NativeImage
from rotex_cli.pipelines.dupes.comparison.detail import compare_detail
from rotex_cli.pipelines.dupes.comparison.differences import Differences, find_differences
from rotex_cli.pipelines.dupes.comparison.prediction import ForwardModel
from rotex_cli.pipelines.dupes.comparison.subpixel import refine_alignment
from rotex_cli.registration.transform import Transform


class ImageComparison:
    """A lazily evaluated comparison of one page or frame with another.

    `transform` maps `candidate`'s pixels to `reference`'s, to within about a pixel. The two must
    have compatible bands.
    """

    def __init__(
        self,
        candidate: NativeImage,
        reference: NativeImage,
        transform: Transform,
        reverse: ImageComparison | None = None,
    ) -> None:
        self.candidate, self.reference, self._is_reversed = candidate, reference, bool(reverse)
        self.transform = transform if reverse else refine_alignment(candidate, reference, transform)
        # A strong reference back would form a cycle, and keep both images in memory.
        self.reverse: ImageComparison = (
            cast(ImageComparison, weakref.proxy(reverse))
            if reverse
            else ImageComparison(reference, candidate, self.transform.compute_inverse(), self)
        )

    @property
    def is_copy(self) -> bool:
        """Whether the candidate shows nothing that the reference lacks. Its colors may differ."""
        return (
            self.candidate.page.is_exhaustive
            and self.candidate.effective_bit_depth <= self.reference.effective_bit_depth
            and self.candidate.has_color <= self.reference.has_color
            and self.detail_order <= 0
            and not self.differences.has_outside_content
            and self.differences.box is None
        )

    @property
    def has_same_color(self) -> bool:
        return self._model.color_map.weights is None

    @functools.cached_property
    def detail_order(self) -> int:
        """1 if the candidate has more real detail than the reference, -1 if less, otherwise 0."""
        if self._is_reversed:
            return -self.reverse.detail_order
        return compare_detail(self._get_detail_model(), self.reverse._get_detail_model())

    @functools.cached_property
    def differences(self) -> Differences:
        return find_differences(self._model)

    @functools.cached_property
    def _model(self) -> ForwardModel:
        return ForwardModel(self.candidate, self.reference, self.transform)

    def _get_detail_model(self) -> ForwardModel:
        """Return the model, but flatten a transparent candidate as an opaque reference was."""
        if self.candidate.has_transparency <= self.reference.has_transparency:
            return self._model
        layout = self.reverse._model.layout
        return ForwardModel(self.candidate, self.reference, self.transform, layout)


def have_compatible_bands(first: NativeImage, second: NativeImage) -> bool:
    """Return whether the band counts are equal, or are those of a gray and an RGB image."""
    return first.band_count == second.band_count or {first.band_count, second.band_count} == {1, 3}


class FileVerdict(NamedTuple):
    is_copy: bool
    has_same_color: bool


def compare_all_frames(
    candidate_path: str, reference_path: str, matched: ImageComparison
) -> FileVerdict:
    """Compare every page or frame of a file with the corresponding one of the reference file.

    `matched` compares one pair of their frames, and fixes the offset between the two sequences and
    the transform relative to each frame's size.
    """
    candidate_page, reference_page = matched.candidate.page, matched.reference.page
    offset = reference_page.frame_index - candidate_page.frame_index
    if not 0 <= offset <= reference_page.frame_count - candidate_page.frame_count:
        return FileVerdict(False, True)
    references = itertools.islice(read_native_pages(reference_path), offset, None)
    has_same_color, frame_count = True, 0
    for pages in zip(read_native_pages(candidate_path), references, strict=False):
        candidate, reference = map(NativeImage, pages)
        frame_count += 1
        if candidate.has_same_samples(reference):
            continue
        if not have_compatible_bands(candidate, reference):
            return FileVerdict(False, False)
        scales = (
            complex(image.size[0] / known.size[0], image.size[1] / known.size[1])
            for image, known in ((candidate, matched.candidate), (reference, matched.reference))
        )
        comparison = ImageComparison(candidate, reference, matched.transform.rescale_axes(*scales))
        if not comparison.is_copy:
            return FileVerdict(False, True)
        has_same_color &= comparison.has_same_color
    return FileVerdict(frame_count == candidate_page.frame_count, has_same_color)
