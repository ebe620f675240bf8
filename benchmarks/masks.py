"""The accuracy of the mask: on unmodified images, and on images with a synthetic surround."""

import io
import time

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont, ImageOps

from benchmarks import harness
from rotex_cli.imaging.discovery import list_images
from rotex_cli.imaging.loader import ImageLoader

TEXTURE_SETS = ["brodatz", "kth-tips", "sets/steel", "sets/leaves", "sets/leather", "sets/usptex"]
OTHER_SETS = ["sets/satellite", "sets/dtd", "sipi-rotated", "viewpoints", "defects", "photos"]
LOGO_SETS = ["logos", "colour-logos"]


def measure_unmodified(data_directory):
    harness.print_table_header(
        "Set", "Images", "Masked", "Masked pixels, %", "With a background", "Median time, ms"
    )
    for name in *TEXTURE_SETS, *OTHER_SETS, *LOGO_SETS, "micrographs":
        paths = [path for path in list_images(str(data_directory / name)) if "mask" not in path]
        fractions, background_count, seconds = [], 0, []
        for path in paths[:: harness.choose_sample_size(1, 6)]:
            image = ImageLoader().load_image(path)
            start_time = time.process_time()
            mask = image.mask
            seconds.append(time.process_time() - start_time)
            fractions.append(0 if mask is None else 1 - mask.mean())
            background_count += image.background is not None
        harness.print_table_row(
            name,
            len(fractions),
            np.count_nonzero(fractions),
            f"{100 * np.mean(fractions):.2f}",
            background_count,
            f"{1000 * np.median(seconds):.2f}",
        )


def add_caption(image, rng):
    intensity = int(rng.choice([0, 255, 60, 200]))
    height = max(16, round(image.height * rng.uniform(0.07, 0.2)))
    bar = Image.new("L", (image.width, height), intensity)
    font = ImageFont.load_default(max(10, height // 3))
    ImageDraw.Draw(bar).text((6, 3), "15.0 kV  x2,500  10 um", 255 * (intensity < 128), font)
    parts = [image, bar][:: rng.choice([1, -1])]
    coverage = np.vstack([np.full(part.size[::-1], 255 * (part is image), "u1") for part in parts])
    return Image.fromarray(np.vstack(parts)), Image.fromarray(coverage)


def make_editor_surround(transform):
    """`transform(image, amount, fill)` pads or rotates, with `amount` in [0, 1)."""

    def add_surround(image, rng):
        fill, amount = int(rng.choice([0, 255])), rng.random()
        return transform(image, amount, fill), transform(Image.new("L", image.size, 255), amount, 0)

    return add_surround


def make_rotation_surround(expand):
    return make_editor_surround(
        lambda image, amount, fill: image.rotate(
            3 + 84 * amount, Image.Resampling.BICUBIC, expand, fillcolor=fill
        )
    )


def make_aperture_surround(side_count=None, scale=1, blur=0):
    """The aperture is a circle, or a regular polygon with `side_count` sides."""

    def add_surround(image, rng):
        coverage = Image.new("L", image.size)
        center = image.width / 2, image.height / 2
        radius = scale * min(image.size) * rng.uniform(0.42, 0.5)
        if side_count:
            ImageDraw.Draw(coverage).regular_polygon((*center, radius), side_count, fill=255)
        else:
            ImageDraw.Draw(coverage).circle(center, radius, 255)
        coverage = coverage.filter(ImageFilter.GaussianBlur(blur * min(image.size)))
        surround = rng.normal(rng.uniform(2, 14), 1.5, image.size[::-1]).clip(0).astype(np.uint8)
        return Image.composite(image, Image.fromarray(surround), coverage), coverage

    return add_surround


# Each function returns the modified image, and an image that is 255 where the original is visible.
SURROUNDS = {
    "Caption, above or below": add_caption,
    "Two bars": make_editor_surround(
        lambda image, amount, fill: ImageOps.expand(image, (0, int(8 + 50 * amount)), fill)
    ),
    "Frame": make_editor_surround(
        lambda image, amount, fill: ImageOps.expand(image, int(8 + 50 * amount), fill)
    ),
    "Rotated, expanded canvas": make_rotation_surround(expand=True),
    "Rotated, same canvas": make_rotation_surround(expand=False),
    "Circular field": make_aperture_surround(),
    "Circular field, vignetted": make_aperture_surround(blur=0.015),
    "Circular field, cropped": make_aperture_surround(scale=1.2),
    "Octagonal field": make_aperture_surround(side_count=8),
}


def is_mask_correct(add_surround, gray, rng):
    """Whether the mask keeps under 10% of the surround and over 80% of the content."""
    image, coverage = add_surround(Image.fromarray(gray), rng)
    image.save(buffer := io.BytesIO(), "JPEG", quality=85)
    mask, coverage = ImageLoader().load_image(buffer.getvalue()).mask, np.asarray(coverage)
    if mask is None:
        return False
    return mask[coverage < 128].mean() < 0.1 and mask[coverage > 250].mean() > 0.8


def measure_synthetic(data_directory):
    groups = {"Textures": TEXTURE_SETS, "DTD": ["sets/dtd"], "Photographs": ["photos"]}
    harness.print_table_header("Correct masks, %", *groups)
    samples = []
    for names in groups.values():
        paths = [path for name in names for path in list_images(str(data_directory / name))]
        paths = paths[:: len(paths) // harness.choose_sample_size(200, 50)]
        images = map(ImageLoader(400).load_image, paths)
        samples.append(
            [image.gray for image in images if image.mask is None and image.background is None]
        )
    for name, add_surround in SURROUNDS.items():
        rng = np.random.default_rng(0)
        accuracies = [
            np.mean([is_mask_correct(add_surround, gray, rng) for gray in sample])
            for sample in samples
        ]
        harness.print_table_row(name, *(f"{100 * accuracy:.0f}" for accuracy in accuracies))


if __name__ == "__main__":
    harness.run_benchmarks(
        __doc__, {"unmodified": measure_unmodified, "synthetic": measure_synthetic}
    )
