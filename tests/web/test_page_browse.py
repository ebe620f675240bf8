"""The page's Browse view, and what all views share, in Chromium."""

import io
import shutil

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from benchmarks.large_index import build_large_index
from samples import make_texture, make_tiles, save_image
from serving import (
    MARKUP,
    add_filter,
    click_copy_button,
    expect_cards,
    get_card,
    open_card,
    run_in_shell,
    start_server,
)
from shell import run_rotex


def test_browsing_by_label_directory_and_group(page, server):
    page.goto(server.url)
    expect(page.locator("h1")).to_have_text("32 images")
    page.locator(".list a", has_text="ribs").click()
    expect_cards(page, [f"images/ribs/{number}.png" for number in range(6)], server.directory)
    page.get_by_role("link", name="Directories").click()
    page.locator(".list a", has_text="scenes").click()
    names = ["rotated.png", "same.png", "stack.tif #1", "stack.tif #2", "whole.png"]
    expect(page.locator(".card b")).to_have_text(names)
    page.get_by_label("Remove the filter").click()
    page.get_by_role("link", name="Groups").click()
    page.locator("#k").select_option("4")
    expect(page.locator(".list a")).to_have_count(4)
    page.locator(".list a", has_text="Group 2").click()
    expect(page.locator("h1")).to_have_text("Group 2")
    rows = run_in_shell(click_copy_button(page, "Copy command"))
    assert {row[0] for row in rows} == {"2"}
    expect_cards(page, [row[1] for row in rows])


def test_100_000_images_in_1_000_labels(page):
    for number in range(1000):
        y, x = divmod(number, 32)
        save_image(f"seed/{number:03}.png", make_texture()[7 * y :, 7 * x :][:32, :32])
    build_large_index("seed", "rotex.h5", 100_000, ["edge"])
    run_rotex("index", "--label-pattern", r"(\d+)", "-j1")
    last_card = get_card(page, "0099/999.png")
    with start_server() as server:
        for width in 1280, 420:  # the narrow grid exceeds a browser's maximum height
            page.set_viewport_size({"width": width, "height": 800})
            page.goto(f"{server.url}#browse?width={width}")
            expect(page.locator("h1")).to_have_text("100,000 images")
            expect(get_card(page, "0000/000.png")).to_be_visible()
            page.evaluate("scrollTo(0, 1e9)")
            expect(last_card).to_be_in_viewport()
            assert page.locator(".card").count() < 60
        page.wait_for_function("() => history.state?.scrollY")
        open_card(page, "0099/998.png")
        expect(page.locator(".query")).to_be_visible()
        page.go_back()
        expect(last_card).to_be_in_viewport()
        assert len(set(click_copy_button(page, "Copy paths").splitlines())) == 100_000

        page.set_viewport_size({"width": 1280, "height": 800})
        page.get_by_label("Find in the list").fill("987")
        page.locator(".list a").click()
        expect(page.locator("h1")).to_have_text("100 images")
        expect(page.get_by_label("Find in the list")).to_have_value("987")
        page.get_by_role("link", name="Directories").click()
        expect(page.locator(".list a").first).to_contain_text("rotex")
        expect(page.get_by_label("Find in the list")).to_have_value("")
        open_card(page, "0000/987.png")
        page.locator("#method").select_option("edge")
        add_filter(page, "label", "998")
        expect(page.locator(".chip span")).to_have_text(["Label: 998"])
        expect(get_card(page, "/998.png")).to_have_count(24)


def test_names_stay_text_and_every_view_fits_a_narrow_dark_window(page, server):
    page.set_viewport_size({"width": 380, "height": 700})
    page.emulate_media(color_scheme="dark")
    image = f"image={server.find_image(f'{MARKUP}.png')['id']}"
    views = "browse", "browse?by=folders", "dupes", "labels", "outliers", f"segment?{image}"
    for view in *views, f"search?{image}":
        page.goto(f"{server.url}#{view}")
        expect(page.locator(f"main.{view.split('?')[0]} .body img").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        if view in ("dupes", "labels"):
            add_filter(page, "label", MARKUP)
        expect(page.locator("main")).to_contain_text(MARKUP)
    page.locator(".thumbnail").first.click()
    expect(page.locator(".pane b").first).to_have_text(f"Query: {MARKUP}.png")
    assert page.title().endswith("rotex") and not page.locator("[onerror]").count()
    assert np.median(Image.open(io.BytesIO(page.locator(".bar").screenshot())).convert("L")) < 50


def test_missing_method_gives_a_command_for_any_directory_and_updates_are_noticed(page):
    make_tiles("served/images", range(3))
    run_rotex("index", "images", "-m", "texture", "-j1", cwd="served")
    with start_server("served") as server:
        page.goto(f"{server.url}#dupes")
        shutil.copy("served/images/1.png", "served/images/again.png")
        run_in_shell(f"{click_copy_button(page, 'Copy')} -j1")
        page.get_by_role("button", name="Refresh").click()
        expect(page.locator(".card b")).to_have_text(["1.png", "again.png"])
        page.get_by_role("link", name="Browse").click()
        expect(page.locator("h1")).to_have_text("4 images")
        make_tiles("served/images", [7])
        run_rotex("index", "-j1", cwd="served")
        expect(page.locator("h1")).to_have_text("5 images")
    expect(page.locator("#notice")).to_contain_text("the server does not respond")
