"""The default query (`texture+color`) on composite, masked, rescaled and colored images."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageOps

from rotex_cli import Index
from rotex_cli.features import registry
from rotex_cli.imaging.loader import ImageLoader
from samples import STYLES, make_logo, make_texture, save_image
from shell import read_records, run_expecting_error, run_rotex

RED, BLUE, GRAY = (1, 0.3, 0.3), (0.3, 0.5, 1), (0.6, 0.6, 0.6)


def build_index(images, directory="images"):
    for name, pixels in images.items():
        save_image(f"{directory}/{name}.png", pixels)
    index = Index(f"{directory}.h5")
    index.update(directory, "texture+color", jobs=1)
    return index


def query_distances(index, query, method=None, **options):
    """Return the distance of each file stem, closest first."""
    return {Path(m.path).stem: m.distance for m in index.query(query, method, 99, **options)}


def find_best_match(index, query):
    return next(iter(query_distances(index, query)))


def apply_tint(pixels, tint):
    return (pixels[..., None] * np.array(tint)).astype(np.uint8)


def rescale_image(pixels, scale):
    size = [round(side * scale) for side in pixels.shape[1::-1]]
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))


@pytest.mark.parametrize("region", [np.s_[120:280, 120:280], np.s_[:180, :180], np.s_[:, 300:]])
def test_partly_replaced_image_ranks_after_a_copy(region):
    original = make_texture(1, 0, 400)
    modified = original.copy()
    modified[region] = make_texture(72, 0, 400)[region]
    save_image("images/copy.jpg", original, quality=85)
    distances = query_distances(build_index({"modified": modified}), original)
    assert distances["modified"] > distances["copy"] + 0.02


@pytest.mark.parametrize(("intensity", "is_above"), [(0, False), (255, False), (0, True)])
def test_data_bar_does_not_change_distances(intensity, is_above):
    bar = Image.new("L", (400, 44), intensity)
    ImageDraw.Draw(bar).text(
        (8, 14), "EHT = 5.00 kV   WD = 8.1 mm   Mag = 2.00 K X", 255 - intensity
    )
    plain = {name: make_texture(style, 0, 400)[:300] // 2 + 60 for name, style in STYLES.items()}
    with_bar = {
        name: np.vstack([pixels, bar][:: -1 if is_above else 1]) for name, pixels in plain.items()
    }
    expected = query_distances(build_index(plain, "plain"), plain["bark"])
    assert query_distances(build_index(with_bar), with_bar["bark"]) == pytest.approx(
        expected, abs=0.03
    )


@pytest.mark.parametrize("index_round_images", [False, True])
def test_circular_field_of_view_matches_its_material(index_round_images):
    disc = np.hypot(*(np.mgrid[:256, :256] - 127.5)) < 118
    dark_noise = np.random.default_rng(0).normal(6, 1.5, disc.shape).clip(0)

    def make_view(style, sample, is_round):
        low_contrast = make_texture(style, sample) * 0.4 + 110
        return np.where(disc | (not is_round), low_contrast, dark_noise).astype(np.uint8)

    index = build_index({n: make_view(style, 0, index_round_images) for n, style in STYLES.items()})
    for name, style in STYLES.items():
        (best, distance), (_, second), *_ = query_distances(
            index, make_view(style, 1, True)
        ).items()
        assert best == name and distance < second / 2


@pytest.mark.parametrize(
    ("foreground", "background", "margin", "angle"),
    [("black", "white", 40, 0), ("black", "white", 90, 30), ("white", "#203050", 30, 115)],
)
def test_tightly_cropped_logo_matches_with_any_margin_and_background(
    foreground, background, margin, angle
):
    opacities = [Image.fromarray(make_logo(seed)) for seed in range(10)]
    opacities = [opacity.crop(opacity.getbbox()) for opacity in opacities]
    exported = (Image.merge("LA", [Image.new("L", alpha.size), alpha]) for alpha in opacities)
    index = build_index(dict(enumerate(exported)))
    for number, opacity in enumerate(opacities):
        padded = ImageOps.expand(opacity, margin).rotate(angle, Image.Resampling.BICUBIC, True)
        assert find_best_match(index, ImageOps.colorize(padded, background, foreground)) == str(
            number
        )


def test_swatch_on_a_table_matches_its_catalog_image():
    swatches = {
        name: apply_tint(make_texture(style, 0, 400), (0.9, 0.8, 0.7))
        for name, style in STYLES.items()
    }
    table = apply_tint(rescale_image(make_texture(5, 0, 400), 2)[:600], (0.5, 0.36, 0.24)) + 50
    index = build_index(swatches | {"table": table})
    square = np.float32([[0, 0], [400, 0], [400, 400], [0, 400]])
    homography = cv2.getPerspectiveTransform(
        square, np.float32([[310, 90], [640, 220], [510, 530], [150, 380]])
    )
    for name, swatch in swatches.items():
        photograph = table.copy()
        cv2.warpPerspective(
            swatch, homography, (800, 600), photograph, borderMode=cv2.BORDER_TRANSPARENT
        )
        distances = query_distances(
            index, (photograph * [1.05, 1, 0.9]).clip(0, 255).astype(np.uint8)
        )
        assert next(other for other in distances if other != "table") == name


def test_zoom_refers_to_the_originals_at_any_working_resolution():
    original = make_texture(72, 0, 400)
    save_image("sources/maze.png", rescale_image(original, 2))
    save_image("crop.png", original[:160, :160])
    run_rotex("index", "sources", "-m", "texture,gabor", "--set", "index.resolution=400")
    (match,) = read_records("query", "crop.png")
    assert match["zoom"] == pytest.approx(0.5, 0.15)
    assert read_records("query", "crop.png", "-m", "gabor")[0]["zoom"] is None
    assert "requires a multi-scale method" in run_expecting_error(
        "query", "crop.png", "-m", "gabor", "--same-scale"
    )


def test_same_scale_distinguishes_coarse_from_fine_texture():
    index = build_index(
        {"fine": make_texture(72, 0), "coarse": rescale_image(make_texture(72, 1), 2)}
    )
    any_scale, fixed_scale = (
        query_distances(index, make_texture(72, 2), same_scale=same) for same in (False, True)
    )
    assert any_scale["coarse"] < 0.1 and fixed_scale["coarse"] > 4 * max(
        any_scale["coarse"], fixed_scale["fine"]
    )
    assert fixed_scale["fine"] == any_scale["fine"]


def test_same_scale_uses_pixel_sizes_if_both_images_have_one():
    def save_micrograph(path, pixels, microns):
        Path(path).parent.mkdir(exist_ok=True)
        resolution = 1 / microns, 1 / microns
        tifffile.imwrite(path, pixels, imagej=True, resolution=resolution, metadata={"unit": "um"})

    save_micrograph(
        "images/magnified.tif", rescale_image(make_texture(72, 0), 2), 0.25
    )  # the query's physical scale
    save_micrograph("images/finer.tif", make_texture(72, 1), 0.25)
    save_micrograph("query.tif", make_texture(72, 2), 0.5)
    tifffile.imwrite(
        "printed.tif", make_texture(72, 2), resolution=(300, 300), resolutionunit="inch"
    )
    build_index({})

    def get_best_match(query):
        distances = read_records("query", query, "--same-scale", "--index", "images.h5")
        assert distances[0]["distance"] < distances[1]["distance"] / 2
        return Path(distances[0]["path"]).stem, distances[0]["zoom"]

    assert get_best_match("query.tif") == ("magnified", 0.5)
    assert get_best_match("printed.tif") == ("finer", 1)


def test_region_under_the_minimum_side_is_rejected(in_indexed_directory):
    query = "query", "images/maze/0.png", "--region"
    assert "too small" in run_expecting_error(*query, "10,10,100,23")
    assert read_records(*query, "10,10,100,24")


@pytest.fixture
def fabric_index():
    return build_index(
        {
            "blue-matting": apply_tint(make_texture(1, 0), BLUE),
            "red-matting": apply_tint(make_texture(1, 1), RED),
            "gray-matting": apply_tint(make_texture(1, 2), GRAY),
            "red-maze": apply_tint(make_texture(72, 0), RED),
        }
    )


def test_default_query_prefers_the_same_color_and_texture_ignores_it(fabric_index):
    query = apply_tint(make_texture(1, 0), RED)
    assert find_best_match(fabric_index, query) == "red-matting"
    assert fabric_index.query(query)[0].method == "texture+color"
    assert next(iter(query_distances(fabric_index, query, "texture"))) == "blue-matting"
    assert set(list(query_distances(fabric_index, query, "color"))[:2]) == {
        "red-matting",
        "red-maze",
    }


def test_texture_outweighs_color(fabric_index):
    distances = query_distances(fabric_index, apply_tint(make_texture(1, 3), RED))
    assert distances["blue-matting"] < distances["red-maze"]


def test_color_is_ignored_if_either_image_is_gray(fabric_index):
    assert query_distances(fabric_index, make_texture(1, 3)) == query_distances(
        fabric_index, make_texture(1, 3), "texture"
    )
    fused, texture_only = (
        query_distances(fabric_index, apply_tint(make_texture(1, 3), RED), m)
        for m in (None, "texture")
    )
    assert [name for name in fused if fused[name] == texture_only[name]] == ["gray-matting"]


def test_color_affects_neither_zoom_nor_textureless_queries(fabric_index):
    query = apply_tint(rescale_image(make_texture(1, 3), 0.7), RED)
    fused, texture_only = (
        {m.path: m.zoom for m in fabric_index.query(query, name)} for name in (None, "texture")
    )
    assert fused == texture_only and fused["images/red-matting.png"] == pytest.approx(0.7, 0.15)
    save_image("flat.png", apply_tint(np.full((128, 128), 200), RED))
    assert read_records("query", "flat.png", "--index", "images.h5", status=1) == []


@given(st.integers(0, 2**16))
def test_fused_distances_match_the_formula(seed):
    rng, color = np.random.default_rng(seed), registry.create_method("color")
    tints = [GRAY, *rng.uniform(0.2, 1, (4, 3))]
    queries = [
        color.extract(ImageLoader(color=True).load_image(apply_tint(make_texture(1)[:64], tint)))
        for tint in tints
    ]
    descriptors, texture_distances = np.concatenate(queries), rng.random((5, 5), np.float32)
    moments, colorfulness = descriptors[:, -9:-1] / 96, descriptors[:, -1] / 127
    chroma_distances = np.linalg.norm(moments[:, None] - moments, axis=2)
    exponent = 0.32 * np.outer(colorfulness, colorfulness)
    expected = (texture_distances + 0.05) ** (1 - exponent) * (
        chroma_distances + 0.05
    ) ** exponent - 0.05
    fused = color.make_fusion_function(queries)(descriptors, np.ones(5, int), texture_distances)
    np.testing.assert_allclose(fused, expected, atol=1e-5)
    assert (color.compute_lower_bound(texture_distances) <= fused).all()
