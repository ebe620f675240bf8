"""The `dino` method. The expected tokens in fixtures/dino come from transformers."""

import hashlib
import http.server
import json
import os
import pickle
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.special import ndtr

from fixtures.make_dino import LAYOUTS, MODEL_DIRECTORY, generate_reference_image
from rotex_cli import Index, RotexError
from rotex_cli.features import registry
from rotex_cli.features.dino import checkpoint, network
from rotex_cli.features.dino.method import prepare_input
from rotex_cli.imaging import masking
from rotex_cli.imaging.image import MaskedImage
from rotex_cli.imaging.loader import ImageLoader
from rotex_cli.storage.reader import IndexReader
from samples import make_collection, make_texture, save_image
from shell import read_records, run_expecting_error, run_rotex

EXPECTED = dict(np.load(MODEL_DIRECTORY / "expected.npz"))
TINY_METHOD = registry.create_method("dino", {"model": MODEL_DIRECTORY / "plain"})
COLOR_IMAGE = np.asarray(generate_reference_image())


@pytest.fixture(autouse=True)
def _isolate_hub_cache(tmp_path, monkeypatch):
    """Isolate the hub caches of subprocesses and of this process."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def hub(monkeypatch):
    """A local mock hub that serves the `plain` model under any name but `no/such`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requested_paths.append(self.path)
            file = MODEL_DIRECTORY / "plain" / self.path.rpartition("/")[2]
            found = file.is_file() and "no/such" not in self.path
            body = file.read_bytes() if found else b""
            status = server.error_statuses.pop() if server.error_statuses else None
            self.send_response(status or (200 if found else 404))
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requested_paths, server.error_statuses = [], []
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        make_collection("images", 2)
        yield server
        server.shutdown()


@pytest.fixture
def model():
    make_collection("images", 2)
    return shutil.copytree(MODEL_DIRECTORY / "plain", Path("model"))


def make_masked_image(rgb, mask=None):
    return MaskedImage(
        rgb[..., 1], rgb.shape[1::-1], rgb=rgb, extent=masking.ValidRegion(mask, None)
    )


def compute_cosines(method, descriptors, expected):
    return np.vecdot(method.pool_descriptors(descriptors, np.ones(1, int)).reshape(2, -1), expected)


def corrupt_weights(directory):
    """Flip one bit, preserving the file's size and modification time."""
    path = directory / checkpoint.WEIGHTS_FILE
    status, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_matches_transformers(name):
    dino_network = checkpoint.load_network(MODEL_DIRECTORY / name, "")
    rgb = np.asarray(generate_reference_image().resize((16 * dino_network.patch_size,) * 2))
    tokens = dino_network.compute_tokens(rgb, np.ones((16, 16), bool))
    pair = np.stack([tokens[0], tokens[1:].mean(0)])
    assert pair / np.linalg.norm(pair, axis=1)[:, None] == pytest.approx(EXPECTED[name], abs=1e-4)


def test_published_model_matches_transformers():
    """This downloads DINOv2-small, as a user's first command does."""
    save_image("images/waves.png", COLOR_IMAGE)
    for style in 0, 1:
        save_image(f"images/{style}.png", make_texture(style))
    result = run_rotex("index", "images", "-m", "dino", status=None)
    if "cannot download" in result.err and not os.environ.get("CI"):
        pytest.skip(result.err)
    (stored,) = (row for row in read_records("export", "-m", "dino") if "waves" in row["path"])
    assert np.vecdot(np.reshape(stored["vector"], (2, 384)), EXPECTED["small"]).min() > 0.998
    save_image("piece.png", make_texture(1)[40:200, 60:220])
    assert read_records("query", "piece.png", "-m", "dino")[0]["path"] == "images/1.png"


def test_jpeg_colors_match_pillow():
    """On a nearly constant image, one level of rounding error gives a cosine of 0.95."""
    actual = ImageLoader(full_color=True).load_image(save_image("waves.jpg", COLOR_IMAGE)).rgb
    assert np.mean(actual != np.asarray(Image.open("waves.jpg"))) < 1e-3


def test_gelu_approximates_exact_gelu():
    x = np.concatenate([np.linspace(-30, 30, 6001), [-1e4, 1e4]]).astype(np.float32)[None]
    assert network.apply_gelu(x) == pytest.approx(x * ndtr(x.astype(float)), abs=3e-5)


def test_distance_is_mean_over_both_tokens():
    descriptors = [
        TINY_METHOD.extract(make_masked_image(rgb)) for rgb in (COLOR_IMAGE, COLOR_IMAGE[..., ::-1])
    ]
    assert (
        descriptors[0].dtype == np.int8
        and compute_cosines(TINY_METHOD, descriptors[0], EXPECTED["plain"]).min() > 0.9995
    )
    expected_distance = 1 - compute_cosines(TINY_METHOD, descriptors[1], EXPECTED["plain"]).mean()
    distances = TINY_METHOD.make_distance_function(descriptors[:1], {}, "cosine")(
        np.concatenate(descriptors), np.ones(2, int)
    )
    assert expected_distance > 0.002, "color affects the descriptor"
    assert distances[0] == pytest.approx([0, expected_distance], abs=1e-3)


@given(st.integers(0, 99), st.integers(8, 70), st.integers(0, 40))
def test_pixels_outside_mask_have_no_effect(seed, radius, margin):
    y, x = np.mgrid[:150, :200]
    mask = np.hypot(y - 75, x - 90) < radius
    noise = np.random.default_rng(seed).integers(0, 256, COLOR_IMAGE.shape, np.uint8)
    other = np.pad(
        np.where(mask[..., None], COLOR_IMAGE, noise), [(margin, 0), (0, margin), (0, 0)]
    )
    moved = make_masked_image(other, np.pad(mask, [(margin, 0), (0, margin)]))
    np.testing.assert_array_equal(
        TINY_METHOD.extract(moved), TINY_METHOD.extract(make_masked_image(COLOR_IMAGE, mask))
    )


def test_patches_outside_mask_are_excluded():
    mask = np.ones((64, 64), bool)
    mask[:32, :32] = False
    rgb, patch_mask = prepare_input(make_masked_image(COLOR_IMAGE[:64, :64], mask), 64, 16)
    np.testing.assert_array_equal(patch_mask, mask[::4, ::4])
    assert (
        len(checkpoint.load_network(MODEL_DIRECTORY / "plain", "").compute_tokens(rgb, patch_mask))
        == 1 + 192
    )


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (20, 5000), (700, 1)])
@pytest.mark.parametrize("patches", [4, 37])
@pytest.mark.filterwarnings("error")
def test_any_image_shape_gives_unit_descriptor(shape, patches):
    method = registry.create_method("dino", {"model": TINY_METHOD.model, "patches": patches})
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    for pixels in noise, np.zeros(shape, np.uint8):
        descriptors = method.extract(ImageLoader(full_color=True).load_image(pixels))
        assert descriptors.shape == (1, 48) and np.linalg.norm(descriptors) == pytest.approx(
            256, abs=2
        )


def test_weights_download_once_and_only_on_request(hub):
    run_rotex("index", "images")
    assert (
        "leaving out dino" in run_rotex("index", "images/bark", "-m", "all", "--index", "a.h5").err
    )
    assert "-m dino" in run_expecting_error("query", "images/bark/0.png", "-m", "dino")
    assert hub.requested_paths == []
    assert "downloading facebook/dinov2-small" in run_rotex("index", "-m", "dino").err
    assert any(path.endswith("model.safetensors") for path in hub.requested_paths)
    hub.requested_paths.clear()
    save_image("images/bark/new.png", make_texture(0, 9))
    run_rotex("index", "-m", "dino", "-j2")
    best = read_records("query", "images/bark/new.png")[0]
    assert (best["path"], best["method"]) == ("images/bark/new.png", "texture+color+dino")
    assert "dino" not in Index("a.h5").info()["methods"]
    assert "leaving out dino" not in run_rotex("index", "-m", "all", "--index", "a.h5").err
    assert "dino" in Index("a.h5").info()["methods"] and hub.requested_paths == []


def test_download_retries_after_http_429(hub):
    hub.error_statuses.append(429)
    run_rotex("index", "images/bark", "-m", "dino")
    assert hub.error_statuses == [] and "dino" in Index().info()["methods"]


def test_unused_integer_tensor_is_ignored(model):
    path = model / checkpoint.WEIGHTS_FILE
    contents = path.read_bytes()
    data_start = 8 + int.from_bytes(contents[:8], "little")
    data, header = contents[data_start:], json.loads(contents[8:data_start])
    offsets = [len(data), len(data) + 16]
    header["embeddings.position_ids"] = {"dtype": "I64", "shape": [2], "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data + bytes(16))
    method, image = registry.create_method("dino", {"model": model}), make_masked_image(COLOR_IMAGE)
    np.testing.assert_array_equal(method.extract(image), TINY_METHOD.extract(image))


def test_failed_download_names_the_remedy(hub, monkeypatch):
    result = run_rotex("index", "images", "-m", "dino", "--set", "dino.model=no/such", status=2)
    assert "cannot download no/such" in result.err.splitlines()[-1]
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    result = run_rotex("index", "images", "-m", "dino", status=2)
    assert "--set dino.model=DIR" in result.err.splitlines()[-1]
    assert not os.path.exists("rotex.h5")


def test_index_identifies_weights_by_sha256(model):
    run_rotex("index", "images", "-m", "dino", "--set", "dino.model=model")
    reader = IndexReader("rotex.h5")
    recorded = reader.manifest.methods["dino"]["map"]
    reader.close()
    assert recorded == hashlib.sha256((model / checkpoint.WEIGHTS_FILE).read_bytes()).hexdigest()
    found = read_records("query", save_image("new.png", make_texture(72, 9)))

    moved = model.rename("moved")
    assert "--set dino.model=DIR" in run_expecting_error("query", "new.png")
    assert len(read_records("export", "-m", "dino")) == 8
    assert "recomputing" not in run_rotex("index", "--set", "dino.model=moved").err
    assert read_records("query", "new.png") == found

    corrupt_weights(moved)
    assert "recompute" in run_expecting_error("query", "new.png")
    assert "recomputing dino" in run_rotex("index").err
    shutil.rmtree(moved)
    run_rotex("index", "--drop", "dino")
    assert read_records("query", "new.png")[0]["method"] == "texture+color"


def test_weights_are_hashed_once(model, monkeypatch):
    digest = checkpoint.get_weights_sha256(model)
    checkpoint._compute_cached_sha256.cache_clear()  # as in the next process
    monkeypatch.delattr(hashlib, "file_digest")
    assert checkpoint.get_weights_sha256(model) == digest


def test_worker_rejects_different_weights(model):
    method = registry.create_method("dino", {"model": model})
    method.compute_fingerprint()
    pickled = pickle.dumps(method)
    corrupt_weights(model)
    with pytest.raises(RotexError, match="SHA-256 mismatch"):
        pickle.loads(pickled).extract(make_masked_image(COLOR_IMAGE))


@pytest.mark.parametrize("size", [0, 5, 300, -10])
def test_truncated_weights_are_rejected(model, size):
    weights = model / checkpoint.WEIGHTS_FILE
    weights.write_bytes(weights.read_bytes()[:size])
    with pytest.raises(RotexError, match="is corrupt"):
        registry.create_method("dino", {"model": model}).extract(make_masked_image(COLOR_IMAGE))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "vit"}, "does not have model_type 'dinov2'"),
        ({"num_hidden_layers": 3}, "is corrupt"),
    ],
)
def test_unsupported_config_is_rejected(model, change, message):
    config = model / checkpoint.CONFIG_FILE
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert message in run_expecting_error(
        "index", "images", "-m", "dino", "--set", "dino.model=model"
    )


def test_invalid_model_and_missing_extra_are_reported(model, monkeypatch):
    with pytest.raises(RotexError, match="give a directory, or a name"):
        Index().update("images", "dino", settings={"dino.model": "./nowhere"})
    with pytest.raises(RotexError, match=r"needs config\.json and model\.safetensors in"):
        Index().update("images", "dino", settings={"dino.model": "images"})
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(RotexError, match=r"rotex-cli\[neural\]"):
        Index().update("images", "dino")
