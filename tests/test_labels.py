"""Labels from directories below a fixed root, from a pattern, or from a label file."""

import csv
import io
import os
import shutil
from pathlib import Path

import h5py
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rotex_cli import Index, RotexError
from rotex_cli.errors import LabelError
from rotex_cli.indexing.label_file import DELIMITERS, LabelFile
from samples import make_tile, save_image, save_stack
from shell import read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")


def make_images(*paths):
    for path in paths:
        save_image(path, make_tile(0))


def make_classes(source, names=("linen", "cork")):
    make_images(*(f"{source}/{name}/0.png" for name in names))


def update_and_get_labels(*sources, **options):
    """Update the index, and return each image's label by its name."""
    Index().update(sources, "edge", **options)
    features = Index().features("edge")
    names = (f"{p}#{n}" if n else p for p, n in zip(features.path, features.page, strict=True))
    return dict(zip(names, features.label, strict=True))


@pytest.mark.parametrize(
    "commands",
    [
        [["data"], ["more"]],
        [["data/cork", "data/linen"], ["more/cork", "more/linen"]],
        [["data"], ["data", "more"]],
        [["data"], ["more/linen"], ["more/cork"]],
        [["data"], ["loose.png"], ["more"], []],
    ],
)
def test_same_directory_name_in_two_sources_is_one_class(commands):
    make_classes("data"), make_classes("more"), make_images("loose.png")
    for sources in commands:
        Index().update(sources, "edge")
    assert Index().info()["labels"] == {"cork": 2, "linen": 2}


def test_single_class_source_joins_existing_class():
    (
        make_classes("data", ["wood/oak", "wool"]),
        make_classes("more", ["wood/oak"]),
        make_classes("odd", ["new"]),
    )
    update_and_get_labels("data")
    assert update_and_get_labels("more")["more/wood/oak/0.png"] == "wood/oak"
    assert update_and_get_labels("odd")["odd/new/0.png"] is None


def test_sources_named_together_share_a_root():
    make_classes("data"), make_classes("more")
    assert set(update_and_get_labels("data", "more").values()) == {
        f"{source}/{name}" for source in ("data", "more") for name in ("cork", "linen")
    }
    assert update_and_get_labels(forget="more")["data/cork/0.png"] == "data/cork"


def test_source_inside_a_root_uses_that_root():
    make_classes("data", ["linen", "cork", "wood/oak", "wood/elm"])
    update_and_get_labels("data/linen", "data/cork")
    assert update_and_get_labels("data/wood")["data/wood/oak/0.png"] == "wood/oak"


def test_last_remaining_class_keeps_its_name():
    make_classes("data", ["linen", "cork", "wool"])
    update_and_get_labels("data")
    shutil.rmtree("data/wool")
    assert update_and_get_labels(exclude="cork") == {"data/linen/0.png": "linen"}


def test_single_directory_is_labeled_once_it_has_a_sibling():
    make_classes("data", ["linen"])
    assert update_and_get_labels("data") == {"data/linen/0.png": None}
    make_classes("data", ["cork"])
    assert list(update_and_get_labels().values()) == ["cork", "linen"]


FILES = [f"{top}/{rest}" for top in "ab" for rest in ("0.png", "x/0.png", "y/0.png", "y/z/0.png")]
SOURCES = [*FILES, "a", "b", "a/x", "a/y", "a/y/z", "b/x", "b/y", "."]
STEPS = st.one_of(
    st.tuples(st.just("add"), st.lists(st.sampled_from(SOURCES), min_size=1, max_size=3)),
    st.tuples(st.just("forget"), st.integers(0, 9)),
    st.tuples(st.just("exclude"), st.sampled_from(["x", "y", "z", ""])),
    st.tuples(st.just("delete or restore"), st.sampled_from(FILES)),
)


@settings(max_examples=30)
@given(st.sampled_from(SOURCES), st.lists(STEPS, min_size=3, max_size=7))
def test_no_update_renames_an_existing_class(first_source, steps):
    Path("rotex.h5").unlink(missing_ok=True)
    make_images(*FILES)
    before = update_and_get_labels(first_source)
    for action, value in steps:
        sources, options = [], {"prune": True}
        if action == "add":
            sources = [source for source in value if os.path.exists(source)]
        elif action == "forget" and (stored_sources := Index().info()["sources"]):
            options["forget"] = stored_sources[value % len(stored_sources)]
        elif action == "exclude":
            options["exclude"] = value
        elif action == "delete or restore":
            os.remove(value) if os.path.exists(value) else make_images(value)
        after = update_and_get_labels(*sources, **options)
        labeled_paths = [path for path, label in before.items() if label and path in after]
        assert [after[path] for path in labeled_paths] == [before[path] for path in labeled_paths]
        before = after


@pytest.fixture
def scans():
    make_images("scans/a/1.png", "scans/a/2.png", "scans/b/2.png", "scans/b/café.png")


def index_with_label_file(text, name="labels.csv", encoding="utf-8"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode(encoding))
    return list(update_and_get_labels("scans", labels=name).values())


PLAIN_CSV = "path,label\nscans/a/1.png,007\nscans/b/2.png,1.50\nscans/b/café.png,Béton ciré\n"
EXPECTED_LABELS = ["007", None, "1.50", "Béton ciré"]
CSV_VARIANTS = {
    "plain": PLAIN_CSV,
    "semicolons": PLAIN_CSV.replace(",", ";"),
    "tabs": PLAIN_CSV.replace(",", "\t"),
    "a byte-order mark and CRLF": "\ufeff" + PLAIN_CSV.replace("\n", "\r\n"),
    "CR": PLAIN_CSV.replace("\n", "\r"),
    "a header in any case": PLAIN_CSV.replace("path,label", " Path , LABEL"),
    "a title": "Labels, as of May;\n,\n" + PLAIN_CSV,
    "a separator hint": "sep=;\n" + PLAIN_CSV.replace(",", ";"),
    "empty rows": PLAIN_CSV.replace("\n", "\n\n,\n"),
    "backslashes": PLAIN_CSV.replace("/", "\\"),
    "quotes": '"' + PLAIN_CSV.strip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "relative to the source": PLAIN_CSV.replace("scans/", ""),
    "bare names": PLAIN_CSV.replace("scans/a/1", "1").replace("scans/b/caf", "caf"),
    "other case and accents": PLAIN_CSV.replace("scans/b/café.png", "Scans/B/CAFE\u0301.PNG"),
    "more columns": "n,label,path,note\n1,007,a/1.png,x\n2,1.50,b/2.png\n3,Béton ciré,b/café.png,",
    "a repeated row and header": PLAIN_CSV * 2,
    "an empty label": PLAIN_CSV + "scans/a/2.png,\n",
    "spaces after quotes": PLAIN_CSV.replace("scans/a/1.png,007", '"scans/a/1.png" ,"007" '),
    "no final newline": PLAIN_CSV.strip(),
    "a multi-line note": PLAIN_CSV.replace("label", "label,note").replace(
        "007", '007,"cracked, worn\nsee 2.png, or ask"'
    ),
    "a no-break space": PLAIN_CSV.replace("Béton ciré", "Béton\xa0ciré"),
    "an inch mark": PLAIN_CSV.replace("label", "label,note").replace("007", '007,5" wide'),
    "page cells of single images": "path,label,page\n1.png,007,NA\nb/2.png,1.50,0\n"
    "café.png,Béton ciré,1.0",
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_label_file_variants_give_the_same_labels(scans, variant, caplog):
    assert index_with_label_file(CSV_VARIANTS[variant]) == EXPECTED_LABELS and not caplog.text


def test_paths_are_absolute_or_relative_to_the_label_file(scans):
    assert (
        index_with_label_file(PLAIN_CSV.replace("scans/", "../scans/"), "notes/labels.csv")
        == EXPECTED_LABELS
    )
    assert (
        index_with_label_file(PLAIN_CSV.replace("scans/", os.path.abspath("scans") + "/"))
        == EXPECTED_LABELS
    )


def test_pages_are_labeled_individually_or_together():
    for name in "abc":
        save_stack(f"scans/{name}.tif", [0, 1])
    text = "path,label,page\na.tif#2,x,\nb.tif,y,1\nc.tif,z,\n"
    assert index_with_label_file(text) == [None, "x", "y", None, "z", "z"]


def test_label_file_is_stored_and_reread_without_extraction(scans):
    Path("labels.csv").write_text(PLAIN_CSV)
    run_rotex("index", "scans", "-m", "edge", "--labels", "labels.csv")
    assert read_records("info")[0]["label_file"] == "labels.csv"
    Path("labels.csv").write_text("path,label\na/2.png,oak\n")
    assert Index().update().read == 0 and Index().info()["labels"] == {"oak": 1}
    assert Index().classify(make_tile(0), "edge")[0].label == "oak"
    inode = os.stat("rotex.h5").st_ino
    Index().update()
    assert os.stat("rotex.h5").st_ino == inode
    os.remove("labels.csv")
    assert "cannot read the label file labels.csv" in run_expecting_error("index")
    assert list(update_and_get_labels(labels="").values()) == ["a", "a", "b", "b"]


def test_label_file_and_pattern_replace_each_other(scans):
    index_with_label_file(PLAIN_CSV)
    assert list(update_and_get_labels(label_pattern=r"(\d)\.").values()) == ["1", "2", "2", None]
    assert (
        index_with_label_file(PLAIN_CSV) == EXPECTED_LABELS
        and Index().info()["label_pattern"] is None
    )
    with pytest.raises(RotexError, match="only one of them"):
        Index().update(labels="labels.csv", label_pattern="x")


def test_unmatched_rows_are_reported_on_every_update(scans):
    Path("labels.csv").write_text(PLAIN_CSV + "scans/c/1.png,oak\n")
    for _ in range(2):
        stderr = run_rotex("index", "scans", "-m", "edge", "--labels", "labels.csv").err
        assert "1 of the 4 rows of labels.csv match no indexed image" in stderr
        assert "scans/c/1.png (line 5)" in stderr


def test_similar_labels_and_empty_file_give_warnings(scans, caplog):
    assert index_with_label_file("path,label\n1.png,Oak\na/2.png,OAK\n")[:2] == ["Oak", "OAK"]
    assert "'Oak' (line 2) and 'OAK' (line 3), which count as different classes" in caplog.text
    assert index_with_label_file("path,label\n") == [None] * 4 and "holds no labels" in caplog.text


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("Title\n\npath,label\n2.png,x\n", "utf-8", "line 4: 2.png could be scans/a/2.png or"),
        (
            PLAIN_CSV + "1.png,oak\n",
            "utf-8",
            "lines 2 and 5: 1.png is labelled both '007' and 'oak'",
        ),
        (PLAIN_CSV + "a/2.png,oak, light\n", "utf-8", "line 5: the row has 3 cells"),
        (PLAIN_CSV.replace("007", '"007'), "utf-8", "close every quote"),
        (PLAIN_CSV + 'a/2.png,"oak\n', "utf-8", "line 5: .*close every quote"),
        ('path,label,note\n1.png,a,"approx\na/2.png,b,ok\n', "utf-8", "line 2: .*every quote"),
        ('path,label,note\n1.png,a,"approx\na/2.png,b,5"\n', "utf-8", "line 2: .*every quote"),
        ('note,path,label\n"approx,1.png,a\n"ok,a/2.png,b\n', "utf-8", "line 2: .*every quote"),
        ('path,label,"note\n1.png,a\n', "utf-8", "line 1: .*close every quote"),
        ("path,label,page,page\n1.png,x,1,2\n", "utf-8", "two columns named page"),
        ("path,label,page\n1.png#1,x,2\n", "utf-8", "line 2: .*give the page once"),
        ("file,class\n1.png,x\n", "utf-8", "no header with the columns path and label"),
        ("", "utf-8", "no header"),
        ("path,label,label\n1.png,x,y\n", "utf-8", "two columns named label"),
        (PLAIN_CSV, "cp1252", "save it as CSV UTF-8"),
        (PLAIN_CSV, "utf-16", "save it as CSV UTF-8"),
    ],
)
def test_malformed_label_file_is_refused_and_index_is_unchanged(scans, text, encoding, cause):
    Index().update("scans", "edge")
    before = Path("rotex.h5").read_bytes()
    with pytest.raises(RotexError, match=cause):
        index_with_label_file(text, encoding=encoding)
    assert Path("rotex.h5").read_bytes() == before


def test_export_csv_is_accepted_as_label_file():
    make_images("scans/=sum/a,b.png", "scans/oak/0.png")
    save_stack("scans/oak/stack.tif", [0, 1])
    directory_labels = update_and_get_labels("scans")
    Path("labels.csv").write_bytes(run_rotex("export", "-m", "edge", "--format", "csv").stdout)
    assert update_and_get_labels(labels="labels.csv") == directory_labels


def test_classify_csv_is_accepted_as_label_file():
    save_image("known/oak/0.png", make_tile(0))
    save_image("known/elm/0.png", make_tile(1))
    save_image("new/a.png", make_tile(1))
    save_stack("new/stack.tif", [0, 1])
    Index("known.h5").update("known", "gabor")
    output = run_rotex("classify", "new", "-m", "gabor", "--index", "known.h5", "--format", "csv")
    os.mkdir("results")
    Path("results/labels.csv").write_bytes(output.stdout)
    assert update_and_get_labels("new", labels="results/labels.csv") == {
        "new/a.png": "elm",
        "new/stack.tif#1": "oak",
        "new/stack.tif#2": "elm",
    }


@pytest.mark.parametrize("cell", ["2", "02", "2.0", '"2,00"', " 2 ", "2E+00", "\uff12"])
def test_page_cell_selects_one_page(cell):
    save_stack("scans/stack.tif", [0, 1, 2])
    assert index_with_label_file(f"path,label,page\nstack.tif,x,{cell}\n") == [None, "x", None]


@pytest.mark.parametrize(
    "cell", ["0", "2-3", "-1", "1.5", "1.000", "1.5e0", "two", "2;3", "02-Mar"]
)
def test_invalid_page_cell_is_refused_with_its_line_number(cell):
    save_stack("scans/stack.tif", [0, 1, 2])
    with pytest.raises(LabelError, match="line 3: page is"):
        index_with_label_file(f"path,label,page\n\nstack.tif,x,{cell}\n")


def make_distinct_images(*paths):
    for number, path in enumerate(paths):
        save_image(path, make_tile(number))


@pytest.mark.parametrize(
    ("labeled_path", "other_path"),
    [("1.png", "batch2/1.png"), ("a.png", "A.png"), ("batch1/1.png", "batch2/1.png")],
)
@pytest.mark.parametrize("has_stored_matches", [True, False])  # release 0.2.0 stored none
def test_label_of_deleted_file_does_not_move(labeled_path, other_path, has_stored_matches, caplog):
    make_distinct_images(f"scans/{labeled_path}", "scans/x.png", "scans/y.png")
    text = f"path,label\n{os.path.basename(labeled_path)},cork\n"
    assert "cork" in index_with_label_file(text, "scans/labels.csv")
    if not has_stored_matches:
        with h5py.File("rotex.h5", "r+") as file:
            del file["label_matches"]
    os.remove(f"scans/{labeled_path}")
    save_image(f"scans/{other_path}", make_tile(9))
    assert set(update_and_get_labels().values()) == {None}
    assert f"(line 2) which was scans/{labeled_path}" in caplog.text
    assert index_with_label_file(text + "x.png,oak\n", "scans/labels.csv") == [None, "oak", None]
    save_image(f"scans/{labeled_path}", make_tile(8))
    Path(f"scans/{other_path}").unlink()
    assert update_and_get_labels()[f"scans/{labeled_path}"] == "cork"


def test_label_follows_a_moved_file_and_ignores_a_new_one():
    make_distinct_images("scans/a/1.png", "scans/a/2.png")
    index_with_label_file("path,label\n1.png,cork\n")
    os.rename("scans/a", "scans/b")
    assert update_and_get_labels()["scans/b/1.png"] == "cork"
    save_image("scans/1.png", make_tile(5))
    assert list(update_and_get_labels().values()) == [None, "cork", None]


def test_label_of_unreadable_file_does_not_move():
    make_distinct_images("scans/batch2/1.png", "scans/2.png")
    Path("scans/1.png").write_text("not an image")
    Index().update("scans", "edge")
    assert index_with_label_file("path,label\n1.png,cork\n2.png,oak\n") == ["oak", None]


@settings(max_examples=50)
@given(
    st.lists(st.tuples(st.text('ab,;" é', min_size=1), st.text('ab,;" \n')), max_size=4),
    st.sampled_from(DELIMITERS),
)
def test_label_file_reads_what_the_csv_module_writes(cells, delimiter):
    output = io.StringIO()
    rows = [(f"{number}.png", label, note) for number, (label, note) in enumerate(cells)]
    csv.writer(output, delimiter=delimiter).writerows([("path", "label", "note"), *rows])
    actual = LabelFile("labels.csv", output.getvalue().encode()).rows
    assert [(row.path, row.label) for row in actual] == [(p, label.strip()) for p, label, _ in rows]
