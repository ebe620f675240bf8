"""`--link-into` of `classify` and `group`."""

import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rotex_cli import Index
from rotex_cli.errors import OutputError
from rotex_cli.pipelines.links import write_link_directories
from samples import make_texture, save_image, save_stack
from shell import read_records, run_expecting_error

pytestmark = pytest.mark.usefixtures("without_workers")


def read_links(directory):
    """Return the (subdirectory name, target) pair of each link."""
    return sorted((path.parent.name, path.resolve()) for path in Path(directory).glob("*/*"))


def raise_permission_error(*_):
    raise PermissionError(1, "Operation not permitted")


def test_classify_links_each_image_under_its_label(in_indexed_directory, tmp_path):
    plain = save_image(tmp_path / "plain.png", np.zeros((64, 64), np.uint8))
    arguments = "classify", "images/bark", "images/maze", plain, "--link-into", tmp_path / "a/b"
    rows = read_records(*arguments)
    expected = sorted((row["label"] or "unassigned", Path(row["query"]).resolve()) for row in rows)
    assert read_links(tmp_path / "a/b") == expected and len(expected) == 13
    assert "is not empty" in run_expecting_error(*arguments)
    assert "--link-into" in run_expecting_error("classify", "--audit", *arguments[-2:])


def test_group_links_files_that_share_a_name(in_indexed_directory, tmp_path):
    rows = read_records("group", "-k", 2, "--link-into", tmp_path / "groups")
    expected = sorted((str(row["group"]), Path(row["path"]).resolve()) for row in rows)
    assert read_links(tmp_path / "groups") == expected and len(expected) == 24


def test_a_multi_page_file_is_linked_once_and_an_array_is_omitted(
    in_indexed_directory, tmp_path, caplog
):
    stack = save_stack(tmp_path / "stack.tif", [make_texture(0, 7), make_texture(0, 8)])
    assert len(Index().classify([stack, make_texture()], link_into=tmp_path / "links")) == 3
    assert read_links(tmp_path / "links") == [("bark", Path(stack).resolve())]
    assert "<array> is not a file" in caplog.text


@given(st.sets(st.text("a./\\_\0é", min_size=1) | st.sampled_from([None, "unassigned", "é" * 300])))
def test_any_labels_get_distinct_directories_inside_the_output(labels):
    with tempfile.TemporaryDirectory() as root:
        write_link_directories(f"{root}/links", {label: [__file__] for label in labels})
        links = list(Path(root, "links").rglob("*.py"))
        assert len({link.parent for link in links}) == len(links) == len(labels)
        assert set(os.listdir(root)) <= {"links"}


def test_files_are_copied_where_links_are_refused(monkeypatch):
    Path("0.png").write_bytes(b"pixels")
    monkeypatch.setattr(Path, "symlink_to", raise_permission_error)
    write_link_directories("links", {"a/b": ["0.png"]})
    assert Path("links/a/b/0.png").read_bytes() == b"pixels"
    monkeypatch.setattr(shutil, "copy2", raise_permission_error)
    with pytest.raises(OutputError, match="not permitted"):
        write_link_directories("failed", {"a": ["0.png"], "b": ["0.png"]})
    assert sorted(os.listdir()) == ["0.png", "links"]
