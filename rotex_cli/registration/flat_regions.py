"""Extraction of constant-intensity regions, so that a logo on a scene resembles one on white."""

import cv2
import numpy as np

from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.masking import ValidRegion

MIN_SCENE_SIDE = 256
# Intensity ranges within 3 x 3 pixels: anywhere in a flat component, and in its core.
MAX_COMPONENT_GRADIENT, MAX_CORE_GRADIENT = 6, 1
MIN_CORE_FRACTION, MIN_COMPONENT_PIXELS = 0.4, 80
EDGE_RADIUS, FEATHER_SIGMA = 2, 0.8  # pixels; dilation restores a component's antialiased edge
MIN_FOREGROUND_PIXELS, MAX_FOREGROUND_FRACTION = 1500, 0.5
WHITE, NEAR_WHITE = 255, 240


def extract_flat_regions(scene: MaskedImage) -> MaskedImage | None:
    """Composite the constant-intensity connected components of `scene` onto white.

    A component has a low morphological gradient that is mostly zero, which is rare in a
    photographed surface. Returns `None` if the components cover under `MIN_FOREGROUND_PIXELS` or
    over `MAX_FOREGROUND_FRACTION` of the image.
    """
    if scene.background is not None or min(scene.gray.shape) < MIN_SCENE_SIDE:
        return None
    gradient = cv2.morphologyEx(cv2.medianBlur(scene.gray, 3), cv2.MORPH_GRADIENT, None)
    is_valid = scene.mask is None or scene.mask
    smooth = (gradient <= MAX_COMPONENT_GRADIENT) & (scene.gray < NEAR_WHITE) & is_valid
    smooth = cv2.morphologyEx(smooth.astype(np.uint8), cv2.MORPH_OPEN, None)
    label_count, labels, statistics, _ = cv2.connectedComponentsWithStats(smooth, connectivity=4)
    areas = statistics[:, cv2.CC_STAT_AREA]
    core_areas = np.bincount(labels[gradient <= MAX_CORE_GRADIENT], minlength=label_count)
    is_flat = (areas >= MIN_COMPONENT_PIXELS) & (core_areas > MIN_CORE_FRACTION * areas)
    foreground = is_flat[labels] & smooth
    max_pixels = MAX_FOREGROUND_FRACTION * foreground.size
    if not MIN_FOREGROUND_PIXELS <= np.count_nonzero(foreground) <= max_pixels:
        return None
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * EDGE_RADIUS + 1,) * 2)
    opacity = cv2.GaussianBlur(cv2.dilate(foreground, disk) * np.uint8(255), (0, 0), FEATHER_SIGMA)
    gray = WHITE - cv2.multiply(WHITE - scene.gray, opacity, scale=1 / 255)
    return MaskedImage(gray, scene.size, extent=ValidRegion())
