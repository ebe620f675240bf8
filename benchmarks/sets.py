"""The evaluation sets, made from the source images by `rotex crops` and plain tiling."""

import multiprocessing
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import measure_rotex
from rotex_cli.arrays import sample_evenly

CENTER_REGION = "64,64,512,512"
REAL_SET_NAMES = "steel", "leaves", "leather", "satellite", "usptex", "dtd"
COLOR_CAST_GAINS = 1.1, 1, 0.85  # a warm lamp's gains on red, green and blue


def list_brodatz_pages(data, list_name="brodatz-44.txt"):
    return [data / "brodatz" / f"{name}.png" for name in (data / list_name).read_text().split()]


def list_files(directory):
    return sorted(
        path for path in Path(directory).rglob("*") if path.is_file() and path.suffix != ".h5"
    )


def get_class_and_stem(path):
    """Return the class and the file stem, which a copy in another format shares."""
    return Path(path).with_suffix("").parts[-2:]


def make_color_cast_set(directory):
    """Return a copy of the set in `directory`, multiplied by `COLOR_CAST_GAINS`."""
    for path in list_files(directory):
        label, stem = get_class_and_stem(path)
        if not (output_path := Path("cast", directory.name, label, f"{stem}.png")).exists():
            output_path.parent.mkdir(parents=True, exist_ok=True)
            pixels = np.asarray(Image.open(path).convert("RGB")) * np.float32(COLOR_CAST_GAINS)
            Image.fromarray(np.rint(pixels).clip(0, 255).astype("u1")).save(
                output_path, compress_level=0
            )
    return Path("cast", directory.name)


def make_crop_set(sources, directory, count, region, seed=0, *options):
    if not Path(directory).exists():
        measure_rotex(
            "crops",
            *sources,
            directory,
            "--per-class",
            count,
            "--region",
            region,
            "--seed",
            seed,
            "--equalize",
            *options,
        )
    return directory


def make_brodatz_44(data, sigma):
    """Return directories of clean training crops, and of test crops with noise of `sigma`."""
    noise_options = ["--noise", sigma] if sigma else []
    pages = list_brodatz_pages(data)
    return (
        make_crop_set(pages, "b44/train", 15, CENTER_REGION),
        make_crop_set(pages, f"b44/test{sigma}", 15, CENTER_REGION, 1, *noise_options),
    )


def make_brodatz_112(data):
    """Return directories of crops of each page's left half, and of its right half."""
    regions = {"train": "0,0,320,640", "test": "320,0,320,640"}
    return [
        make_crop_set([data / "brodatz"], f"b112/{name}", 6, region, seed)
        for seed, (name, region) in enumerate(regions.items())
    ]


def make_sipi(data):
    """Return directories of 16 tiles of each unrotated scan, and 8 of each rotated one."""
    rng = np.random.default_rng(0)
    for path in list_files(data / "sipi-rotated"):
        name, angle, _ = path.name.split(".")
        tiles = (
            np.asarray(Image.open(path))
            .reshape(4, 128, 4, 128)
            .swapaxes(1, 2)
            .reshape(16, 128, 128)
        )
        directory = Path("sipi", "train" if angle == "000" else "test", name)
        directory.mkdir(parents=True, exist_ok=True)
        for index in rng.permutation(16)[: 16 if angle == "000" else 8]:
            Image.fromarray(tiles[index]).save(directory / f"{angle}-{index}.png")
    return "sipi/train", "sipi/test"


def _save_synthetic_texture(path):
    from rotex_cli.synthetic import generate_texture

    Image.fromarray(generate_texture(int(path.stem), 0, 128)).save(path, compress_level=1)


def make_synthetic_set(count):
    """Return a directory of `count` distinct 128-pixel textures, in 100 subdirectories."""
    directory = Path(f"generated{count}")
    if not directory.exists():
        for label in range(100):
            (directory / str(label)).mkdir(parents=True)
        with multiprocessing.get_context("spawn").Pool() as pool:
            pool.map(
                _save_synthetic_texture,
                [directory / f"{index % 100}/{index}.png" for index in range(count)],
            )
    return directory


def make_small_files(data):
    """Return a directory of 2,640 PNGs of 128 pixels."""
    return make_crop_set(list_brodatz_pages(data), "small", 60, CENTER_REGION)


def make_medium_photos(data, count):
    """Return a directory of `count` photographs, resized to the area of 400 x 300 pixels."""
    directory, sources = Path(f"photos{count}"), list_files(data / "photos")
    for index in sample_evenly(len(sources), count):
        path = directory.joinpath(*sources[index].parts[-2:])
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.open(sources[index]).convert("RGB")
            scale = (400 * 300 / (image.width * image.height)) ** 0.5
            size = [round(side * scale) for side in image.size]
            image.resize(size, Image.Resampling.LANCZOS).save(path, quality=90)
    return directory


def make_large_files(data, count=60):
    """Return a directory of 12-megapixel JPEGs: mosaics of tinted pages, with sensor noise."""
    rng, sources = np.random.default_rng(0), list_files(data / "brodatz")
    for index in range(count):
        path = Path("large", f"class{index % 4}", f"{index}.jpg")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            canvas = Image.new("RGB", (4000, 3000))
            for cell in range(12):
                gray = np.asarray(Image.open(rng.choice(sources)).convert("L").resize((1000, 1000)))
                tinted = gray[..., None] * rng.uniform(0.4, 0.9, 3) + rng.normal(
                    12, 2, (1000, 1000, 1)
                )
                canvas.paste(
                    Image.fromarray(tinted.astype(np.uint8)), (cell % 4 * 1000, cell // 4 * 1000)
                )
            canvas.save(path, quality=90)
    return "large"


def make_smooth_files(data, count=60):
    """Return a directory of 12-megapixel JPEGs with no fine detail, which decode fastest."""
    Path("smooth").mkdir(exist_ok=True)
    for index, source in enumerate(list_files(data / "photos")[::18][:count]):
        if not (path := Path("smooth", f"{index}.jpg")).exists():
            Image.open(source).convert("RGB").resize((4000, 3000)).save(path, quality=90)
    return "smooth"
