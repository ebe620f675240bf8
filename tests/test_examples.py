"""Every example runs, and prints the expected output."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from samples import STYLES, make_logo, make_texture, save_image
from shell import ROOT, SCRIPTS


def run_example(name, *arguments):
    command = [
        "bash" if name.endswith(".sh") else sys.executable,
        ROOT / "examples" / name,
        *arguments,
    ]
    environment = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)
    assert process.returncode == 0, process.stderr
    return process.stdout


def find_table_row(output, first_cell):
    """Return the cells of the first Markdown table row that starts with `first_cell`."""
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines())
    return next(row for row in rows if row[:1] == [first_cell])


def test_pipelines(indexed_directory):
    shutil.copytree(indexed_directory / "images", "images")
    shutil.copy("images/maze/0.png", "images/maze/0 again.png")
    output = run_example("pipelines.sh", "images", "images/bark/0.png")
    assert "seen before" in output and "7 maze" in output
    assert re.findall("copy: (.*)", output) == ["images/maze/0 again.png"]
    assert len(os.listdir("matches")) == 3


def test_python_script(indexed_directory):
    output = run_example(
        "search.py", indexed_directory / "images", indexed_directory / "images/ribs/0.png"
    )
    assert "24 images" in output and "class: ribs" in output and "texture noise=25 100.0" in output


def test_first_paper_script():
    pytest.importorskip("hmmlearn")
    for name, style in STYLES.items():
        save_image(f"pages/{name}.png", make_texture(style))
    output = run_example("first_paper.py", "pages", "--crops", "6")
    assert all(title in output for title in ("Table 1", "Table 2", "Figure 2", "Table 3"))
    assert find_table_row(output, "accuracy, large")[-3:] == ["100.0 (94)", "100.0", "(85)"]


def test_second_paper_script(indexed_directory):
    for seed in range(8):
        save_image(f"logos/{seed}.png", 255 - make_logo(seed))
    output = run_example(
        "second_paper.py", "logos", indexed_directory / "images", "--classes", "maze"
    )
    assert find_table_row(output, "rotate=45")[-2:] == ["1.00 (2.1)", "1.00"]
    assert find_table_row(output, "maze (6), whole")[1:3] == ["1.0, best 1"] * 2
