"""Perturbations of query images: noise, rotation, scaling, cropping and translation."""

import math
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.errors import InvalidArgumentError
from rotex_cli.imaging import resampling
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.intensity import is_flat
from rotex_cli.imaging.masking import MIN_OPAQUE_ALPHA, ValidRegion
from rotex_cli.imaging.masking.background import (
    NOISE_LEVELS,
    RINGING_LEVELS,
    compute_absolute_difference,
)
from rotex_cli.validation import declare_field

type Pixels = NDArray[np.uint8]  # (H, W) or (H, W, 3)
type PixelTransform = Callable[[Pixels], Pixels]  # applies to each rendering of one image
type RgbColor = tuple[int, ...]
type PerturbationValues = str | float | np.number[Any] | Iterable[str | float]

SPECKLE_SIGMA = 64  # gray levels, for noise on a percentage of the pixels
MAX_AREA_GROWTH = 8  # of the frame of a rotated foreground object
# Per kind: the range of a plain number, the range of a percentage, and their description.
STRENGTH_RANGES = {
    "noise": ((0, 1000), (0, 100), "a sigma in grey levels, or a percentage of pixels such as 10%"),
    "rotate": ((-360, 360), None, "degrees from -360 to 360"),
    "scale": ((0.05, 4), (5, 400), "a scale factor from 0.05 to 4"),
    "crop": ((0.01, 8192), (1, 100), "the fraction of each side to keep (0.5 or 50%), or pixels"),
    "shift": ((0, 8192), None, "a number of pixels"),
}


class Strength(NamedTuple):
    value: float
    percent: bool


def parse_strengths(kind: str, values: PerturbationValues) -> tuple[Strength, ...]:
    """Return the unique strengths in a number, a comma-separated string, or several of either."""
    plain_range, percent_range, expected = STRENGTH_RANGES[kind]
    items: Any = values.ravel() if isinstance(values, np.ndarray) else values
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        items = [items]
    strengths = []
    for text in (part.strip() for item in items for part in str(item).split(",")):
        try:
            value = float(text.removesuffix("%"))
        except ValueError:
            value = math.nan
        allowed = percent_range if text.endswith("%") else plain_range
        if not allowed or not allowed[0] <= value <= allowed[1]:
            raise InvalidArgumentError(f"--{kind} cannot be {text!r}; give {expected}")
        strengths.append(Strength(value, text.endswith("%")))
    return tuple(dict.fromkeys(strengths))


def declare_strengths() -> Any:
    """Declare an options field whose name is a key of `STRENGTH_RANGES`."""
    return declare_field(parse_strengths, ())


@dataclass(frozen=True)
class Perturbation:
    """A callable that perturbs an image, with randomness from `seed` and the image's ID."""

    kind: str = "clean"
    value: float = 0
    percent: bool = False
    seed: int = 0

    def __str__(self) -> str:
        if self.kind == "clean":
            return self.kind
        return f"{self.kind}={self.value:g}{'%' if self.percent else ''}"

    def __call__(self, image: MaskedImage, image_id: int) -> MaskedImage:
        if self.kind == "clean":
            return image
        rng = np.random.default_rng((self.seed, image_id, zlib.crc32(str(self).encode())))
        is_noise = self.kind == "noise"
        transform = (self._make_noise if is_noise else self._make_warp)(image, rng)
        gray = transform(image.gray)
        color = None if image.color is None else transform(image.color)
        rgb = None if image.rgb is None else transform(image.rgb)
        region = None  # an image with no mask is masked anew, as a saved query would be
        if (mask := image.mask) is not None:
            if not is_noise:
                mask = transform(mask.view(np.uint8) * np.uint8(255)) >= MIN_OPAQUE_ALPHA
            region = ValidRegion(mask if mask.any() and not mask.all() else None)
        pixel_size = image.pixel_size and image.pixel_size * image.downscale_factor
        if pixel_size and self.kind == "scale":
            pixel_size /= self._fraction
        size = gray.shape[1], gray.shape[0]
        return MaskedImage(gray, size, is_flat(gray), color, image.page, rgb, pixel_size, region)

    @property
    def _fraction(self) -> float:
        return self.value / 100 if self.percent else self.value

    def _make_noise(self, image: MaskedImage, rng: np.random.Generator) -> PixelTransform:
        """Return a transform that adds one noise field, area-averaged for a smaller rendering."""
        shape = image.gray.shape
        is_affected = rng.random(shape) < self._fraction if self.percent else 1
        noise = rng.normal(0, SPECKLE_SIGMA if self.percent else self.value, shape) * is_affected

        def add_noise(pixels: Pixels) -> Pixels:
            offsets = noise
            if pixels.shape[:2] != shape:
                clipped = (image.gray + noise).clip(0, 255) - image.gray
                size = pixels.shape[1], len(pixels)
                offsets = np.asarray(Image.fromarray(clipped).resize(size, Image.Resampling.BOX))
            offsets = offsets[..., None] if pixels.ndim == 3 else offsets
            return np.rint(pixels + offsets).clip(0, 255).astype(np.uint8)

        return add_noise

    def _make_warp(self, image: MaskedImage, rng: np.random.Generator) -> PixelTransform:
        """Return a transform that crops, rotates, scales or shifts every rendering equally."""
        position, level = rng.random(2), image.background
        corner = None if level is None else _find_background_corner(image.gray, level)
        is_rotation = self.kind == "rotate"
        can_grow = level is not None and is_rotation and _touches_border(image.gray, level)

        def warp_pixels(pixels: Pixels) -> Pixels:
            height, width = pixels.shape[:2]
            relative_size = height / len(image.gray)
            if self.kind == "crop":
                return _crop_pixels(pixels, self._fraction, relative_size, position)
            background = None if level is None else (level,) * 3
            if corner is not None and pixels.ndim == 3:
                background = tuple(pixels[corner].tolist())
            if is_rotation:
                return _rotate_pixels(pixels, self.value, background, can_grow)
            if self.kind == "scale":
                content, left = resampling.resize_image(pixels, self._fraction), None
            else:
                content = pixels[:, : max(1, width - round(self.value * relative_size))]
                left = width - content.shape[1]
            if background is None:
                return content
            return _paste_on_background(content, (width, height), background, left)

        return warp_pixels


def _find_background_corner(gray: Pixels, level: int) -> tuple[int, int] | None:
    """Return the index of a corner pixel that has the background intensity `level`, if any."""
    corners = (0, 0), (0, -1), (-1, 0), (-1, -1)
    return next((index for index in corners if abs(int(gray[index]) - level) <= NOISE_LEVELS), None)


def _touches_border(gray: Pixels, level: int) -> bool:
    """Return whether any border pixel differs from the background intensity `level`."""
    borders = gray[[0, -1]], gray[:, [0, -1]]
    return any(compute_absolute_difference(side, level).max() > RINGING_LEVELS for side in borders)


def _crop_pixels(
    pixels: Pixels, size: float, relative_size: float, position: NDArray[Any]
) -> Pixels:
    """Return a window at the fractional (y, x) `position`.

    `size` is a fraction of each side or, above 1, a length that `relative_size` converts to pixels.
    """
    window = []
    for side, fraction in zip(pixels.shape[:2], position, strict=True):
        length = max(1, round(side * size if size <= 1 else min(side, size * relative_size)))
        start = int(fraction * (side - length + 1))
        window.append(slice(start, start + length))
    return pixels[tuple(window)]


def _rotate_pixels(
    pixels: Pixels, degrees: float, background: RgbColor | None, can_grow: bool
) -> Pixels:
    """Rotate an object on its `background`, or else crop the rotated image to exclude padding."""
    height, width = pixels.shape[:2]
    if background is not None:
        outer_width, outer_height = resampling.compute_rotated_bounds(degrees, width, height)
        if can_grow and outer_width * outer_height <= MAX_AREA_GROWTH * width * height:
            width, height = round(outer_width), round(outer_height)
        return resampling.rotate_image(pixels, degrees, (width, height), background=background)
    is_transposed = abs(math.sin(math.radians(degrees))) > math.sqrt(0.5)
    size = (height, width) if is_transposed else (width, height)
    outer_width, outer_height = resampling.compute_rotated_bounds(degrees, *size)
    scale = min(width / outer_width, height / outer_height) + 1e-9
    cropped_size = max(1, int(size[0] * scale)), max(1, int(size[1] * scale))
    return resampling.rotate_image(pixels, degrees, cropped_size)


def _paste_on_background(
    pixels: Pixels, size: tuple[int, int], background: RgbColor, left: int | None
) -> Pixels:
    """Return a frame of (width, height) `size` with `pixels` centered, or at column `left`."""
    content = Image.fromarray(pixels)
    frame = Image.new(content.mode, size, background if pixels.ndim == 3 else background[0])
    left = -((content.width - size[0]) // 2) if left is None else left
    frame.paste(content, (left, -((content.height - size[1]) // 2)))
    return np.asarray(frame)
