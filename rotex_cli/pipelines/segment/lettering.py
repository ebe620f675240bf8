"""Detecting scale bars and lettering that are drawn over an image, and classified as objects."""

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.pipelines.segment.blocks import crop_scaled_mask, split_into_blocks
from rotex_cli.pipelines.segment.pixel_features import dilate_map

BORDER_FRACTION = 0.125  # of each side; lettering has its center within this of the frame
MAX_BLACK, MIN_WHITE = 35, 220
INK_PERCENTILES = 15, 85
INK_MARGIN = 20  # intensity levels beyond the same percentile of the class
MAX_STROKE_RADIUS = 0.7  # fraction of the class's typical inscribed radius
MIN_STROKE_ELONGATION = 2.3  # area over that of the inscribed disk
MIN_BOX_FILL = 0.93  # fraction of its bounding box that the outline of a box encloses
MIN_AREA_PIXELS = 30


def _is_box(component: NDArray[np.bool]) -> bool:
    hull = cv2.convexHull(cv2.findNonZero(component.view(np.uint8)))
    return bool(cv2.contourArea(hull) > MIN_BOX_FILL * np.prod(np.subtract(component.shape, 1)))


def _detect_lettering(mask: NDArray[np.bool], intensity: NDArray[np.uint8]) -> NDArray[np.bool]:
    """Return the components of the (H, W) `mask` of one class that are drawn rather than imaged.

    Such a component lies near the frame, is blacker or whiter than the class is in the middle of
    the image, and has the shape of a thin stroke or an upright box.
    """
    lettering, size = np.zeros_like(mask), np.array(mask.shape[::-1])
    margin_x, margin_y = np.ceil(BORDER_FRACTION * size).astype(int)
    middle = np.s_[margin_y:-margin_y, margin_x:-margin_x]
    if not mask[middle].any():
        return lettering
    low, high = np.percentile(intensity[middle][mask[middle]][::5], INK_PERCENTILES)
    black, white = min(MAX_BLACK, low - INK_MARGIN), max(MIN_WHITE, high + INK_MARGIN)
    is_ink = mask & ((intensity < black) | (intensity > white))
    if not is_ink.any():
        return lettering
    count, components, boxes, centers = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    areas = boxes[:, cv2.CC_STAT_AREA]
    is_candidate = (
        np.bincount(components[is_ink], minlength=count) > INK_PERCENTILES[0] / 100 * areas
    )
    is_candidate &= (np.minimum(centers, size - centers) < BORDER_FRACTION * size).any(1)
    if not is_candidate.any():
        return lettering
    distances = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5)
    typical_radius = 3 * distances[middle][mask[middle]].mean()  # exact for disks
    for index in np.flatnonzero(is_candidate & (areas >= MIN_AREA_PIXELS)):
        x, y, width, height, area = boxes[index]
        box = np.s_[y : y + height, x : x + width]
        component = components[box] == index
        radius = distances[box][component].max()
        is_stroke = radius < MAX_STROKE_RADIUS * typical_radius
        if (is_stroke and area > MIN_STROKE_ELONGATION * np.pi * radius**2) or _is_box(component):
            lettering[box] |= component
    return lettering


def erase_lettering(
    mask: NDArray[np.uint8], counts: NDArray[np.int64], intensity: NDArray[np.uint8]
) -> None:
    """Set the lettering in an (H, W) label `mask` to 0, and update the pixel `counts` by label.

    `intensity` is the image, at any resolution. The most extensive class is left as it is.
    """
    reduced = cv2.resize(mask, intensity.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    for label in sorted(np.flatnonzero(counts[1:]) + 1, key=counts.__getitem__)[:-1]:
        if not (lettering := _detect_lettering(reduced == label, intensity)).any():
            continue
        lettering = dilate_map(lettering.view(np.uint8)) > 0
        for core, _, _ in split_into_blocks(*mask.shape):
            is_erased = crop_scaled_mask(lettering, mask.shape, core) & (mask[core] == label)
            mask[core][is_erased] = 0
            counts[[0, label]] += np.count_nonzero(is_erased) * np.array([1, -1])
