"""Segmenting one image, block by block, and measuring the result."""

import math
from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.errors import UnreadableImageError
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import ImageLoader, ImageSource
from rotex_cli.imaging.masking import ValidRegion
from rotex_cli.imaging.masking.borders import find_content_box
from rotex_cli.imaging.masking.rectangles import compute_bounding_box
from rotex_cli.imaging.region import Region
from rotex_cli.pipelines.region_masks import restrict_to_region
from rotex_cli.pipelines.results import round_distance
from rotex_cli.pipelines.segment.blocks import (
    crop_level,
    crop_scaled_mask,
    load_at_scale,
    split_into_blocks,
)
from rotex_cli.pipelines.segment.lettering import erase_lettering
from rotex_cli.pipelines.segment.models import SegmentationModel
from rotex_cli.pipelines.segment.pixel_classifier import PixelClassifier
from rotex_cli.pipelines.segment.results import Segment, Segmentation, SegmentedObject

MICROMETERS_PER_METER = 1e6
MAX_OBJECT_SHARE = 2 / 3  # for a class that is a minority in the examples


def _select_valid_area(image: MaskedImage, classifier: PixelClassifier) -> MaskedImage:
    """Return `image` with its data bars masked, and its plain surround unless that is a class."""
    if image.extent:  # an explicit extent comes from transparency
        return image
    valid = np.zeros(image.gray.shape, bool)
    valid[find_content_box(image.gray, text_only=True)] = True
    if image.mask is not None:
        surround = np.asarray(image.rgb)[valid & ~image.mask]
        if len(surround) and not classifier.has_plain_class(np.median(surround, 0).astype("u1")):
            valid &= image.mask
    return replace(image, extent=ValidRegion(None if valid.all() else valid))


def _classify_blocks(
    classifier: PixelClassifier,
    pixels: Image.Image,
    valid: NDArray[np.bool] | None,
    intensity: NDArray[np.uint8] | None,
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the (H, W) mask of `pixels`, and the number of `valid` pixels with each value.

    `valid` may have another resolution. An (H, W) `intensity` receives the image's intensities.
    """
    mask, counts = np.zeros(pixels.size[::-1], np.uint8), np.zeros(256, np.int64)
    for core, outer, inner in split_into_blocks(*mask.shape):
        block_valid = None if valid is None else crop_scaled_mask(valid, mask.shape, outer)
        if block_valid is not None and not block_valid[inner].any():
            continue
        level = crop_level(pixels, outer, block_valid)
        if block_valid is None:
            mask[core], core_valid = classifier.predict_mask(level)[inner], None
        else:
            labels, box = np.zeros_like(level.gray), compute_bounding_box(block_valid)
            labels[box] = classifier.predict_mask(level.crop_level(box))
            mask[core], core_valid = (labels * block_valid)[inner], block_valid[inner].view("u1")
        counts += cv2.calcHist([mask[core]], [0], core_valid, [256], [0, 256]).ravel().astype(int)
        if intensity is not None:
            intensity[core] = level.gray[inner]
    return mask, counts


def _resize_labels(labels: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    if labels.shape[::-1] == size:
        return labels
    return np.asarray(cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT))


@dataclass(frozen=True)
class Segmenter:
    model: SegmentationModel
    loader: ImageLoader
    region: Region | None
    object_label: str | None
    pixel_size: float | None  # in meters; overrides each file's own

    def _select_downscale_factor(self, image: MaskedImage, classifier: PixelClassifier) -> float:
        """Return the reduction to the examples' scale. Only texture depends on magnification."""
        if classifier.texture_model and self.model.pixel_size and image.pixel_size:
            return self.model.downscale_factor * self.model.pixel_size / image.pixel_size
        return self.model.downscale_factor

    def _check_object_share(self, value: int, share: float) -> None:
        """Refuse to split what is probably the background of an image unlike the examples."""
        if share > MAX_OBJECT_SHARE and value in self.model.minority_values:
            raise UnreadableImageError(
                f"{self.object_label} covers {share:.0%} of this image, and little of the "
                "annotated ones, so its contrast may be inverted; give it its own --scribbles file"
            )

    def segment_image(self, name: str, source: ImageSource, image: MaskedImage) -> Segmentation:
        """Segment `source`, of which `image` is what `loader` made. `name` is the rows' `query`."""
        classifier, labels = self.model.select_classifier(source, image.page), self.model.labels
        image = restrict_to_region(_select_valid_area(image, classifier), self.region)
        factor = self._select_downscale_factor(image, classifier)
        pixels = load_at_scale(self.loader, source, image, factor)
        intensity = None if self.object_label is None else np.zeros(pixels.size[::-1], np.uint8)
        mask, counts = _classify_blocks(classifier, pixels, image.mask, intensity)
        del pixels  # frees the decoded image before the objects take their memory
        if classifier.pixel_model:
            erase_lettering(mask, counts, image.intensity)
        pixel_size = self.pixel_size or image.pixel_size
        unit, length = ("um", pixel_size * MICROMETERS_PER_METER) if pixel_size else ("px", 1)
        areas = counts * (math.prod(image.size) / mask.size * length**2)
        segments = [
            Segment(
                query=name,
                label=labels[value - 1] if value else None,
                share=round(float(counts[value] / counts.sum()), 6),
                mask=None,
                value=value,
                area=round_distance(areas[value]) if pixel_size else round(areas[value]),
                unit=unit,
            )
            for value in sorted(np.flatnonzero(counts).tolist(), key=lambda v: (not v, -counts[v]))
        ]
        object_mask, objects = None, []
        if self.object_label is not None and intensity is not None:
            from rotex_cli.pipelines.segment.objects import label_objects

            value = labels.index(self.object_label) + 1
            if classifier is self.model.classifier and self.region is None:
                self._check_object_share(value, counts[value] / counts.sum())
            object_mask = _resize_labels(label_objects(mask, value, intensity), image.size)
            objects = _describe_objects(
                object_mask, image.mask, name, self.object_label, length, unit
            )
        return Segmentation(
            labels, _resize_labels(mask, image.size), segments, object_mask, objects
        )


def _describe_objects(
    object_mask: NDArray[Any],
    valid: NDArray[np.bool] | None,
    name: str,
    label: str,
    length: float,
    unit: str,
) -> list[SegmentedObject]:
    """Return a row for each object. `length` is the side of a pixel, in `unit`."""
    from rotex_cli.pipelines.segment.measurements import measure_objects

    columns = (column.tolist() for column in measure_objects(object_mask, valid))
    return [
        SegmentedObject(
            query=name,
            label=label,
            object=number,
            area=round(area) if unit == "px" else round_distance(area * length**2),
            diameter=round_distance(2 * math.sqrt(area / math.pi) * length),
            major_axis=round_distance(major_axis * length),
            minor_axis=round_distance(minor_axis * length),
            perimeter=round_distance(perimeter * length),
            center=(round(x, 2), round(y, 2)),
            touches_border=touches_border,
            unit=unit,
            mask=None,
        )
        for number, (area, major_axis, minor_axis, perimeter, (x, y), touches_border) in enumerate(
            zip(*columns, strict=True), 1
        )
    ]
