"""Fixtures: a server on a small collection, and a page in Chromium."""

import os
import shutil
from urllib.parse import urlsplit

import numpy as np
import pytest
import tifffile
from playwright.sync_api import expect, sync_playwright

from samples import make_collection, make_scene, make_texture, rotate_and_crop, save_image
from serving import MARKUP, start_server
from shell import run_rotex

TIMEOUT_MILLISECONDS = 180_000  # only detects a hang: jobs can take a minute under load
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Four classes with one mislabeled image, a scene with copies, a stack, and unusual names."""
    directory = tmp_path_factory.mktemp("served")
    images = directory / "images"
    make_collection(images)
    save_image(images / "bark/misfiled.png", rotate_and_crop(make_texture(2, 9), 20))
    save_image(images / "scenes/whole.png", make_scene(0))
    shutil.copy(images / "scenes/whole.png", images / "scenes/same.png")
    save_image(images / "scenes/rotated.png", rotate_and_crop(make_scene(0), 40, 150))
    save_image(images / MARKUP / f"{MARKUP}.png", make_scene(1))
    save_image(images / os.fsdecode(b"caf\xe9/=caf\xe9.png"), make_scene(2))
    with tifffile.TiffWriter(images / "scenes/stack.tif") as stack:
        for seed in 3, 4:
            stack.write(make_scene(seed).astype(np.uint16) * 8 + 1000, metadata=None)
    run_rotex("index", "images", "-m", "texture,color,edge,tiles,regions", "-j1", cwd=directory)
    with start_server(directory) as running_server:
        yield running_server


@pytest.fixture(scope="module")  # Playwright occupies the thread's event loop while it runs
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """No test may raise a script error, violate the content policy, or request another host."""
    viewport, permissions = {"width": 1280, "height": 800}, ["clipboard-read", "clipboard-write"]
    with browser.new_context(viewport=viewport, permissions=permissions) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        page.on("request", lambda r: urlsplit(r.url).hostname == "127.0.0.1" or errors.append(r))
        yield page
        assert not errors
