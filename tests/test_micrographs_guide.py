"""The micrographs guide, from Zeiss TIFFs to a size distribution."""

import os

import numpy as np
import pytest
import tifffile
from materials import add_data_bar, draw_disks, make_material, make_scribbles, render_particles

from guides import get_column, run_guide
from samples import save_image

ZEISS_TAG = 34118
RADII = {"a": [20, 10, 14, 18], "b": [12, 16, 22, 24]}


def save_zeiss_tiff(path, pixels):
    text = "0\r\nAP_IMAGE_PIXEL_SIZE\r\nImage Pixel Size = 5.000 nm\r\n"
    tifffile.imwrite(path, add_data_bar(pixels), extratags=[(ZEISS_TAG, "s", 0, text, True)])


def test_the_guide_gives_the_true_percentiles():
    os.mkdir("scans")
    for stem, radii in RADII.items():
        disks = [(40 + 58 * index, 100, radius) for index, radius in enumerate(radii)]
        save_zeiss_tiff(f"scans/{stem}.tif", render_particles(draw_disks([*disks, (250, 30, 15)])))
    for sample, stem in enumerate(["alloy", "other"]):  # lighter than any particle
        save_zeiss_tiff(f"scans/{stem}.tif", make_material("ribs", sample) // 4 + 170)
    save_image("strokes/a.png", make_scribbles(40, 100, (232, 256)))
    get_rows = run_guide("micrographs.md")

    ((count, *percentiles),) = get_rows("pandas")
    expected = np.percentile([*RADII.values()], [10, 50, 90]) * 2 * 0.005
    assert count == "8" and [*map(float, percentiles)] == pytest.approx(expected, rel=0.02)
    assert get_column(get_rows("rotex query"), 2) == ["scans/b.tif"]
    assert get_column(get_rows("rotex find"), 2) == ["scans/other.tif"]
