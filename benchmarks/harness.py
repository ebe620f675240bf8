"""Shared benchmark code: argument parsing, timing of commands, and table output."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROTEX = str(Path(sysconfig.get_path("scripts"), "rotex"))
IMPORT_BASELINE = [sys.executable, "-c", "import click, numpy, h5py, PIL.Image"]
ONE_THREAD = dict.fromkeys(
    ["OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1"
)
# A child's peak memory starts from its parent's, so a minimal interpreter launches it.
LAUNCHER = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
seconds = time.perf_counter() - start
print(seconds, usage.ru_maxrss, os.waitstatus_to_exitcode(status), file=sys.stderr)
"""


def choose_sample_size(full_size, short_size):
    """Return `short_size` under --short, and otherwise `full_size`."""
    return short_size if os.environ.get("ROTEX_BENCHMARK_SHORT") else full_size


class Measurement(NamedTuple):
    seconds: float
    megabytes: float = 0  # the peak of the largest process
    output: str = ""


def run_benchmarks(description, tables):
    """Parse the command line, enter the work directory, and compute the chosen `tables`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the directory of image sets")
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(tables)}; all by default")
    parser.add_argument("--work", type=Path, help="keep generated inputs here, to use again")
    parser.add_argument("--short", action="store_true", help="smaller samples, in a few minutes")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(tables):
        parser.error(f"there is no table {min(unknown)}; choose from {', '.join(tables)}")
    os.environ["ROTEX_BENCHMARK_SHORT"] = "1" * arguments.short
    data = arguments.data.resolve()
    for name in "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "ROTEX_INDEX":
        os.environ.pop(name, None)
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent.parent)
    with tempfile.TemporaryDirectory() as temporary_directory:
        (arguments.work or Path(temporary_directory)).mkdir(exist_ok=True)
        os.chdir(arguments.work or temporary_directory)
        for name in arguments.tables or tables:
            tables[name](data)


def measure_command(*command, env=None):
    launcher_command = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
    process = subprocess.run(
        launcher_command, capture_output=True, text=True, env=os.environ | (env or {})
    )
    seconds, kilobytes, status = process.stderr.splitlines()[-1].split()
    if status not in ("0", "1") or "Traceback" in process.stderr:
        raise SystemExit(f"{command[:4]} failed:\n{process.stderr}")
    return Measurement(float(seconds), int(kilobytes) / 1024, process.stdout)


def measure_rotex(*arguments):
    return measure_command(ROTEX, *arguments)


def read_records(*arguments):
    return [
        json.loads(line)
        for line in measure_rotex(*arguments, "--format", "jsonl").output.splitlines()
    ]


def build_fresh_index(name, *arguments):
    Path(name).unlink(missing_ok=True)
    return measure_rotex("index", "--index", name, *arguments)


def measure_module(module, *arguments, env=None):
    """Run a module that times itself, and prints the seconds last."""
    measurement = measure_command(sys.executable, "-m", f"benchmarks.{module}", *arguments, env=env)
    return measurement._replace(seconds=float(measurement.output.split()[-1]))


def measure_call(function):
    start_time = time.perf_counter()
    function()
    return Measurement(time.perf_counter() - start_time)


def measure_interleaved(round_count, *measure_functions):
    """Return each function's median measurement, over rounds in which they alternate."""
    series = zip(
        *([measure() for measure in measure_functions] for _ in range(round_count)), strict=True
    )
    return [
        Measurement(
            statistics.median(sample.seconds for sample in samples),
            max(sample.megabytes for sample in samples),
        )
        for samples in series
    ]


def format_duration(seconds):
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def print_table_header(*columns):
    print(f"\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def print_table_row(*cells):
    texts = (
        f"{cell:.1f}" if isinstance(cell, float) else "" if cell is None else str(cell)
        for cell in cells
    )
    print(f"| {' | '.join(texts)} |", flush=True)
