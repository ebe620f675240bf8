"""docs/guides/cleaning.md, run as printed."""

from pathlib import Path

from guides import get_column, run_guide
from samples import STYLES, make_texture, rotate_and_crop, save_image


def test_the_guide_finds_each_planted_fault():
    for name in "bark", "matting", "maze":
        for number in range(8):
            directory = "test" if number == 7 else "train"
            save_image(f"{directory}/{name}/{number}.png", make_texture(STYLES[name], number, 160))
    rotated = rotate_and_crop(make_texture(STYLES["bark"], 2, 160), 33, 112)
    save_image("train/bark/copy.jpg", rotated, quality=90)
    save_image("test/maze/leak.png", make_texture(STYLES["maze"], 3, 160)[:, ::-1])
    save_image("train/matting/misfiled.png", make_texture(STYLES["maze"], 20, 160))
    Path("train/bark/truncated.png").write_bytes(Path("train/bark/0.png").read_bytes()[:900])
    get_rows = run_guide("cleaning.md")

    assert any("truncated.png" in line for line in get_column(get_rows("rotex info"), 0))
    assert get_column(get_rows("--against"), 1) == ["train/maze/3.png", "test/maze/leak.png"]
    assert get_column(get_rows("copies.html"), 1) == ["train/bark/2.png", "train/bark/copy.jpg"]
    assert Path("redundant.txt").read_text() == "train/bark/copy.jpg\n"
    assert list(Path().rglob("copy.jpg")) == [Path("removed/train/bark/copy.jpg")]
    suspects = [row[:2] for row in get_rows("--audit")]
    assert suspects == [["train/matting/misfiled.png", "maze"]]
    classes_by_group = {}
    for group, path, *_ in get_rows("rotex group"):
        name = "maze" if "misfiled" in path else path.split("/")[1]
        classes_by_group.setdefault(group, set()).add(name)
    assert sorted(map(sorted, classes_by_group.values())) == [["bark"], ["matting"], ["maze"]]
