"""`segment --scribbles`: label images, their pairing with images, and what is learned."""

import io
import os

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from materials import (
    BOUNDARY_X,
    HEIGHT,
    WIDTH,
    draw_disks,
    make_scribbles,
    make_two_material_image,
    read_pixels,
    render_particles,
)
from PIL import Image

from rotex_cli import Index, InvalidArgumentError, LabelError
from rotex_cli.pipelines.segment import blocks
from samples import make_scene, save_image
from shell import read_records, run_expecting_error, run_rotex

COVERAGE = draw_disks([(60, 60, 20), (150, 100, 30), (220, 150, 12)])
IMAGE, SCRIBBLES = render_particles(COVERAGE), make_scribbles(60, 60)
COLORS = np.array([(0, 0, 0, 0), (0, 0, 255, 255), (255, 0, 0, 255)], np.uint8)
COLOR_NAMES = ["#0000ff", "#ff0000"]


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


def save_palette_png(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colors, np.uint8).tobytes())
    image.save("labels.png")
    return "labels.png"


def save_tiff(array):
    tifffile.imwrite("labels.tif", array)
    return "labels.tif"


def save_npy(array):
    np.save("labels.npy", array)
    return "labels.npy"


def encode_png(array):
    Image.fromarray(array).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def draw_antialiased_strokes(canvas):
    cv2.line(canvas, (10, 6), (120, 14), (0, 0, 255), 4, cv2.LINE_AA)
    return cv2.line(canvas, (52, 55), (68, 64), (255, 0, 0), 4, cv2.LINE_AA)


LABEL_FORMATS = {
    "gray": (lambda: save_image("labels.png", SCRIBBLES * 100), ["100", "200"]),
    "16 bits": (lambda: save_image("labels.png", SCRIBBLES * np.uint16(300)), ["300", "600"]),
    "napari": (lambda: save_tiff(SCRIBBLES.astype(np.int64)), ["1", "2"]),
    "float": (lambda: save_tiff(SCRIBBLES.astype(np.float32)), ["1", "2"]),
    "ilastik": (lambda: save_npy(SCRIBBLES[..., None]), ["1", "2"]),
    "gray as RGB": (lambda: save_image("labels.png", np.dstack([SCRIBBLES] * 3)), ["1", "2"]),
    "palette": (lambda: save_palette_png(SCRIBBLES, [(255,) * 3, *COLORS[1:, :3]]), ["1", "2"]),
    "black last": (lambda: save_palette_png(2 - SCRIBBLES, COLORS[::-1, :3]), COLOR_NAMES),
    "RGB": (lambda: save_image("labels.png", COLORS[SCRIBBLES, :3]), COLOR_NAMES),
    "RGBA": (lambda: save_image("labels.png", COLORS[SCRIBBLES]), COLOR_NAMES),
    "soft": (lambda: draw_antialiased_strokes(np.zeros((192, 256, 3), np.uint8)), COLOR_NAMES),
    "on the image": (lambda: draw_antialiased_strokes(np.dstack([IMAGE] * 3)), COLOR_NAMES),
    "bytes": (lambda: encode_png(SCRIBBLES), ["1", "2"]),
    "binary mask": (
        lambda: save_image("labels.png", (COVERAGE > 0.5) * np.uint8(255)),
        ["0", "255"],
    ),
    "one-bit mask": (lambda: save_image("labels.png", COVERAGE > 0.5), ["0", "1"]),
    "column-major": (lambda: np.asfortranarray(SCRIBBLES), ["1", "2"]),
    "full labels": (lambda: (COVERAGE > 0.5) + 1, ["1", "2"]),
}


@pytest.mark.parametrize("name", LABEL_FORMATS)
def test_every_kind_of_label_image_gives_the_same_mask(name):
    make_label_image, expected_labels = LABEL_FORMATS[name]
    result = Index().segment_image(IMAGE, scribbles=make_label_image())
    assert result.labels == expected_labels
    assert result.mask.all() and compute_iou(result.mask == 2, COVERAGE > 0.5) > 0.985


def test_one_annotated_image_segments_a_directory_with_no_index():
    other = draw_disks([(100, 100, 40), (200, 40, 5)])
    save_image("images/a.png", render_particles(other, 195, 80))
    save_image("images/b.png", IMAGE)
    save_image("images/b_labels.png", SCRIBBLES)
    options = "--scribbles", "images/b_labels.png", "--names", "resin,grain", "--out", "masks"
    rows = read_records("segment", "images", *options)
    assert [(row["query"], row["label"]) for row in rows] == [
        (f"images/{stem}.png", label) for stem in "ab" for label in ("resin", "grain")
    ]
    assert compute_iou(read_pixels(rows[0]["mask"]) == 2, other > 0.5) > 0.985
    assert sorted(os.listdir()) == ["images", "masks"]


def test_images_with_complete_scribbles_each_use_their_own(eager_workers):
    for stem, pixels in {"dark": IMAGE, "light": 240 - IMAGE}.items():
        save_image(f"images/{stem}.png", pixels)
        save_image(f"strokes/{stem}.png", SCRIBBLES)
    rows = Index().segment("images", scribbles="strokes", jobs=2)
    assert [row.share for row in rows[1::2]] == pytest.approx([COVERAGE.mean()] * 2, rel=0.02)


def test_objects_of_an_image_with_inverted_contrast_need_their_own_scribbles():
    save_image("images/dark.png", IMAGE)
    save_image("images/light.png", 240 - IMAGE)
    save_image("strokes/dark.png", SCRIBBLES)
    arguments = "segment", "images", "--scribbles", "strokes", "--objects", 2, "--out", "masks"
    result = run_rotex(*arguments, status=2)
    assert "light.png" in result.err and "inverted" in result.err
    assert [line.split()[0] for line in result.out.splitlines()] == ["images/dark.png"] * 3
    save_image("strokes/light.png", SCRIBBLES)
    assert len(read_records(*arguments)) == 6


def test_classes_that_are_marked_on_different_images_are_pooled():
    for value in 1, 2:
        save_image(f"images/{value}.png", IMAGE)
        save_image(f"strokes/{value}.png", SCRIBBLES * (value == SCRIBBLES))
    rows = Index().segment("images", scribbles="strokes")
    assert [row.share for row in rows[1::2]] == pytest.approx([COVERAGE.mean()] * 2, rel=0.02)


def test_one_annotated_page_segments_a_stack():
    tifffile.imwrite("stack.tif", np.array([IMAGE[::-1], IMAGE]))
    rows = Index().segment("stack.tif", scribbles=save_tiff(np.array([0 * SCRIBBLES, SCRIBBLES])))
    assert [row.query for row in rows[1::2]] == ["stack.tif#1", "stack.tif#2"]
    assert [row.share for row in rows[1::2]] == pytest.approx([COVERAGE.mean()] * 2, rel=0.02)


def test_deep_images_share_the_intensity_scale_of_the_annotated_one():
    tifffile.imwrite("a.tif", IMAGE * np.uint16(16))
    tifffile.imwrite("empty.tif", render_particles(0 * COVERAGE) * np.uint16(16))
    *_, last = Index().segment(["a.tif", "empty.tif"], scribbles=SCRIBBLES)
    assert (last.query, last.label, last.share) == ("empty.tif", "1", 1)


def test_textures_of_equal_intensity_are_learned_from_strokes():
    scribbles = np.zeros((HEIGHT, WIDTH), np.uint8)
    scribbles[30:160, 70:73], scribbles[30:160, 210:213] = 1, 2
    mask = Index().segment_image(make_two_material_image("bark", "maze"), scribbles=scribbles).mask
    assert (mask == np.where(np.arange(WIDTH) < BOUNDARY_X, 1, 2)).mean() > 0.95


def test_full_masks_of_a_threshold_and_of_two_textures_are_learned():
    scene = make_scene(0)
    is_right = np.broadcast_to(np.arange(WIDTH) >= BOUNDARY_X, (HEIGHT, WIDTH))
    for pixels, expected, min_accuracy in (
        (scene, scene > np.median(scene), 0.8),
        (make_two_material_image("bark", "maze"), is_right, 0.95),
    ):
        mask = Index().segment_image(pixels, scribbles=expected).mask
        assert (mask == expected + 1).mean() > min_accuracy


def test_colors_of_equal_intensity_are_learned_from_strokes():
    channels = [render_particles(COVERAGE, *pair) for pair in ((160, 80), (100, 140), (100, 100))]
    mask = Index().segment_image(np.dstack(channels), scribbles=SCRIBBLES).mask
    assert compute_iou(mask == 2, COVERAGE > 0.5) > 0.98


def test_a_class_of_one_pixel_within_a_full_mask_is_kept():
    scribbles = (COVERAGE > 0.5) + 1
    scribbles[61, 61] = 3
    assert Index().segment_image(IMAGE, scribbles=scribbles).labels == ["1", "2", "3"]


def test_blocks_leave_no_seams(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_UNSPLIT_PIXELS", 64)
    monkeypatch.setattr(blocks, "MAX_CORE_PIXELS", 64)
    mask = Index().segment_image(IMAGE, scribbles=SCRIBBLES).mask
    assert compute_iou(mask == 2, COVERAGE > 0.5) > 0.985


@pytest.mark.parametrize(
    ("scribbles", "message"),
    [
        (SCRIBBLES[:100], "is 256 x 100 pixels, but <array> is 256 x 192"),
        (0 * SCRIBBLES, "has no marks"),
        (0 * SCRIBBLES + 1, "one value throughout"),
        (SCRIBBLES // 2, "reads as a full mask"),
        (np.where(SCRIBBLES[..., None], COLORS[SCRIBBLES, :3], np.uint8(255)), "full mask"),
        (make_scribbles(130, 7), "do not differ"),
        (IMAGE, "distinct values"),
        (SCRIBBLES / 3, "fractions"),
        (SCRIBBLES[:0], "has shape"),
        (b"no image", "not supported"),
        ("absent.png", "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_scribbles_are_refused_with_the_cause(scribbles, message):
    with pytest.raises(LabelError, match=message):
        Index().segment(IMAGE, scribbles=scribbles)


def test_scribbles_are_not_paired_with_an_image_by_guessing():
    for path in "images/a.png", "images/b.png", "images/more/b.png":
        save_image(path, IMAGE)
    for path in "strokes.png", "b.png", "a.jpg":
        save_image(path, SCRIBBLES)
    command = "segment", "images", "--out", "masks", "--scribbles"
    assert "the stem of no image" in run_expecting_error(*command, "strokes.png")
    with pytest.raises(LabelError, match="matches both"):
        Index().segment("images", scribbles="b.png")
    with pytest.raises(LabelError, match="JPEG"):
        Index().segment("images", scribbles="a.jpg")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"names": "a,b,c"}, "has 3 names, but --scribbles has 2 classes: 1, 2"),
        ({"names": ["a", "a"]}, "distinct names"),
        ({"objects": "grain"}, "choose from 1, 2"),
        ({"pixel_size": "7.3"}, "such as 7.3nm"),
        ({"pixel_size": "0nm"}, "positive length"),
        ({"label": "a"}, "--scribbles does not use"),
        ({"scribbles": None, "names": "a,b"}, "give that too"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Index().segment(IMAGE, **{"scribbles": SCRIBBLES} | options)


@given(st.integers(1, 30_000))
def test_blocks_have_one_size_and_cover_an_axis_once(length):
    spans = [[box[1] for box in boxes] for boxes in blocks.split_into_blocks(1, length)]
    indices = np.arange(length)
    cores = [indices[outer][inner] for _, outer, inner in spans]
    np.testing.assert_array_equal(np.concatenate(cores), indices)
    assert len({len(indices[outer]) for _, outer, _ in spans}) == 1
    for core, outer, _ in spans:
        assert outer.start <= max(0, core.start - blocks.MARGIN_PIXELS)
        assert outer.stop >= min(length, core.stop + blocks.MARGIN_PIXELS)
