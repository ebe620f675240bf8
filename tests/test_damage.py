"""Truncated and corrupted files give a result or a one-line error, in bounded time and memory."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np

from image_files import (
    encode_digital_micrograph,
    encode_dng,
    encode_mrc,
    encode_tiff,
    encode_tiff_pages,
    encode_with_pillow,
)
from rotex_cli import Index
from samples import make_collection, make_tile
from shell import read_records, run_rotex

COPY_COUNT = int(os.environ.get("ROTEX_DAMAGED_COPIES", "24"))
MEMORY_LIMIT_OPTIONS = {
    "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31)),
    "env": os.environ | {"OPENBLAS_NUM_THREADS": "1"},
}
HEADER_BYTES = 200


def corrupt_bytes(data, rng):
    """Truncate `data`, or change up to three bytes, half of them in the header."""
    if rng.random() < 0.25:
        return data[: rng.integers(len(data))]
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        offset = rng.integers(len(data) if rng.random() < 0.5 else min(HEADER_BYTES, len(data)))
        data[offset] ^= rng.integers(1, 256)
    return bytes(data)


def generate_valid_files():
    gray = make_tile(0)
    rgb = np.dstack([gray, make_tile(1), make_tile(2)])
    for name in "JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "PPM", "JPEG2000", "TGA", "DDS":
        yield encode_with_pillow(rgb, name)
    yield encode_with_pillow(gray.astype("u2") * 16, "PNG")
    for options in {}, {"compression": "lzw"}, {"tile": (32, 32), "compression": "zlib"}:
        yield encode_tiff(np.stack([rgb.astype("u2")] * 2), **options)
    yield encode_tiff_pages((gray, {"subifds": 1}), (gray[::2, ::2], {"subfiletype": 1}))
    yield encode_with_pillow(gray > 128, "TIFF", compression="group4")
    yield bytes(imagecodecs.exr_encode(rgb.astype("f2")))
    yield bytes(imagecodecs.rgbe_encode(rgb.astype("f4")))
    yield bytes(imagecodecs.jpegxl_encode(rgb))
    yield from (encode_mrc(gray[None].astype("i2")), encode_digital_micrograph(gray, 4))
    yield encode_dng(gray)


def test_corrupt_images_are_skipped_with_one_line_each():
    rng = np.random.default_rng(0)
    copies = [
        corrupt_bytes(data, rng) for data in generate_valid_files() for _ in range(COPY_COUNT)
    ]
    os.mkdir("data")
    for index, data in enumerate(copies):
        Path(f"data/{index}.png").write_bytes(data)
    run_rotex("index", "data", "-m", "texture", **MEMORY_LIMIT_OPTIONS)
    skipped = read_records("info", "--check")[0]["skipped"]
    assert 0 < len(skipped) < len(copies) == len(skipped) + len(list(Index().paths()))
    assert not [file for file in skipped if "died" in file["reason"]]
    result = run_rotex("query", "data", "-n", "1", "--jobs", "1", status=2, **MEMORY_LIMIT_OPTIONS)
    errors = [line for line in result.err.splitlines() if not line.endswith("nothing can match it")]
    assert [line for line in errors if not line.startswith("rotex: error: data/")] == []
    assert len(errors) == len(skipped)


QUERY_SCRIPT = """
import glob
from rotex_cli import Index, RotexError
for path in glob.glob("copy*.h5"):
    index, query = Index(path), "data/bark/0.png"
    for operation in (
        index.info, lambda: index.info(check=True), lambda: index.query(query, "texture+vq"),
        lambda: index.classify(query, "csar"), lambda: index.evaluate("csar"), index.update,
    ):
        try:
            operation()
            print("result")
        except RotexError as error:
            print("error", error)
"""


def test_corrupt_indexes_give_a_result_or_a_rotex_error():
    make_collection("data", images_per_class=2)
    Index().update("data", ["texture", "vq", "csar"])
    rng, index_bytes = np.random.default_rng(0), Path("rotex.h5").read_bytes()
    for copy_index in range(5 * COPY_COUNT):
        Path(f"copy{copy_index}.h5").write_bytes(corrupt_bytes(index_bytes, rng))
    process = subprocess.run(
        [sys.executable, "-c", QUERY_SCRIPT],
        capture_output=True,
        text=True,
        timeout=50 * COPY_COUNT,
        **MEMORY_LIMIT_OPTIONS,
    )
    assert (process.returncode, process.stderr) == (0, "")
    outcomes = [line.split()[0] for line in process.stdout.splitlines()]
    assert len(outcomes) == 6 * 5 * COPY_COUNT and set(outcomes) == {"result", "error"}
