"""What `segment` has learned, from scribbles or from an index."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rotex_cli.imaging.loader import ImageSource
from rotex_cli.pipelines.segment.pixel_classifier import PixelClassifier

PIXEL_SIZE_TOLERANCE = 0.05
MAX_MINORITY_SHARE = 0.4


@dataclass(frozen=True)
class SegmentationModel:
    labels: list[str]  # of the mask values from 1
    classifier: PixelClassifier | None  # `None` if every image has its own
    downscale_factor: float = 1  # pixels of an example's file for each pixel that is classified
    pixel_size: float | None = None  # of the examples' files, in meters, if they agree
    # By path and page number, for the images whose own scribbles mark every class.
    own_classifiers: dict[tuple[str, int], PixelClassifier] = field(default_factory=dict)
    # The mask values that `classifier` gives to at most `MAX_MINORITY_SHARE` of its own examples.
    minority_values: frozenset[int] = frozenset()

    def select_classifier(self, source: ImageSource, page: int | None) -> PixelClassifier:
        """Return the page's own classifier, else the shared one, else one of another page."""
        path = source if isinstance(source, str) else ""
        if classifier := self.own_classifiers.get((path, page or 1), self.classifier):
            return classifier
        return next(own for (own_path, _), own in self.own_classifiers.items() if own_path == path)


def find_common_pixel_size(sizes: Sequence[float | None]) -> float | None:
    """Return the first of `sizes` if all are known and agree with it, and otherwise `None`."""
    known = np.array([size or 0 for size in sizes])
    agree = np.allclose(known, known[0], rtol=PIXEL_SIZE_TOLERANCE, atol=0)
    return float(known[0]) if agree and known[0] else None
