"""Thumbnails for the reports of `locate` and `dupes`: one image warped into another's geometry."""

import os
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.loader import ImageLoader, ImageSource
from rotex_cli.pipelines.dupes.results import Duplicate
from rotex_cli.pipelines.results import Location, Point
from rotex_cli.registration.grid import Grid, Pyramid
from rotex_cli.registration.transform import Points, Transform, make_rectangle, make_scaling
from rotex_cli.reports.thumbnails import THUMBNAIL_SIDE_PIXELS, make_array_thumbnail

OUTSIDE_INTENSITY = 128
CONTEXT_FACTOR, MIN_CONTEXT_PIXELS = 2, 40  # the side of the view around a difference
BOX_COLOR = "#ff2d55"


def make_file_url(path: str) -> str:
    return Path(os.path.abspath(path)).as_uri()


def _to_points(corners: Sequence[Point]) -> Points:
    return np.array([complex(*corner) for corner in corners])


def is_within_query(location: Location) -> bool:
    """Return whether the indexed image has a smaller area than the query, at a common scale."""
    query_area, image_area = (
        cv2.contourArea(np.array(corners, np.float32))
        for corners in (location.corners, location.query_corners)
    )
    return bool(query_area * location.scale**2 > image_area)


def _render_view(
    image: Image.Image, to_image: Transform, width: float, height: float
) -> Image.Image:
    """Render a `width` x `height` view, whose points `to_image` maps, at the thumbnail size."""
    scale = THUMBNAIL_SIDE_PIXELS / max(width, height)
    sides = (max(1, round(side * scale)) for side in (width, height))
    grid = Grid(Transform.from_affine(1 / scale).compose_with(to_image), *sides)
    pixels = Pyramid(np.asarray(image))(grid).astype(np.uint8)
    y, x = np.mgrid[: grid.height, : grid.width] + 0.5
    points = grid.to_image(x + 1j * y)
    is_outside = (points.real > image.width) | (points.imag > image.height)
    pixels[is_outside | (np.minimum(points.real, points.imag) < 0)] = OUTSIDE_INTENSITY
    return Image.fromarray(pixels)


def _encode_view(view: Image.Image) -> str:
    return make_array_thumbnail(np.asarray(view))


def make_region_thumbnail(
    source: ImageSource, page: int | None, corners: Sequence[Point]
) -> str | None:
    """Return the quadrilateral `corners` of an image, rectified. `None` if it is unreadable."""
    try:
        image, size = ImageLoader().load_rgb(source, page)
    except UnreadableImageError:
        return None
    polygon = _to_points(corners) * image.width / size[0]
    sides = np.abs(polygon - np.roll(polygon, -1))
    width, height = sides[::2].mean(), sides[1::2].mean()
    to_image = Transform.fit_homography(make_rectangle(width, height), polygon)
    return _encode_view(_render_view(image, to_image, width, height))


def make_aligned_thumbnail(
    source: ImageSource, page: int | None, corners: Sequence[Point]
) -> str | None:
    """Return an image in the orientation of a reference, in which its corners are at `corners`."""
    try:
        image, _ = ImageLoader(2 * THUMBNAIL_SIDE_PIXELS).load_rgb(source, page)
    except UnreadableImageError:
        return None
    low, high = np.min(corners, 0), np.max(corners, 0)
    to_image = Transform.fit_homography(_to_points(corners), make_rectangle(*image.size))
    shift = Transform.from_affine(1, 0, complex(*low))
    return _encode_view(_render_view(image, shift.compose_with(to_image), *(high - low)))


def _render_enlarged_square(row: Duplicate, to_file: Transform) -> Image.Image:
    """Render the unit square that `to_file` maps, from the file's full resolution."""
    corners = to_file(make_rectangle(1, 1))
    coordinates, size = np.column_stack([corners.real, corners.imag]), (row.width, row.height)
    start = np.clip(coordinates.min(0).astype(int) - 1, 0, np.subtract(size, 1))
    extent = np.clip(coordinates.max(0).astype(int) + 2, start + 1, size) - start
    loader = ImageLoader(region=(*start.tolist(), *extent.tolist()))
    image, _ = loader.load_rgb(row.moved_to or row.path, row.page)
    scale = image.size / extent
    to_region = make_scaling(complex(*scale), complex(*(-scale * start)))
    return _render_view(image, to_file.compose_with(to_region), 1, 1)


def make_difference_thumbnails(row: Duplicate, first: Duplicate) -> tuple[str | None, str | None]:
    """Return `row.difference` enlarged, and the same area of `first`, both oriented as `first`."""
    assert row.difference
    x, y, width, height = row.difference
    frame = make_rectangle(row.width, row.height)
    to_first = Transform.fit_homography(frame, _to_points(row.corners))
    box = to_first(make_rectangle(width, height) + complex(x, y))
    side = max(CONTEXT_FACTOR * max(np.ptp(box.real), np.ptp(box.imag)), MIN_CONTEXT_PIXELS)
    square = Transform.from_affine(side, 0, box.mean() - side * (0.5 + 0.5j))
    outline = square.compute_inverse()(box) * THUMBNAIL_SIDE_PIXELS

    def make_thumbnail(image_row: Duplicate, to_file: Transform) -> str | None:
        try:
            view = _render_enlarged_square(image_row, to_file)
        except UnreadableImageError:
            return None
        ImageDraw.Draw(view).polygon([(z.real, z.imag) for z in outline], outline=BOX_COLOR)
        return _encode_view(view)

    return make_thumbnail(row, square.compose_with(to_first.compute_inverse())), make_thumbnail(
        first, square
    )
