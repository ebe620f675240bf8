"""The page's Duplicates, Suspects and Outliers views, and the defects of one image, in Chromium."""

import os
import re
from pathlib import Path

import numpy as np
from playwright.sync_api import expect

from samples import make_scene, make_texture, save_image
from serving import (
    add_filter,
    click_copy_button,
    encode_png,
    expect_cards,
    get_card,
    measure_pane_correlation,
    open_card,
    read_boxes,
    run_in_shell,
    send_files,
    start_server,
)
from shell import read_records, run_rotex


def test_duplicates_equal_the_command_and_align_in_the_viewer(page, server):
    for start in 0, 600:  # a page past the end shows the last page
        page.goto(f"{server.url}#dupes?start={start}")
        expect_cards(page, server.read_records("dupes"), server.directory)
    expect(get_card(page, "rotated.png")).to_contain_text(re.compile(r"rotated (40|320)°"))
    open_card(page, "rotated.png")
    assert measure_pane_correlation(page) > 0.95


def test_duplicates_show_the_keeper_and_the_difference_and_follow_the_files(page):
    scene = make_scene(0, 400, 300)
    edited = scene.copy()
    edited[100:114, 200:214] = 0
    for directory, pixels in {"2024": scene, "backup": scene, "edited": edited}.items():
        save_image(f"images/{directory}/holiday/a.png", pixels)
    run_rotex("index", "images", "-m", "tiles", "-j1")
    with start_server() as server:
        page.goto(f"{server.url}#dupes")
        expect(page.locator(".badge")).to_have_text(["Keep", "Redundant"])
        page.get_by_label("Include near-duplicates").check()
        expect(page.locator(".badge")).to_have_text(["Keep", "Redundant", "Not redundant"])
        expect(page.locator(".card mark")).to_have_text(["2024/", "backup/", "edited/"])
        expected_box = read_records("dupes", "--similar")[2]["difference"]
        assert read_boxes(page.locator(".card")) == [expected_box]
        open_card(page, "edited/holiday/a.png")
        expect(page.locator(".stage polygon")).to_have_count(2)
        np.testing.assert_allclose(read_boxes(page.locator(".stage")), [expected_box] * 2, atol=1)
        page.keyboard.press("Escape")
        backup_path = os.path.abspath("images/backup/holiday/a.png")
        assert click_copy_button(page, "Copy redundant paths") == f"{backup_path}\n"

        os.remove("images/2024/holiday/a.png")  # the backup is now the last copy
        page.get_by_role("button", name="Copy redundant paths").click()
        expect(page.locator("#toast")).to_contain_text("changed")
        page.goto(f"{server.url}#dupes")
        page.reload()
        expect(page.get_by_text("No copies")).to_be_visible()
        expect(page.locator(".warnings")).to_contain_text("2024/holiday/a.png")


def test_suspects_of_one_label_are_judged_against_all_classes(page, server):
    page.goto(f"{server.url}#labels")
    add_filter(page, "label", "bark")
    expect_cards(page, ["images/bark/misfiled.png"], server.directory)
    expect(page.locator(".card")).to_contain_text("filed as barklooks like ribs")
    open_card(page, "misfiled.png")
    expect(page.locator(".pane b").last).to_contain_text("Nearest in ribs")


def test_outliers_equal_the_command_at_each_threshold(page, server):
    page.goto(f"{server.url}#outliers?label=bark")
    expect_cards(page, server.read_records("outliers --label bark"), server.directory)
    page.get_by_label("Threshold").fill("-1")
    rows = server.read_records("outliers --label bark --threshold 0.5")
    page.wait_for_url(re.compile("threshold=0.5"))
    expect(page.locator(".badge")).to_have_count(sum(row["outlier"] for row in rows))
    expected_boxes = [defect["box"] for row in rows for defect in row["defects"]]
    assert read_boxes(page.locator(".card")) == expected_boxes
    page.locator(".thumbnail").first.click()
    expect(page.locator(".pane b").last).to_have_text("Heat map: misfiled.png")
    assert page.locator(".layer [src*=heat]").evaluate("i => i.decode().then(() => i.naturalWidth)")
    page.keyboard.press("Escape")
    get_card(page, "misfiled.png").get_by_text("Defects", exact=True).click()
    expect(page.locator(".toolbar output")).to_have_text("0.5")
    expect(page.locator(".query b")).to_have_text("misfiled.png")


def test_all_defects_of_an_image_follow_the_threshold_slider(page):
    for sample in range(8):
        save_image(f"good/{sample}.png", make_texture(0, sample))
    run_rotex("index", "good", "-m", "regions", "-j1")
    pixels = make_texture(0, 20).copy()
    pixels[30:62, 30:62], pixels[180:204, 170:194] = 255, 0
    save_image("part.png", pixels)
    with start_server() as server:
        page.goto(server.url)
        send_files(page, {"part.png": encode_png(pixels)})
        page.get_by_role("link", name="Defects").click()
        (row,) = read_records("outliers", "part.png")
        assert len(row["defects"]) >= 2
        expect(page.locator("h1")).to_have_text(f"{len(row['defects'])} defects")
        assert read_boxes(page.locator(".defects")) == [defect["box"] for defect in row["defects"]]
        scores = [f"{defect['score']:.2f}" for defect in row["defects"]]
        expect(page.locator("tbody td:nth-child(2)")).to_have_text(scores)

        midpoint = np.log2([defect["score"] for defect in row["defects"][:2]]).mean()
        page.get_by_label("Threshold").fill(f"{round(40 * midpoint) / 40:g}")
        expect(page.locator("h1")).to_have_text("1 defect")
        page.reload()
        expect(page.locator("h1")).to_have_text("1 defect")
        (output,) = run_in_shell(f"{click_copy_button(page, 'Copy command')} --format jsonl")
        assert output[0].count('"score"') == 2  # the image's, and one defect's


def test_long_job_shows_its_progress_and_can_be_stopped(page, server):
    progress = {"activity": "comparing", "done": 1500, "total": 6000}
    page.route("**/view/dupes*", lambda route: route.fulfill(status=202, json=progress))
    page.goto(f"{server.url}#dupes")
    expect(page.locator(".message")).to_contain_text("comparing: 1,500 of 6,000")
    expect(page.get_by_label("Progress")).to_have_js_property("value", 0.25)
    with page.expect_request(lambda request: request.method == "DELETE"):
        page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("alert")).to_contain_text("stopped")


def test_dropped_reference_gets_the_score_of_the_copied_command(page, server, monkeypatch):
    monkeypatch.chdir(server.directory / "images/maze")
    page.goto(server.url)
    send_files(page, {"2.png": Path("2.png").read_bytes()})
    page.get_by_role("link", name="Defects").click()
    expect(page.locator(".defects .card")).to_be_visible()
    ((_, score, *_),) = run_in_shell(click_copy_button(page, "Copy command"))
    expect(page.locator(".defects .card")).to_contain_text(f"score {float(score):.2f},")
