"""Sampling two masked images on a common grid.

A foreground object is an image, such as a logo, that has a plain `background` and no mask.
"""

import functools
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.imaging.image import MaskedImage
from rotex_cli.registration.grid import Grid, Pyramid, build_grid
from rotex_cli.registration.transform import Points, Transform, make_rectangle

type Samples = NDArray[np.float32]  # (H, W) intensities on a grid
type ValidMask = NDArray[np.uint8]  # (H, W), 1 where the samples are valid

THUMBNAIL_SIDE = 32
CONTENT_POINT_COUNT = 1024
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
BACKGROUND_TOLERANCE = 12  # intensity levels by which a plain background may vary
FOREGROUND_MARGIN = 6  # grid pixels of background that are compared with a foreground object
MAX_BACKGROUND_OPACITY = 0.05
BACKGROUND_BLUR_SIZE = 21  # grid pixels over which the intensity behind an object is averaged


class ImageSampler:
    """An image at the working resolution, with the pyramids that registration samples."""

    def __init__(self, image: MaskedImage) -> None:
        self.gray, self.mask = image.gray, image.mask
        self.background = image.background if self.mask is None else None
        self.pyramid = Pyramid(self.gray)
        self.box = rows, columns = image.bounding_box
        self.top_left = complex(columns.start, rows.start)
        self.bottom_right = complex(columns.stop, rows.stop)
        size = self.bottom_right - self.top_left
        self.outline = self.top_left + make_rectangle(size.real, size.imag)
        # File pixels per pixel of `gray`, as x + iy.
        self.downscale_factor = complex(*np.divide(image.size, self.gray.shape[::-1]))

    @functools.cached_property
    def thumbnail(self) -> NDArray[np.float64]:
        """The mask's bounding box, resized to a square, with zero mean and unit norm."""
        size = THUMBNAIL_SIDE, THUMBNAIL_SIDE
        pixels = cv2.resize(self.gray[self.box], size, interpolation=cv2.INTER_AREA).astype(float)
        pixels -= pixels.mean()
        return pixels / (np.linalg.norm(pixels) + 1e-6)

    @functools.cached_property
    def content_mask(self) -> NDArray[np.bool_] | None:
        """The mask, or the foreground of an object. `None` if every pixel is content."""
        if self.background is None:
            return self.mask
        return np.abs(self.gray.astype(np.int16) - self.background) > BACKGROUND_TOLERANCE

    @functools.cached_property
    def content_points(self) -> Points:
        """Points spread evenly over the content, by the golden-ratio low-discrepancy sequence."""
        steps = np.arange(CONTENT_POINT_COUNT) + 0.5
        fractions = steps * GOLDEN_RATIO_CONJUGATE % 1
        if self.content_mask is None or not self.content_mask.any():
            size = self.bottom_right - self.top_left
            return steps / CONTENT_POINT_COUNT * size.real + 1j * fractions * size.imag
        indices = np.flatnonzero(self.content_mask)
        y, x = np.divmod(indices[(fractions * len(indices)).astype(int)], self.gray.shape[1])
        return x + 1j * y + (0.5 + 0.5j)

    @functools.cached_property
    def _mask_pyramid(self) -> Pyramid:
        mask = np.ones(self.gray.shape, bool) if self.mask is None else self.mask
        return Pyramid(mask.astype(np.uint8) * 255, 0)

    @functools.cached_property
    def _opacity_pyramid(self) -> Pyramid:
        """An object's opacity, 0 to 255. On edges: the contrast divided by the local maximum."""
        assert self.content_mask is not None
        foreground = self.content_mask.astype(np.uint8) * 255
        contrast = cv2.absdiff(self.gray, (self.background,) * 4)
        relative_contrast = cv2.divide(contrast, cv2.dilate(contrast, None), scale=255)
        return Pyramid(np.maximum(cv2.erode(foreground, None), relative_contrast & foreground), 0)

    @functools.cached_property
    def _padded_pyramid(self) -> Pyramid:
        return Pyramid(self.gray, self.background)

    def composite_onto(self, scene: Samples, grid: Grid) -> Samples:
        """Sample a foreground object, with its background replaced by the blurred `scene`.

        The object's edges then have the contrast that they would have in the scene.
        """
        values, opacity = self._padded_pyramid(grid), self._opacity_pyramid(grid) / np.float32(255)
        is_background = (opacity < MAX_BACKGROUND_OPACITY).astype(np.float32)
        is_opaque = (opacity > 1 - MAX_BACKGROUND_OPACITY).astype(np.uint8)
        offset = cv2.mean(scene - values, is_opaque)[0]
        size = BACKGROUND_BLUR_SIZE, BACKGROUND_BLUR_SIZE
        change = cv2.blur((scene - np.float32(offset + self.background)) * is_background, size)
        return values + (1 - opacity) * change / (cv2.blur(is_background, size) + np.float32(1e-3))

    def contains_points(self, points: Points) -> NDArray[np.bool_]:
        """Return which `points` lie within the image's frame, regardless of the mask."""
        (height, width), x, y = self.gray.shape, points.real, points.imag
        return (x >= 0) & (x < width) & (y >= 0) & (y < height)

    def get_intensities(self, points: Points) -> NDArray[np.int_]:
        return self.gray[points.imag.astype(int), points.real.astype(int)].astype(int)

    def sample_valid_mask(self, grid: Grid, foreground_only: bool = False) -> ValidMask:
        """Sample the mask on `grid`.

        With `foreground_only`, an object is valid within `FOREGROUND_MARGIN` of its foreground,
        even outside its frame.
        """
        if foreground_only and self.background is not None:
            is_background = (self._opacity_pyramid(grid) < 32).astype(np.uint8)
            distances = cv2.distanceTransform(is_background, cv2.DIST_L2, 3)
            return (distances <= FOREGROUND_MARGIN).astype(np.uint8)
        if self.mask is None:
            corners = grid.to_image(make_rectangle(grid.width - 1, grid.height - 1) + (0.5 + 0.5j))
            if self.contains_points(corners).all():
                return np.ones((grid.height, grid.width), np.uint8)
        return (self._mask_pyramid(grid) > (127 if self.mask is None else 230)).astype(np.uint8)


def compute_overlap(image: ImageSampler, other: ImageSampler, transform: Transform) -> float:
    """Return the fraction of `image`'s content that `transform` maps onto `other`.

    A point outside `other`'s mask counts if its intensity matches, because a plain border may be
    masked in only one of two copies.
    """
    points = image.content_points[transform.compute_depth(image.content_points) > 0]
    points = points[other.contains_points(transform(points))]
    if other.mask is None:
        return len(points) / CONTENT_POINT_COUNT
    targets = transform(points)
    differences = np.abs(image.get_intensities(points) - other.get_intensities(targets))
    is_valid = other.mask[targets.imag.astype(int), targets.real.astype(int)]
    return np.count_nonzero((differences <= BACKGROUND_TOLERANCE) | is_valid) / CONTENT_POINT_COUNT


class ImagePair(NamedTuple):
    """Two images under registration. Transforms map query to reference; grids are on the query."""

    query: ImageSampler
    reference: ImageSampler
    allow_clutter: bool = False  # a foreground object may lie on any background in the other image

    def compute_overlap_polygon(self, transform: Transform) -> Points:
        """Return the polygon of the query that maps into the reference's bounding box."""
        return transform.clip_polygon(
            self.query.outline, self.reference.top_left, self.reference.bottom_right
        )

    def build_overlap_grid(
        self, transform: Transform, side: int, polygon: Points | None = None
    ) -> Grid | None:
        """Return a grid on `polygon`, by default the overlap, no finer than either image."""
        polygon = self.compute_overlap_polygon(transform) if polygon is None else polygon
        if len(polygon) < 3:
            return None
        return build_grid(polygon, side, max(1, 1 / transform.compute_scale(polygon.mean())))

    def to_working_resolution(self, transform: Transform) -> Transform:
        """Convert a transform between file pixels to one between working-resolution pixels."""
        factors = self.query.downscale_factor, self.reference.downscale_factor
        return transform.rescale_axes(*(complex(1 / f.real, 1 / f.imag) for f in factors))

    def to_file_resolution(self, transform: Transform) -> Transform:
        """Invert `to_working_resolution`."""
        return transform.rescale_axes(self.query.downscale_factor, self.reference.downscale_factor)

    def contains_correspondence(
        self, transform: Transform, query_point: complex, reference_point: complex
    ) -> bool:
        """Return whether both points lie in the overlap under `transform`."""
        directions = (
            (self.reference, transform, query_point),
            (self.query, transform.compute_inverse(), reference_point),
        )
        return all(
            mapping.compute_depth(point) > 0
            and image.contains_points(mapping(np.array([point])))[0]
            for image, mapping, point in directions
        )

    @property
    def _has_single_foreground_object(self) -> bool:
        is_mixed = (self.query.background is None) != (self.reference.background is None)
        return self.allow_clutter and is_mixed

    def sample_query(self, transform: Transform, grid: Grid) -> Samples:
        if self._has_single_foreground_object and self.query.background is not None:
            scene = self.reference.pyramid(grid.map_through(transform))
            return self.query.composite_onto(scene, grid)
        return self.query.pyramid(grid)

    def sample_reference(self, transform: Transform, grid: Grid, query_values: Samples) -> Samples:
        if self._has_single_foreground_object and self.reference.background is not None:
            return self.reference.composite_onto(query_values, grid.map_through(transform))
        return self.reference.pyramid(grid.map_through(transform))

    def sample_valid_mask(self, transform: Transform, grid: Grid) -> ValidMask:
        """Return 1 where both images are valid."""
        foreground_only = self._has_single_foreground_object
        query_mask = self.query.sample_valid_mask(grid, foreground_only)
        reference_grid = grid.map_through(transform)
        return query_mask & self.reference.sample_valid_mask(reference_grid, foreground_only)

    def sample_both(self, transform: Transform, grid: Grid) -> tuple[Samples, Samples, ValidMask]:
        """Return the query's samples, the reference's samples and their common valid mask."""
        query_values = self.sample_query(transform, grid)
        reference_values = self.sample_reference(transform, grid, query_values)
        return query_values, reference_values, self.sample_valid_mask(transform, grid)
