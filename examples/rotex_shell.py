"""What the two paper scripts share: running `rotex`, and printing Markdown tables."""

import json
import subprocess


def run_rotex(*arguments):
    """Return the command's standard output, or exit if it reports an error."""
    process = subprocess.run(["rotex", *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    if process.returncode > 1:
        raise SystemExit(process.returncode)
    return process.stdout


def read_records(*arguments):
    return [json.loads(line) for line in run_rotex(*arguments, "--format", "jsonl").splitlines()]


def format_comparison(measured, published, digits=1):
    """Format the measured figure, then the published one in parentheses. Either may be None."""
    measured_text = "" if measured is None else f"{measured:.{digits}f}"
    return measured_text if published is None else f"{measured_text} ({published})".strip()


def print_table(title, header, rows):
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths, strict=False)), "|", flush=True)
