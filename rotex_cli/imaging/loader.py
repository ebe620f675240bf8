"""The one loader, for indexed files and queries alike."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
from PIL import Image

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging import masking, rendering
from rotex_cli.imaging.decode_errors import translate_conversion_errors
from rotex_cli.imaging.formats.page import DecodedPage, DecodeRequest
from rotex_cli.imaging.formats.pillow import override_pillow_limits
from rotex_cli.imaging.frame import Frame, PageConverter
from rotex_cli.imaging.image import COLOR_THUMBNAIL_SIDE, DEFAULT_RESOLUTION, MaskedImage
from rotex_cli.imaging.intensity import is_flat
from rotex_cli.imaging.intensity_scale import IntensityScale, SampleStatistics
from rotex_cli.imaging.orientation import orient_size
from rotex_cli.imaging.region import Region
from rotex_cli.imaging.sources import DecodedImage as DecodedImage
from rotex_cli.imaging.sources import ImageSource as ImageSource
from rotex_cli.imaging.sources import decode_source
from rotex_cli.imaging.sources import open_binary as open_binary

MAX_MEASURED_PAGES = 16  # per file, when fitting an intensity scale


@dataclass(frozen=True)
class ImageLoader:
    """Decodes images, makes them upright and downscales them.

    Every method raises `UnreadableImageError`. `page` is 1-based. Apart from the decoded samples,
    memory use is proportional to `resolution`.
    """

    resolution: int = DEFAULT_RESOLUTION  # the maximum short side, in pixels
    color: bool = False  # whether to fill `MaskedImage.color`
    region: Region | None = None
    full_color: bool = False  # whether to fill `MaskedImage.rgb` and `MaskedImage.intensity`
    # For everything but `MaskedImage.gray`. If None, each deep image is stretched by itself.
    intensity_scale: IntensityScale | None = None

    def load_pages(
        self, source: ImageSource | BinaryIO, page: int | None = None
    ) -> Iterator[MaskedImage]:
        """Lazily load every page of `source`, or only `page`."""
        pages = self._decode_pages(source, page, self.color or self.full_color)
        for image in map(self._make_masked_image, pages):
            if image.page is None:  # the only page: free its samples before the caller's work
                pages.close()
            yield image

    def load_image(self, source: ImageSource, page: int | None = None) -> MaskedImage:
        """Load `page`, by default the first."""
        return next(self.load_pages(source, page))

    def load_rgb(
        self, source: ImageSource, page: int | None = None
    ) -> tuple[Image.Image, tuple[int, int]]:
        """Return an RGB image for display, and the upright (width, height) before downscaling."""
        frame = self._load_frame(source, page)
        with translate_conversion_errors():
            image = rendering.render_rgb(frame, self.resolution)
        return image, orient_size(frame.size, frame.orientation)

    def load_pillow_image(self, source: ImageSource, page: int | None = None) -> Image.Image:
        """Return the image in its decoded mode (L, RGB or YCbCr), which saves a large copy."""
        frame = self._load_frame(source, page)
        with translate_conversion_errors():
            return rendering.render_image(frame, self.resolution)

    @property
    def _min_short_side(self) -> int:
        return max(self.resolution, COLOR_THUMBNAIL_SIDE)

    def _decode_pages(
        self, source: ImageSource | BinaryIO, page: int | None, color: bool
    ) -> Generator[DecodedPage]:
        return decode_source(source, DecodeRequest(self._min_short_side, color, page, self.region))

    def _load_frame(self, source: ImageSource, page: int | None) -> Frame:
        decoded = next(self._decode_pages(source, page, color=True))
        with translate_conversion_errors(), override_pillow_limits():
            return PageConverter(decoded, self._min_short_side).make_frame(self.intensity_scale)

    def _make_masked_image(self, page: DecodedPage) -> MaskedImage:
        with translate_conversion_errors(), override_pillow_limits():
            converter = PageConverter(page, self._min_short_side)
            frame = converter.make_frame()
            gray = rendering.render_gray(frame, self.resolution)
            extent = shared_gray = color = rgb = None
            if frame.alpha is not None:
                alpha = rendering.render_gray(frame._replace(image=frame.alpha), self.resolution)
                extent = masking.detect_opaque_region(gray, alpha, frame.background)
            scale = None if converter.statistics is None else self.intensity_scale
            if self.color:
                color_frame = frame
                if scale is not None:
                    side = rendering.MAX_THUMBNAIL_SAMPLES * COLOR_THUMBNAIL_SIDE
                    color_frame = converter.subsample_page(side).make_frame(scale, frame.background)
                color = rendering.render_rgb_thumbnail(color_frame, COLOR_THUMBNAIL_SIDE)
            if self.full_color:
                if scale is not None:
                    frame = converter.make_frame(scale, frame.background)
                    shared_gray = rendering.render_gray(frame, self.resolution)
                rgb = np.asarray(rendering.render_rgb(frame, self.resolution))
        size = orient_size(frame.size, frame.orientation)
        return MaskedImage(
            gray, size, is_flat(gray), color, page.number, rgb, page.pixel_size, extent, shared_gray
        )


def measure_samples(source: ImageSource) -> list[SampleStatistics]:
    """Return the statistics of the deep pages among an even sample of the source's pages."""
    statistics = []
    request = DecodeRequest(DEFAULT_RESOLUTION, page=1)
    # The caller reports an unreadable file when it loads it.
    with contextlib.suppress(UnreadableImageError), translate_conversion_errors():
        first_page = next(decode_source(source, request))
        statistics.append(PageConverter(first_page).statistics)
        page_count = first_page.frame_count if first_page.number else 1
        for number in np.linspace(1, page_count, min(page_count, MAX_MEASURED_PAGES))[1:]:
            page = next(decode_source(source, request._replace(page=round(number))))
            statistics.append(PageConverter(page).statistics)
    return [entry for entry in statistics if entry is not None]


def fit_intensity_scale(sources: Iterable[ImageSource]) -> IntensityScale:
    """Fit the scale on which the intensities of `sources`, and of images like them, compare."""
    return IntensityScale().refit_ranges(
        statistics for source in sources for statistics in measure_samples(source)
    )
