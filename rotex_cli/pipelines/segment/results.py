"""The results of `segment`. Fields are in the order of the command's output."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Segment(NamedTuple):
    """The area of one class in an image."""

    query: str
    label: str | None  # `None` for the area that is like no class
    share: float
    mask: str | None  # `None` if no file was written
    value: int
    area: float  # in square `unit`
    unit: str  # "um" or "px"


class SegmentedObject(NamedTuple):
    """The size and shape of one object. Lengths are in `unit`."""

    query: str
    label: str
    object: int
    area: float
    diameter: float  # of the disk with the same area
    major_axis: float
    minor_axis: float
    perimeter: float
    center: tuple[float, float]  # x and y, always in pixels
    touches_border: bool
    unit: str
    mask: str | None  # the image of object numbers; `None` if no file was written


class Segmentation(NamedTuple):
    """Everything about one image, in memory. The arrays have the image's height and width."""

    labels: list[str]  # of the values of `mask`, from 1
    mask: NDArray[np.uint8]
    segments: list[Segment]
    object_mask: NDArray[np.uint16] | NDArray[np.int32] | None  # `None` without `objects`
    objects: list[SegmentedObject]
