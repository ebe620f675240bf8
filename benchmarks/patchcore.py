"""PatchCore (Roth et al., 2022), the peer of `outliers`."""

import cv2
import numpy as np
import timm
import torch
from PIL import Image
from torch.nn import functional

BACKBONE = "wide_resnet50_2.racm_in1k"
INPUT_SIDE, DIMENSION_COUNT, BANK_SIZE, SMOOTHING_SIGMA = 256, 384, 16_000, 4
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


class PatchCore:
    """Nearest neighbors among the features of layers 2 and 3, on one thread.

    The memory bank is a random sample, where the paper's is a coreset.
    """

    def __init__(self, reference_paths):
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        options = {"pretrained": True, "features_only": True, "out_indices": (2, 3)}
        self.network = timm.create_model(BACKBONE, **options).eval()
        channel_count = sum(self.network.feature_info.channels())
        self.projection = torch.randn(channel_count, DIMENSION_COUNT) / DIMENSION_COUNT**0.5
        patches = torch.cat([self._embed_patches(path) for path in reference_paths])
        self.memory_bank = patches[torch.randperm(len(patches))[:BANK_SIZE]]

    def _embed_patches(self, path):
        image = Image.open(path).convert("RGB").resize((INPUT_SIDE, INPUT_SIDE))
        pixels = (np.asarray(image, np.float32) / 255 - MEAN) / STD
        layers = self.network(torch.from_numpy(pixels).permute(2, 0, 1)[None])
        fine, coarse = (functional.avg_pool2d(layer, 3, 1, 1) for layer in layers)
        coarse = functional.interpolate(coarse, fine.shape[2:], mode="bilinear")
        return torch.cat([fine, coarse], 1)[0].flatten(1).T @ self.projection

    def score_image(self, path):
        """Return the image's score and its heat map."""
        distances = torch.cdist(self._embed_patches(path), self.memory_bank).amin(1).numpy()
        heat_map = cv2.resize(distances.reshape(INPUT_SIDE // 8, -1), Image.open(path).size)
        return distances.max(), cv2.GaussianBlur(heat_map, (0, 0), SMOOTHING_SIGMA)
