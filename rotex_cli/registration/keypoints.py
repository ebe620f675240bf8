"""Initial estimates from SIFT keypoints (Lowe, 2004): the fallback when those from tiles fail.

The cost is bounded, because each image is resampled to about `GRID_SIDE` pixels a side.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.registration.grid import Grid, build_grid
from rotex_cli.registration.initial_estimates import InitialEstimate, TileMatch
from rotex_cli.registration.sampling import ImagePair, ImageSampler
from rotex_cli.registration.transform import Transform

GRID_SIDE = 480
MAX_KEYPOINTS, CONTRAST_THRESHOLD = 1500, 0.02
LOWE_RATIO = 0.85  # the maximum ratio of the nearest descriptor distance to the second nearest
MIN_INLIERS = 4
MIN_HOMOGRAPHY_GAIN = 1.25  # the ratio of its inlier count to the similarity's
SEARCH_RADIUS_FACTOR = 1.25  # times the extent of the other image
MIN_DETERMINANT = 1e-4  # a transform that shrinks areas more is degenerate


class Keypoints(NamedTuple):
    grid: Grid
    points: NDArray[np.float32]  # (N, 2), in grid coordinates
    descriptors: NDArray[np.float32]  # (N, 128)


def _detect_keypoints(image: ImageSampler, grid: Grid) -> Keypoints:
    sift = cv2.SIFT_create(
        MAX_KEYPOINTS, contrastThreshold=CONTRAST_THRESHOLD, enable_precise_upscale=True
    )
    keypoints, descriptors = sift.detectAndCompute(image.pyramid(grid).astype(np.uint8), None)
    points = np.array([keypoint.pt for keypoint in keypoints], np.float32).reshape(-1, 2) + 0.5
    return Keypoints(grid, points, descriptors)


def _build_search_grid(
    image: ImageSampler, tile: Transform, other: ImageSampler, other_tile: Transform
) -> Grid | None:
    """Return a grid on the part of `image` that `other` can overlap if the two tiles correspond."""
    scale = tile.compute_scale(0) / other_tile.compute_scale(0)
    radius = SEARCH_RADIUS_FACTOR * scale * np.abs(other.outline - other_tile(0j)).max() * (1 + 1j)
    polygon = Transform().clip_polygon(image.outline, tile(0j) - radius, tile(0j) + radius)
    return build_grid(polygon, GRID_SIDE, 1)


def _estimate_by_ransac(query: Keypoints, reference: Keypoints) -> Iterator[InitialEstimate]:
    """Yield the RANSAC similarity, preceded by the homography if that has many more inliers."""
    if min(len(query.points), len(reference.points)) < MIN_INLIERS:
        return
    neighbors = cv2.BFMatcher().knnMatch(query.descriptors, reference.descriptors, k=2)
    matches = [
        first for first, second in neighbors if first.distance < LOWE_RATIO * second.distance
    ]
    if len(matches) < MIN_INLIERS:
        return
    points = query.points[[match.queryIdx for match in matches]]
    targets = reference.points[[match.trainIdx for match in matches]]
    similarity, inliers = cv2.estimateAffinePartial2D(points, targets)
    if similarity is None or inliers.sum() < MIN_INLIERS:
        return
    matrices = [np.vstack([similarity, [0, 0, 1]])]
    min_inlier_count = max(2 * MIN_INLIERS, MIN_HOMOGRAPHY_GAIN * inliers.sum())
    homography, inliers = cv2.findHomography(points, targets, cv2.RANSAC)
    if homography is not None and inliers.sum() >= min_inlier_count:
        matrices.insert(0, homography * np.sign(homography[2] @ [*points[inliers.argmax()], 1]))
    for matrix in matrices:
        if np.linalg.det(matrix) > MIN_DETERMINANT:
            to_reference_grid = query.grid.to_image.compute_inverse().compose_with(
                Transform(matrix)
            )
            yield InitialEstimate(to_reference_grid.compose_with(reference.grid.to_image))


def estimate_from_keypoints(pair: ImagePair, match: TileMatch) -> Iterator[InitialEstimate]:
    """Yield estimates from the keypoints around `match`, for the query and its mirror image."""
    query_side, reference_side = zip((pair.query, pair.reference), match, strict=True)
    query_grid = _build_search_grid(*query_side, *reference_side)
    reference_grid = _build_search_grid(*reference_side, *query_side)
    if query_grid and reference_grid:
        reference = _detect_keypoints(pair.reference, reference_grid)
        flip = Transform.from_affine(0, -1, query_grid.width)
        mirrored_grid = query_grid._replace(to_image=flip.compose_with(query_grid.to_image))
        for grid in query_grid, mirrored_grid:
            yield from _estimate_by_ransac(_detect_keypoints(pair.query, grid), reference)
