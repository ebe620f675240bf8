"""`dupes`: which images are grouped, which comes first, and what the rows say."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageDraw, ImageOps

from benchmarks.transforms import make_rotated_copy
from rotex_cli import Index
from samples import make_logo, make_scene, make_texture, rotate_and_crop, save_image, save_stack
from shell import read_records, run_expecting_error, run_rotex

pytestmark = pytest.mark.usefixtures("without_workers")


def group_paths(records):
    groups = {}
    for record in records:
        groups.setdefault(record["group"], []).append(record["path"])
    return list(groups.values())


def find_rows(**options):
    Index().update("data", "tiles")
    return Index().dupes(**options)


def find_groups(**options):
    return group_paths(row._asdict() for row in find_rows(**options))


def find_redundant_names():
    return sorted({Path(row.path).name for row in find_rows(redundant=True)})


def make_color_scene(seed):
    gray = make_scene(seed)
    return Image.fromarray(np.dstack([gray, gray // 2 + 60, gray // 4 + 20]))


def test_rotated_copies_are_grouped_identically_by_workers(eager_workers):
    rng, expected = np.random.default_rng(0), []
    for seed in range(8):
        original = save_image(f"data/{seed}.png", make_scene(seed))
        if seed < 6:
            copy = make_rotated_copy(Image.open(original), rng)
            expected.append([original, save_image(f"data/{seed}x.jpg", copy, quality=80)])
    rows = find_rows(jobs=2)
    assert group_paths(row._asdict() for row in rows) == expected
    assert Index().dupes(jobs=1) == rows


def test_fields_describe_each_file_relative_to_the_first():
    original = make_color_scene(0)
    shutil.copy(save_image("data/b.png", original), "data/c.png")
    mirrored = ImageOps.mirror(original).resize((240, 176))
    save_image("data/a.jpg", mirrored.rotate(30, Image.Resampling.BICUBIC, True), quality=80)
    save_image("data/d.png", original.convert("L").reduce(2))
    Index().update("data", "tiles")
    first, rotated, identical, gray = read_records("dupes")
    assert list(first.items()) == [
        *{"group": 1, "path": "data/b.png", "angle": 0, "scale": 1, "mirrored": False}.items(),
        *{"page": None, "confidence": 1, "identical": True, "same_color": True}.items(),
        *{"width": 300, "height": 220, "bytes": os.path.getsize("data/b.png")}.items(),
        *{"index_path": "rotex.h5", "redundant": False, "overlap": 1, "difference": None}.items(),
    ]
    assert identical == first | {"path": "data/c.png", "redundant": True}
    pose = rotated["angle"], rotated["scale"], rotated["mirrored"]
    assert pose == pytest.approx((30, 0.8, True), abs=0.1)
    flags = "identical", "same_color", "redundant"
    assert [rotated[name] for name in flags] == [False, True, True]
    assert [gray[name] for name in flags] == [False, False, False] and gray["width"] == 150
    assert find_groups(min_confidence=1) == [["data/b.png", "data/c.png"]]
    assert "min-confidence" in run_expecting_error("dupes", "--min-confidence", 80)
    assert len(os.listdir("data")) == 4


def test_near_duplicates_are_listed_only_with_similar_and_their_copies_stay_redundant():
    pixels = np.array(make_color_scene(1))
    save_image("data/a.png", pixels), save_image("data/a.jpg", pixels, quality=80)
    pixels[60:72, 100:116, 2] += 70
    save_image("data/b.png", pixels), save_image("data/b.jpg", pixels, quality=80)
    assert find_groups() == [["data/a.png", "data/a.jpg"], ["data/b.png", "data/b.jpg"]]
    rows = {row["path"]: row for row in read_records("dupes", "--similar", "--report", "r.html")}
    assert [path for path, row in rows.items() if row["redundant"]] == ["data/a.jpg"]
    assert rows["data/b.png"]["difference"] == pytest.approx([100, 60, 16, 12], abs=12)
    assert Path("r.html").read_text().count("<b>In the first</b>") == 2


def test_a_pasted_patch_is_a_difference_and_not_a_reason_to_reject_the_match():
    pixels = make_scene(0, 400, 300).copy()
    save_image("data/a.png", pixels)
    pixels[100:140, 200:250] = make_scene(1)[:40, :50]
    save_image("data/b.png", pixels)
    _, edited = find_rows(similar=True)
    assert edited.difference == pytest.approx((200, 100, 50, 40), abs=8) and not edited.redundant


def test_the_most_complete_image_is_first_whatever_its_pixel_count():
    whole = Image.fromarray(make_scene(2))
    save_image("data/a enlarged crop.png", whole.crop((20, 10, 260, 200)).resize((720, 570)))
    save_image("data/b small.png", whole.reduce(2))
    save_image("data/c padded.png", ImageOps.pad(whole.resize((240, 176)), (600, 176), color=255))
    save_image("data/d whole.png", whole)
    save_image("data/e enlarged.jpg", whole.resize((600, 440)), quality=90)
    (group,) = find_groups()
    assert group[0] == "data/d whole.png" and len(group) == 5


def test_the_upright_file_without_a_suffix_is_first_among_equals():
    for seed, names in enumerate([("a (copy)", "a"), ("Copy of b", "b")]):
        for level, name in zip((1, 1 + 8 * seed), names, strict=True):
            save_image(f"data/{name}.png", make_scene(seed), compress_level=level)
    os.utime(save_image("data/z.png", make_scene(2)), (0, 0))
    save_image("data/x.png", make_scene(2)[:, ::-1])
    save_image("data/y.png", np.rot90(make_scene(2)))
    assert [group[0] for group in find_groups()] == ["data/a.png", "data/b.png", "data/z.png"]


def test_copies_with_another_aspect_ratio_are_found():
    expected = []
    for seed, size in enumerate([(224, 224), (288, 220), (100, 200)]):
        whole = Image.fromarray(make_scene(seed))
        copy_path = save_image(f"data/{seed}x.jpg", whole.resize(size))
        expected.append([save_image(f"data/{seed}.png", whole), copy_path])
    assert find_groups() == expected


def test_a_shared_logo_does_not_join_different_images():
    save_image("data/logo.png", logo := make_scene(9)[40:168, 80:208])
    for seed in range(3):
        product = make_scene(seed, 420, 340).copy()
        product[200:328, 280:408] = logo
        save_image(f"data/product{seed}.png", product)
    save_image("data/small.png", Image.open("data/product2.png").reduce(2))
    groups = find_groups(similar=True)
    assert [group[0] for group in groups if "data/small.png" in group] == ["data/product2.png"]
    assert all("product" not in path for group in groups for path in group[1:])


def test_overlapping_crops_are_near_duplicates_and_do_not_chain():
    strip = make_scene(4, 640, 160)
    lefts = {save_image(f"data/{x:03}.png", strip[:, x : x + 240]): x for x in range(0, 401, 50)}
    assert find_groups() == []
    rows = Index().dupes(similar=True)
    groups = group_paths(row._asdict() for row in rows)
    assert len(groups) >= 3
    assert all(abs(lefts[path] - lefts[group[0]]) == 50 for group in groups for path in group[1:])
    for row in (row for row in rows if not row.identical):
        assert row.overlap == pytest.approx(190 / 240, abs=0.01)
        assert not row.redundant and row.difference is None


def test_many_copies_form_one_group_under_the_least_compressed():
    paths = [save_image(f"data/{q}.jpg", make_scene(0), quality=q) for q in range(75, 95)]
    assert find_groups() == [[paths[-1], *paths[:-1]]]


def test_identical_bytes_are_always_grouped():
    texture = make_texture()
    images = {"blank": np.zeros((99, 99), "u1"), "icon": texture[:16, :16], "strip": texture[:9]}
    pairs = [
        [save_image(f"data/{name}{number}.png", pixels) for number in (1, 2)]
        for name, pixels in images.items()
    ]
    assert find_groups() == pairs
    assert find_groups(under=["data/icon1.png", "data/icon2.png", "data/blank1.png"]) == [pairs[1]]


def test_the_pages_of_one_file_are_not_compared():
    reduced = np.asarray(Image.fromarray(make_scene(0)).reduce(2))
    save_stack("data/scan.tif", [make_scene(0), make_scene(0), reduced])
    assert find_groups(similar=True) == []


def test_a_multi_page_file_is_redundant_only_if_every_page_is_a_copy():
    first, second, third = (make_scene(seed, 160, 128) for seed in range(3))
    blank = np.full_like(first, 200)
    save_stack("data/a.tif", [first, second, blank])
    tifffile.imwrite("data/b.tif", np.stack([first, second, blank]), photometric="minisblack")
    save_stack("data/c.tif", [first, third, blank])
    save_stack("data/d.tif", [first, second, blank // 2])
    save_image("data/e.jpg", second, quality=90)
    Index().update("data", "tiles")
    process = run_rotex("dupes", "--redundant", "--format", "paths")
    assert process.out.split() == ["data/b.tif", "data/e.jpg"]


def test_an_animation_is_kept_over_its_still_and_is_no_copy_of_another():
    still, *frames = (Image.fromarray(make_scene(seed, 160, 128)) for seed in range(3))
    save_image("data/a still.png", still)
    for name, frame in zip(("b.png", "c.png"), frames, strict=True):
        save_image(f"data/{name}", still, save_all=True, append_images=[frame])
    assert find_redundant_names() == ["a still.png"]


def test_a_missing_or_changed_file_is_in_no_group():
    for name in "abcde":
        save_image(f"data/{name}.bmp", make_scene(0))
    Index().update("data", "tiles")
    os.remove("data/a.bmp")
    status = os.stat("data/b.bmp")
    os.utime(save_image("data/b.bmp", make_scene(1)), ns=(status.st_atime_ns, status.st_mtime_ns))
    os.utime("data/c.bmp", (0, 0))
    save_image("data/e.bmp", make_scene(1))
    process = run_rotex("dupes", "--format", "paths")
    assert process.out.split() == ["data/c.bmp", "data/d.bmp"]
    assert "a.bmp: No such file" in process.err and process.err.count("it has changed") == 2


def test_samples_of_one_material_and_different_logos_do_not_match():
    for style in 1, 2, 57, 83:
        for number, (top, left) in enumerate([(0, 0), (0, 250), (250, 0), (250, 250)]):
            crop = make_texture(style, 0, 400)[top : top + 150, left : left + 150]
            save_image(f"data/{style}-{number}.png", crop)
    for seed in range(8):
        save_image(f"data/logo{seed}.png", make_logo(seed))
    Index().update("data", "tiles")
    assert run_rotex("dupes", "--similar", status=1).out == ""


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
def test_of_equal_pixels_the_file_with_capture_metadata_is_kept(suffix):
    os.mkdir("data")
    image, exif = Image.fromarray(make_scene(0)), Image.Exif()
    exif[ExifTags.Base.DateTime] = "2020:01:01 10:00:00"
    image.save(f"data/a{suffix}")
    image.save(f"data/b{suffix}", exif=exif)
    os.utime(f"data/a{suffix}", (0, 0))
    rows = [(Path(row.path).stem, row.redundant) for row in find_rows()]
    assert rows == [("b", False), ("a", True)]


def test_of_equal_pixels_the_file_with_a_pixel_size_is_kept():
    os.utime(save_image("data/a.png", make_scene(0)), (0, 0))
    metadata = {"unit": "um"}
    tifffile.imwrite("data/b.tif", make_scene(0), imagej=True, resolution=(5, 5), metadata=metadata)
    assert [Path(row.path).stem for row in find_rows()] == ["b", "a"]


def test_a_symlink_is_never_first_and_a_hard_link_is_never_redundant():
    os.link(save_image("data/real.png", make_scene(0)), "data/second.png")
    os.symlink("real.png", "data/link.png")
    rows = [(Path(row.path).stem, row.redundant) for row in find_rows()]
    assert rows == [("real", False), ("link", True), ("second", False)]


def test_a_symlink_that_the_first_resolves_through_is_not_redundant():
    target = os.path.abspath(save_image("outside/real.png", make_scene(0)))
    os.mkdir("data"), os.symlink(target, "data/b.png"), os.symlink("b.png", "data/a.png")
    assert [row.redundant for row in find_rows()] == [False, False]


def test_a_single_edge_matches_only_an_identical_file():
    y, x = np.mgrid[:128, :128]
    for number, radius in enumerate([150, 165, 180, 200]):
        edge = np.tanh(np.hypot(x - 60 - radius, y - 16 * number - 40) - radius)
        noise = np.random.default_rng(number).normal(0, 3, edge.shape)
        save_image(f"data/{number}.png", (128 + 30 * edge + noise).astype("u1"))
    shutil.copy("data/0.png", "data/0 copy.png")
    assert find_groups(similar=True) == [["data/0.png", "data/0 copy.png"]]


def test_differently_filled_forms_do_not_match():
    def draw_form(seed):
        image = Image.new("L", (620, 870), 250)
        draw, rng = ImageDraw.Draw(image), np.random.default_rng(seed)
        draw.text((50, 40), "ORDER FORM", 0, font_size=48)
        for row in range(14):
            draw.rectangle((50, 150 + 44 * row, 570, 194 + 44 * row), outline=0, width=2)
            draw.text((60, 162 + 44 * row), f"Item number {row * 37}", 0, font_size=18)
            draw.text((440, 162 + 44 * row), str(rng.integers(10**5, 10**6)), 0, font_size=18)
        return image

    for seed in range(3):
        save_image(f"data/{seed}.png", draw_form(seed))
    reduced = draw_form(0).resize((434, 609), Image.Resampling.LANCZOS)
    save_image("data/0 small.jpg", reduced, quality=80)
    rows = [(row.path, row.redundant) for row in find_rows(similar=True)]
    assert rows == [("data/0.png", False), ("data/0 small.jpg", True)]


def test_against_lists_matches_in_both_directions_and_none_within_an_index():
    images = {
        "train/a": make_scene(0),
        "train/b": make_scene(1)[40:160, 60:220],
        "train/c": make_scene(2),
        "test/a": rotate_and_crop(make_scene(0), 50),
        "test/b": make_scene(1),
        "test/d": make_scene(3),
        "test/e": make_scene(3),
    }
    for name, pixels in images.items():
        save_image(f"{name}.png", pixels)
    for name in "train", "test":
        Index(f"{name}.h5").update(name, "tiles")
    rows = read_records("dupes", "--index", "test.h5", "--against", "train.h5")
    assert group_paths(rows) == [["test/a.png", "train/a.png"], ["test/b.png", "train/b.png"]]
    assert [row["index_path"] for row in rows] == ["test.h5", "train.h5"] * 2
    assert [row["redundant"] for row in rows] == [False, False, False, True]
    assert "itself" in run_expecting_error("dupes", "--index", "test.h5", "--against", "test.h5")


def test_against_lists_a_shared_or_linked_file_but_never_as_redundant():
    whole = make_scene(0, 480, 200)
    save_image("test/left.png", whole[:, :200]), save_image("test/right.png", whole[:, 280:])
    save_image("train/whole.png", whole), save_image("both/shared.png", make_scene(1))
    os.symlink(os.path.abspath(save_image("train/target.png", make_scene(2))), "test/link.png")
    for name in "train", "test":
        save_image(f"{name}/blank.png", np.zeros((40, 40), "u1"))
        Index(f"{name}.h5").update([name, "both"], "tiles")
    rows = Index("test.h5").dupes("train.h5")
    assert group_paths(row._asdict() for row in rows) == [
        ["both/shared.png", "both/shared.png"],
        ["test/blank.png", "train/blank.png"],
        ["test/left.png", "train/whole.png"],
        ["test/link.png", "train/target.png"],
        ["test/right.png", "train/whole.png"],
    ]
    assert [row.path for row in rows if row.redundant] == ["train/blank.png"]


@pytest.mark.parametrize("angle", [90, 31])
def test_a_jpeg_is_kept_over_its_lossless_rotation(angle):
    original = Image.open(save_image("data/b.jpg", make_scene(3), quality=92))
    save_image("data/a.png", original.rotate(angle, Image.Resampling.BICUBIC, expand=True))
    assert find_redundant_names() == ["a.png"]
