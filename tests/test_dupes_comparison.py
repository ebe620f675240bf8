"""The full-resolution comparison that separates copies from near-duplicates."""

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter

from benchmarks import edits
from rotex_cli.imaging.native import read_native_pages
from rotex_cli.pipelines.dupes.comparison.channels import NativeImage
from rotex_cli.pipelines.dupes.comparison.copies import ImageComparison
from rotex_cli.pipelines.dupes.comparison.jpeg import JpegCodec
from rotex_cli.registration.transform import Transform, make_scaling
from samples import make_logo, make_scene, make_texture, save_image

seeds = st.integers(0, 999)
SCENE = make_scene(0, 200, 160)


def read_image(source):
    page = next(read_native_pages(source))
    return NativeImage(page, JpegCodec.read_header(source) if page.format == "JPEG" else None)


def compare_images(candidate, reference, transform=None):
    """Compare two paths or arrays, which show the same frame unless `transform` is given."""
    images = read_image(candidate), read_image(reference)
    scale = complex(*np.divide(images[1].size, images[0].size))
    return ImageComparison(*images, transform or make_scaling(scale))


def is_redundant(*arguments):
    comparison = compare_images(*arguments)
    return comparison.is_copy and comparison.has_same_color


def export_image(image, operation, rng):
    suffix, data = edits.export_image(image, operation, rng, (75, 95), (0.6, 0.9))
    with open(path := f"export.{suffix}", "wb") as file:
        file.write(data)
    return path


@given(seeds, st.sampled_from(["lossless", "recompressed", "reduced"]))
def test_an_export_is_redundant_unless_either_image_is_edited(seed, operation):
    original = Image.fromarray(make_scene(seed % 4, 200, 160))
    _, edited = edits.apply_local_edit(original, rng := np.random.default_rng(seed))
    path = export_image(original, operation, rng)
    assert is_redundant(path, original) and not is_redundant(path, edited)
    assert not is_redundant(export_image(edited, operation, rng), original)


@settings(max_examples=6)
@given(seeds, st.sampled_from(["lossless", "recompressed", "reduced"]))
def test_two_digits_of_a_serial_number_are_a_difference(seed, operation):
    original, edited = (edits.draw_document(seed, number) for number in ("40718", "40916"))
    path = export_image(edited, operation, np.random.default_rng(seed))
    assert compare_images(path, original).differences.box.size[0] < 50


def test_a_small_difference_is_found_anywhere_in_a_large_image():
    original = np.tile(make_texture(), (5, 7))
    edited = original.copy()
    edited[1021:1027, 1533:1539] ^= 64
    assert is_redundant(save_image("copy.jpg", original, quality=90), original)
    box = compare_images(save_image("edited.jpg", edited, quality=90), original).differences.box
    assert box == pytest.approx((1533, 1021, 1539, 1027), abs=8)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
def test_one_changed_pixel_between_lossless_files_is_a_difference(dtype):
    noise = np.random.default_rng(0).integers(0, 200, SCENE.shape)
    original = SCENE if dtype == "u1" else (SCENE * 200.0 + noise).astype(dtype)
    edited = original.copy()
    edited[70, 90] += 5
    assert is_redundant(original.copy(), original)
    assert compare_images(edited, original).differences.box == (90, 70, 91, 71)


@pytest.mark.parametrize(
    ("resampling", "name", "options"),
    [
        ("LANCZOS", "large.png", {}),
        ("NEAREST", "large.png", {}),
        ("BILINEAR", "large.jpg", {"quality": 95}),
        ("BICUBIC", "large.jpg", {"quality": 40}),
        ("BICUBIC", "large.webp", {"quality": 80}),
    ],
)
@pytest.mark.parametrize("original_name", ["original.png", "original.jpg"])
def test_an_upscaled_export_has_no_more_detail(resampling, name, options, original_name):
    original = Image.open(save_image(original_name, SCENE, quality=85))
    save_image(name, original.resize((400, 320), Image.Resampling[resampling]), **options)
    assert is_redundant(name, original_name)


@pytest.mark.parametrize("scale", [0.5, 0.9])
def test_an_original_has_more_detail_than_its_sharpened_reduction(scale):
    original = Image.open(save_image("original.jpg", SCENE, quality=80))
    reduced = original.resize((int(200 * scale), int(160 * scale)), Image.Resampling.LANCZOS)
    assert (
        compare_images("original.jpg", reduced.filter(ImageFilter.UnsharpMask(1, 60))).detail_order
        == 1
    )


def test_added_noise_is_explained_and_is_not_detail():
    noisy = np.rint(SCENE + np.random.default_rng(0).normal(0, 4, SCENE.shape)).astype("u1")
    assert is_redundant(noisy, SCENE)


def test_depth_and_color_are_content():
    deep = SCENE * np.uint16(256) + np.random.default_rng(0).integers(0, 256, SCENE.shape, "u2")
    color = np.dstack([SCENE, SCENE // 2, 255 - SCENE])
    for richer in deep, color:
        assert not compare_images(richer, SCENE).is_copy and compare_images(SCENE, richer).is_copy
    assert is_redundant(SCENE * np.uint16(257), SCENE)


@pytest.mark.parametrize(("gain", "offset"), [(2, 0), (1.01, 0), (1, 20)])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_deep_intensities_are_compared_at_full_depth(gain, offset, dtype):
    original = SCENE * 100.0 + np.random.default_rng(0).integers(0, 100, SCENE.shape)
    changed = (gain * original + offset).astype(dtype)
    assert not compare_images(changed, original.astype(dtype)).has_same_color


def test_missing_float_samples_are_a_difference():
    with_hole = (original := SCENE.astype("f4")).copy()
    with_hole[50:54, 60:64] = np.nan
    assert is_redundant(with_hole, with_hole.copy())
    assert not is_redundant(with_hole, original) and not is_redundant(original, with_hole)


def test_every_band_of_a_multispectral_file_is_compared():
    cube = np.dstack([SCENE // divisor for divisor in range(1, 7)])
    for name in "a.tif", "b.tif":
        tifffile.imwrite(name, cube, photometric="minisblack", planarconfig="contig")
        cube[40:46, 40:46, 5] += 30
    assert is_redundant("a.tif", "a.tif") and not is_redundant("b.tif", "a.tif")


def test_alpha_is_content_and_so_is_color_under_it():
    logo = np.dstack([np.zeros((128, 128), "u1"), make_logo(0)])
    flattened = save_image("flattened.jpg", 255 - make_logo(0), quality=90)
    assert is_redundant(flattened, logo) and not is_redundant(logo, 255 - make_logo(0))
    packed = np.dstack([SCENE[:128, :128], make_logo(0)])
    edited = packed.copy()
    edited[4:10, 4:10, 0] ^= 64
    assert is_redundant(packed, packed.copy()) and not is_redundant(edited, packed)


def test_plain_padding_is_not_content_but_a_caption_or_a_thin_strip_is():
    padded, shift = np.pad(SCENE, 30), Transform.from_affine(1, 0, -30 - 30j)
    assert is_redundant(padded, SCENE, shift)
    cv2.putText(padded, "7", (5, 20), cv2.FONT_HERSHEY_PLAIN, 1, 255)
    assert compare_images(padded, SCENE, shift).differences == (None, True)
    assert is_redundant(SCENE[:, :-2], SCENE, Transform())
    assert not is_redundant(SCENE, SCENE[:, :-2], Transform())


def test_different_periods_of_a_repeating_texture_are_not_copies():
    y, x = np.mgrid[:160, :160]
    weave = 128 + 45 * np.sin(x * np.pi / 5) * np.sin(y * np.pi / 5)
    first, second = (weave + (make_texture(1, sample, 160) - 128.0) / 4 for sample in (0, 1))
    assert not is_redundant(first.astype("u1"), second.astype("u1"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_simulation_reproduces_the_file_under_any_exif_orientation(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in "a.png", "a.jpg":
        save_image(name, SCENE[:155, :197], exif=exif, quality=60)
    lossless, lossy = read_image("a.png"), read_image("a.jpg")
    simulated = lossy.jpeg.simulate_compression(lossless.page.samples[21:, 35:], 35, 21)
    error = np.abs(simulated - lossy.page.samples[21:, 35:].astype(int))
    assert error[16:-16, 16:-16].mean() < 0.5
