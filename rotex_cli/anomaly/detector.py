"""The detector: fitted to good images, it scores every cell of another image.

`Detector.compute_scores` is the whole path from pixels to scores:

1. Crop to the inspection area.
2. Compute the evidence: the distance to each memory bank, and the self-contrast.
3. Standardize each map by the references' own maps, and take a soft maximum over the maps.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.anomaly import area, near_copies
from rotex_cli.anomaly.calibration import Calibration, Evidence, convert_to_score
from rotex_cli.anomaly.descriptors import (
    DescriptorGrid,
    compute_filter_descriptors,
    compute_intensity_descriptors,
    compute_token_descriptors,
)
from rotex_cli.anomaly.memory_bank import BankSettings, MemoryBank
from rotex_cli.anomaly.self_contrast import compute_self_contrast
from rotex_cli.anomaly.surface import FloatMap, Surface, blur_within
from rotex_cli.errors import InsufficientDataError
from rotex_cli.features.base import Model
from rotex_cli.features.dino.method import Dino

type MapFunction = Callable[..., Iterable[Any]]  # `map`, or a parallel equivalent

MIN_REFERENCES, RECOMMENDED_REFERENCES = 5, 20
BANK_SETTINGS = {
    "fine": BankSettings(size=2000, is_whitened=False),
    "coarse": BankSettings(size=4000, is_whitened=True),
    "intensity": BankSettings(size=1000, is_whitened=True),
    "tokens": BankSettings(size=8000, is_whitened=False, max_dimensions=256),
}
# Cells over which a bank's map is also averaged, to accumulate wide and faint defects.
WIDE_SIGMAS = {"coarse": 6.0, "tokens": 3.0}
DEFECTIVE_REFERENCE_STDS = 3.5  # a reference that scores higher is left out of the model


class Features(NamedTuple):
    """Everything about one image that does not depend on the memory banks."""

    grids: dict[str, DescriptorGrid]  # by the name of their bank
    self_contrast: dict[str, FloatMap]
    cell_mask: NDArray[np.bool_]
    signature: FloatMap

    @property
    def mean_descriptor(self) -> FloatMap:
        values, mask = self.grids["coarse"]
        return np.asarray(values[mask].mean(0))


class ScoreMap(NamedTuple):
    scores: FloatMap  # (rows, columns) cells of `surface`; 1 is the default threshold
    uniform_score: float  # the part of every score that is due to the image as a whole
    surface: Surface  # the inspection area
    nearest_reference_index: int  # of the most similar reference that is not a copy


def extract_features(
    surface: Surface, backdrop_sides: NDArray[np.bool_], dino: Dino | None
) -> tuple[Surface, Features]:
    """Return the inspection area of `surface`, and its features."""
    material = area.crop_to_material(surface, backdrop_sides)
    grids = compute_filter_descriptors(material)
    grids["intensity"] = compute_intensity_descriptors(material)
    if dino:
        grids["tokens"] = compute_token_descriptors(material, dino)
    signature = near_copies.compute_signature(surface)
    return material, Features(grids, compute_self_contrast(material), material.cell_mask, signature)


def _compute_evidence(
    banks: dict[str, MemoryBank], features: Features, is_excluded: NDArray[np.bool_]
) -> Evidence:
    """Return the logarithms of all anomaly maps, on the grid of cells."""
    mask = features.cell_mask
    log_maps = {name: np.log(values) for name, values in features.self_contrast.items()}
    for name, grid in features.grids.items():
        distances = banks[name].compute_anomaly_map(grid, is_excluded)
        log_maps[name] = np.log(cv2.resize(distances, mask.shape[::-1]))
        if name in WIDE_SIGMAS:
            log_maps[f"{name}_wide"] = blur_within(log_maps[name], mask, WIDE_SIGMAS[name])
    return Evidence(log_maps, mask)


@dataclass(frozen=True)
class Detector:
    backdrop_sides: NDArray[np.bool_]  # (4,): where a backdrop is ignored
    reference_indices: NDArray[np.intp]  # (reference_count,): into the input of `fit`
    signatures: FloatMap  # (reference_count, dimensions)
    copy_distance: FloatMap  # (1,): the maximum signature distance of a copy
    mean_descriptors: FloatMap  # (reference_count, dimensions), for choosing a good example
    banks: dict[str, MemoryBank]
    calibrations: dict[str, Calibration]  # "filters", and "tokens" if fitted with DINOv2

    @classmethod
    def fit(
        cls,
        references: Sequence[Surface],
        area_mode: str = "auto",
        dino: Dino | None = None,
        map_function: MapFunction = map,
    ) -> Detector:
        """Fit to images that are all, or nearly all, good.

        Args:
            references: The images. Copies count once.
            area_mode: "auto", "material" or "frame".
            dino: If given, its patch tokens are additional evidence.
            map_function: Applies a function to each reference.
        """
        signatures = np.array([*map(near_copies.compute_signature, references)])
        indices, copy_distance = near_copies.select_distinct(signatures)
        if len(indices) < MIN_REFERENCES:
            raise InsufficientDataError(
                f"too few references: outliers needs {MIN_REFERENCES} different images, and has "
                f"{len(indices)}; index {RECOMMENDED_REFERENCES} or more good ones"
            )
        surfaces = [references[index] for index in indices]
        observed_sides = [*map_function(area.find_backdrop_sides, surfaces)]
        sides = area.choose_backdrop_sides(area_mode, observed_sides)
        features = [*map_function(lambda item: extract_features(item, sides, dino)[1], surfaces)]

        banks, evidence = _cross_validate(features, map_function)
        calibrations = _fit_calibrations(evidence)
        scores = [
            calibrations["filters"].compute_scores(_drop_token_maps(item))[0].max()
            for item in evidence
        ]
        is_good = np.array(scores) <= convert_to_score(DEFECTIVE_REFERENCE_STDS)
        if MIN_REFERENCES <= is_good.sum() < len(is_good):
            indices, features = indices[is_good], [features[i] for i in np.flatnonzero(is_good)]
            banks, evidence = _cross_validate(features, map_function)
            calibrations = _fit_calibrations(evidence)
        distance = np.array([copy_distance], np.float32)
        means = np.array([item.mean_descriptor for item in features])
        return cls(sides, indices, signatures[indices], distance, means, banks, calibrations)

    def compute_scores(self, surface: Surface, dino: Dino | None = None) -> ScoreMap:
        """Score `surface`, with the tokens of `dino` if given. `fit` must have had it too."""
        material, features = extract_features(surface, self.backdrop_sides, dino)
        distances = near_copies.compute_signature_distances(self.signatures, features.signature)
        is_copy = distances <= min(self.copy_distance[0], np.partition(distances, 1)[1])
        evidence = _compute_evidence(self.banks, features, is_copy)
        calibration = self.calibrations["tokens" if dino else "filters"]
        scores, uniform_score = calibration.compute_scores(evidence)
        differences = np.linalg.norm(self.mean_descriptors - features.mean_descriptor, axis=1)
        example = self.reference_indices[np.where(is_copy, np.inf, differences).argmin()]
        return ScoreMap(scores, uniform_score, material, int(example))

    def export_model(self) -> dict[str, NDArray[Any]]:
        """Return the detector as flat arrays, named FIELD or FIELD.PART.FIELD."""
        model = {}
        for name, value in dataclasses.asdict(self).items():
            if not isinstance(value, dict):
                model[name] = value
                continue
            for part, fields in value.items():
                model |= {f"{name}.{part}.{field}": array for field, array in fields.items()}
        return model

    @classmethod
    def from_model(cls, model: Model) -> Detector:
        """Invert `export_model`."""
        fields: dict[str, Any] = {}
        for key, array in model.items():
            *parents, name = key.split(".")
            functools.reduce(lambda node, part: node.setdefault(part, {}), parents, fields)[
                name
            ] = array
        for name, part_type in ("banks", MemoryBank), ("calibrations", Calibration):
            fields[name] = {part: part_type(**arrays) for part, arrays in fields[name].items()}
        return cls(**fields)


def _cross_validate(
    features: Sequence[Features], map_function: MapFunction
) -> tuple[dict[str, MemoryBank], list[Evidence]]:
    """Fit the banks. Return them, and each reference's evidence against the other references."""
    banks = {
        name: MemoryBank.fit([item.grids[name] for item in features], BANK_SETTINGS[name])
        for name in features[0].grids
    }
    compute = functools.partial(_compute_evidence, banks)
    return banks, [*map_function(compute, features, np.eye(len(features), dtype=bool))]


def _fit_calibrations(evidence: Sequence[Evidence]) -> dict[str, Calibration]:
    calibrations = {"filters": Calibration.fit([*map(_drop_token_maps, evidence)])}
    if "tokens" in evidence[0].log_maps:
        calibrations["tokens"] = Calibration.fit(evidence)
    return calibrations


def _drop_token_maps(evidence: Evidence) -> Evidence:
    log_maps = {name: values for name, values in evidence.log_maps.items() if "tokens" not in name}
    return Evidence(log_maps, evidence.mask)
