"""The valid mask: the pixels of an image without what an instrument or an editor added around it.

A surround has one constant intensity, touches the image border, and ends at a sharp outline of a
simple shape that textured content fills. A dark sky has no such outline, and a logo is not
textured, so neither is masked.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from rotex_cli.imaging.masking.background import detect_background, is_graphic
from rotex_cli.imaging.masking.borders import find_content_box
from rotex_cli.imaging.masking.field_of_view import detect_field_of_view
from rotex_cli.imaging.masking.rectangles import compute_bounding_box

MIN_FIELD_SIDE_PIXELS = 32
MIN_UPRIGHT_COVERAGE = 0.97  # of its bounding box, for a field to count as an upright rectangle
MIN_OPAQUE_ALPHA = 250
EDGE_MARGIN_PIXELS = 2  # pixels this close to an outline may be blended with the surround


class ValidRegion(NamedTuple):
    """Which part of an image is content. At most one field is set."""

    mask: NDArray[np.bool_] | None = None  # (H, W); None if every pixel is valid
    background: int | None = None  # the constant intensity around a foreground object


def detect_valid_region(gray: NDArray[np.uint8]) -> ValidRegion:
    """Remove the border bands of an opaque (H, W) image, then detect a field of view inside."""
    box = find_content_box(gray)
    content = gray[box]
    field = None
    if min(content.shape) >= MIN_FIELD_SIDE_PIXELS:
        field = detect_field_of_view(content, EDGE_MARGIN_PIXELS)
    if field is None and content.shape == gray.shape:
        return ValidRegion(background=detect_background(gray))
    mask = np.zeros(gray.shape, bool)
    mask[box] = True if field is None else field
    if field is not None and mask[box := compute_bounding_box(mask)].mean() > MIN_UPRIGHT_COVERAGE:
        inner_mask = np.zeros_like(mask[box])  # a framed image may have bands inside the frame
        inner_mask[find_content_box(gray[box])] = True
        mask[box] &= inner_mask
    return ValidRegion(mask)


def detect_opaque_region(
    gray: NDArray[np.uint8], opacity: NDArray[np.uint8], background: int
) -> ValidRegion:
    """Return the valid region of a partly transparent image.

    Args:
        gray: (H, W) intensities, composited onto `background`.
        opacity: (H, W) alpha channel.
        background: The intensity of transparent pixels in `gray`.
    """
    transparent = opacity < 128
    if not transparent.any():
        return detect_valid_region(gray)
    translucent = Image.fromarray(opacity < MIN_OPAQUE_ALPHA).convert("L")
    interior = np.asarray(translucent.filter(ImageFilter.BoxBlur(EDGE_MARGIN_PIXELS))) == 0
    # Strokes consist mostly of edge pixels, and have no interior that could be textured.
    min_area = max(MIN_FIELD_SIDE_PIXELS**2, np.count_nonzero(~transparent) / 2)
    if np.count_nonzero(interior) >= min_area and not is_graphic(gray, interior):
        return ValidRegion(interior)
    return ValidRegion(background=background)
