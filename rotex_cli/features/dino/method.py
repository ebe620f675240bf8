"""The `dino` method.

A descriptor is an int8 unit vector with two halves of equal norm: the class token, then the mean
patch token. The cosine distance of two descriptors is therefore the mean over the two tokens.
"""

import contextlib
import functools
import importlib.util
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from rotex_cli.errors import InvalidArgumentError, MissingDependencyError
from rotex_cli.features import metrics
from rotex_cli.features.base import Descriptors, Method
from rotex_cli.features.dino import checkpoint
from rotex_cli.features.dino.network import Network
from rotex_cli.features.settings import declare_setting
from rotex_cli.imaging.image import MaskedImage

DEFAULT_MODEL = "facebook/dinov2-small"
HUB_NAME_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*")
TOKEN_COUNT = 2  # per descriptor
MIN_COVERAGE = 0.5  # of a patch by the mask, relative to the best-covered patch


def _parse_model(value: Any) -> str:
    """Return `dino.model` as a hub name, or as an absolute path, which need not exist."""
    text = os.path.expanduser(str(value))
    if os.path.isabs(text) or os.path.isdir(text):
        return os.path.abspath(text)
    if HUB_NAME_PATTERN.fullmatch(text):
        return text
    raise InvalidArgumentError(
        f"dino.model cannot be {text!r}; give a directory, or a name such as {DEFAULT_MODEL}"
    )


def prepare_input(
    image: MaskedImage, side: int, patches_per_side: int
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return the mask's bounding box resized to (side, side, 3), and the mask of its patches.

    Pixels outside the mask are set to the mean color inside it, so that they have no effect.
    """
    assert image.rgb is not None
    rgb, patch_mask = image.rgb[image.bounding_box], np.ones((patches_per_side,) * 2, bool)
    if image.mask is not None and not (mask := image.mask[image.bounding_box]).all():
        rgb = np.where(mask[..., None], rgb, np.rint(rgb[mask].mean(0)).astype(np.uint8))
        mask_image = Image.fromarray(mask.astype(np.float32))
        coverage = np.asarray(mask_image.resize(patch_mask.shape, Image.Resampling.BOX))
        patch_mask = coverage >= MIN_COVERAGE * coverage.max()
    return np.asarray(
        Image.fromarray(rgb).resize((side, side), Image.Resampling.BICUBIC)
    ), patch_mask


@dataclass(frozen=True)
class Dino(Method):
    name = "dino"
    metrics = ("cosine", "euclidean")
    rotation_invariant = False
    max_material_distance = 0.1  # different materials are much closer than under `texture`
    required_channels = ("rgb",)
    weight = TOKEN_COUNT
    path_settings = ("model",)

    model: str = DEFAULT_MODEL
    patches: int = declare_setting(16, 4, 37)  # per side of the image

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        parsed = super().from_settings({k: v for k, v in settings.items() if k != "model"})
        return cls(_parse_model(settings.get("model", DEFAULT_MODEL)), parsed.patches)

    def find_missing_dependency(self) -> str | None:
        if not importlib.util.find_spec("huggingface_hub"):
            return "the neural extra (pip install 'rotex-cli[neural]')"
        if checkpoint.find_model_directory(self.model):
            return None
        if os.path.isabs(self.model):
            files = " and ".join(checkpoint.FILE_NAMES)
            return f"{files} in {self.model} (`rotex index --set dino.model=DIR` names another)"
        return f"the weights of {self.model} (`rotex index -m dino` downloads them)"

    def download_weights(self) -> None:
        is_on_hub = not os.path.isabs(self.model) and importlib.util.find_spec("huggingface_hub")
        if is_on_hub and self.find_missing_dependency():
            checkpoint.download_model(self.model)

    def _get_model_directory(self) -> Path:
        dependency = self.find_missing_dependency()
        if dependency or not (directory := checkpoint.find_model_directory(self.model)):
            raise MissingDependencyError(f"dino needs {dependency}")
        return directory

    @functools.cached_property
    def _sha256(self) -> str:
        """Pickled with the method, so that a worker can detect that its weights differ."""
        return checkpoint.get_weights_sha256(self._get_model_directory())

    def compute_fingerprint(self) -> str:
        return "" if self.find_missing_dependency() else self._sha256

    @contextlib.contextmanager
    def open_network(self) -> Iterator[Network]:
        """Yield the network with verified weights, and translate its errors."""
        directory = self._get_model_directory()
        if (actual := checkpoint.get_weights_sha256(directory)) != self._sha256:
            raise MissingDependencyError(
                f"SHA-256 mismatch for {directory / checkpoint.WEIGHTS_FILE}: expected "
                f"{self._sha256}, got {actual}; install identical weights on every worker"
            )
        with checkpoint.translate_model_errors(directory):
            yield checkpoint.load_network(directory, actual)

    def extract(self, image: MaskedImage) -> Descriptors:
        with self.open_network() as network:
            side = self.patches * network.patch_size
            tokens = network.compute_tokens(*prepare_input(image, side, self.patches))
        pair = np.stack([tokens[0], tokens[1:].mean(0)])
        pair /= np.linalg.norm(pair, axis=1, keepdims=True)
        return metrics.quantize_unit_vectors(pair.reshape(1, -1))

    def pool_descriptors(
        self, descriptors: Descriptors, counts: NDArray[np.integer]
    ) -> NDArray[np.float32]:
        """Return (image_count, 2 * width): the two tokens, each of unit length."""
        shape = len(descriptors), TOKEN_COUNT, descriptors.shape[1] // TOKEN_COUNT
        tokens = descriptors.reshape(shape).astype(np.float32)
        tokens /= np.sqrt(np.vecdot(tokens, tokens)).clip(1)[..., None]
        return tokens.reshape(descriptors.shape)
