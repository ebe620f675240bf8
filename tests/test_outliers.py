"""`outliers` on real files: verdicts, references, inspection areas and the report."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from fixtures.make_dino import MODEL_DIRECTORY
from rotex_cli import Index, RotexError
from rotex_cli.anomaly import references
from rotex_cli.errors import InsufficientDataError, InvalidArgumentError
from rotex_cli.stages import references as references_stage
from samples import rotate_and_crop, save_image, save_stack
from shell import read_records, run_expecting_error, run_rotex

SPOT = 100, 44


def make_cloth(seed, has_spot=False):
    """A 128 x 128 sample of one fine weave, at an angle that depends on `seed`."""
    y, x = np.mgrid[:200, :200]
    weave = 128 + 40 * np.sin(0.9 * x) + 20 * np.sin(0.9 * y)
    noisy = weave + np.random.default_rng(seed).normal(0, 8, weave.shape)
    pixels = rotate_and_crop(noisy.astype(np.uint8), 47 * seed).copy()
    return cv2.circle(pixels, SPOT, 6, 40, -1) if has_spot else pixels


def make_felt(seed, shape=(128, 128), sigma=1.2):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=shape), (0, 0), sigma)
    return np.clip(128 + 60 * sigma * noise, 0, 255).astype(np.uint8)


def make_strip(seed, backdrop_width, backdrop_level=255):
    """Felt with a backdrop at its left, and a darker selvedge of 24 pixels between the two."""
    pixels = make_felt(seed, (96, 640))
    pixels[:, backdrop_width : backdrop_width + 24] -= 35
    pixels[:, :backdrop_width] = backdrop_level
    return pixels


def build_index(images_by_name, methods="regions", **options):
    for name, pixels in images_by_name.items():
        save_image(f"good/{name}.png", pixels)
    (index := Index()).update("good", methods, jobs=1, **options)
    return index


def contains(box, x, y):
    return box[0] <= x <= box[0] + box[2] and box[1] <= y <= box[1] + box[3]


@pytest.fixture(scope="module")
def cloth_index(tmp_path_factory):
    """24 references, of which 5.png and 6.png have the same defect."""
    directory = tmp_path_factory.mktemp("outliers")
    for seed in range(24):
        save_image(directory / f"cloth/{seed}.png", make_cloth(seed, has_spot=seed in (5, 6)))
    Index(directory / "cloth.h5").update(directory / "cloth", "regions", jobs=1)
    return directory / "cloth.h5"


@pytest.fixture
def today():
    save_image("today/good.png", make_cloth(40))
    save_image("today/spot.png", make_cloth(41, has_spot=True))
    return "today"


def test_defect_is_first_with_its_box_heat_map_and_report(cloth_index, today):
    arguments = "outliers", today, "--index", cloth_index
    spot, good = read_records(*arguments, "--out", "heat", "--report", "defects.html")
    assert [*spot][:8] == [
        *("path", "score", "outlier", "box", "heatmap", "page", "defects", "reference")
    ]
    assert (spot["path"], spot["outlier"], good["outlier"]) == ("today/spot.png", True, False)
    assert contains(spot["box"], *SPOT) and max(spot["box"][2:]) < 64
    assert spot["defects"] == [{"box": spot["box"], "score": spot["score"]}]
    assert good["defects"] == [] and Path(spot["example"]).parent.name == "cloth"
    heat_map = tifffile.imread(spot["heatmap"])
    assert (heat_map.dtype, heat_map.shape) == (np.float32, (128, 128))
    assert np.hypot(*np.subtract(divmod(heat_map.argmax(), 128), SPOT[::-1])) < 14
    np.testing.assert_array_equal(Index(cloth_index).heat_map(spot["path"]), heat_map)
    report = Path("defects.html").read_text()
    assert re.search(r"<b>1</b> of 2", report) and report.count("data:image/jpeg") == 8


def test_script_gets_only_rejects_and_an_exit_status(cloth_index, today):
    arguments = "outliers", today, "--index", cloth_index, "--format", "paths"
    assert run_rotex(*arguments).out == "today/spot.png\n"
    assert run_rotex(*arguments, "--fail", status=1).out == "today/spot.png\n"
    assert run_rotex(*arguments, "--fail", "--threshold", 99).out == ""


def test_calibrate_counts_rejects_and_good_images(cloth_index, today):
    save_image("rejects/0.png", make_cloth(42, has_spot=True))
    arguments = "outliers", "today/good.png", "--index", cloth_index, "--calibrate", "rejects"
    points = read_records(*arguments, "--threshold", 99)
    assert points[-1] == {"threshold": 99, "caught": 0, "rejects": 1, "flagged": 0, "good": 1}
    assert all((point["caught"], point["flagged"]) == (1, 0) for point in points[:-1])
    index = Index(cloth_index)
    from_api = index.outliers("today/good.png", calibrate="rejects", threshold=99)
    assert [point._asdict() for point in from_api] == points
    with pytest.raises(InsufficientDataError, match="has 1 and 0"):
        index.outliers("rejects", calibrate="rejects")


def test_every_defect_is_listed_highest_first(cloth_index):
    pixels = cv2.circle(make_cloth(43, has_spot=True), (30, 100), 4, 70, -1)
    (row,) = Index(cloth_index).outliers(pixels)
    first, second = row.defects
    assert contains(first.box, *SPOT) and contains(second.box, 30, 100)
    (stricter,) = Index(cloth_index).outliers(pixels, threshold=second.score)
    assert stricter.defects == (first,)


def test_equal_defects_among_references_are_both_flagged(cloth_index):
    index = Index(cloth_index)
    rows = index.outliers(jobs=1)
    assert len(rows) == 24 and {Path(row.path).stem for row in rows[:2]} == {"5", "6"}
    assert rows[1].outlier and sum(row.outlier for row in rows) <= 4
    assert rows == index.outliers([row.path for row in rows], jobs=1)


@given(st.integers(100, 1000), st.floats(0.7, 1.2))
def test_rotation_and_exposure_are_not_defects(cloth_index, seed, exposure):
    pair = [(make_cloth(seed, has_spot) * exposure).astype(np.uint8) for has_spot in (False, True)]
    good, spot = (result.results[0] for result in Index(cloth_index).outliers_each(pair))
    assert spot.outlier and good.score < 1.1


def test_other_material_and_missing_piece_are_outliers(cloth_index):
    narrow = make_cloth(44)
    narrow[:, :30] = 0
    for pixels in make_felt(0), narrow:
        assert Index(cloth_index).outliers(pixels)[0].outlier
    assert not Index(cloth_index).heat_map(narrow, area="material")[:, :30].any()


@pytest.mark.parametrize("shape", [(1, 1), (3, 700), (17, 15), (500, 40)])
@pytest.mark.parametrize("area", ["frame", "material"])
@pytest.mark.filterwarnings("error")
def test_any_image_shape_gets_a_finite_score_and_a_box_inside_it(cloth_index, shape, area):
    for pixels in make_felt(0, shape), np.zeros(shape, np.uint8):
        (row,) = Index(cloth_index).outliers(pixels, area=area)
        x, y, width, height = row.box
        assert np.isfinite(row.score) and 0 <= x < x + width <= shape[1]
        assert 0 <= y < y + height <= shape[0]


def test_wide_faint_stain_is_found():
    def make_sheet(seed):
        return np.random.default_rng(seed).normal(128, 25, (384, 384))

    index = build_index({seed: make_sheet(seed).astype(np.uint8) for seed in range(8)})
    stain = cv2.GaussianBlur(cv2.circle(np.zeros((384, 384)), (240, 150), 40, 1, -1), (0, 0), 8)
    (row,) = index.outliers((make_sheet(9) - 14 * stain).astype(np.uint8))
    assert row.outlier and contains(row.box, 240, 150) and min(row.box[2:]) >= 32


def test_backdrop_and_selvedge_are_ignored_but_a_thread_is_not():
    index = build_index({seed: make_strip(seed, 60 + 3 * seed) for seed in range(12)})
    good = make_strip(20, 150, backdrop_level=20)
    thread = cv2.line(make_strip(21, 150, backdrop_level=20), (400, 0), (410, 95), 60, 2)
    passed, flagged = (result.results[0] for result in index.outliers_each([good, thread]))
    assert not passed.outlier and flagged.outlier
    assert flagged.box[0] > 370 and flagged.box[2] < 64 and flagged.box[3] > 48
    assert index.outliers(good, area="frame")[0].outlier


def test_region_applies_to_the_references():
    def make_part(seed):
        return np.hstack([make_felt(seed), make_cloth(seed)])

    index, region = build_index({seed: make_part(seed) for seed in range(12)}), "128,0,128,128"
    outside, inside = (cv2.circle(make_part(20), (x, 64), 6, 0, -1) for x in (60, 200))
    assert not index.outliers(outside, region=region)[0].outlier
    (row,) = index.outliers(inside, region=region)
    assert row.outlier and contains(row.box, 200, 64)
    assert not index.heat_map(outside, region=region)[:, :128].any()


def test_references_are_the_nearest_class_unless_it_is_small(caplog):
    images = {f"cloth/{seed}": make_cloth(seed) for seed in range(6)}
    images |= {f"felt/{seed}": make_felt(seed) for seed in range(6)}
    images |= {f"foam/{seed}": make_felt(seed, sigma=5) for seed in range(2)}
    index, queries = build_index(images), [make_cloth(9), make_felt(9), make_felt(9, sigma=5)]
    labels = [result.results[0].reference for result in index.outliers_each(queries, jobs=1)]
    assert labels == ["cloth", "felt", None] and caplog.text.count("6 references of felt") == 1
    (row,) = index.outliers(make_cloth(9), label="felt")
    assert row.outlier and row.reference == "felt"


def test_sample_covers_alternating_and_rare_kinds():
    images = {f"{seed:03}": make_felt(seed, (64, 64), 1 + seed % 2) for seed in range(128)}
    images |= {f"rare{seed}": make_cloth(4 * seed)[:64, :64] for seed in range(4)}
    rows = build_index(images).outliers(jobs=1)
    assert sum(row.outlier for row in rows) <= len(rows) / 10
    assert all("rare" in row.example for row in rows if "rare" in row.path)


def test_recompressed_copy_is_not_a_reference_of_its_original():
    defective = cv2.circle(make_felt(99), (64, 64), 5, 60, -1)
    for quality in 95, 80:
        save_image(f"good/defective{quality}.jpg", defective, quality=quality)
    rows = build_index({seed: make_felt(seed) for seed in range(12)}).outliers(jobs=1)
    assert all(row.outlier and "defective" in row.path for row in rows[:2])
    assert not any("defective" in row.example for row in rows[:2])


def test_stored_detector_equals_one_fitted_on_demand_and_needs_no_files(monkeypatch):
    stored = build_index({seed: make_felt(seed) for seed in range(6)})
    monkeypatch.setattr(references_stage, "MAX_STORED_DETECTORS", 0)
    (on_demand := Index("other.h5")).update("good", "regions", jobs=1)
    references._get_detector_cache.cache_clear()
    expected = on_demand.outliers(make_felt(9))
    references._get_detector_cache.cache_clear()
    shutil.rmtree("good")
    assert stored.outliers(make_felt(9)) == expected
    with pytest.raises(InsufficientDataError, match="cannot use the reference"):
        on_demand.outliers(make_felt(9))


def test_stored_dino_joins_the_score_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    index, query = build_index({seed: make_cloth(seed) for seed in range(8)}), make_cloth(9, True)
    without_dino = index.outliers(query)
    with pytest.raises(RotexError, match="no dino"):
        index.outliers(query, method="regions+dino")
    index.update(methods="dino", settings={"dino.model": MODEL_DIRECTORY / "plain"}, jobs=1)
    references._get_detector_cache.cache_clear()
    shutil.rmtree("good")
    (row,) = index.outliers(query)
    assert row.outlier and contains(row.box, *SPOT) and row.score != without_dino[0].score
    assert index.outliers(query, method="regions") == without_dino


def test_too_few_references_are_reported_and_copies_count_once():
    build_index({seed: make_cloth(seed % 2) for seed in range(8)})
    assert "too few references" in run_expecting_error("outliers")
    build_index({seed: make_cloth(seed) for seed in range(10, 15)})
    result = run_rotex("outliers")
    assert "7 references are few" in result.err and len(result.out.splitlines()) == 13


def test_each_page_and_each_unreadable_file_is_reported(cloth_index):
    save_stack("stack.tif", [make_cloth(50), np.zeros((128, 128), np.uint8)])
    Path("broken.png").write_text("not an image")
    rows = read_records("outliers", "stack.tif", "broken.png", "--index", cloth_index, status=2)
    assert [(row["page"], row["outlier"]) for row in rows] == [(2, True), (1, False)]
    with pytest.raises(RotexError, match="no page 3"):
        Index(cloth_index).outliers("stack.tif#3")


def test_invalid_arguments_are_rejected(cloth_index, today):
    index = Index(cloth_index)
    for options in {"area": "all"}, {"threshold": float("nan")}, {"method": "texture"}:
        with pytest.raises(InvalidArgumentError, match=next(iter(options))):
            index.outliers(today, **options)
    with pytest.raises(InvalidArgumentError, match="directory"):
        index.heat_map(today)


def test_workers_and_threads_give_the_same_rows(cloth_index, eager_workers):
    images = [cloth_index.parent / f"cloth/{seed}.png" for seed in range(4, 8)]
    with Index(cloth_index) as index, ThreadPoolExecutor(4) as pool:
        expected = [row for image in images for row in index.outliers(image, jobs=1)]
        assert [row for rows in pool.map(index.outliers, images) for row in rows] == expected
        assert sorted(index.outliers(images, jobs=2)) == sorted(expected)
