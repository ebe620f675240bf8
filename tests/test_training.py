"""Small runs of the training code. These tests need PyTorch."""

import subprocess
import sys

import numpy as np
import pytest

from rotex_cli.features.backbone import weights
from rotex_cli.features.metrics import INT8_UNIT_NORM
from rotex_cli.features.regions import feature_maps, material_descriptors
from rotex_cli.features.regions.windows import Windows
from rotex_cli.features.texture.embedding import compute_fixed_features, embed_crops
from rotex_cli.features.texture.pyramid import Crop
from rotex_cli.features.tiles.embedding import embed_coefficients
from samples import make_texture
from shell import ROOT

torch = pytest.importorskip("torch")

from training import networks, tile_examples  # noqa: E402


@pytest.fixture
def run_new_network(monkeypatch):
    """Provide a function that runs an untrained network, and makes rotex load its weights."""

    def run_network(network_class, *arrays):
        inputs = [torch.from_numpy(array) for array in arrays]
        network = network_class(*(tensor[None] for tensor in inputs)).eval()
        tensors = network.export_weights()
        exported = {key: tensor.detach().float().numpy() for key, tensor in tensors.items()}
        monkeypatch.setattr(weights, "load_weights", lambda name: exported)
        feature_maps.get_texton_layers.cache_clear()
        return torch.nn.functional.normalize(network(*inputs)).detach()

    yield run_network
    feature_maps.get_texton_layers.cache_clear()


def test_numpy_matches_pytorch_for_texture(run_new_network):
    crops = [Crop(make_texture(style)[:128, :128]) for style in range(8)]
    statistics, invariants = compute_fixed_features(crops)
    expected = run_new_network(networks.TextureNetwork, statistics, invariants.mT)
    np.testing.assert_allclose(embed_crops([crops]), expected, atol=0.005)


def test_numpy_matches_pytorch_for_tiles(run_new_network):
    coefficients = tile_examples.generate_examples(0, 0)[0][:, 0]
    expected = run_new_network(networks.TileNetwork, coefficients)
    np.testing.assert_allclose(
        embed_coefficients(coefficients) / INT8_UNIT_NORM, expected, atol=0.005
    )


def test_numpy_matches_pytorch_for_regions(run_new_network):
    level = feature_maps.FeatureLevel(make_texture(1)[:64, :64])
    invariants, _ = level.compute_invariants()
    expected = run_new_network(networks.RegionNetwork, invariants.reshape(1, 64, -1).mT)
    uniform = np.full((1, 16), 1 / 16, np.float32)
    (vectors,) = material_descriptors.compute_material_vectors(Windows(level, uniform, uniform))
    actual = (
        vectors[:, material_descriptors.TEXTURE_COLUMNS] / material_descriptors.QUANTIZATION_SCALE
    )
    np.testing.assert_allclose(actual, expected, atol=0.005)


def test_trial_run_reduces_each_loss_and_replaces_all_weights(tmp_path):
    command = [sys.executable, "-m", "training", "--scenes", "16", "--jobs", "1", "--out", tmp_path]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    logs = process.stdout.split("epoch 1:")[1:]
    assert len(logs) == 3
    for log in logs:
        losses = [float(line.split()[-1]) for line in log.splitlines()]
        assert losses[-1] < 0.7 * losses[0]
    for shipped_path in weights.WEIGHTS_DIRECTORY.glob("*.npz"):
        with np.load(shipped_path) as shipped, np.load(tmp_path / shipped_path.name) as trained:
            assert set(trained) == set(shipped)
            for key, array in trained.items():
                assert np.isfinite(array).all() and not np.array_equal(array, shipped[key])
                assert (array.shape, array.dtype) == (shipped[key].shape, shipped[key].dtype)
