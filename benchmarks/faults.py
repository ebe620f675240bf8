"""Fault injection: signal `rotex index` at random times, or make its writes fail.

After each fault the index must pass its checksums, keep its images, and answer a query; no worker
may be left; and a rerun must give the same results as an uninterrupted build.
"""

import argparse
import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.harness import ROTEX
from rotex_cli import Index
from rotex_cli.synthetic import generate_texture

METHODS = "texture", "gabor"


class FaultTrials:
    def __init__(self, image_directory, index_directory, count, seed):
        self.rng, self.image_directory, self.index_directory = (
            random.Random(seed),
            image_directory,
            index_directory,
        )
        self.index, self.temporary_path = (
            Index(index_directory / "rotex.h5"),
            index_directory / ".rotex.h5.draft",
        )
        for number in range(count):
            directory = image_directory / ("early" if number % 4 == 0 else "late")
            directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generate_texture(number, 0, 64)).resize((200, 200)).save(
                directory / f"{number}.bmp"
            )
        self.queries = sorted(image_directory.glob("*/?.bmp"))
        self.index.update(image_directory / "early", METHODS)
        self.partial_index = Path(self.index.path).read_bytes()
        self.reset_index(is_empty=True)
        start_time = time.monotonic()
        assert self.start_update().wait() == 0
        self.build_seconds = time.monotonic() - start_time
        self.index_bytes, self.expected_results = (
            os.path.getsize(self.index.path),
            self.run_queries(),
        )

    def run_queries(self):
        return [self.index.query(self.queries, method, n=10**6) for method in METHODS]

    def reset_index(self, is_empty):
        """Delete the index, or restore one of a quarter of the images. Return its image count."""
        os.remove(self.index.path)
        if is_empty:
            return 0
        Path(self.index.path).write_bytes(self.partial_index)
        return self.index.info()["images"]

    def start_update(self, **options):
        command = [
            ROTEX,
            "index",
            self.image_directory,
            "--index",
            self.index.path,
            "-m",
            ",".join(METHODS),
        ]
        return psutil.Popen(
            command, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
        )

    def verify_recovery(self, initial_count):
        """Check the index and a rerun, and describe the state that the fault left."""
        image_count = 0
        if initial_count or os.path.exists(self.index.path):
            image_count = self.index.info(check=True)["images"]
            assert image_count >= initial_count and self.index.query(self.queries[0])
        assert (
            self.index.update(self.image_directory, METHODS).read
            == len(list(self.image_directory.glob("*/*"))) - image_count
        )
        assert self.run_queries() == self.expected_results and not self.temporary_path.exists()
        return (
            "as before"
            if image_count == initial_count
            else "complete"
            if image_count == self.index.info()["images"]
            else "a checkpoint"
        )

    def inject_signal(self):
        initial_count = self.reset_index(is_empty=self.rng.random() < 0.3)
        signal_number = self.rng.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGINT])
        process = self.start_update()
        time.sleep(self.rng.uniform(0, 0.85 * self.build_seconds))
        if self.rng.random() < 0.4:  # aim at a write
            while process.poll() is None and not self.temporary_path.exists():
                time.sleep(0.0002)
            time.sleep(self.rng.uniform(0, 0.004))
        workers, is_writing = [], self.temporary_path.exists()
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            workers = process.children()
            (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
        process.communicate()
        deadline = time.monotonic() + 20
        while any(map(is_running, workers)):
            assert time.monotonic() < deadline, "a worker was left running"
            time.sleep(0.01)
        phase = (
            "too late"
            if process.returncode == 0
            else "while writing"
            if is_writing
            else "while working"
        )
        return f"{signal_number.name} {phase}: {self.verify_recovery(initial_count)}"

    def inject_write_failure(self, fill_disk):
        initial_count, free_bytes = (
            self.reset_index(is_empty=False),
            self.rng.randrange(self.index_bytes - 8192),
        )
        filler_path, set_size_limit = self.index_directory / "ballast", None
        if fill_disk:
            filler_path.write_bytes(
                bytes(shutil.disk_usage(self.index_directory).free - free_bytes)
            )
        else:

            def set_size_limit():
                resource.setrlimit(resource.RLIMIT_FSIZE, (free_bytes, free_bytes))

        process = self.start_update(preexec_fn=set_size_limit)
        (message,) = process.communicate()[1].splitlines()
        assert process.returncode == 2 and "cannot write the index" in message, message
        filler_path.unlink(missing_ok=True)
        fault = "full disk" if fill_disk else "file size limit"
        return f"{fault}: {self.verify_recovery(initial_count)}"


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--fills", type=int, default=20)
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--small-disk",
        type=Path,
        help="a file system of a few MB to fill; otherwise RLIMIT_FSIZE is used",
    )
    arguments = parser.parse_args()
    if arguments.small_disk and shutil.disk_usage(arguments.small_disk).total > 2**26:
        parser.error("--small-disk must be a file system of its own, of 64 MB at most")
    with (
        tempfile.TemporaryDirectory() as image_directory,
        tempfile.TemporaryDirectory(dir=arguments.small_disk) as index_directory,
    ):
        trials = FaultTrials(
            Path(image_directory), Path(index_directory), arguments.images, arguments.seed
        )
        outcomes = Counter()
        while (
            sum(count for name, count in outcomes.items() if "too late" not in name)
            < arguments.kills
        ):
            outcomes[trials.inject_signal()] += 1
        outcomes.update(
            trials.inject_write_failure(bool(arguments.small_disk)) for _ in range(arguments.fills)
        )
    for outcome, count in sorted(outcomes.items()):
        print(f"{count:4} {outcome}")
    print("nothing was lost")


if __name__ == "__main__":
    main()
