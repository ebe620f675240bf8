"""Streams, filters, combined queries, pages, and vectors for other programs."""

import io
import json
import os
import select
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.neighbors import KNeighborsClassifier

from rotex_cli import Index, RotexError
from rotex_cli.cli import inputs
from rotex_cli.extraction.tasks import ExtractionTask
from rotex_cli.pipelines import export
from rotex_cli.retrieval import ranking
from samples import (
    make_scene,
    make_texture,
    make_tile,
    make_tiles,
    rotate_and_crop,
    save_image,
    save_stack,
)
from shell import COMMAND, read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")
QUERY, OTHER = "images/bark/0.png", "images/maze/1.png"


def send_query(process, line):
    """The rows that a coprocess gives for one line, while its input stays open."""
    process.stdin.write(f"{line}\n".encode())
    output = b"\n"
    while not output.endswith(b"\n\n"):
        assert select.select([process.stdout], [], [], 60)[0], "it waits for more input"
        output += (chunk := process.stdout.read(2**16))
        assert chunk
    return [json.loads(row) for row in output.split(b"\n") if row]


@pytest.mark.parametrize("command", ["query", "classify", "locate"])
def test_a_coprocess_gets_each_result_before_it_sends_the_next_query(
    in_indexed_directory, tmp_path, command
):
    flat = save_image(tmp_path / "flat.png", np.zeros((64, 64), np.uint8))
    arguments = [COMMAND, command, "--from-file", "-", "--blank-line", "--format", "jsonl"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    buffered = {key: value for key, value in os.environ.items() if key != "PYTHONUNBUFFERED"}
    with subprocess.Popen(arguments, bufsize=0, env=buffered, **pipes) as process:
        results = [send_query(process, line) for line in (QUERY, flat, "missing.png", OTHER)]
        remainder, errors = process.communicate()
    # Only `classify` gives a row, with a null label, for a textureless or unreadable query.
    failed = [{flat}, {"missing.png"}] if command == "classify" else [set(), set()]
    assert [{row["query"] for row in rows} for rows in results] == [{QUERY}, *failed, {OTHER}]
    assert all(row["label"] is None for row in results[1] + results[2])
    assert (process.returncode, remainder) == (2, b"") and b"missing.png: No such file" in errors


def test_a_stream_has_one_header_and_the_rows_of_a_list(in_indexed_directory):
    options = "-n", 2, "--format", "csv"
    streamed = run_rotex("query", "--from-file", "-", *options, stdin=f"{QUERY}\n{OTHER}".encode())
    assert streamed.out == run_rotex("query", QUERY, OTHER, *options).out
    assert streamed.out.count("query,rank") == 1
    ended = run_rotex("query", QUERY, OTHER, "-n", 1, "-0", "--blank-line").out
    assert ended == f"{QUERY}\0\0{OTHER}\0\0"


def test_queries_that_are_already_waiting_share_a_scan(in_indexed_directory, monkeypatch):
    sizes, search_top_k = [], ranking.Ranker.search_top_k

    def record_batch_size(self, queries, *remainder, **options):
        sizes.append(len(queries))
        return search_top_k(self, queries, *remainder, **options)

    monkeypatch.setattr(ranking.Ranker, "search_top_k", record_batch_size)
    pending_input = io.BufferedReader(io.BytesIO(f"{QUERY}\n".encode() * 9))
    assert (
        len(list(Index().query_each(inputs._iter_query_batches([], pending_input, False), "edge")))
        == 9
    )
    assert len(Index().query(iter([QUERY] * 7), "edge", 1)) == 7
    assert sizes == [9, 7]


@pytest.mark.parametrize("name", ["query_each", "classify_each", "locate_each", "find_each"])
def test_an_iterator_is_consumed_one_result_at_a_time(in_indexed_directory, name):
    consumed = []
    results = getattr(Index(), name)(consumed.append(path) or path for path in (QUERY, OTHER))
    assert consumed == [] and next(results).query == QUERY and consumed == [QUERY]
    assert [result.query for result in results] == [OTHER]


def count_open_index_handles():
    files = psutil.Process().open_files()
    return sum(file.path.startswith(os.path.realpath("rotex.h5")) for file in files)


def test_a_with_block_keeps_the_index_open_and_current():
    Index().update(make_tiles("data", [0, 1]), "gabor")
    index = Index()
    assert len(index.query(make_tile(0), "gabor")) == 2 and count_open_index_handles() == 0
    with index:
        assert len(index.query(make_tile(0), "gabor")) == 2 and count_open_index_handles() == 1
        Index().update(make_tiles("data", [2]))
        assert len(index.query(make_tile(0), "gabor")) == 3 and count_open_index_handles() == 1
        index.update(make_tiles("data", [3]))
        with ThreadPoolExecutor(4) as threads:
            matches = threads.map(lambda n: index.query(make_tile(n), "gabor")[0].path, range(4))
        assert list(matches) == [f"data/{number}.png" for number in range(4)]
    assert count_open_index_handles() == 0


def test_open_files_and_arrays_of_paths_are_accepted(in_indexed_directory):
    with tempfile.NamedTemporaryFile() as file:
        file.write(Path(QUERY).read_bytes())
        assert Index().query(file)[0].path == QUERY
    for column in np.array([QUERY, OTHER]), pd.Series([QUERY, OTHER]).to_numpy():
        assert [match.path for match in Index().query(column, n=1)] == [QUERY, OTHER]
    batch = np.stack([rotate_and_crop(make_texture(), 0)] * 40)
    with pytest.raises(RotexError, match="looks like a batch of images; pass a list"):
        Index().query(batch)
    assert len(Index().query(list(batch[:3]), n=1)) == 3


@pytest.mark.parametrize("method", [None, "gabor+edge", "vq", "invariants"])
def test_a_filter_chooses_before_ranking_and_keeps_the_distances(in_indexed_directory, method):
    all_matches = Index().query(QUERY, method, 24)
    for filters, labels in (
        ({"label": "maze"}, {"maze"}),
        ({"label": ["maze", "ribs"]}, {"maze", "ribs"}),
        ({"under": ["images/ribs/", in_indexed_directory / "images/matting"]}, {"ribs", "matting"}),
        ({"under": "..", "label": "ribs"}, {"ribs"}),
        ({"under": "images/maze", "label": "ribs"}, set()),
    ):
        matches = Index().query(QUERY, method, 4, **filters)
        expected = [match for match in all_matches if match.label in labels][:4]
        assert [match.path for match in matches] == [match.path for match in expected]
        assert [match.distance for match in matches] == pytest.approx(
            [match.distance for match in expected], 1e-4
        )


def test_under_matches_whole_components_also_outside_the_index_directory():
    paths = [
        make_tiles(directory, [0])[0] for directory in ("home/a", "home/a b", "home/ab", "out/a")
    ]
    index = Index("home/rotex.h5")
    index.update(paths, "edge")
    for directory, expected in {
        "home/a": [0],
        "home": [0, 1, 2],
        "out": [3],
        ".": range(4),
    }.items():
        assert sorted(index.paths(under=directory)) == sorted(paths[number] for number in expected)
    assert list(index.paths(under=paths[2])) == [paths[2]]


@pytest.mark.parametrize(
    ("command", "field"),
    [
        (["query", QUERY], "label"),
        (["classify", QUERY], "label"),
        (["export"], "label"),
        (["find", QUERY], "label"),
        (["group"], "label"),
        (["outliers"], "path"),
        (["locate", QUERY, OTHER], "path"),
    ],
)
def test_the_commands_take_filters(in_indexed_directory, command, field):
    rows = read_records(*command, "--label", "maze", "--label", "ribs", "--under", "images/maze")
    assert rows and all("maze" in row[field] for row in rows)


def test_info_and_evaluate_take_filters_and_a_wrong_one_is_refused(in_indexed_directory):
    assert read_records("info", "--under", "images/maze")[0]["labels"] == {"maze": 6}
    (score,) = Index().evaluate("gabor", label=["maze", "ribs"]).scores
    assert list(score.per_class) == ["maze", "ribs"]
    assert "did you mean 'maze'?" in run_expecting_error("query", QUERY, "--label", "mace")
    assert "no images under images/maz" in run_expecting_error(
        "query", QUERY, "--under", "images/maz"
    )


def test_combined_examples_rank_by_their_mean_distance(in_indexed_directory):
    examples = [QUERY, "images/bark/3.png", OTHER]
    mean_distances = pd.DataFrame(Index().query(examples, n=24)).groupby("path").distance.mean()
    combined = Index().query(examples, n=24, combine=True)
    assert [match.rank for match in combined] == list(range(1, 25))
    assert {match.path: match.distance for match in combined} == pytest.approx(
        mean_distances.to_dict(), abs=1e-5
    )
    others = Index().query(examples, n=24, combine=True, exclude_self=True)
    assert [match.path for match in others] == [
        match.path for match in combined if match.path not in examples
    ]


def test_combine_names_its_examples_and_goes_on_without_a_bad_one(in_indexed_directory, tmp_path):
    report = tmp_path / "combined.html"
    process = run_rotex(
        "query", QUERY, "missing.png", OTHER, "--combine", "--report", report, status=2
    )
    assert [line.split("\t")[0] for line in process.out.splitlines()] == [f"{QUERY}+{OTHER}"] * 5
    assert "missing.png: No such file" in process.err and report.read_text().count("<img") >= 6


@pytest.fixture
def stack():
    save_stack("data/stack.tif", [make_scene(0), make_scene(1), make_scene(2)])
    Index().update("data", ["texture", "tiles", "regions"])


def test_every_printed_page_name_is_a_valid_query(stack):
    rows = read_records("query", "data/stack.tif", "-n", 1)
    names = [row["query"] for row in rows]
    assert names == [f"data/stack.tif#{number}" for number in (1, 2, 3)]
    assert (
        read_records("query", "--from-file", "-", "-n", 1, stdin="\n".join(names).encode()) == rows
    )
    assert [(row.query, row.page) for row in Index().locate(names[1])] == [(names[1], 2)]
    assert {match.page for match in Index().query(names[1], exclude_self=True)} == {1, 3}
    assert [match.page for match in Index().query(names[0], under=names[2])] == [3]
    assert [row.page for row in Index().find(names[1], 1)] == [2]
    run_rotex("crops", names[1], "crops", "--per-class", 1)
    assert os.listdir("crops") == ["stack-2"]
    assert Index("other.h5").update(names[1], "edge").images == 3
    Path("labels.csv").write_text(f"path,label\n{names[0]},a\n{names[1]},b\n")
    Index().update(labels="labels.csv")
    assert [(verdict.query, verdict.filed_as) for verdict in Index().classify(names[1])] == [
        (names[1], "b")
    ]


def test_an_unchanged_indexed_file_uses_its_stored_descriptors(stack, monkeypatch):
    save_image("data/one.png", make_scene(3))
    Index().update(methods=["color", "vq"])
    names = "data/stack.tif", "data/stack.tif#3", "data/one.png", "data/one.png#1"
    shutil.copytree("data", "copy")
    with monkeypatch.context() as patch:
        patch.setattr(ExtractionTask, "__call__", lambda *_: pytest.fail("it was read again"))
        stored = [Index().query(names, method) for method in (None, "vq")]
    for method, expected in zip((None, "vq"), stored, strict=True):
        read = Index().query([name.replace("data", "copy") for name in names], method)
        assert [
            match._replace(query=match.query.replace("copy", "data")) for match in read
        ] == expected
    assert Index().query("data/one.png", region="0,0,120,120")[0].distance > 0
    save_image("data/one.png", make_scene(1))
    assert Index().query("data/one.png")[0].page == 2


def test_a_missing_page_is_an_error_and_a_file_name_may_contain_a_hash(stack):
    for search in Index().query, Index().locate:
        for number in 0, 4:
            with pytest.raises(RotexError, match=f"no page {number}"):
                search(f"data/stack.tif#{number}")
    save_image("data/stack.tif#1", make_scene(2), format="PNG")
    assert Index().query("data/stack.tif#1")[0].page == 3


def test_exported_vectors_are_the_same_in_every_form(in_indexed_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "BATCH_SIZE", 5)
    features = Index().features()
    assert features.path == list(Index().paths()) and features.page == [None] * 24
    assert features.vector.dtype == np.float32 and len(features.vector) == 24
    run_rotex("export", "--out", tmp_path / "vectors.npz")
    with np.load(tmp_path / "vectors.npz") as saved:
        assert list(saved) == ["path", "label", "vector", "page", "pixel_size_um"]
        assert (saved["path"].tolist(), saved["label"].tolist()) == features[:2]
        np.testing.assert_array_equal(saved["vector"], features.vector)
    lines = pd.read_json(io.BytesIO(run_rotex("export", "--format", "jsonl").stdout), lines=True)
    table = pd.read_csv(
        io.BytesIO(run_rotex("export", "--format", "csv").stdout), converters={"vector": json.loads}
    )
    for frame in lines, table:
        assert list(frame) == list(features._fields) and list(frame.label) == features.label
        np.testing.assert_allclose(np.stack(frame.vector), features.vector, atol=1e-6)


@pytest.mark.parametrize("method", [None, "texture", "gabor", "vq"])
def test_exported_vectors_tell_the_classes_apart(in_indexed_directory, method):
    _, labels, vectors, *_ = Index().features(method)
    classifier = KNeighborsClassifier(1).fit(vectors[::2], labels[::2])
    assert classifier.score(vectors[1::2], labels[1::2]) == 1


def test_export_has_pages_and_leaves_out_what_has_no_vector():
    save_image("data/a.png", np.zeros((64, 64), np.uint8))
    save_stack("data/b.tif", [1, 2])
    Index().update("data", ["gabor", "invariants"])
    features = Index().features("gabor")
    assert (features.path, features.page) == (["data/b.tif"] * 2, [1, 2])
    distance = np.linalg.norm(features.vector[0] - features.vector[1])
    assert Index().query(make_tile(1), "gabor")[1].distance == pytest.approx(distance, 1e-4)
    assert "no single vector" in run_expecting_error("export", "-m", "invariants")


def test_an_export_replaces_only_an_earlier_export(in_indexed_directory, tmp_path):
    target = tmp_path / "vectors.npz"
    for _ in range(2):
        run_rotex("export", "-m", "edge", "--out", target)
    np.savez(target, mine=[1])
    for user_file in target, shutil.copy("rotex.h5", tmp_path / "index.npz"):
        before = Path(user_file).read_bytes()
        assert "is not a rotex export" in run_expecting_error("export", "--out", user_file)
        assert Path(user_file).read_bytes() == before
    assert "--format csv" in run_expecting_error("export", "--out", tmp_path / "vectors.csv")
