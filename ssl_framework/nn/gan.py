"""BigBiGAN's networks: residual, and spectrally normalised as in BigGAN."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.shortcut(x) + self.branch(x)


class ResidualMLP(nn.Sequential):
    """A linear layer to `width`, then `blocks` residual blocks of two linear layers."""

    def __init__(self, inputs: int, width: int, blocks: int) -> None:
        pairs = (
            Residual(nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)) for _ in range(blocks)
        )
        super().__init__(nn.Linear(inputs, width), *pairs, nn.ReLU())


class Generator(nn.Module):
    """Maps (B, dim) latents to (B, channels, size, size) images in [0, 1]. Its last maps have `width` channels."""

    def __init__(self, dim: int, size: int, channels: int, width: int) -> None:
        super().__init__()
        self.size, widths = size, _widths(size, width)[::-1]
        first = nn.Linear(dim, 16 * widths[0])
        nn.init.zeros_(first.bias)  # beside a normalised weight, a random bias would drown the latent
        self.layers = nn.Sequential(first, nn.Unflatten(1, (-1, 4, 4)))
        for a, b in pairwise(widths):
            layers = [nn.BatchNorm2d(a), nn.ReLU(), nn.Upsample(scale_factor=2), _conv(a, b, bias=False)]
            shortcut = nn.Sequential(nn.Conv2d(a, b, 1, bias=False), nn.Upsample(scale_factor=2))
            layers += [nn.BatchNorm2d(b), nn.ReLU(), _conv(b, b, bias=False)]
            self.layers.append(Residual(*layers, shortcut=shortcut))
        self.layers.extend([nn.BatchNorm2d(width), nn.ReLU(), _conv(width, channels), nn.Tanh()])
        _normalise_spectra(self)

    def forward(self, latents: Tensor) -> Tensor:
        return resized((self.layers(latents) + 1) / 2, self.size)


class Discriminator(nn.Module):
    """Gives (B, 3) scores for (image, latent) pairs: of the image alone, of the latent alone, and of both."""

    def __init__(self, dim: int, size: int, channels: int, width: int, hidden_dim: int, blocks: int) -> None:
        super().__init__()
        widths = _widths(size, width)
        self.image = nn.Sequential(_conv(channels, width))
        for a, b in pairwise(widths):
            shortcut = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(a, b, 1))
            layers = [nn.ReLU(), _conv(a, a), nn.ReLU(), nn.AvgPool2d(2), _conv(a, b)]
            self.image.append(Residual(*layers, shortcut=shortcut))
        self.latent = ResidualMLP(dim, hidden_dim, blocks)
        self.joint = ResidualMLP(widths[-1] + hidden_dim, hidden_dim, blocks)
        self.scores = nn.ModuleList(nn.Linear(n, 1, bias=False) for n in (widths[-1], hidden_dim, hidden_dim))
        _normalise_spectra(self)

    def forward(self, images: Tensor, latents: Tensor) -> Tensor:
        x, z = self.image(2 * images - 1).relu().sum((2, 3)), self.latent(latents)
        parts = x, z, self.joint(torch.cat([x, z], dim=1))
        return torch.cat([score(part) for score, part in zip(self.scores, parts, strict=True)], dim=1)


def resized(images: Tensor, size: int) -> Tensor:
    return images if images.shape[2:] == (size, size) else F.adaptive_avg_pool2d(images, size)


def _widths(size: int, width: int) -> list[int]:
    """The channel counts of the feature maps, from the image's size down to 4 x 4."""
    return [width * min(2**level, 16) for level in range(max(1, math.ceil(math.log2(size / 4))) + 1)]


def _conv(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


def _normalise_spectra(module: nn.Module) -> None:
    for layer in list(module.modules()):
        if isinstance(layer, nn.Conv2d | nn.Linear):
            spectral_norm(layer)
