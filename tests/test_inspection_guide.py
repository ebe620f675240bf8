"""The inspection guide, run as it is printed."""

import json
import os

import cv2
import numpy as np
import tifffile

from guides import get_column, run_guide
from samples import make_texture, save_image

MATTING_STYLE = 4


def make_part(sample, is_scratched=False):
    pixels = make_texture(MATTING_STYLE, sample, 160)
    return cv2.line(pixels, (90, 30), (125, 62), 10, 7) if is_scratched else pixels


def test_guide_moves_only_the_defective_part():
    for sample in range(24):
        save_image(f"good/{sample}.png", make_part(sample))
    for sample in range(50, 53):
        save_image(f"today/{sample}.png", make_part(sample))
    save_image("today/with scratch.png", make_part(60, is_scratched=True))
    save_image("known-rejects/0.png", make_part(61, is_scratched=True))
    get_rows = run_guide("inspection.md")

    assert len(get_rows("references.html")) == 24
    (path, score, outlier, box, heat_path), *others = (row[:5] for row in get_rows("defects.html"))
    assert (path, outlier) == ("today/with scratch.png", "true") and float(score) > 1
    assert get_column(others, 2) == ["false"] * 3
    x, y, width, height = json.loads(box)
    assert 85 < x + width / 2 < 130 and 25 < y + height / 2 < 67
    heat_map = tifffile.imread(heat_path)
    row, column = np.unravel_index(heat_map.argmax(), heat_map.shape)
    assert heat_map.shape == (160, 160) and 85 < column < 130 and 25 < row < 67
    assert heat_map.max() > 1 > np.median(heat_map)
    assert ["1", "1", "0", "24"] in [point[1:] for point in get_rows("--calibrate")]
    assert os.listdir("rejects") == ["with scratch.png"]
    assert get_rows("--fail") == [["the remaining parts pass"]]
