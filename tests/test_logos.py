"""A small change of a logo changes neither its mask nor, by much, its descriptors."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont

from rotex_cli import Index
from rotex_cli.features.classical.vq import Vq
from rotex_cli.imaging.loader import ImageLoader
from samples import make_logo, save_image
from shell import ROOT

LOGO_DIRECTORY = ROOT.parent / "shared" / "data" / "logos"


def transform_logo(gray, degrees, scale):
    matrix = cv2.getRotationMatrix2D((63.5, 63.5), degrees, scale)
    return cv2.warpAffine(gray, matrix, (128, 128), flags=cv2.INTER_LANCZOS4, borderValue=255)


def draw_line_art(kind):
    """Return a (128, 128) logo of thin strokes on white, which fill a convex outline."""
    canvas = Image.new("L", (512, 512), 255)
    draw = ImageDraw.Draw(canvas)
    if kind == "wordmark":
        font = ImageFont.load_default(76)
        draw.text((256, 256), "EXAMPLE\nWORKS CO", 0, font, "mm", align="center", stroke_width=2)
    elif kind == "rings":
        for radius in range(40, 170, 32):
            draw.circle((256, 256), radius, None, 0, 18)
    else:
        draw.rectangle((110, 110, 400, 400), 0)
        for offset in range(140, 400, 60):
            draw.line([(offset, 120), (offset, 390)], 255, 8)
            draw.line([(120, offset), (390, offset)], 255, 8)
    return np.asarray(canvas.reduce(4))


@pytest.mark.parametrize("kind", ["wordmark", "rings", "grid"])
@given(st.floats(0, 90), st.floats(0.8, 1.1), st.sampled_from([0.1, 0.7]), st.booleans())
def test_resampled_line_art_is_not_a_field_of_view(kind, degrees, scale, blur, is_inverted):
    gray = cv2.GaussianBlur(transform_logo(draw_line_art(kind), degrees, scale), (0, 0), blur)
    image = ImageLoader().load_image(255 - gray if is_inverted else gray)
    assert image.mask is None and image.background == (0 if is_inverted else 255)


@pytest.fixture(scope="module")
def measure_vq_distance():
    method, load_image = Vq(), ImageLoader().load_image
    model = method.train_codebook([method.extract(load_image(make_logo(n))) for n in range(20)])

    def measure_distance(first, second):
        histograms = (method.encode(method.extract(load_image(x)), model) for x in (first, second))
        return 1 - np.minimum(*histograms).sum()

    return measure_distance


def test_vq_does_not_depend_on_the_distance_to_the_border(measure_vq_distance):
    square = np.pad(np.zeros((84, 84), np.uint8), 22, constant_values=255)
    diamond = transform_logo(square, 45, 1)  # its corners are 5 pixels from the border
    assert measure_vq_distance(diamond, np.pad(diamond, 16, constant_values=255)) < 0.05


def test_vq_changes_gradually_as_corners_cross_the_threshold(measure_vq_distance):
    def draw_logo(dot_intensity):
        gray = np.full((128, 128), 255, np.uint8)
        gray[20:50, 20:50] = 0
        for x in range(20, 110, 12):
            cv2.circle(gray, (x, 90), 3, dot_intensity, -1)
        return gray

    steps = [measure_vq_distance(draw_logo(n), draw_logo(n + 2)) for n in range(120, 230, 2)]
    assert max(steps) < 0.12 and sum(steps) > 0.5


@pytest.mark.skipif(not LOGO_DIRECTORY.is_dir(), reason="the public image sets are absent")
def test_transformed_real_logos_find_their_originals():
    index = Index()
    index.update(LOGO_DIRECTORY, ["texture", "vq"], jobs=1)
    for name, transform in {
        "pcgamingwiki.png": (45, 1),
        "kotlin.png": (45, 1),
        "prosieben.png": (45, 1),
        "sartorius.png": (0, 1.1),
        "thinkpad.png": (0, 1.1),
    }.items():
        original = ImageLoader().load_image(LOGO_DIRECTORY / name).gray
        query = save_image(name, transform_logo(original, *transform))
        for method in "texture", "vq":
            paths = [match.path for match in index.query(query, method, n=3)]
            assert any(path.endswith(f"/{name}") for path in paths), (name, method)
