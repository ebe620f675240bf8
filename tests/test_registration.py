"""Transforms, sampling, initial estimates and orientation, checked against Pillow and OpenCV."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.transforms import compute_angle_error, make_rotated_crop
from rotex_cli.registration import initial_estimates, keypoints, orientation
from rotex_cli.registration.grid import Grid, Pyramid
from rotex_cli.registration.matching import Registration
from rotex_cli.registration.sampling import ImagePair, ImageSampler
from rotex_cli.registration.transform import Transform, make_rectangle
from samples import make_masked_image, make_scene, rotate_and_crop, save_image
from shell import read_records, run_rotex

seeds = st.integers(0, 2**16)


def make_pair(*images):
    return ImagePair(*(ImageSampler(make_masked_image(np.asarray(image))) for image in images))


def to_xy(points):
    return np.column_stack([points.real, points.imag]).astype(np.float32)


@given(seeds)
def test_homography_matches_opencv_and_inverts(seed):
    rng, corners = np.random.default_rng(seed), make_rectangle(200, 100)
    targets = corners * np.exp(1j * rng.uniform(0, 7)) + rng.normal(0, 8, (4, 2)) @ [1, 1j]
    actual, points = (
        Transform.fit_homography(corners, targets),
        rng.uniform(0, 100, (9, 2)) @ [1, 1j],
    )
    matrix = cv2.getPerspectiveTransform(to_xy(corners), to_xy(targets))
    expected = cv2.perspectiveTransform(to_xy(points)[None], matrix)[0]
    np.testing.assert_allclose(to_xy(actual(points)), expected, atol=0.01)
    np.testing.assert_allclose(
        actual.compose_with(actual.compute_inverse())(points), points, atol=1e-6
    )
    nearby = points[0] + 0.01 + 0.01j
    assert actual.linearize_at(points[0])(nearby) == pytest.approx(actual(nearby), abs=1e-5)


def test_corners_beyond_the_horizon_are_linearized():
    homography = Transform([[1, 0, 0], [0, 1, 0], [-0.002, 0, 1]])
    corners = Registration(homography, 1, True, 50 + 50j, (0.1, 1)).map_corners(1000, 100)
    assert corners[1][0] > 1000 > corners[0][0]


@pytest.mark.parametrize("upright", [False, True])
def test_strip_beyond_the_opencv_size_limit_is_sampled_exactly(upright):
    strip = np.random.default_rng(0).integers(0, 255, (16, 70_000), np.uint8)
    strip = np.ascontiguousarray(strip.T) if upright else strip
    shifted = Grid(Transform.from_affine(1, 0, 2 + 2j), strip.shape[1] - 2, len(strip) - 2)
    np.testing.assert_array_equal(Pyramid(strip)(shifted), strip[2:, 2:])


@pytest.mark.parametrize("transposition", [None, *Image.Transpose])
def test_frame_estimate_recovers_any_resized_transposition(transposition):
    original = Image.fromarray(make_scene(1))
    resized = (original if transposition is None else original.transpose(transposition)).resize(
        (150, 150)
    )
    pair = make_pair(resized, original)
    (estimate,) = initial_estimates.estimate_from_frames(pair)
    assert np.abs(pair.reference.pyramid(Grid(estimate.transform, 150, 150)) - resized).mean() < 6


@pytest.mark.parametrize("size", [(300, 220), (220, 220)])
@given(angle=st.integers(8, 82), quadrant=st.integers(0, 3))
def test_expanded_frames_give_the_rotation_without_a_tile(size, angle, quadrant):
    original = Image.fromarray(make_scene(1, *size))
    rotated = original.rotate(angle + 90 * quadrant, Image.Resampling.BICUBIC, expand=True)
    (estimate,) = initial_estimates.estimate_from_expanded_frames(make_pair(rotated, original))
    pose = estimate.transform.compute_pose(0j)
    assert not pose.mirrored and compute_angle_error(pose.angle, angle + 90 * quadrant) < 6


def test_keypoints_recover_the_transform_of_a_mirrored_crop():
    crop = make_rotated_crop(
        Image.fromarray(make_scene(2)), np.random.default_rng(0), mirrored=True
    )
    pair = initial_estimates.TileMatch(
        Transform.from_affine(64, 0, 64 + 64j), Transform.from_affine(64, 0, 150 + 110j)
    )
    transform = list(
        keypoints.estimate_from_keypoints(make_pair(crop.pixels, make_scene(2)), pair)
    )[-1].transform
    pose = transform.compute_pose(64 + 64j)
    assert pose.mirrored and compute_angle_error(pose.angle, crop.angle) < 1
    assert abs(transform(64 + 64j) - complex(*crop.center)) < 1


def make_gratings(directions, seed):
    y, x = np.mgrid[:400, :400]
    rng = np.random.default_rng(seed)
    pattern = sum(
        np.sin(0.6 * (x * np.cos(a) + y * np.sin(a)) + rng.uniform(0, 6))
        for a in np.radians(directions)
    )
    return (128 + 25 * pattern + rng.normal(0, 12, x.shape)).astype(np.uint8)


@given(st.floats(0, 360), st.sampled_from([180, 90, 60]))
def test_orientation_gives_the_rotation_and_its_period(angle, period):
    first, second = (make_gratings(range(10, 190, period), seed) for seed in (0, 1))
    estimated, estimated_period = orientation.estimate_rotation(
        orientation.compute_orientation_spectrum(rotate_and_crop(second, angle, 256)),
        orientation.compute_orientation_spectrum(first),
    )
    assert (
        estimated_period == period
        and 0 <= estimated < period
        and compute_angle_error(estimated, angle, period) < 0.7
    )


def test_angles_are_null_for_an_isotropic_texture(in_indexed_directory):
    ribs = read_records("query", "images/ribs/1.png", "--angles", "-n", "6")
    assert all(
        compute_angle_error(m["angle"], 37 * (1 - int(m["path"][-5])), m["period"]) < 3
        for m in ribs
    )
    maze = read_records("query", "images/maze/1.png", "--angles", "--exclude-self")
    assert [(match["angle"], match["period"]) for match in maze] == [(None, None)] * 5


def test_angles_ignore_a_data_bar():
    ribs = make_gratings([10], 0)
    barred = rotate_and_crop(ribs, 40, 256).copy()
    barred[-70:] = 0
    barred[-50:-30, 20:90:6] = 255
    run_rotex("index", save_image("ribs.png", ribs), "-m", "edge")
    (match,) = read_records("query", save_image("barred.png", barred), "--angles", "-m", "edge")
    assert compute_angle_error(match["angle"], 40, match["period"]) < 1
