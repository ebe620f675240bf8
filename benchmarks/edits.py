"""Source images, small local edits and true copies, for `dupes`. No rotex code is used."""

import io
import itertools
import string

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

MIN_CHANGED_PIXELS, MIN_CHANGE_LEVELS = 8, 32  # an edit that changes less is drawn again
MICROGRAPH_SIDE = 256
DOCUMENT_SIZE = 480, 360
RESAMPLING_FILTERS = [Image.Resampling[name] for name in ("LANCZOS", "BICUBIC", "BILINEAR", "BOX")]


def draw_document(seed, serial_number="40718"):
    """Return a page of random words at 12 to 17 pixels, with a serial number among them."""
    rng = np.random.default_rng(seed)
    image = Image.new("L", DOCUMENT_SIZE, int(rng.choice([235, 245, 255])))
    draw, font_size = ImageDraw.Draw(image), int(rng.integers(12, 18))
    lines = range(20, DOCUMENT_SIZE[1] - 30, font_size + 9)
    serial_top = rng.choice(lines)
    for top in lines:
        lengths = rng.integers(2, 9, rng.integers(3, 9))
        words = ["".join(rng.choice(list(string.ascii_lowercase), n)) for n in lengths]
        text = (
            f"{words[0]} no. {serial_number} {words[1]}" if top == serial_top else " ".join(words)
        )
        draw.text((24, top), text, 20, font_size=font_size)
    return image


def load_sources(data, count):
    """Return `count` different images of each kind, by kind."""

    def sample_paths(pattern, path_count):
        paths = sorted(data.glob(pattern))
        return [paths[index] for index in np.linspace(0, len(paths) - 1, path_count, dtype=int)]

    def flatten_logo(path):
        logo = Image.open(path).convert("RGBA")
        return Image.alpha_composite(Image.new("RGBA", logo.size, "white"), logo).convert("RGB")

    def crop_micrograph(path):
        image = Image.open(path).convert("L")
        starts = (range(0, side - MICROGRAPH_SIDE + 1, MICROGRAPH_SIDE) for side in image.size)
        for x, y in itertools.product(*starts):
            yield image.crop((x, y, x + MICROGRAPH_SIDE, y + MICROGRAPH_SIDE))

    paths = sorted([*data.glob("micrographs/*"), *data.glob("particles/images/*")])
    crops = [crop for path in paths for crop in crop_micrograph(path) if np.std(crop) > 8]
    color_count = count * 2 // 5
    logos = sample_paths("colour-logos/*", color_count) + sample_paths(
        "logos/*", count - color_count
    )
    return {
        "photographs": [Image.open(p).convert("RGB") for p in sample_paths("photos/*/*", count)],
        "micrographs": crops[:: max(1, len(crops) // count)][:count],
        "documents": list(map(draw_document, range(count))),
        "logos": list(map(flatten_logo, logos)),
    }


def _draw_edit(image, kind, rng):
    edited, side = image.copy(), int(rng.integers(8, 15))
    x, y = (int(rng.integers(4, length - side - 4)) for length in image.size)
    box = x, y, x + side, y + side
    shifted = np.asarray(image.getpixel((x, y))) + rng.choice([-1, 1]) * rng.integers(40, 120)
    color = tuple(np.atleast_1d(shifted).clip(0, 255).tolist())
    match kind:
        case "speck":
            ImageDraw.Draw(edited).circle((x + 4, y + 4), int(rng.integers(2, 5)), color)
        case "scratch":
            ImageDraw.Draw(edited).line((x, y, x + side, y + rng.integers(side)), color)
        case "text":
            ImageDraw.Draw(edited).text((x, y), str(rng.integers(10, 100)), color, font_size=12)
        case "clone":
            left, top = (int(rng.integers(length - side)) for length in image.size)
            edited.paste(image.crop((left, top, left + side, top + side)), box)
        case "blur":
            edited.paste(image.filter(ImageFilter.GaussianBlur(3)).crop(box), box)
        case "tint":
            patch = np.array(image.crop(box), int)
            patch += [50, -25, 0] if image.mode == "RGB" else 40
            edited.paste(Image.fromarray(patch.clip(0, 255).astype(np.uint8)), box)
    return edited


def apply_local_edit(image, rng):
    """Return (kind, image) after one visible edit of at most 14 x 14 pixels."""
    while True:
        kind = rng.choice(["speck", "scratch", "text", "clone", "blur", "tint"])
        edited = _draw_edit(image, kind, rng)
        change = np.abs(np.atleast_3d(np.asarray(edited, int) - image)).max(2)
        if np.count_nonzero(change >= MIN_CHANGE_LEVELS) >= MIN_CHANGED_PIXELS:
            return str(kind), edited


def encode_image(image, image_format="PNG", **options):
    image.save(buffer := io.BytesIO(), image_format, **options)
    return buffer.getvalue()


def reduce_image(image, rng, scales):
    scale = rng.uniform(*scales)
    size = [round(side * scale) for side in image.size]
    return image.resize(size, RESAMPLING_FILTERS[rng.integers(len(RESAMPLING_FILTERS))])


def rotate_image(image, rng):
    """Rotate by a multiple of 90 degrees, or by any angle with padding; mirror a third."""
    image = ImageOps.mirror(image) if rng.random() < 1 / 3 else image
    angle = 90 * rng.integers(1, 4) if rng.random() < 1 / 3 else rng.uniform(0, 360)
    fill = str(rng.choice(["black", "white"]))
    return image.rotate(angle, Image.Resampling.BICUBIC, expand=True, fillcolor=fill)


def export_image(image, operation, rng, qualities, scales):
    """Return (suffix, bytes) of `image` after `operation`, as JPEG or otherwise compressed."""
    if operation == "reduced":
        image = reduce_image(image, rng, scales)
    elif operation == "rotated":
        image = rotate_image(image, rng)
    if operation == "lossless" or (operation != "recompressed" and rng.random() < 1 / 3):
        return "png", encode_image(image, compress_level=1)
    quality = int(rng.integers(*qualities, endpoint=True))
    if rng.random() < 1 / 5:
        return "webp", encode_image(image, "WEBP", quality=quality)
    return "jpg", encode_image(image, "JPEG", quality=quality)
