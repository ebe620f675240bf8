"""`segment --objects`: splitting, measuring and reporting."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from materials import (
    add_data_bar,
    draw_disks,
    draw_ellipses,
    make_scribbles,
    read_pixels,
    render_particles,
)
from scipy.special import ellipe
from skimage.measure import regionprops

from rotex_cli import Index
from rotex_cli.pipelines.segment import objects
from rotex_cli.pipelines.segment.measurements import measure_objects
from samples import save_image
from shell import read_records, run_rotex

FIELDS = "query label object area diameter major_axis minor_axis perimeter center touches_border"


def find_objects(pixels, x, y, **options):
    scribbles = make_scribbles(x, y, pixels.shape)
    return Index().segment(pixels, scribbles=scribbles, objects="2", **options)


def label_coverage(coverage):
    return objects.label_objects((coverage > 0.5).view(np.uint8), 1, render_particles(coverage))


@given(st.floats(12, 60), st.floats(1, 3), st.floats(0, np.pi), st.floats(0, 1))
def test_an_ellipse_is_measured_within_2_percent(major, aspect_ratio, angle, offset):
    minor = max(12, major / aspect_ratio)
    coverage = draw_ellipses([(128 + offset, 100, major, minor, angle)])
    (row,) = find_objects(render_particles(coverage), 128, 100, pixel_size="500nm")
    actual = row.area, row.diameter, row.major_axis, row.minor_axis, row.perimeter
    perimeter = 2 * major * ellipe(1 - (minor / major) ** 2)
    expected = np.pi * major * minor / 4, np.sqrt(major * minor), major, minor, perimeter
    assert actual == pytest.approx(expected, rel=0.02) and row.unit == "um"
    assert row.center == pytest.approx((128 + offset, 100), abs=0.2)


def test_touching_disks_of_very_different_sizes_are_split():
    disks = [
        (70, 90, 50),
        (128, 90, 10),
        (170, 60, 20),
        (208, 60, 20),
        (189, 93, 20),
        (220, 160, 5),
    ]
    rows = find_objects(render_particles(draw_disks(disks)), 70, 90)
    expected = sorted(2 * radius for _, _, radius in disks)
    assert sorted(row.diameter for row in rows) == pytest.approx(expected, rel=0.05)


def test_a_narrow_seam_splits_objects_that_have_no_neck():
    mask = np.pad(np.ones((60, 120), np.uint8), 20)
    intensity = render_particles(mask, noise=2)
    assert objects.label_objects(mask, 1, intensity).max() == 1
    intensity[:, 79:82] = 150
    assert objects.label_objects(mask, 1, intensity).max() == 2


@given(st.integers(17, 120))
def test_objects_that_cross_tiles_are_counted_once(tile_side):
    shapes = [
        (128, 30, 110, 9, 0.1),
        (60, 120, 40, 40, 0),
        (130, 130, 35, 35, 0),
        (220, 120, 9, 9, 0),
    ]
    coverage = draw_ellipses(shapes)
    expected = measure_objects(label_coverage(coverage), None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objects, "TILE_PIXELS", tile_side)
        actual = measure_objects(label_coverage(coverage), None)
    assert len(actual.areas) == 4
    for name in "areas", "major_axes", "perimeters":
        values = (np.sort(getattr(result, name)) for result in (actual, expected))
        np.testing.assert_allclose(*values, rtol=0.01)


@given(st.integers(0, 1000))
def test_measurements_agree_with_regionprops(seed):
    ellipses = np.random.default_rng(seed).uniform(0, [256, 192, 40, 20, 3], (8, 5))
    labels = label_coverage(draw_ellipses(ellipses + np.array([0, 0, 5, 5, 0])))
    actual, expected = measure_objects(labels, None), regionprops(labels)
    np.testing.assert_array_equal(actual.areas, [region.area for region in expected])
    np.testing.assert_allclose(actual.major_axes, [r.axis_major_length for r in expected], 1e-6)
    np.testing.assert_allclose(actual.minor_axes, [r.axis_minor_length for r in expected], 1e-6)
    np.testing.assert_allclose(actual.centers - 0.5, [r.centroid[::-1] for r in expected])
    np.testing.assert_allclose(actual.perimeters, [r.perimeter_crofton for r in expected], 0.06)


def test_more_objects_than_16_bits_hold_get_distinct_numbers():
    mask = np.tile(np.pad(np.ones((4, 4), np.uint8), [(0, 2), (0, 2)]), (257, 256))
    labels = objects.label_objects(mask, 1, mask * 200)
    assert labels.max() == len(np.unique(labels)) - 1 == 257 * 256


def test_a_scale_bar_is_no_object_but_a_black_particle_is():
    pixels = render_particles(draw_disks([(60, 60, 20), (150, 100, 20)]), foreground=70)
    cv2.circle(pixels, (236, 60), 12, 0, -1)
    cv2.putText(pixels, "200 nm", (150, 178), cv2.FONT_HERSHEY_SIMPLEX, 0.7, 0, 3)
    pixels[183:189, 150:240] = 0
    assert sorted(round(row.center[0]) for row in find_objects(pixels, 60, 60)) == [60, 150, 236]


def test_unmarked_particles_of_lower_contrast_are_found():
    marked, unmarked = draw_disks([(60, 60, 20)]), draw_disks([(130, 40, 15), (190, 50, 15)])
    assert len(find_objects(render_particles(marked + 0.42 * unmarked), 60, 60)) == 3


def test_uneven_illumination_does_not_change_the_sizes():
    pixels = render_particles(draw_disks([(60, 60, 20), (150, 100, 30), (225, 160, 15)]))
    rows = find_objects((pixels * np.linspace(1.2, 0.6, 256)).astype(np.uint8), 60, 60)
    assert [row.diameter for row in rows] == pytest.approx([40, 60, 30], rel=0.02)


def test_the_frame_a_data_bar_and_a_region_are_borders():
    disks = [(60, 60, 20), (250, 60, 20), (60, 186, 20), (150, 100, 20)]
    pixels = add_data_bar(render_particles(draw_disks(disks)))
    for region, expected in (None, 2), ((0, 0, 150, 232), 1):
        rows = find_objects(pixels, 60, 60, region=region)
        assert sum(not row.touches_border for row in rows) == expected and len(rows) == 2 + expected


def test_the_command_uses_the_pixel_size_of_the_file_and_reports_the_distribution():
    radii = [8, 12, 16, 20, 24]
    pixels = render_particles(draw_disks([(30 + 48 * i, 100, r) for i, r in enumerate(radii)]))
    tifffile.imwrite("a.tif", pixels, imagej=True, resolution=(50, 50), metadata={"unit": "um"})
    save_image("strokes.png", make_scribbles(126, 100))
    command = "segment", "a.tif", "--scribbles", "strokes.png", "--out", "masks"
    command += "--names", "resin,<b>", "--objects", "<b>"
    rows = read_records(*command, "--report", "sizes.html")
    assert [*rows[0]] == [*FIELDS.split(), "unit", "mask"]
    diameters = sorted(row["diameter"] for row in rows)
    assert diameters == pytest.approx([2 * radius / 50 for radius in radii], rel=0.02)
    numbers = read_pixels(rows[0]["mask"])
    assert [numbers[100, round(row["center"][0])] for row in rows] == [1, 2, 3, 4, 5]
    report = Path("sizes.html").read_text()
    cells = re.search(r"All objects</td><td>5</td>(.*)</tr>", report)[1]
    percentiles = [float(text) for text in re.findall(r"[\d.]+", cells)]
    assert percentiles == pytest.approx(np.percentile(diameters, [10, 50, 90]), rel=1e-3)
    assert "&lt;b&gt;" in report and "<b>" not in report and "data:image/jpeg" in report
    assert (
        run_rotex(*command, "--region", "0,140,256,50", "--report", "no.html", status=1).out == ""
    )
