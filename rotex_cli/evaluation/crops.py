"""The `crops` pipeline: randomly rotated, labeled samples, as in Fountain, Tan and Baker."""

import math
import os
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rotex_cli.errors import InvalidArgumentError, UnreadableImageError
from rotex_cli.evaluation.perturbations import Perturbation, Strength, declare_strengths
from rotex_cli.imaging import resampling
from rotex_cli.imaging.discovery import list_images, split_page_suffix
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.limits import MAX_PIXELS
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.imaging.region import Region
from rotex_cli.imaging.save import save_png
from rotex_cli.pipelines.options import declare_region
from rotex_cli.validation import ValidatedOptions, declare_flag, declare_integer


@dataclass(frozen=True, kw_only=True)
class CropOptions(ValidatedOptions):
    """The options of `rotex crops`."""

    per_class: int = declare_integer(30, minimum=1)
    size: int = declare_integer(128, minimum=8)
    equalize: bool = declare_flag()
    noise: Sequence[Strength] = declare_strengths()
    seed: int = declare_integer(0)
    region: Region | None = declare_region()

    def check_combinations(self) -> None:
        if len(self.noise) > 1:
            raise InvalidArgumentError(f"--noise has {len(self.noise)} values; give one")


def _assign_labels(sources: Sequence[str], output_directory: Path) -> dict[str, str]:
    """Map each image path to its path below the common directory, without a unique suffix."""
    paths = {os.path.abspath(path): path for source in sources for path in list_images(source)}
    paths = {
        absolute: path
        for absolute, path in paths.items()
        if not Path(absolute).is_relative_to(output_directory.absolute())
    }
    if not paths:
        raise InvalidArgumentError(
            f"no images found in {', '.join(sources)}; name image files or their directory"
        )
    root = os.path.commonpath([os.path.dirname(absolute) for absolute in paths])
    names = {path: os.path.relpath(absolute, root) for absolute, path in paths.items()}
    stem_counts = Counter(os.path.splitext(name)[0] for name in names.values())
    return {
        path: stem if stem_counts[stem := os.path.splitext(name)[0]] == 1 else name
        for path, name in names.items()
    }


def _write_page_crops(
    image: MaskedImage, label: str, output_directory: str, options: CropOptions
) -> Iterator[str]:
    size, min_side = options.size, math.ceil(options.size * math.sqrt(2))
    if min(image.gray.shape) < min_side:
        raise UnreadableImageError(
            f"rotated crops of {size} pixels need {min_side} on each side, but the image is "
            f"{image.size[0]} x {image.size[1]}; use a smaller --size"
        )
    label_seed = zlib.crc32(os.fsencode(label))
    rng = np.random.default_rng([options.seed, label_seed])
    for number in range(options.per_class):
        crop = resampling.sample_rotated_crop(image.gray, size, rng)
        if options.equalize:
            crop = resampling.equalize_histogram(crop)
        for strength in options.noise:
            add_noise = Perturbation("noise", *strength, options.seed)
            crop = add_noise(MaskedImage(crop, (size, size)), label_seed + number).gray
        path = Path(output_directory, label, f"{Path(label).name}_{number:03d}.png")
        save_png(path, crop)
        yield str(path)


def write_crops(
    sources: Sequence[str], output_directory: str, options: CropOptions
) -> Iterator[str | UnreadableImageError]:
    """Write `output_directory`/LABEL/NAME_000.png and so on for each image or page in `sources`.

    Yields each written path, or the error for a file that is unreadable or too small.
    """
    loader = ImageLoader(MAX_PIXELS, region=options.region)
    requested = [split_page_suffix(source) for source in sources]
    labels = _assign_labels([source for source, _ in requested], Path(output_directory))
    for path, label in labels.items():
        pages = dict.fromkeys(page for source, page in requested if source == path)
        try:
            images: Iterable[MaskedImage] = (
                (loader.load_image(path, page) for page in pages)
                if pages and None not in pages
                else loader.load_pages(path)
            )
            for image in images:
                page_label = f"{label}-{image.page}" if image.page else label
                yield from _write_page_crops(image, page_label, output_directory, options)
        except UnreadableImageError as error:
            yield UnreadableImageError(f"{path}: {error}")
