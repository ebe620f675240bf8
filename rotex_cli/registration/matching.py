"""The decision that two images match: align them, check their overlap, and score the pixels."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rotex_cli.registration import verification
from rotex_cli.registration.alignment import STAGES, align_coarse_to_fine, simplify_to_similarity
from rotex_cli.registration.initial_estimates import InitialEstimate
from rotex_cli.registration.sampling import ImagePair, compute_overlap
from rotex_cli.registration.transform import (
    AFFINE_DOF,
    HOMOGRAPHY_DOF,
    SIMILARITY_DOF,
    Points,
    Pose,
    Transform,
    make_rectangle,
    make_scaling,
)

DEFAULT_MIN_CONFIDENCE = 0.8
EARLY_EXIT_CONFIDENCE = 0.97  # no further estimate is tried
MIN_CONFIDENCE_GAIN = 0.005  # for a later estimate to replace an earlier one
MIN_OVERLAP = 0.6  # of either image's content
MIN_DEPTH_FRACTION = 0.1  # of the overlap center's depth; points below it are near the horizon

# The terms of `compute_match_error`.
NON_OVERLAP_PENALTY = 0.3
FREQUENCIES_PER_DOF = 0.75  # that fitting one parameter can bring into agreement
REFERENCE_FREQUENCY_COUNT = 250
HOMOGRAPHY_PENALTY = 1.2  # a homography also aligns shapes that are merely similar
CONDITIONING_PENALTY = (0.005, 0.02), (14, 1)  # conditioning values, and the factor at each
CONFLICT_GRID_SIDE = 640
MAX_CONFLICT_BLOCKS, MAX_CONFLICT_FRACTION = 8, 0.005  # the larger limit applies
MAX_CONFLICT_REGIONS = 2  # an occlusion or a local edit has few; differently filled forms have many
MAX_EDIT_EXTENT = 0.5  # of the width or height; a column of form fields merges into one region


class MatchCriteria(NamedTuple):
    """The conditions for a match.

    By default the images derive from the same pixels: the transform is affine, and nearly all
    detail must agree. `allow_viewpoint_change` admits another photograph of the same planar object,
    with different perspective, lighting and focus.
    """

    allow_viewpoint_change: bool = False
    min_confidence: float = DEFAULT_MIN_CONFIDENCE


class Registration(NamedTuple):
    """A verified match."""

    transform: Transform  # from the query to the reference
    confidence: float
    perspective: bool  # no similarity fits
    overlap_center: complex  # in the query
    overlaps: tuple[float, float]  # the fraction of the query's content, and of the reference's

    @property
    def pose(self) -> Pose:
        return self.transform.compute_pose(self.overlap_center)

    def compute_inverse(self) -> Registration:
        return self._replace(
            transform=self.transform.compute_inverse(),
            overlap_center=self.transform(self.overlap_center),
            overlaps=self.overlaps[::-1],
        )

    def to_file_resolution(self, pair: ImagePair) -> Registration:
        """Convert from working-resolution pixels to file pixels."""
        return self._replace(
            transform=pair.to_file_resolution(self.transform),
            overlap_center=make_scaling(pair.query.downscale_factor)(self.overlap_center),
        )

    def round_pose(self) -> tuple[float, float, bool]:
        """Return the `angle`, `scale` and `mirrored` fields of a result."""
        angle, scale, mirrored, _ = self.pose
        return round(angle, 2) % 360, round(scale, 4), mirrored

    def map_points(self, points: Points) -> tuple[tuple[float, float], ...]:
        """Map query `points` to rounded (x, y) in the reference.

        If any point is near the horizon, all are mapped by the transform's linearization.
        """
        transform, center = self.transform, self.overlap_center
        min_depth = MIN_DEPTH_FRACTION * transform.compute_depth(center)
        if transform.compute_depth(points).min() < min_depth:
            transform = transform.linearize_at(center)
        return tuple(
            (round(z.real, 2) + 0.0, round(z.imag, 2) + 0.0) for z in transform(points).tolist()
        )

    def map_corners(self, width: int, height: int) -> tuple[tuple[float, float], ...]:
        return self.map_points(make_rectangle(width, height))


IDENTITY = Registration(Transform(), 1.0, False, 0j, (1.0, 1.0))


def compute_match_error(
    pair: ImagePair, transform: Transform, dof: int, overlap: float, criteria: MatchCriteria
) -> float:
    """Return 1 - confidence, which is 1 if the aligned images conflict, and otherwise

        (1 - common_fraction + FREQUENCIES_PER_DOF * dof / frequency_count
         + NON_OVERLAP_PENALTY * (1 - overlap)) * conditioning_penalty

    Chance agreement falls with the square root of `frequency_count`. Under a change of viewpoint,
    so does the error, from `REFERENCE_FREQUENCY_COUNT` on.
    """
    grid = pair.build_overlap_grid(transform, STAGES[-1][0])
    fine_grid = pair.build_overlap_grid(transform, CONFLICT_GRID_SIDE)
    if grid is None or fine_grid is None:
        return 1
    query, reference, valid = samples = pair.sample_both(transform, grid)
    if criteria.allow_viewpoint_change:
        reference = verification.match_sharpness(*samples)
    common_fraction, frequency_count = verification.compute_coherence(query, reference, valid)
    error = max(0, 1 - common_fraction) + FREQUENCIES_PER_DOF * dof / (frequency_count + 1e-9)
    error += NON_OVERLAP_PENALTY * (1 - overlap)
    if criteria.allow_viewpoint_change:
        evidence = max(1, frequency_count / REFERENCE_FREQUENCY_COUNT)
        error *= (HOMOGRAPHY_PENALTY if dof > AFFINE_DOF else 1) / math.sqrt(evidence)
    if error > 1 - criteria.min_confidence:
        return error
    conditioning = verification.compute_conditioning(*samples, dof)
    error *= float(np.interp(conditioning, *CONDITIONING_PENALTY))
    if (fine_grid.width, fine_grid.height) != (grid.width, grid.height):
        samples = pair.sample_both(transform, fine_grid)
    conflicts = verification.count_conflicts(*samples)
    max_blocks = max(MAX_CONFLICT_BLOCKS, MAX_CONFLICT_FRACTION * conflicts.compared_count)
    is_scattered = conflicts.region_count > MAX_CONFLICT_REGIONS
    if not criteria.allow_viewpoint_change:
        is_scattered |= conflicts.max_extent > MAX_EDIT_EXTENT
    return 1 if conflicts.block_count > max_blocks and is_scattered else error


def register_pair(
    pair: ImagePair, estimate: InitialEstimate, criteria: MatchCriteria
) -> Registration | None:
    """Align `pair` from `estimate`, and return the match if it meets `criteria`."""
    dof = HOMOGRAPHY_DOF if criteria.allow_viewpoint_change else AFFINE_DOF
    # Between images of the same pixels, correlation is rarely below the whitened coherence.
    min_correlation = (
        0
        if criteria.allow_viewpoint_change
        else min(criteria.min_confidence, DEFAULT_MIN_CONFIDENCE)
    )
    if not (alignment := align_coarse_to_fine(pair, estimate, dof, min_correlation)):
        return None
    transform = alignment.transform
    overlaps = (
        compute_overlap(pair.query, pair.reference, transform),
        compute_overlap(pair.reference, pair.query, transform.compute_inverse()),
    )
    if max(overlaps) < MIN_OVERLAP:
        return None
    similarity, aligns_as_well = simplify_to_similarity(pair, alignment)
    model = (similarity, SIMILARITY_DOF) if similarity and aligns_as_well else (transform, dof)
    confidence = float(1 - compute_match_error(pair, *model, max(overlaps), criteria))
    if confidence <= 0 or confidence < criteria.min_confidence:
        return None
    center = complex(pair.compute_overlap_polygon(transform).mean())
    return Registration(similarity or transform, confidence, similarity is None, center, overlaps)


def find_best_registration(
    pair: ImagePair, estimates: Iterable[InitialEstimate], criteria: MatchCriteria
) -> Registration | None:
    """Return the most confident match that `register_pair` finds from any of `estimates`."""
    best = None
    for estimate in estimates:
        match = register_pair(pair, estimate, criteria)
        if match and (best is None or match.confidence >= best.confidence + MIN_CONFIDENCE_GAIN):
            best = match
            if match.confidence > EARLY_EXIT_CONFIDENCE:
                break
    return best
