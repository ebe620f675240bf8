"""The networks as PyTorch modules. Each exports the arrays from which rotex runs it in numpy.

Constructors take the training inputs, (examples, views, ...), for their shapes and statistics.
"""

import torch
from torch import Tensor, nn

from rotex_cli.features.backbone.layers import POOLING_FLOOR
from rotex_cli.features.backbone.weights import load_weights
from rotex_cli.features.regions.material_descriptors import TEXTURE_COLUMNS
from rotex_cli.features.tiles.method import DIMENSIONS as TILE_DIMENSIONS

TEXTON_HIDDEN_UNITS, TEXTON_COUNT = 96, 128
MIXTURES_PER_HARMONIC = 48
VIEWS_PER_CHUNK = 32  # few enough for their texton activations to stay in cache


class ProjectionHead(nn.Module):
    """Batch normalization, then one hidden layer with a linear skip connection."""

    def __init__(self, inputs: int, hidden: int, outputs: int, noise_sigma: float = 0) -> None:
        super().__init__()
        self.noise_sigma = noise_sigma  # of input noise during training, as a regularizer
        self.norm = nn.BatchNorm1d(inputs, affine=False, momentum=0.02)
        self.hidden = nn.Linear(inputs, hidden)
        self.out = nn.Linear(hidden, outputs)
        self.skip = nn.Linear(inputs, outputs, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        features = self.norm(features)
        if self.training and self.noise_sigma:
            features = features + self.noise_sigma * torch.randn_like(features)
        return self.out(self.hidden(features).relu()) + self.skip(features)

    def export_weights(self) -> dict[str, Tensor]:
        return {
            "centre": self.norm.running_mean,
            "spread": (self.norm.running_var + self.norm.eps).sqrt(),
            "hidden": self.hidden.weight.T.half(),
            "hidden_bias": self.hidden.bias,
            "out": self.out.weight.T.half(),
            "out_bias": self.out.bias,
            "skip": self.skip.weight.T.half(),
        }


class TextonPooling(nn.Module):
    """Two pointwise layers, then the square root of their mean over a view's points."""

    def __init__(self, invariants: Tensor) -> None:
        super().__init__()
        sample = invariants[:500].float()
        self.mean, self.std = sample.mean((0, 1, 2)), sample.std((0, 1, 2))
        self.local1 = nn.Linear(invariants.shape[-1], TEXTON_HIDDEN_UNITS)
        self.local2 = nn.Linear(TEXTON_HIDDEN_UNITS, TEXTON_COUNT)

    def _fold_standardization(self) -> tuple[Tensor, Tensor]:
        """Return the first layer's weight and bias for inputs that are not standardized."""
        weight = self.local1.weight / self.std
        return weight, self.local1.bias - (weight * self.mean).sum(1)

    def forward(self, invariants: Tensor) -> Tensor:
        weight, bias = self._fold_standardization()
        means = []
        for chunk in invariants.split(VIEWS_PER_CHUNK):
            hidden = nn.functional.linear(chunk.flatten(0, 1), weight, bias).relu_()
            means.append(self.local2(hidden).relu_().view(*chunk.shape[:2], -1).mean(1))
        return (torch.cat(means).float() + POOLING_FLOOR).sqrt()

    @torch.no_grad()
    def import_weights(self, name: str) -> None:
        arrays = {key: torch.tensor(array) for key, array in load_weights(name).items()}
        self.local1.weight.copy_(arrays["local1"] * self.std)
        self.local1.bias.copy_(arrays["local1_bias"] + arrays["local1"] @ self.mean)
        self.local2.weight.copy_(arrays["local2"])
        self.local2.bias.copy_(arrays["local2_bias"])

    def export_weights(self) -> dict[str, Tensor]:
        weight, bias = self._fold_standardization()
        return {
            "local1": weight,
            "local1_bias": bias,
            "local2": self.local2.weight,
            "local2_bias": self.local2.bias,
        }


class TextureNetwork(nn.Module):
    """Projects a crop's fixed statistics together with its pooled textons."""

    def __init__(self, statistics: Tensor, invariants: Tensor) -> None:
        super().__init__()
        self.textons = TextonPooling(invariants)
        self.head = ProjectionHead(statistics.shape[-1] + TEXTON_COUNT, 768, 128, noise_sigma=0.1)

    def forward(self, statistics: Tensor, invariants: Tensor) -> Tensor:
        return self.head(torch.cat([statistics, self.textons(invariants)], 1))

    def export_weights(self) -> dict[str, Tensor]:
        return self.textons.export_weights() | self.head.export_weights()


class RegionNetwork(nn.Module):
    """A linear projection of pooled textons, which are initialized from those of `texture`."""

    def __init__(self, invariants: Tensor) -> None:
        super().__init__()
        self.textons = TextonPooling(invariants)
        self.textons.import_weights("texture")
        self.norm = nn.BatchNorm1d(TEXTON_COUNT, affine=False)
        self.projection = nn.Linear(TEXTON_COUNT, TEXTURE_COLUMNS.stop, bias=False)
        nn.init.orthogonal_(self.projection.weight)

    def forward(self, invariants: Tensor) -> Tensor:
        return self.projection(self.norm(self.textons(invariants)))

    def export_weights(self) -> dict[str, Tensor]:
        std = (self.norm.running_var + self.norm.eps).sqrt()
        projection = (self.projection.weight / std).T
        linear = {"centre": self.norm.running_mean, "projection": projection}
        return self.textons.export_weights() | linear


class TileNetwork(nn.Module):
    """Projects the rotation-invariant magnitudes of learned mixtures within each harmonic."""

    def __init__(self, coefficients: Tensor) -> None:
        super().__init__()
        harmonic_count, _, width = coefficients.shape[-3:]
        self.rms = coefficients[:2000].float().square().mean((0, 1, 3)).sqrt()[1:, :, None]
        shape = harmonic_count - 1, width, MIXTURES_PER_HARMONIC
        self.mixing = nn.Parameter(torch.randn(shape) / width**0.5)
        feature_count = width + (harmonic_count - 1) * MIXTURES_PER_HARMONIC
        self.head = ProjectionHead(feature_count, 256, TILE_DIMENSIONS)

    def forward(self, coefficients: Tensor) -> Tensor:
        mixed = torch.einsum("nhpw,hwk->nhpk", coefficients[:, 1:], self.mixing / self.rms)
        magnitudes = (mixed.float().square().sum(2) + 1e-4).sqrt()
        return self.head(torch.cat([coefficients[:, 0, 0].float(), magnitudes.flatten(1)], 1))

    def export_weights(self) -> dict[str, Tensor]:
        return {"mixing": self.mixing / self.rms} | self.head.export_weights()
