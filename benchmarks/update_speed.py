"""The CPU time of adding one file to a large index, beside an idle update and a copy of the file.

Build the index with `benchmarks.large_index`. It is left unchanged.
"""

import argparse
import resource
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.harness import (
    ROTEX,
    Measurement,
    format_duration,
    measure_interleaved,
    print_table_header,
    print_table_row,
)


def measure_cpu_time(*command):
    """Run `command`, and return the user and system time of it and its workers."""
    start_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, capture_output=True)
    return Measurement(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", type=Path)
    parser.add_argument("image", type=Path, help="the file of which each round adds a copy")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    index_copy = arguments.index.with_suffix(".updated.h5")  # beside it, for the relative paths
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "images")
        source.mkdir()

        def measure_update():
            return measure_cpu_time(ROTEX, "index", source, "--index", index_copy)

        def measure_addition():
            number = len(list(source.iterdir()))
            shutil.copyfile(arguments.image, source / f"{number}{arguments.image.suffix}")
            return measure_update()

        def measure_copy():
            Path(directory, "copy.h5").unlink(missing_ok=True)
            return measure_cpu_time("cp", "--reflink=never", index_copy, Path(directory, "copy.h5"))

        shutil.copyfile(arguments.index, index_copy)
        try:
            measure_update()  # records the new source
            measurements = measure_interleaved(
                arguments.rounds, measure_update, measure_copy, measure_addition
            )
        finally:
            index_copy.unlink()
    print_table_header("Index", "Idle update", "`cp`", "Adding one file")
    size = f"{arguments.index.stat().st_size / 1e6:,.0f} MB"
    print_table_row(size, *(format_duration(m.seconds) for m in measurements))


if __name__ == "__main__":
    main()
