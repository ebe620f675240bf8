"""The catalogue guide's commands give what it says, on generated images."""

import csv
from pathlib import Path

import numpy as np

from guides import get_column, run_guide
from samples import STYLES, make_texture, rotate_and_crop, save_image

MAZE = STYLES["maze"]


def colorize_texture(pixels, color):
    return np.uint8((60 + 0.75 * pixels[..., None]) * color)


def test_the_guide_finds_and_classifies_colorways():
    colorways = {"red": (1, 0.4, 0.35), "blue": (0.35, 0.5, 1), "green": (0.4, 0.9, 0.45)}
    for name, style in STYLES.items():
        for number, (colorway, color) in enumerate([*colorways.items()] * 2):
            pixels = colorize_texture(rotate_and_crop(make_texture(style, number), 0), color)
            save_image(f"catalogue/{name}/{colorway}-{number}.png", pixels)
        save_image(
            f"arrivals/{name}.png",
            colorize_texture(rotate_and_crop(make_texture(style, 8), 25), colorways["green"]),
        )
    save_image(
        "customer.jpg",
        colorize_texture(rotate_and_crop(make_texture(MAZE, 9), 52), colorways["blue"]),
        quality=90,
    )
    get_rows = run_guide("catalogue.md")

    def list_blue_images(name):
        return [f"catalogue/{name}/blue-{number}.png" for number in (1, 4)]

    assert sorted(get_column(get_rows("matches.html"), 2)[:2]) == list_blue_images("maze")
    assert get_column(get_rows("-m texture"), 4) == ["maze"] * 6
    assert sorted(get_column(get_rows("-m color"), 2)) == list_blue_images("ribs")
    verdicts = list(csv.DictReader(Path("ranges.csv").read_text().splitlines()))
    assert {verdict["query"]: verdict["label"] for verdict in verdicts} == {
        f"arrivals/{name}.png": name for name in STYLES
    }
    assert all(
        float(verdict["confidence"]) >= 0.6 and verdict["runner_up"] != verdict["label"]
        for verdict in verdicts
    )
