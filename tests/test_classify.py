"""`classify` and `classify --audit` on image files."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rotex_cli import Index, RotexError
from rotex_cli.evaluation.splits import select_training_half
from rotex_cli.synthetic import generate_texture
from samples import STYLES, make_collection, make_texture, rotate_and_crop, save_image
from shell import read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")


@pytest.fixture
def mislabeled_path():
    """Index a collection in which one image of bark is labeled as ribs."""
    make_collection("images")
    shutil.move("images/bark/0.png", "images/ribs/<b>stray.png")
    Index().update("images")
    return "images/ribs/<b>stray.png"


def test_a_rescaled_crop_is_classified_from_one_image_per_class():
    textures = {f"style{style}": generate_texture(style, 0, 512) for style in range(10)}
    for name, pixels in textures.items():
        save_image(f"images/{name}/0.png", pixels)
    (index := Index()).update("images", ["texture", "color"])
    crops = [
        np.asarray(Image.fromarray(rotate_and_crop(pixels, 25, side)).resize((128, 128)))
        for pixels in textures.values()
        for side in (100, 256)
    ]
    nearest_labels = [match.label for match in index.query(crops, n=1)]
    assert [verdict.label for verdict in index.classify(crops)] == nearest_labels
    assert nearest_labels == [name for name in textures for _ in range(2)]
    assert index.audit() == [], "single-image classes are no evidence against each other"


def test_an_indexed_image_is_classified_without_its_own_label(mislabeled_path):
    (row,) = read_records("classify", mislabeled_path)
    fields = ["query", "label", "distance", "method", "confidence", "runner_up", "filed_as"]
    assert list(row) == fields
    assert (row["label"], row["filed_as"]) == ("bark", "ribs")
    assert row["distance"] > 0 and 0.5 < row["confidence"] <= 1
    for method in "gabor", "vq", "texture":
        (verdict,) = Index().classify(mislabeled_path, method)
        assert (verdict.label, verdict.confidence is None) == ("bark", method != "texture")
        assert verdict.distance > 0 and verdict.runner_up not in (None, "bark")


def test_a_class_mean_excludes_the_query():
    make_collection("images")
    save_image("images/single/0.png", make_texture(5)[:128, :128])
    (index := Index()).update("images", "gabor")
    (verdict,) = index.classify("images/single/0.png", "gabor")
    assert verdict.filed_as == "single" and "single" not in (verdict.label, verdict.runner_up)


def test_audit_lists_and_reports_the_mislabeled_image(mislabeled_path):
    (row,) = read_records("classify", "--audit", "--report", "audit.html")
    assert (row["query"], row["label"], row["filed_as"]) == (mislabeled_path, "bark", "ribs")
    report = Path("audit.html").read_text()
    assert report.count("<img") == 5 and "&lt;b&gt;stray" in report and "<b>stray" not in report
    assert "--under" in run_expecting_error("classify", "--audit", mislabeled_path)
    with pytest.raises(RotexError, match="no confidence"):
        Index().audit("gabor")
    with pytest.raises(RotexError, match="--region"):
        Index().audit(region="0,0,50,50")
    shutil.move(mislabeled_path, "images/bark/0.png")
    Index().update()
    assert run_rotex("classify", "--audit", status=1).out == ""


def test_a_filter_selects_the_audited_images_and_not_the_classes(mislabeled_path):
    index = Index()
    (suspect,) = index.audit()
    assert index.audit(label="ribs") == index.audit(under=mislabeled_path) == [suspect]
    assert index.audit(label=["bark", "maze"]) == []


def test_audit_lists_identical_and_reencoded_copies(mislabeled_path):
    copies = shutil.copy(mislabeled_path, "images/ribs/copy.png"), "images/ribs/copy.jpg"
    with Image.open(mislabeled_path) as image:
        image.save(copies[1], quality=90)
    (index := Index()).update()
    suspects = {verdict.query: verdict.label for verdict in index.audit()}
    assert suspects == dict.fromkeys([mislabeled_path, *copies], "bark")
    assert index.classify(mislabeled_path)[0].label == "bark"


def test_audit_accepts_a_class_of_one_image():
    make_collection("images")
    save_image("images/single/0.png", make_texture(9)[:128, :128])
    (index := Index()).update("images", "texture")
    assert index.audit() == []


def test_min_confidence_rejects_unknown_materials(in_indexed_directory):
    known = [rotate_and_crop(make_texture(style, 9), 20) for style in STYLES.values()]
    unknown = [make_texture(style)[:128, :128] for style in (9, 33, 94)]
    verdicts = Index().classify(known + unknown, min_confidence=0.9)
    assert [verdict.label for verdict in verdicts] == [*STYLES, None, None, None]


def test_a_rejected_image_has_a_row_with_no_label(in_indexed_directory, tmp_path):
    unknown = save_image(tmp_path / "unknown.png", make_texture(9)[:128, :128])
    known = save_image(tmp_path / "known.png", rotate_and_crop(make_texture(STYLES["ribs"], 9), 20))
    accepted, rejected = Index().classify([known, unknown])
    assert accepted.label == "ribs" and accepted.filed_as is None
    assert accepted.confidence > rejected.confidence
    thresholds = {
        "--min-confidence": (accepted.confidence + rejected.confidence) / 2,
        "--max-distance": (accepted.distance + rejected.distance) / 2,
    }
    for option in thresholds.items():
        rows = read_records("classify", known, unknown, *option, "--report", tmp_path / "r.html")
        assert rows == [accepted._asdict(), rejected._replace(label=None)._asdict()]
    assert "No class" in (tmp_path / "r.html").read_text()
    assert run_rotex("classify", unknown, *option, "--format", "paths", status=1).out == ""
    error = run_expecting_error("classify", known, "-m", "gabor", "--min-confidence", 0.5)
    assert "no confidence" in error
    with pytest.raises(RotexError, match="0 to 1"):
        Index().classify(known, min_confidence=float("nan"))


def test_textureless_and_unreadable_queries_have_rows(in_indexed_directory, tmp_path):
    plain = save_image(tmp_path / "plain.png", np.full((64, 64), 200, np.uint8))
    (broken := tmp_path / "broken.png").write_bytes(b"not an image")
    queries, report = [plain, str(broken), "images/maze/0.png"], tmp_path / "report.html"
    rows = read_records("classify", *queries, "--report", report, status=2)
    assert [row["query"] for row in rows] == queries
    assert [row["label"] for row in rows] == [None, None, "maze"]
    assert "no texture" in report.read_text()
    assert len(read_records("classify", plain, status=1)) == 1
    assert Index().classify(plain, "gabor")[0][:3] == (plain, None, None)


@pytest.mark.parametrize("method", [None, "gabor", "hmm1"])
def test_a_filter_limits_the_classes(in_indexed_directory, method):
    if method == "hmm1":
        pytest.importorskip("hmmlearn")
    (verdict,) = Index().classify(make_texture(STYLES["bark"], 9), method, label=["ribs", "maze"])
    assert {verdict.label, verdict.runner_up} == {"ribs", "maze"}


def test_a_query_can_be_an_indexed_image_outside_the_filter(in_indexed_directory):
    (verdict,) = Index().classify("images/ribs/0.png", label="bark")
    assert (verdict.label, verdict.filed_as) == ("bark", "ribs") and verdict.confidence < 0.5


def test_the_only_labeled_image_gets_no_label():
    make_collection("images", 1)
    Path("labels.csv").write_text("path,label\nimages/bark/0.png,bark\n")
    (index := Index()).update("images", "texture", labels="labels.csv")
    labeled, other = index.classify(["images/bark/0.png", "images/ribs/0.png"])
    assert (labeled.label, labeled.filed_as) == (None, "bark")
    assert (other.label, other.runner_up) == ("bark", None)


def test_evaluate_matches_classify_on_the_training_half():
    rng, paths = np.random.default_rng(0), []
    for number in range(60):  # the texture only partly determines the label
        style = number // 20 if rng.random() < 0.6 else rng.integers(3)
        pixels = generate_texture(style, number, 64)
        paths.append(save_image(f"all/{number // 20}/{number:02}.png", pixels))
    (full := Index("full.h5")).update("all", ["texture", "color"])
    score = full.evaluate().scores[-1]
    is_training = select_training_half(np.arange(60) // 20, np.ones(60, bool), 0)
    (half := Index("half.h5")).update(np.array(paths)[is_training].tolist(), ["texture", "color"])
    verdicts = half.classify(np.array(paths)[~is_training].tolist())
    accuracy = 100 * np.mean([verdict.label == verdict.query.split("/")[1] for verdict in verdicts])
    assert score.method == "texture+color" and 40 < accuracy < 100
    assert score.accuracy == pytest.approx(accuracy, abs=0.01)


def test_classify_uses_the_stored_model_and_no_heavy_imports(in_indexed_directory):
    program = """if True:
        import sys, rotex_cli.stages.classifier as stage
        stage.ClassifierStage.fit = None
        from rotex_cli import Index
        assert Index().classify("images/maze/0.png")[0].label == "maze"
        assert not {"scipy", "sklearn"} & {*sys.modules}"""
    subprocess.run([sys.executable, "-c", program], check=True)
