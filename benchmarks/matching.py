"""Accuracy of `locate` and `query --angles`, through the command."""

import shutil
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import sets, transforms
from benchmarks.harness import (
    build_fresh_index,
    choose_sample_size,
    measure_rotex,
    print_table_header,
    print_table_row,
    read_records,
    run_benchmarks,
)
from benchmarks.transforms import compute_angle_error

DIRECTIONAL = "bark", "brick", "leather", "raffia", "straw", "water", "weave", "wood", "wool"


def recreate_directory(directory):
    shutil.rmtree(directory, ignore_errors=True)
    Path(directory).mkdir()


def save_crops(paths, count, scales=(0.8, 1.25), **options):
    """Write `count` crops to ./crops, and return each file's (source path, `Crop`) by its path."""
    recreate_directory("crops")
    crops = transforms.sample_crops(
        paths, count, np.random.default_rng(7), scales=scales, **options
    )
    for index, (_, crop) in enumerate(crops):
        Image.fromarray(crop.pixels).save(f"crops/{index}.png")
    return {f"crops/{index}.png": crop for index, crop in enumerate(crops)}


def build_photo_index(data, name, *arguments):
    """Index the photographs, reusing their descriptors, and then update with `arguments`."""
    measure_rotex("index", data / "photos", "-m", "tiles", "--index", "photo-tiles.h5")
    shutil.copy("photo-tiles.h5", name)
    measure_rotex("index", *arguments, "--index", name)
    return "--index", name


def measure_crop_accuracy(data):
    photos, count = sets.list_files(data / "photos"), choose_sample_size(400, 200)
    index_option = build_photo_index(data, "all.h5")
    print_table_header(f"{count} rotated 128-pixel crops", "Percent correct")
    cases = {
        "Scale 0.8 to 1.25": {},
        "With noise of sigma 30": {"noise": 30},
        "Mirrored": {"mirrored": True},
        "Scale 0.5 to 2": {"scales": (0.5, 2)},
        "Tilted by 0 to 40 degrees": {"make_crop": transforms.make_tilted_crop},
        "Tilted by 35 to 40 degrees": {"make_crop": transforms.make_tilted_crop, "tilts": (35, 40)},
    }
    for name, options in cases.items():
        crops, correct_count = save_crops(photos, count, **options), 0
        for row in read_records("locate", "crops", "-n", 1, *index_option):
            path, crop = crops[row["query"]]
            correct_count += (
                path.samefile(row["path"])
                and np.hypot(*np.subtract(row["center"], crop.center)) <= 3
                and compute_angle_error(row["angle"], crop.angle) <= 2
                and row["mirrored"] == crop.mirrored
            )
        print_table_row(name, 100 * correct_count / count)


def measure_false_matches(data):
    photos, count = sets.list_files(data / "photos")[::5], choose_sample_size(400, 200)
    exclusions = (f"--exclude={path.parent.name}/{path.name}" for path in photos)
    index_option = build_photo_index(data, "others.h5", *exclusions)
    print_table_header(f"{count} crops of photographs outside the index", "Percent matched")
    for noise in 0, 30:
        crops = save_crops(photos, count, noise=noise)
        rows = read_records("locate", "crops", "-n", 1, *index_option)
        print_table_row(f"With noise of sigma {noise}", 100 * len(rows) / count)
        for row in rows:
            print(f"<!-- {crops[row['query']][0]} ~ {row['path']} {row['confidence']} -->")


def measure_viewpoints(data):
    references = sorted(data.glob("viewpoints/*/img1.jpg"))
    index_option = build_photo_index(data, "views.h5", *references)
    print_table_header("Real views among 1,100 photographs", "Located, of 5", "Missed")
    for reference in references:
        missed = {str(reference.with_name(f"img{number}.jpg")): number for number in range(2, 7)}
        for row in read_records("locate", *missed, "-n", 1, *index_option):
            homography = np.loadtxt(reference.with_name(f"H1to{missed[row['query']]}p.txt"))
            center = np.divide(Image.open(row["query"]).size, 2)
            expected = transforms.map_points(np.linalg.inv(homography), [center])
            if reference.samefile(row["path"]) and np.linalg.norm(expected - row["center"]) <= 10:
                del missed[row["query"]]
        names = ", ".join(f"img{number}" for number in missed.values())
        print_table_row(reference.parent.name, 5 - len(missed), names)


def mount_on_card(logo, rng):
    """Composite `logo` onto a light color, with a margin of 10%."""
    margin = max(logo.size) // 10
    size = [side + 2 * margin for side in logo.size]
    card = Image.new("RGBA", size, tuple(rng.integers(170, 256, 3).tolist()))
    card.alpha_composite(logo.convert("RGBA"), (margin, margin))
    return card


def measure_clutter(data):
    """Locate indexed images that are pasted in perspective onto a scene that is not indexed."""
    logos, count = sets.list_files(data / "colour-logos"), choose_sample_size(20, 8)
    index_option = build_photo_index(data, "clutter.h5", *logos)
    scenes, centers = (
        sorted(data.glob("viewpoints/*/img1.jpg")),
        [(170, 170), (630, 170), (400, 430)],
    )
    print_table_header(f"Within {count} scenes of 800 x 600", "Found", "Other rows")
    for name, paths, prepare_image in (
        ("Three photographs", sets.list_files(data / "photos"), None),
        ("Three logos, each on a tinted card", logos, mount_on_card),
        ("Three logos, directly on the scene", logos, None),
    ):
        recreate_directory("scenes")
        rng, true_corners = np.random.default_rng(7), {}
        for number in range(count):
            scene = Image.open(scenes[number % len(scenes)]).convert("RGB").resize((800, 600))
            for center, path in zip(centers, rng.choice(paths, 3, False), strict=True):
                image = prepare_image(Image.open(path), rng) if prepare_image else Image.open(path)
                true_corners[f"scenes/{number}.jpg", path] = transforms.paste_in_perspective(
                    scene, image, center, rng.uniform(150, 260), rng
                )
            scene.save(f"scenes/{number}.jpg", quality=85)
        rows, correct_count = read_records("locate", "scenes", *index_option), 0
        for row in rows:
            expected = true_corners.get((row["query"], Path(row["path"]).resolve()), np.inf)
            offset = np.mean(row["query_corners"] - np.asarray(expected), 0)
            correct_count += np.abs(offset).max() <= 5
        print_table_row(name, f"{correct_count} of {len(true_corners)}", len(rows) - correct_count)


def measure_angles(data):
    scans, errors = sets.list_files(data / "sipi-rotated"), defaultdict(list)
    build_fresh_index("scans.h5", *(p for p in scans if ".000." in p.name), "-m", "texture")
    rotated = (path for path in scans if ".000." not in path.name)
    for row in read_records("query", *rotated, "-n", 13, "--angles", "--index", "scans.h5"):
        name, angle, _ = Path(row["query"]).name.split(".")
        if row["label"] == name and row["angle"] is None:
            errors[name].append(np.nan)
        elif row["label"] == name:
            errors[name].append(compute_angle_error(row["angle"], int(angle), row["period"]))
    print_table_header("`--angles` on SIPI", "Median error, degrees", "Null")
    for title, names in (
        ("Nine directional textures", DIRECTIONAL),
        ("The other four", errors.keys() - set(DIRECTIONAL)),
    ):
        values = np.concatenate([errors[name] for name in names])
        null_count = f"{np.isnan(values).sum()} of {len(values)}"
        print_table_row(title, float(np.nanmedian(values)), null_count)


if __name__ == "__main__":
    tables = {
        "crops": measure_crop_accuracy,
        "false-matches": measure_false_matches,
        "viewpoints": measure_viewpoints,
        "clutter": measure_clutter,
        "angles": measure_angles,
    }
    run_benchmarks(__doc__, tables)
