"""The stored form of `regions` descriptors: one vector and one box for each cluster of windows."""

import numpy as np
from numpy.typing import NDArray

DIMENSIONS = 48
FIXED_POINT_SCALE = 65_535  # the stored value of a fraction of 1
# `layer` indexes `method.LAYERS`; each layer covers the whole image once. `box` holds the left,
# top, right and bottom edges as fractions of the image size, and `share` the fraction of its area.
DESCRIPTOR_DTYPE = np.dtype(
    [("vector", "i1", DIMENSIONS), ("box", "<u2", 4), ("share", "<u2"), ("layer", "<u2")]
)


def select_layers(descriptors: NDArray[np.void], *layers: int) -> NDArray[np.void]:
    return descriptors[np.isin(descriptors["layer"], layers)]


def decode_box(box: NDArray, size: tuple[int, int]) -> tuple[int, int, int, int]:
    """Convert a stored box to (x, y, width, height) in an image of `size` (width, height)."""
    edges = box / FIXED_POINT_SCALE * np.tile(size, 2)
    x, y = np.minimum(np.rint(edges[:2]), np.subtract(size, 1)).astype(int).tolist()
    return x, y, max(1, round(edges[2]) - x), max(1, round(edges[3]) - y)


def encode_descriptors(
    vectors: NDArray, boxes: NDArray, area_fractions: NDArray, layer: int
) -> NDArray[np.void]:
    """Pack N vectors in stored units, with (N, 4) boxes and (N,) area fractions in [0, 1]."""
    descriptors = np.zeros(len(vectors), DESCRIPTOR_DTYPE)
    descriptors["vector"][:, : vectors.shape[1]] = np.rint(vectors).clip(-127, 127)
    descriptors["box"] = np.rint(boxes.clip(0, 1) * FIXED_POINT_SCALE)
    descriptors["share"], descriptors["layer"] = np.rint(area_fractions * FIXED_POINT_SCALE), layer
    return descriptors


def sample_farthest_points(
    points: NDArray[np.float32], max_count: int, min_distance: float = 0
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Select centers by Gonzalez's greedy k-center algorithm, starting nearest to the mean.

    Selection stops at `max_count` centers, or when all points are within `min_distance` of one.
    Return the centers' indices among the (N, D) `points`, and the nearest center of each point.
    """
    # A squared distance is one dot product: [p, 1, p.p] . [-2 q, q.q, 1].
    norms, ones = np.vecdot(points, points)[:, None], np.ones((len(points), 1), np.float32)
    left, right = np.hstack([points, ones, norms]), np.hstack([-2 * points, norms, ones]).T.copy()
    farthest = int((ones[:, 0] @ left @ right).argmin())
    min_distances = np.full(len(points), np.inf, np.float32)
    distances = np.empty((max_count, len(points)), np.float32)
    centers: list[int] = []
    for row in distances:
        if min_distances[farthest] <= min_distance**2:
            break
        centers.append(farthest)
        np.dot(left[farthest], right, out=row)
        row[farthest] = -np.inf
        farthest = int(np.minimum(min_distances, row, out=min_distances).argmax())
    return np.array(centers), (distances[: len(centers)] == min_distances).argmax(0)


def merge_connected_boxes(boxes: NDArray, seed: int, max_gap: float = 0) -> NDArray[np.float64]:
    """Return the bounding box of the connected component of `boxes[seed]`.

    Boxes are (left, top, right, bottom). Two are adjacent if they are within `max_gap`.
    """
    boxes = boxes.astype(float)
    is_adjacent = (boxes[:, None, :2] <= boxes[:, 2:] + max_gap).all(2)
    is_adjacent &= is_adjacent.T
    component = is_adjacent[seed]
    while (expanded := is_adjacent[component].any(0)).sum() > component.sum():
        component = expanded
    return np.concatenate([boxes[component, :2].min(0), boxes[component, 2:].max(0)])
