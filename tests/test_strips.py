"""Images with extreme aspect ratios."""

import tracemalloc

import numpy as np
import pytest

from rotex_cli.evaluation.perturbations import Perturbation
from rotex_cli.features import registry
from rotex_cli.imaging import resampling
from rotex_cli.reports.thumbnails import make_thumbnail
from samples import make_masked_image, make_texture

STRIP_FACTORIES = {
    "2 x 512": lambda: np.tile(make_texture()[:, :2], (2, 1)),
    "40960 x 4": lambda: np.tile(make_texture()[:4], 160),
    "40960 x 100": lambda: np.tile(make_texture()[:100], 160),
}
CLASSICAL_METHODS = "gabor", "edge", "csar", "hmm1", "vq", "zernike", "jain", "invariants"


@pytest.mark.parametrize("size", STRIP_FACTORIES)
def test_classical_methods_describe_a_strip_in_bounded_memory(size):
    strip = make_masked_image(STRIP_FACTORIES[size]())
    for method in map(registry.create_method, CLASSICAL_METHODS):
        tracemalloc.start()
        descriptors = method.extract(strip)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.isfinite(descriptors).all() and peak_bytes < 80e6, method.name


@pytest.mark.parametrize("kind", ["noise", "rotate", "scale", "crop", "shift"])
def test_perturbations_and_thumbnails_accept_a_strip_over_opencvs_limit(kind):
    perturb = Perturbation(kind, {"scale": 0.5, "crop": 0.5}.get(kind, 30))
    perturbed = perturb(make_masked_image(STRIP_FACTORIES["40960 x 4"]()), 0)
    assert perturbed.gray.size and make_thumbnail(perturbed.gray)


def test_blockwise_rotation_of_a_long_strip_is_exact():
    strip = STRIP_FACTORIES["40960 x 4"]()
    np.testing.assert_array_equal(resampling.rotate_image(strip, 90, strip.shape), np.rot90(strip))
