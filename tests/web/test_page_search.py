"""The page's Search view and its viewer, in Chromium."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from samples import make_scene, make_texture, make_tile, make_tiles, rotate_and_crop, save_image
from serving import (
    add_filter,
    click_copy_button,
    click_download,
    drag_mouse,
    encode_png,
    expect_cards,
    get_card,
    measure_pane_correlation,
    open_card,
    read_boxes,
    read_outlines,
    run_in_shell,
    send_files,
    start_server,
)
from shell import run_rotex


def open_search(page, server, path_suffix, parameters=""):
    page.goto(f"{server.url}#search?image={server.find_image(path_suffix)['id']}&{parameters}")


def expect_copied_command_matches(page):
    expect(page.locator(".card").first).to_be_visible()
    rows = run_in_shell(click_copy_button(page, "Copy command"))
    expect_cards(page, [row[2] for row in rows])


def test_method_filters_examples_history_and_exports(page, server):
    page.goto(server.url)
    open_card(page, "bark/1.png")
    command = "query images/bark/1.png --exclude-self -n 24"
    expect_cards(page, server.read_records(command), server.directory)
    page.locator("#method").select_option("edge")
    add_filter(page, "label", "maze")
    filtered = server.read_records(f"{command} -m edge --label maze")
    expect_cards(page, filtered, server.directory)
    get_card(page, "maze/3.png").get_by_text("+ Example").click()
    combined = server.read_records(f"{command} images/maze/3.png --combine -m edge --label maze")
    expect_cards(page, combined, server.directory)
    page.reload()
    expect_cards(page, combined, server.directory)
    expect(page.locator(".examples img")).to_have_count(2)
    page.go_back()
    expect_cards(page, filtered, server.directory)

    expected_paths = [str(server.directory / row["path"]) for row in filtered]
    assert click_copy_button(page, "Copy paths").splitlines() == expected_paths
    expect_copied_command_matches(page)
    command = f"cd {server.directory}; {click_copy_button(page, 'Copy command')} --format csv"
    expected_lines = [line for (line,) in run_in_shell(command)]
    assert click_download(page, "Download CSV").read_text().splitlines() == expected_lines


def test_refused_clipboard_is_reported(page, server):
    page.goto(server.url)
    page.evaluate("navigator.clipboard.write = async () => { throw new Error('denied'); }; null")
    page.get_by_role("button", name="Copy paths").click()
    expect(page.locator("#toast")).to_have_text("Could not copy the paths: denied")


@pytest.mark.parametrize("action", ["drop", "paste", "choose"])
def test_upload_is_searched_and_survives_a_reload(page, server, action):
    pixels = rotate_and_crop(make_scene(0), 100, 150).astype(np.uint16) * 9
    path = Path(save_image("new.tif", pixels))
    page.goto(server.url)
    if action == "choose":
        expect(page.locator(".card").first).to_be_visible()
        with page.expect_file_chooser() as chooser:
            page.get_by_text("Open an image").click()
        chooser.value.set_files(path)
    else:
        send_files(page, {path.name: path.read_bytes()}, action)
    expect(page.locator(".query b")).to_have_text("new.tif")
    page.reload()
    expect(page.locator(".query img")).to_have_js_property("naturalWidth", 150)
    expect_cards(page, server.fetch_json("/api/query?n=24", path.read_bytes()), server.directory)


def test_flat_and_unreadable_files_do_not_cancel_the_other_examples(page, server):
    files = {
        "flat.png": encode_png(np.full((128, 128), 90, np.uint8)),
        "notes.txt": b"no image",
        "a.png": encode_png(make_tile(1)),
        "b.png": encode_png(make_tile(2)),
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    page.goto(server.url)
    send_files(page, files)
    expect(page.locator("#toast")).to_contain_text("notes.txt: ")
    expect(page.locator(".examples img")).to_have_count(3)
    expect(page.locator(".warnings li")).to_have_text(["flat.png is not used: it has no texture"])
    expect(page.locator("h1")).to_have_text("24 matches")
    expect_copied_command_matches(page)
    assert click_download(page, "Download CSV").read_text().split()[1].startswith("a.png+b.png,1,")


def test_dropped_indexed_file_gives_the_rows_of_the_copied_command(page, server, monkeypatch):
    monkeypatch.chdir(server.directory / "images/maze")
    page.goto(server.url)
    send_files(page, {"2.png": Path("2.png").read_bytes()})
    expect(page.locator(".query b")).to_have_text("2.png")
    expect_copied_command_matches(page)


def test_identical_uploads_keep_their_own_names(page, server):
    page.goto(server.url)
    for name in "first.png", "second.png":
        send_files(page, {name: encode_png(make_tile(3))})
        expect(page.locator(".query b")).to_have_text(name)
    page.go_back()
    page.reload()
    expect(page.locator(".query b")).to_have_text("first.png")


def test_dragged_box_searches_by_contains_and_is_outlined_in_each_match(page, server):
    page.goto(f"{server.url}#browse?label=scenes")
    drag_mouse(page, get_card(page, "rotated.png").locator(".frame"), (0.1, 0.2), (0.9, 0.8))
    region = page.locator("#region").input_value()
    assert np.allclose([int(field) for field in region.split(",")], [15, 30, 120, 90], atol=2)
    arguments = f"images/scenes/rotated.png -n 24 --region {region}"
    expect(page.locator(".tabs [aria-current]")).to_have_text("Contains")
    rows = server.read_records(f"find {arguments} --exclude-self")
    expect_cards(page, rows, server.directory)
    assert read_boxes(page.locator(".card").first) == [rows[0]["box"]]

    page.get_by_role("link", name="Similar").click()
    expect_cards(page, server.read_records(f"query {arguments} --exclude-self"), server.directory)
    page.get_by_role("link", name="Source").click()
    expect_cards(page, rows := server.read_records(f"locate {arguments}"), server.directory)
    assert read_outlines(page.locator(".card")) == [row["corners"] for row in rows]
    open_card(page, "whole.png")
    assert measure_pane_correlation(page) > 0.95
    page.get_by_label("Align").uncheck()
    assert measure_pane_correlation(page) < 0.5
    page.get_by_label("Draw a box").check()
    drag_mouse(page, page.locator(".stage").last, (0.3, 0.3), (0.7, 0.7))
    expect(page.locator(".query b")).to_have_text("whole.png")


def test_contains_match_opens_with_its_whole_outline_visible(page, server):
    open_search(page, server, "maze/0.png", "mode=find&region=40,40,40,40")
    page.locator(".thumbnail").first.click()
    expect(page.locator(".stage")).to_have_count(2)
    assert read_boxes(page.locator(".stage").last)[0][2] > 60  # larger than the query's box
    for stage in page.locator(".stage").all():
        outer, inner = stage.bounding_box(), stage.locator("polygon").bounding_box()
        for origin, size in ("x", "width"), ("y", "height"):
            assert outer[origin] <= inner[origin] <= outer[origin] + outer[size] - inner[size]


def test_viewer_aligns_orientations_and_zooms_both_panes(page, server):
    ribs = np.asarray(Image.open(server.directory / "images/ribs/0.png"))
    upload = server.fetch_json("/uploads", encode_png(rotate_and_crop(ribs, 30, 90)))
    page.goto(f"{server.url}#search?image={upload['id']}&same_scale=1")
    open_card(page, "ribs/0.png")
    assert measure_pane_correlation(page) > 0.8
    page.keyboard.press("t")
    assert measure_pane_correlation(page) < 0.5
    page.keyboard.press("t")
    layer, zoom = page.locator(".layer").first, page.get_by_label("Zoom", exact=True)
    initial_box, initial_zoom = layer.bounding_box(), zoom.inner_text()
    page.locator(".stage").last.hover()
    page.mouse.wheel(0, -120)
    expect(zoom).not_to_have_text(initial_zoom)
    zoomed_box = layer.bounding_box()
    drag_mouse(page, page.locator(".stage").last, (0.5, 0.5), (0.6, 0.5))
    assert zoomed_box["width"] > 1.3 * initial_box["width"]
    assert layer.bounding_box()["x"] > zoomed_box["x"] + 50
    assert measure_pane_correlation(page) > 0.8
    page.reload()
    expect(page.locator(".pane b").last).to_contain_text("0.png")


def test_closed_viewer_leaves_no_history_entry(page, server):
    page.goto(f"{server.url}#browse?label=maze")
    open_card(page, "maze/0.png")
    for close_viewer in page.get_by_label("Close").click, lambda: page.keyboard.press("Escape"):
        open_card(page, "maze/1.png")
        page.get_by_label("Next").click()
        close_viewer()
        page.wait_for_url(lambda url: "open=" not in url)
    open_card(page, "maze/1.png")
    expect(page.locator("#viewer")).to_be_visible()
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()
    page.go_back()
    expect(page.locator("h1")).to_have_text("6 images")


def test_enter_on_next_keeps_stepping(page, server):
    open_search(page, server, "maze/0.png", "label=maze")
    page.locator(".thumbnail").first.press("Enter")
    page.get_by_label("Next").focus()
    for position in 2, 3, 4, 5, 5, 5:
        page.keyboard.press("Enter")
        expect(page.locator(".pane b").last).to_contain_text(f"Match {position}")


def test_errors_are_drawn_above_the_open_viewer(page, server):
    open_search(page, server, "maze/0.png")
    page.locator(".thumbnail").first.click()
    expect(page.locator(".stage")).to_have_count(2)
    send_files(page, {"notes.txt": b"no image"})
    page.route("**/overview*", lambda route: route.abort())
    for selector, text in ("#toast", "notes.txt"), ("#notice", "does not respond"):
        expect(page.locator(selector)).to_contain_text(text)
        page.locator(selector).click(trial=True)  # fails if another element covers it


def test_typing_a_label_adds_only_that_filter(page, server):
    open_search(page, server, "bark/0.png")
    page.locator("#label").press_sequentially("ma\n")  # the start of both matting and maze
    assert "2 names match" in page.locator("#label").evaluate("input => input.validationMessage")
    page.locator("#label").press_sequentially("ze\n")
    expect(page.locator(".chip span")).to_have_text(["Label: maze"])
    expect(page.locator("h1")).to_have_text("6 matches")


def test_every_offered_method_and_option_works(page, server):
    def expect_results():
        expect(page.locator(".card, [role=alert]").first).to_have_class("card")

    search = f"search?image={server.find_image('bark/0.png')['id']}"
    page.goto(f"{server.url}#{search}")
    expect(page.locator("#method option")).to_have_text(
        ["texture+color", "texture", "color", "edge"]
    )
    offered = {}
    for method in page.locator("#method option").all_inner_texts():
        page.goto(f"{server.url}#{search}&method={method.replace('+', '%2B')}")
        expect(page.locator("#method")).to_have_value(method)
        offered[method] = page.locator("aside [type=checkbox]").count()
        for position in range(offered[method]):
            page.locator("aside [type=checkbox]").nth(position).check()
            expect(page.locator("aside :checked[type=checkbox]")).to_have_count(1)
            expect_results()
    assert offered == {"texture+color": 2, "texture": 2, "color": 1, "edge": 1}
    page.goto(f"{server.url}#browse?by=groups&label=maze")
    expect(page.locator("#k option")).to_have_text(["Automatic", "2", "3", "4", "5"])


def test_moved_and_replaced_files_are_shown_as_such(page):
    make_tiles("images", range(3))
    run_rotex("index", "images", "-m", "texture", "-j1")
    with start_server() as server:
        open_search(page, server, "/0.png")
        thumbnail = get_card(page, "/2.png").locator("img")
        expect(thumbnail).to_have_js_property("naturalWidth", len(make_tile(2)))
        shutil.move("images/1.png", "moved.png")
        save_image("images/2.png", make_texture()[:77, :77])
        page.reload()
        expect(thumbnail).to_have_js_property("naturalWidth", 77)
        missing_frame = get_card(page, "/1.png").locator(".frame")
        expect(missing_frame).to_have_attribute("data-error", "file is missing")
        open_card(page, "/1.png")
        expect(page.locator(".stage").last).to_have_attribute("data-error", "file is missing")
        expect(page.locator("#toast")).to_contain_text(os.strerror(2))
        expect(page.locator("#viewer")).not_to_contain_text("no common direction")
        page.keyboard.press("Escape")
        drag_mouse(page, page.locator(".query .frame"), (0.1, 0.1), (0.9, 0.9))
        expect(page.locator("aside")).to_contain_text("Contains suits a box better")
        expect(page.locator("h1")).to_have_text("2 matches")  # by Similar, without `regions`


def test_keyboard_reaches_everything(page, server):
    page.goto(f"{server.url}#browse?label=maze")
    first_link = get_card(page, "maze/0.png").locator(".thumbnail")
    expect(first_link).to_be_visible()
    for _ in range(30):
        if not first_link.evaluate("link => link === document.activeElement"):
            page.keyboard.press("Tab")
    for key in "ArrowRight", "ArrowRight", "ArrowLeft", "Enter":
        page.keyboard.press(key)
    expect(page.locator(".query b")).to_have_text("1.png")
    page.locator("#region").press_sequentially("0,0,100,100\n")
    expect(page.locator(".query polygon")).to_have_attribute("points", "0,0 100,0 100,100 0,100")
    expect(page.locator("#region")).to_be_focused()
    page.locator(".thumbnail").first.press("Enter")
    expect(page.locator(".pane b").last).to_contain_text("Match 1")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".pane b").last).to_contain_text("Match 2")
    page.keyboard.press("Escape")
    expect(page.locator(".thumbnail").first).to_be_focused()
