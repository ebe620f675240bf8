"""The forward pass of DINOv2: a vision transformer with layer scale (Oquab et al., 2023).

Tokens are the columns of a (width, token_count) matrix, so every product uses its weights in the
file's own layout. Tensor names are those of the published checkpoints.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

IMAGENET_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)
GELU_COEFFICIENTS = 1.5950158, 7.4011292e-2, -7.0303360e-4
GELU_MAX_SQUARE = 50  # x^2 is clamped here, because the polynomial is not monotonic beyond it


def _warm_up_blas() -> None:
    """Fault in OpenBLAS's packing buffers with one wide product.

    OpenBLAS prefetches past the blocks that it packs. While those pages are unmapped, narrow
    products run at a third of their speed on a virtual machine.
    """
    np.ones((64, 640), np.float32) @ np.ones((640, 640), np.float32)


def _apply_sigmoid_gate(
    values: NDArray[np.float32], exponents: NDArray[np.float32]
) -> NDArray[np.float32]:
    """Overwrite `exponents` with `values / (1 + exp(exponents))`. OpenCV's exp is the faster."""
    cv2.exp(exponents, exponents)
    exponents += 1
    return np.divide(values, exponents, out=exponents)


def apply_gelu(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return x Phi(x) to within 3e-5, by the minimax fit x sigmoid(a x + b x^3 + c x^5)."""
    a, b, c = GELU_COEFFICIENTS
    square = np.square(x)
    square.clip(0, GELU_MAX_SQUARE, out=square)
    exponents = square * -c
    exponents -= b
    exponents *= square
    exponents -= a
    exponents *= x
    return _apply_sigmoid_gate(x, exponents)


class Network:
    """A DINOv2 model for any grid of patches. It is thread-safe."""

    def __init__(
        self, config: Mapping[str, Any], tensors: Mapping[str, NDArray[np.float32]]
    ) -> None:
        self._config, self._tensors = config, tensors
        self._positions_by_shape: dict[tuple[int, ...], NDArray[np.float32]] = {}
        self.patch_size: int = config["patch_size"]
        self.layer_count: int = config["num_hidden_layers"]
        _warm_up_blas()

    def _interpolate_positions(self, shape: tuple[int, ...]) -> NDArray[np.float32]:
        """Return the (width, rows * columns) position embeddings of a grid of patches."""
        if (positions := self._positions_by_shape.get(shape)) is None:
            trained = self._tensors["embeddings.position_embeddings"][0, 1:]
            side = math.isqrt(len(trained))
            # OpenCV's cubic kernel (a = -0.75) is that of PyTorch, which training used.
            planes = [
                cv2.resize(plane, shape[::-1], interpolation=cv2.INTER_CUBIC)
                for plane in trained.T.reshape(-1, side, side)
            ]
            positions = np.array(planes, np.float32).reshape(len(planes), -1)
            self._positions_by_shape = {shape: positions}
        return positions

    def _apply_linear(self, name: str, x: NDArray[np.float32]) -> NDArray[np.float32]:
        weight = self._tensors[f"{name}.weight"]
        y = weight.reshape(len(weight), -1) @ x
        if (bias := self._tensors.get(f"{name}.bias")) is not None:
            y += bias[:, None]
        return y

    def _apply_layer_norm(self, name: str, x: NDArray[np.float32]) -> NDArray[np.float32]:
        y = x - x.mean(0)
        y *= (np.einsum("ij,ij->j", y, y) / len(y) + self._config["layer_norm_eps"]) ** -0.5
        y *= self._tensors[f"{name}.weight"][:, None]
        y += self._tensors[f"{name}.bias"][:, None]
        return y

    def _apply_attention(self, name: str, x: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the projection of V softmax(K^T Q / sqrt(d)), over heads of d channels."""
        shape = self._config["num_attention_heads"], -1, x.shape[1]
        queries, keys, values = (
            self._apply_linear(f"{name}.attention.{part}", x).reshape(shape)
            for part in ("query", "key", "value")
        )
        queries *= queries.shape[1] ** -0.5
        for query, key, value in zip(queries, keys, values, strict=True):
            weights = key.T @ query
            weights -= weights.max(0)
            cv2.exp(weights, weights)
            np.divide(value @ weights, weights.sum(0), out=value)
        return self._apply_linear(f"{name}.output.dense", values.reshape(x.shape))

    def _apply_feed_forward(self, name: str, x: NDArray[np.float32]) -> NDArray[np.float32]:
        if not self._config["use_swiglu_ffn"]:
            hidden = apply_gelu(self._apply_linear(f"{name}.fc1", x))
            return self._apply_linear(f"{name}.fc2", hidden)
        gate, value = np.split(self._apply_linear(f"{name}.weights_in", x), 2)
        return self._apply_linear(f"{name}.weights_out", _apply_sigmoid_gate(gate * value, -gate))

    def _embed_patches(
        self, rgb: NDArray[np.uint8], patch_mask: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        (rows, columns), size = patch_mask.shape, self.patch_size
        pixels = ((rgb - IMAGENET_MEAN) / IMAGENET_STD).reshape(rows, size, columns, size, 3)
        patches = pixels.transpose(4, 1, 3, 0, 2).reshape(-1, rows * columns)
        embedded = self._apply_linear("embeddings.patch_embeddings.projection", patches)
        embedded += self._interpolate_positions(patch_mask.shape)
        class_token = (
            self._tensors["embeddings.cls_token"][0, 0]
            + self._tensors["embeddings.position_embeddings"][0, 0]
        )
        return np.column_stack([class_token, embedded[:, patch_mask.ravel()]]).copy()

    def iterate_layers(
        self, rgb: NDArray[np.uint8], patch_mask: NDArray[np.bool_]
    ) -> Iterator[NDArray[np.float32]]:
        """Yield each layer's (width, 1 + patch_count) output, class token first.

        Every item is the same buffer, which the next layer overwrites.

        Args:
            rgb: (rows * patch_size, columns * patch_size, 3) pixels.
            patch_mask: (rows, columns); only these patches enter the network.
        """
        x = self._embed_patches(rgb, patch_mask)
        blocks = (1, self._apply_attention, "attention"), (2, self._apply_feed_forward, "mlp")
        for layer_index in range(self.layer_count):
            layer = f"encoder.layer.{layer_index}"
            for number, apply_block, name in blocks:
                normalized = self._apply_layer_norm(f"{layer}.norm{number}", x)
                residual = apply_block(f"{layer}.{name}", normalized)
                residual *= self._tensors[f"{layer}.layer_scale{number}.lambda1"][:, None]
                x += residual
            yield x

    def compute_tokens(
        self, rgb: NDArray[np.uint8], patch_mask: NDArray[np.bool_]
    ) -> NDArray[np.float32]:
        """Return the (1 + patch_count, width) output tokens; arguments as in `iterate_layers`."""
        (last_output,) = deque(self.iterate_layers(rgb, patch_mask), maxlen=1)
        return self._apply_layer_norm("layernorm", last_output).T
