"""The page's Segment view, in Chromium."""

import csv

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from samples import save_image
from serving import (
    click_copy_button,
    click_download,
    drag_mouse,
    encode_png,
    run_in_shell,
    send_files,
)

PARTICLE_CENTERS = (80, 75), (240, 75), (160, 180)  # x, y


def make_particles():
    """Return a noisy (240, 320) image of three bright disks, and their mask."""
    y, x = np.mgrid[:240, :320]
    mask = np.any([np.hypot(x - cx, y - cy) < 36 for cx, cy in PARTICLE_CENTERS], axis=0)
    return np.random.default_rng(0).normal(70 + 110 * mask, 10).clip(0, 255).astype("u1"), mask


def paint_two_classes(page, server):
    pixels, _ = make_particles()
    save_image("disks.png", pixels)
    page.goto(f"{server.url}#segment")
    send_files(page, {"disks.png": encode_png(pixels)})
    surface = page.locator(".surface")
    drag_mouse(page, surface, (0.05, 0.55), (0.95, 0.52))
    expect(page.locator(".results")).to_contain_text("at least two classes")
    page.keyboard.press("2")
    drag_mouse(page, surface, (0.18, 0.31), (0.32, 0.31))
    expect(page.get_by_role("table", name="Classes")).to_be_visible()
    return surface


def test_segmentation_follows_the_brush_and_downloads_equal_the_command(page, server):
    paint_two_classes(page, server)
    page.get_by_label("Name of class 2").fill("particle")
    page.get_by_label("Pixel size").press_sequentially("500nm\n")
    page.get_by_label("Objects").select_option("particle")
    expect(page.locator(".results h2")).to_have_text("3 objects of particle")
    page.reload()
    expect(page.locator(".results h2")).to_have_text("3 objects of particle")

    mask = np.asarray(Image.open(click_download(page, "Download mask")))
    assert np.mean((mask == 2) == make_particles()[1]) > 0.97
    scribbles = np.asarray(Image.open(click_download(page, "Download scribbles")))
    assert (scribbles[74, 80], scribbles[128, 160], scribbles[10, 10]) == (2, 1, 0)
    objects = list(csv.reader(click_download(page, "Download objects").read_text().splitlines()))
    expected = run_in_shell(click_copy_button(page, "Copy command"))
    assert [row[:-1] for row in objects[1:]] == [row[:-1] for row in expected]  # but for `mask`
    assert abs(float(objects[1][objects[0].index("diameter")]) - 36) < 2


def test_erase_undo_and_clear(page, server):
    surface = paint_two_classes(page, server)
    class_cells, strokes = page.locator(".results td:first-child"), surface.locator("polyline")
    page.get_by_role("button", name="Add class").click()
    drag_mouse(page, surface, (0.7, 0.31), (0.8, 0.31))
    expect(strokes).to_have_count(3)
    page.get_by_label("Erase strokes").check()
    drag_mouse(page, surface, (0.25, 0.31), (0.25, 0.32))
    expect(class_cells).to_have_text(["background", "class 3"])
    page.keyboard.press("Control+z")
    expect(strokes).to_have_count(3)
    page.get_by_role("button", name="Clear").click()
    expect(page.locator(".results")).to_contain_text("at least two classes")
    expect(surface.locator("canvas")).to_be_hidden()
