"""Initial estimates of a transform, from the two whole frames or from one pair of similar tiles."""

import cmath
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from rotex_cli.registration.grid import Grid
from rotex_cli.registration.sampling import THUMBNAIL_SIDE, ImagePair, ImageSampler
from rotex_cli.registration.transform import Transform, make_scaling

MAX_ESTIMATES = 4  # per call of an estimator
MIN_THUMBNAIL_CORRELATION, MIN_EXPANDED_CORRELATION = 0.85, 0.7
EXPANSION_MARGIN = 1  # pixels that rounding adds to each side length of an expanded canvas
MIN_ELONGATION = 0.05  # (width - height) / (width + height), below which a frame counts as square
MIN_EXPANSION = 0.04  # smaller values are rotations by about a multiple of 90 degrees

PATCH_SIDE = 40  # pixels to which a tile is resampled
ANGLE_COUNT, RADIUS_COUNT = 72, 10  # polar samples of a patch
MIN_RADIUS = 3  # patch pixels
MAX_WEIGHTED_HARMONIC = 6  # weights rise up to this harmonic, since higher ones fix the angle
ANGLE_UPSAMPLING = 4
MIN_PEAK_CORRELATION, MIN_PEAK_RATIO = 0.3, 0.75  # absolute, and relative to the highest peak


class TileMatch(NamedTuple):
    """Two similar tiles, each as the transform from a disk of diameter 1 at the origin."""

    query_tile: Transform
    reference_tile: Transform


class InitialEstimate(NamedTuple):
    transform: Transform
    seed_tile: Transform | None = None  # the query tile near which it is valid; None if everywhere


def _make_rotation(factor: complex, mirrored: bool) -> Transform:
    return Transform.from_affine(0, factor) if mirrored else Transform.from_affine(factor)


def estimate_from_frames(pair: ImagePair) -> Iterator[InitialEstimate]:
    """Yield the frame-to-frame transforms under which the thumbnails correlate, best first.

    These cover any resizing, mirroring and rotation by a multiple of 90 degrees.
    """
    to_query, to_reference = (
        make_scaling(image.bottom_right - image.top_left, (image.top_left + image.bottom_right) / 2)
        for image in (pair.query, pair.reference)
    )
    scored = []
    for mirrored in False, True:
        thumbnail = pair.query.thumbnail[:, ::-1] if mirrored else pair.query.thumbnail
        for quadrant in range(4):
            correlation = np.vdot(np.rot90(thumbnail, -quadrant), pair.reference.thumbnail)
            if correlation > MIN_THUMBNAIL_CORRELATION:
                factor = -(1j**quadrant) if mirrored else 1j**quadrant
                scored.append((correlation, _make_rotation(factor, mirrored)))
    for _, rotation in sorted(scored, key=lambda item: -item[0])[:MAX_ESTIMATES]:
        yield InitialEstimate(
            to_query.compute_inverse().compose_with(rotation).compose_with(to_reference)
        )


def _list_expansion_rotations(inner_size: complex, outer_size: complex) -> Iterator[Transform]:
    """Yield the similarities under which a centered rectangle has the bounding box `outer_size`.

    With a + ib the similarity's factor, outer width = width |a| + height |b|, and likewise for the
    height. For a square that leaves the scale open, and it is taken to be 1.
    """
    width, height = inner_size.real, inner_size.imag
    total = (outer_size.real + outer_size.imag - 2 * EXPANSION_MARGIN) / (width + height)
    if abs(width - height) > MIN_ELONGATION * (width + height):
        gaps = [(outer_size.real - outer_size.imag) / (width - height)]
    else:
        gaps = [sign * math.sqrt(max(0, 2 - total**2)) for sign in (1, -1)]
    for gap in gaps:
        if abs(gap) < (1 - MIN_EXPANSION) * total:
            for a_sign, b_sign, mirrored in itertools.product((1, -1), (1, -1), (False, True)):
                factor = complex(a_sign * (total + gap), b_sign * (total - gap)) / 2
                yield _make_rotation(factor, mirrored)


def estimate_from_expanded_frames(pair: ImagePair) -> Iterator[InitialEstimate]:
    """Yield the best rotation under which one image's frame is the bounding box of the other's.

    Editors expand the canvas in this way. The estimate needs no tile, which helps on text and on
    symmetric shapes.
    """
    scored = []
    for inner, outer in (pair.query, pair.reference), (pair.reference, pair.query):
        inner_size, outer_size = (complex(*image.gray.shape[::-1]) for image in (inner, outer))
        if not (rotations := list(_list_expansion_rotations(inner_size, outer_size))):
            continue
        # The grid omits the border, where the outer image is blended with its padding.
        to_inner = make_scaling(0.9 * inner_size / THUMBNAIL_SIDE, 0.05 * inner_size)
        grid = Grid(to_inner, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
        template = inner.pyramid(grid)
        for rotation in rotations:
            centered = Transform.from_affine(1, 0, -inner_size / 2).compose_with(rotation)
            transform = centered.compose_with(Transform.from_affine(1, 0, outer_size / 2))
            samples = outer.pyramid(grid.map_through(transform))
            correlation = cv2.matchTemplate(samples, template, cv2.TM_CCOEFF_NORMED).item()
            scored.append(
                (correlation, transform if inner is pair.query else transform.compute_inverse())
            )
    correlation, transform = max(scored, key=lambda item: item[0], default=(0, Transform()))
    if correlation > MIN_EXPANDED_CORRELATION:
        yield InitialEstimate(transform)


@functools.cache
def _build_polar_grid() -> tuple[NDArray[np.float32], ...]:
    """Return x and y, (radii, angles), and the weight of each harmonic, (radii, harmonics)."""
    radii = np.linspace(MIN_RADIUS, PATCH_SIDE / 2 - 1, RADIUS_COUNT, dtype=np.float32)[:, None]
    angles = np.arange(ANGLE_COUNT, dtype=np.float32) * np.float32(math.tau / ANGLE_COUNT)
    center = np.float32(PATCH_SIDE - 1) / 2
    orders = np.arange(ANGLE_COUNT // 2 + 1, dtype=np.float32)
    weights = np.sqrt(radii * orders.clip(0, MAX_WEIGHTED_HARMONIC))
    return center + radii * np.cos(angles), center + radii * np.sin(angles), weights


def _compute_circular_harmonics(image: ImageSampler, tile: Transform) -> NDArray[np.complex64]:
    """Return the Fourier series of a tile's circles, (radii, harmonics), with unit energy."""
    to_disk = Transform.from_affine(1 / PATCH_SIDE, 0, -0.5 - 0.5j)
    grid = Grid(to_disk.compose_with(tile), PATCH_SIDE, PATCH_SIDE)
    x, y, weights = _build_polar_grid()
    patch = cv2.GaussianBlur(image.pyramid(grid), (0, 0), 1)
    spectrum = np.fft.rfft(cv2.remap(patch, x, y, cv2.INTER_LINEAR)) * weights
    return spectrum / (np.linalg.norm(spectrum) + 1e-9)


def estimate_from_tiles(pair: ImagePair, match: TileMatch) -> Iterator[InitialEstimate]:
    """Yield the similarities under which the two tiles of `match` correlate, best first.

    The angles are the peaks of the circular cross-correlation: the inverse Fourier transform of the
    sum over radii of B conj(A), or of B A if mirrored, where A and B are the tiles' harmonics.
    """
    query = _compute_circular_harmonics(pair.query, match.query_tile)
    reference = _compute_circular_harmonics(pair.reference, match.reference_tile)
    cross_spectra = np.array([(reference * query.conj()).sum(0), (reference * query).sum(0)])
    angle_count = ANGLE_UPSAMPLING * ANGLE_COUNT
    correlations = np.fft.irfft(cross_spectra, angle_count) * (angle_count / 2)
    is_peak = correlations > max(MIN_PEAK_CORRELATION, MIN_PEAK_RATIO * correlations.max())
    is_peak &= correlations > np.roll(correlations, 1, 1)
    is_peak &= correlations >= np.roll(correlations, -1, 1)
    is_mirrored, angle_indices = np.nonzero(is_peak)
    for peak in np.argsort(-correlations[is_peak], kind="stable")[:MAX_ESTIMATES]:
        factor = cmath.rect(1, math.tau * angle_indices[peak] / angle_count)
        to_disk = match.query_tile.compute_inverse().compose_with(
            _make_rotation(factor, is_mirrored[peak])
        )
        yield InitialEstimate(to_disk.compose_with(match.reference_tile), match.query_tile)
