"""Running a guide's code blocks exactly as they are printed."""

import os
import re
import subprocess
import sys
from pathlib import Path

from shell import ROOT, SCRIPTS


def run_guide(file_name):
    """Run the `bash` and `python` blocks of a guide in order, in the working directory.

    Returns a function from a substring of exactly one block to the tab-separated rows it printed.
    """
    text = (ROOT / "docs/guides" / file_name).read_text()
    environment = os.environ | {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}"}
    interpreters = {"bash": ["bash", "-e", "-o", "pipefail"], "python": [sys.executable]}
    rows_by_block = {}
    for language, block in re.findall(r"```(bash|python)\n(.*?)```", text, re.DOTALL):
        command = [*interpreters[language], "-c", block]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert process.returncode == 0, block + process.stderr
        rows_by_block[block] = [line.split("\t") for line in process.stdout.splitlines()]
    for report_path in re.findall(r"--report (\S+)", text):
        assert "<img" in Path(report_path).read_text()

    def get_rows(substring):
        (rows,) = (rows for block, rows in rows_by_block.items() if substring in block)
        return rows

    return get_rows


def get_column(rows, index):
    return [row[index] for row in rows]
