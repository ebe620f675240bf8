"""File discovery: names, directories, exclusions, labels and path lists."""

import csv
import io
import os
from pathlib import Path

import pytest

from rotex_cli import Index
from samples import make_tile, make_tiles, save_image
from shell import read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")
UNUSUAL_NAMES = [
    "a b",
    "-dash",
    "織物",
    "a\tb",
    "a\nb",
    os.fsdecode(b"caf\xe9"),
    "=SUM(A1)",
    "back\\slash",
    'q"uote,',
]


def update_and_list_paths(*sources, **options):
    Index().update(sources, "edge", jobs=1, **options)
    return list(Index().paths())


def test_unusual_names_survive_every_output_format():
    paths = [
        save_image(f"{name}/{name}.png", make_tile(seed)) for seed, name in enumerate(UNUSUAL_NAMES)
    ]
    run_rotex("index", "-0", "--from-file", "-", stdin=b"\0".join(map(os.fsencode, paths)))
    query = "query", paths[0], "-n", "99"
    output_paths = run_rotex(*query, "-0").stdout.split(b"\0")
    assert output_paths.pop() == b"" and {
        os.path.normpath(os.fsdecode(p)) for p in output_paths
    } == set(paths)
    assert not any(path.startswith(b"-") for path in output_paths)
    self_matches = read_records(
        "query", "-0", "--from-file", "-", "-n", "1", stdin=b"\0".join(output_paths)
    )
    assert all(
        match["query"] == match["path"] and os.path.exists(match["path"]) for match in self_matches
    )
    assert {match["label"] for match in self_matches} == set(UNUSUAL_NAMES)
    lines = run_rotex(*query).stdout.decode().split("\n")[:-1]
    assert [line.count("\t") for line in lines] == [7] * len(UNUSUAL_NAMES)
    assert {"a\\tb", "a\\nb", "caf\\xe9", "back\\\\slash"} < {line.split("\t")[4] for line in lines}
    rows = list(
        csv.DictReader(
            io.StringIO(run_rotex(*query, "--format", "csv").stdout.decode(), newline="")
        )
    )
    assert {"a\nb", "'=SUM(A1)", "'-dash", 'q"uote,', "織物"} < {row["label"] for row in rows}
    assert not any(cell.startswith(("=", "-")) for row in rows for cell in row.values())
    assert len(run_rotex(*query, "--format", "table").stdout.decode().splitlines()) == 1 + len(
        UNUSUAL_NAMES
    )


def test_files_with_the_same_stem_are_separate_images():
    paths = [save_image(path, make_tile(0)) for path in ("a/1.jpg", "a/1.png", "b/1.png")]
    assert update_and_list_paths("a", "b") == paths


def test_overlapping_sources_give_each_image_once():
    paths = make_tiles("data/a", [0]) + make_tiles("data/b", [1])
    os.symlink("data", "alias")
    sources = (
        "data",
        "data/a/",
        "./data/b/../a",
        os.path.abspath("data"),
        "alias",
        "alias/b",
        paths[0],
        "alias/a/0.png",
    )
    assert update_and_list_paths(*sources) == paths
    assert Index().update().read == 0 and list(Index().paths()) == paths


def test_hidden_and_system_files_are_ignored_unless_they_are_sources():
    for hidden_path in "._x.png", ".Trashes/x.png", "@eaDir/x.png", "__MACOSX/x.png":
        save_image(f"data/{hidden_path}", make_tile(0))
    Path("data/notes.txt").write_text("not an image")
    assert update_and_list_paths("data", save_image("data/x.png", make_tile(1))) == ["data/x.png"]
    assert Index().info()["skipped"] == []
    sources = (
        "data/.Trashes",
        "data/._x.png",
        save_image("data/no-suffix", make_tile(2), format="PNG"),
    )
    assert update_and_list_paths(*sources) == [
        "data/.Trashes/x.png",
        "data/._x.png",
        "data/no-suffix",
        "data/x.png",
    ]


def test_every_other_file_is_counted_by_suffix_or_skipped_with_a_reason():
    save_image("data/a.LSM", make_tile(0), format="TIFF")
    for name in "b.dpx", "c.DPX", "d.nii.gz", "e.txt", "README", "f.iiq", ".DS_Store":
        Path("data", name).write_bytes(bytes(100))
    summary = Index().update("data", "edge")
    assert summary.unsupported == {".dpx": 2, ".nii.gz": 1, ".txt": 1, "without a suffix": 1}
    assert (summary.images, list(summary.skipped)) == (1, ["data/f.iiq"])
    (line,) = [line for line in run_rotex("index").err.splitlines() if "2 .dpx" in line]
    assert "1 .nii.gz" in line and "1 .txt" in line


def test_symlinks_are_followed_once_and_pipes_are_ignored():
    make_tiles("data", [0])
    make_tiles("outside", [1, 2])
    make_tiles("linked", [3])
    os.symlink("../data", "data/loop")
    os.symlink("self_link.png", "data/self_link.png")
    os.symlink("gone.png", "data/dangling.png")
    os.symlink("../outside/1.png", "data/link.png")
    os.symlink("../linked", "data/linked")
    os.mkfifo("data/pipe.png")
    assert update_and_list_paths("data") == ["data/0.png", "data/link.png", "data/linked/3.png"]
    assert [file["path"] for file in Index().info()["skipped"]] == [
        "data/dangling.png",
        "data/self_link.png",
    ]


@pytest.mark.parametrize(
    "pattern", ["thumbs", "thumbs/", "*/thumbs/*", "data/a/thumbs", "./data/a/th*", "1.*"]
)
def test_exclusions_remove_files_and_are_stored(pattern):
    included_paths = make_tiles("data/a", [0])
    all_paths = included_paths + make_tiles("data/a/thumbs", [1])
    assert update_and_list_paths("data") == all_paths
    assert update_and_list_paths(exclude=pattern) == included_paths == update_and_list_paths()
    assert update_and_list_paths(exclude="") == all_paths


def test_ancestor_of_the_source_excludes_nothing():
    paths = make_tiles("thumbs/data", [0])
    assert update_and_list_paths("thumbs/data", exclude="thumbs") == paths


def test_labels_are_directories_below_the_common_ancestor():
    make_tiles("data/wood/oak", [0, 1])
    make_tiles("data/wool", [2])
    Index("whole.h5").update("data", "edge")
    Index("parts.h5").update(["data/wood", "data/wool"], "edge")
    assert (
        Index("whole.h5").info()["labels"]
        == Index("parts.h5").info()["labels"]
        == {"wood/oak": 2, "wool": 1}
    )


@pytest.mark.parametrize("pattern", [r"^([a-z]+)\.", r"(\w+)\.\d+\.tiff", r"(?P<label>bark|sand)"])
def test_label_pattern_takes_labels_from_the_path(pattern):
    for seed, name in enumerate(
        ["1/bark.030.tiff", "1/bark.060.tiff", "2/sand.000.tiff", "2/9.png"]
    ):
        save_image(f"data/{name}", make_tile(seed))
    update_and_list_paths("data", label_pattern=pattern)
    assert Index().update().read == 0
    assert Index().info()["labels"] == {"bark": 2, "sand": 1}
    assert "matches no path" in run_rotex("index", "--label-pattern", "zzz").err
    assert "not a regular expression" in run_expecting_error("index", "--label-pattern", "(")


def test_list_with_bom_crlf_and_quotes_equals_a_plain_list(in_indexed_directory):
    plain_list = b"images/bark/0.png\nimages/maze/1.png\n"
    windows_list = b'\xef\xbb\xbfimages/bark/0.png \r\n\r\n  \r\n"images\\maze\\1.png"'
    outputs = [
        run_rotex("query", "--from-file", "-", stdin=data).out
        for data in (plain_list, windows_list)
    ]
    assert outputs[0] == outputs[1] != ""
    assert "UTF-16" in run_expecting_error(
        "query", "--from-file", "-", stdin=plain_list.decode().encode("utf-16")
    )
    result = run_rotex("query", "--from-file", "-", stdin="café.png".encode("cp1252"), status=2)
    assert "save it as UTF-8" in result.err


def test_sources_are_never_written_to():
    make_tiles("data", [0, 1])
    os.chmod("data", 0o555)
    original_mtimes = [
        (path, path.stat().st_mtime_ns) for path in (Path("data"), *Path("data").iterdir())
    ]
    assert len(update_and_list_paths("data")) == 2
    assert original_mtimes == [
        (path, path.stat().st_mtime_ns) for path in (Path("data"), *Path("data").iterdir())
    ]


def test_collections_of_zero_one_and_two_images():
    os.mkdir("data")
    assert "no images found in data" in run_expecting_error("index", "data")
    assert "no directory or image file" in run_expecting_error("index", "typo")
    assert not os.path.exists("rotex.h5")
    for count in 1, 2:
        # 6 x 6 pixels give fewer points than the codebook has entries.
        save_image(f"data/{count}.png", make_tile(count)[:6, :6])
        Index().update("data", "all")
        for method in "texture", "gabor", "vq", "csar", "invariants":
            assert len(Index().query("data/1.png", method)) == count
        assert Index().evaluate("vq").scores[0].mean_rank <= 1.5
