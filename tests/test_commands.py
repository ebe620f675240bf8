"""The commands' output and exit status."""

import functools
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rotex_cli import Index, MissingMethodError, RotexError
from rotex_cli.reports.text import format_table
from samples import make_texture, make_tile, make_tiles, save_image
from shell import COMMAND, read_records, run_expecting_error, run_rotex

QUERY = "images/bark/0.png"


def test_query_fields_in_every_format(in_indexed_directory):
    matches = read_records("query", QUERY, "--method", "gabor", "-n", "4")
    assert list(matches[0].items()) == [
        ("query", QUERY), ("rank", 1), ("path", QUERY), ("distance", 0),
        ("label", "bark"), ("method", "gabor"), ("page", None), ("zoom", None),
    ]  # fmt: skip
    assert [match["rank"] for match in matches] == [1, 2, 3, 4]
    assert [match["distance"] for match in matches] == sorted(
        match["distance"] for match in matches
    )
    arguments = "query", QUERY, "-n", "1"
    assert run_rotex(*arguments).out == f"{QUERY}\t1\t{QUERY}\t0.0\tbark\ttexture+color\t\t1.0\n"
    assert (
        run_rotex(*arguments, "--format", "csv").out
        == f"{','.join(matches[0])}\n{QUERY},1,{QUERY},0.0,bark,texture+color,,1.0\n"
    )
    assert run_rotex(*arguments, "--format", "paths").out == QUERY + "\n"
    assert run_rotex(*arguments, "-0").out == QUERY + "\0"
    assert list(read_records(*arguments, "--angles")[0])[-4:] == ["angle", "period", "page", "zoom"]


def test_a_terminal_gets_a_table(in_indexed_directory):
    controller, terminal = pty.openpty()
    subprocess.run([COMMAND, "query", QUERY], stdout=terminal, check=True)
    assert os.read(controller, 4096).split()[:6] == b"query rank path distance label method".split()


def test_a_table_shows_small_values_to_three_digits():
    records = [{"area": 7.912e-5, "share": 0.123456}, {"area": 0.0, "share": 1.0}]
    assert format_table(records).split()[2:] == ["0.0000791", "0.1235", "0.0000000", "1.0000"]


def test_classify_and_info_fields(in_indexed_directory):
    (verdict,) = read_records("classify", "-", stdin=Path(QUERY).read_bytes())
    assert list(verdict.items())[:4] == [
        ("query", "-"), ("label", "bark"), ("distance", 0), ("method", "texture+color"),
    ]  # fmt: skip
    assert list(verdict)[4:] == ["confidence", "runner_up", "filed_as"]
    (info,) = read_records("info")
    assert list(info)[:5] == ["images", "labels", "methods", "skipped", "format_version"]
    assert (info["images"], info["labels"]["ribs"], info["methods"]["vq"]["words"]) == (24, 6, 100)
    assert len(run_rotex("info", "--format", "paths").out.split()) == 24


def test_queries_come_from_directories_standard_input_pipes_and_arrays(in_indexed_directory):
    assert len(read_records("query", "images/bark", "images/maze/1.png")) == 7 * 5
    data = Path(QUERY).read_bytes()
    for name in "-", "/dev/stdin":
        best = read_records("query", name, "--angles", stdin=data)[0]
        assert (best["query"], best["path"], best["angle"]) == (name, QUERY, 0)
    assert Index().query(np.asarray(Image.open(QUERY)))[0].path == QUERY
    with pytest.raises(RotexError, match="not an image"):
        Index().query(np.zeros(5))


def test_the_api_accepts_files_and_pillow_images_and_rejects_other_types(in_indexed_directory):
    with open(QUERY, "rb") as file, Image.open(QUERY) as image:
        for query in file, image, image.convert("P"), image.convert("CMYK"):
            assert [(match.path, match.distance) for match in Index().query(query, n=1)] == [
                (QUERY, 0)
            ]
        pixels = np.asarray(image)
    assert Index().query(QUERY, region="0, 0, 100%, 100%") == Index().query(QUERY)
    for query, expected_message in (
        (np.stack([pixels] * 3), "height, width, bands"),
        (pixels.tolist(), "not an image; pass a path"),
    ):
        with pytest.raises(RotexError, match=expected_message):
            Index().query(query)


def test_many_queries_keep_their_order_across_workers(eager_workers):
    paths = make_tiles("data", range(130))[::-1]
    run_rotex("index", "data", "-m", "gabor")
    matches = Index().query(paths, "gabor", 1, jobs=2)
    assert [match.query for match in matches] == [match.path for match in matches] == paths


def test_exit_status_among_many_queries(in_indexed_directory, tmp_path):
    flat = save_image(tmp_path / "flat.png", np.zeros((64, 64), np.uint8))
    assert len(run_rotex("query", flat, QUERY).out.splitlines()) == 5
    mixed = run_rotex("query", "missing.png", QUERY, status=2)
    assert len(mixed.out.splitlines()) == 5 and "missing.png: No such file" in mixed.err
    assert run_rotex("query", QUERY, "--exclude-self", "--max-distance", "0", status=1).out == ""
    unrelated = save_image(tmp_path / "stranger.png", make_texture(19))
    for command in "query", "classify":
        run_rotex(command, unrelated, "--max-distance", "0.3", status=1)


def test_equal_distances_are_ordered_by_path_and_self_can_be_left_out():
    paths = [save_image(f"data/{name}.png", make_tile(0)) for name in "dbca"]
    run_rotex("index", *paths)
    for method in "texture", "gabor", "vq":
        assert [match.path for match in Index().query(paths[0], method, 3)] == sorted(paths)[:3]
    others = Index().query(os.path.abspath("data/a.png"), n=3, exclude_self=True)
    assert [match.path for match in others] == sorted(paths)[1:]


def test_self_is_left_out_under_every_name():
    paths = make_tiles("data", range(4))
    for number in range(9):
        os.link(paths[0], f"data/link{number}.png")
    os.symlink("0.png", "data/symbolic.png")
    run_rotex("index", "data", "-m", "gabor")
    matches = Index().query(paths[0], "gabor", 3, exclude_self=True)
    assert sorted(match.path for match in matches) == paths[1:]


def test_a_limit_may_be_negative_where_distances_are(in_indexed_directory):
    pytest.importorskip("hmmlearn")
    best = min(Index().classify("images", "hmm2"), key=lambda verdict: verdict.distance)
    assert best.distance < 0
    for limit, status in (best.distance, 0), (best.distance - 1, 1):
        run_rotex("classify", best.query, "-m", "hmm2", "--max-distance", limit, status=status)


def test_a_closed_pipe_is_not_an_error(in_indexed_directory):
    arguments = " ".join(["images"] * 4)
    process = subprocess.run(
        ["bash", "-o", "pipefail", "-c", f"'{COMMAND}' query {arguments} -n 24 | head -1"],
        capture_output=True,
    )
    assert (process.returncode, process.stderr, len(process.stdout.splitlines())) == (0, b"", 1)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["query", QUERY, "--index", "none.h5"], "no index at"),
        (["query", "rotex.h5"], "not an image"),
        (["query", QUERY, "-m", "sift"], "choose from texture"),
        (
            ["query", QUERY, "-m", "gabor", "--metric", "intersection"],
            "not histograms; use euclidean",
        ),
        (["query", QUERY, "-m", "texture", "-m", "gabor"], "-m texture+gabor"),
        (["query", QUERY, "-m", "texture,gabor"], "texture+color"),
        (["query", QUERY, "-m", "hmm1"], "use `rotex classify`"),
        (["query", QUERY, "--region", "1,2,3"], "four whole numbers"),
        (["query", QUERY, "-n", "0"], "rotex query --help"),
        (["query", QUERY, "--report", QUERY], "is not an HTML file"),
        (["query", QUERY, "--max-distance", "nan"], "max_distance cannot be nan"),
        (["classify", QUERY, "--max-distance", "nan"], "max_distance cannot be nan"),
        (["query"], "Name an image"),
        (["evaluate", "--noise", "loud"], "a sigma in grey levels"),
        (["evaluate", "--scale", "1000"], "from 0.05 to 4"),
        (["serch"], "No such command"),
    ],
)
def test_bad_input_gets_one_line(in_indexed_directory, arguments, expected_message):
    assert expected_message in run_expecting_error(*arguments)


def test_a_missing_method_names_the_command_that_adds_it():
    run_rotex("index", *make_tiles("data", [0]), "--index", "my index.h5")
    index = Index("my index.h5")
    for call in functools.partial(index.locate, "data"), index.dupes:
        with pytest.raises(
            MissingMethodError, match=r"`rotex index -m tiles --index 'my index\.h5'`"
        ):
            call()
    assert "no labelled images" in run_expecting_error("classify", "data", "--index", "my index.h5")


def list_imported_modules(*arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "rotex_cli", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.split("|")[-1].strip() for line in process.stderr.splitlines()}


def test_help_and_the_default_query_import_only_what_they_use(in_indexed_directory):
    assert {"click", "numpy"} & list_imported_modules("--help") == {"click"}
    assert {
        "h5py",
        "cv2",
        "scipy",
        "sklearn",
        "matplotlib",
        "tqdm",
        "filelock",
    } & list_imported_modules("query", QUERY) == {"h5py"}


def test_crops_are_seeded_labelled_and_free_of_padding():
    for name in "oak", "elm":
        save_image(f"pages/{name}.png", make_texture(1) // 2 + 100)
    for out in "first", "second":
        run_rotex("crops", "pages", out, "--per-class", "8", "--size", "170")
    crops = sorted(Path("first").glob("*/*"))
    assert [crop.parent.name for crop in crops] == ["elm"] * 8 + ["oak"] * 8
    assert all(crop.read_bytes() == Path("second", *crop.parts[1:]).read_bytes() for crop in crops)
    assert len({crop.read_bytes() for crop in crops}) == 16
    assert all(
        Image.open(crop).size == (170, 170) and Image.open(crop).getextrema()[0] > 80
        for crop in crops
    )
    assert "already exists" in run_expecting_error("crops", "pages", "first", "--seed", "1")
    assert "smaller --size" in run_expecting_error(
        "crops", "pages/oak.png", "third", "--size", "200"
    )
    run_rotex("crops", "pages", "even", "--per-class", "1", "--equalize")
    assert np.asarray(Image.open("even/oak/oak_000.png")).std() == pytest.approx(
        255 / 12**0.5, abs=2
    )


def test_the_demo_runs_twice_and_preserves_other_files():
    for _ in range(2):
        out = run_rotex("demo").out
        assert out.endswith("Open the report: rotex-demo/report.html\n") and "$ rotex locate" in out
    assert Path("rotex-demo/report.html").stat().st_size > 50_000
    assert all(
        verdict.label == Path(verdict.query).stem
        for verdict in Index("rotex-demo/rotex.h5").classify("rotex-demo/queries")
    )
    run_rotex("index", *make_tiles("user_images", [0]))
    assert "index of other images" in run_expecting_error("demo", ".")
