"""The baseline descriptors. As a script, compute the LBP of every image in a directory."""

import functools
import sys
from pathlib import Path

import numpy as np
from PIL import Image


def read_gray(path):
    return np.asarray(Image.open(path).convert("L"))


def compute_lbp(pixels):
    """Return square-rooted histograms of uniform patterns at radii 1, 2 and 3, at unit length."""
    from skimage.feature import local_binary_pattern

    codes = [local_binary_pattern(pixels, 8 * radius, radius, "uniform") for radius in (1, 2, 3)]
    counts = np.concatenate(
        [
            np.bincount(code.astype(int).ravel(), minlength=8 * radius + 2)
            for radius, code in enumerate(codes, 1)
        ]
    )
    return np.sqrt(counts / counts.sum())


@functools.cache
def _load_dinov2_model(name):
    from transformers import AutoModel

    return AutoModel.from_pretrained(name).eval()


def compute_dinov2_tokens(images, name="facebook/dinov2-small", side=224):
    """Return each Pillow image's unit class token and mean patch token: (images, 2, width)."""
    import torch

    resized = [
        image.convert("RGB").resize((side, side), Image.Resampling.BICUBIC) for image in images
    ]
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    batch = torch.from_numpy((np.array(resized, np.float32) / 255 - mean) / std)
    with torch.inference_mode():
        tokens = _load_dinov2_model(name)(batch.permute(0, 3, 1, 2)).last_hidden_state
    pooled = torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    return (pooled / pooled.norm(dim=2, keepdim=True)).numpy()


def compute_dinov2(pixels):
    """Return the unit class token of gray or color pixels, resized to 224 x 224."""
    return compute_dinov2_tokens([Image.fromarray(pixels)])[0, 0]


if __name__ == "__main__":
    paths = [path for path in Path(sys.argv[1]).rglob("*") if path.is_file()]
    np.save("lbp.npy", [compute_lbp(read_gray(path)) for path in paths])
