"""Colour spaces that separate an image's lightness from its colour, for CMC and colourisation."""

from functools import cache

import torch
from torch import Tensor, nn

# Each colour space's matrix from RGB. Lab's gives XYZ relative to white.
_MATRICES = {
    "lab": [[0.433946, 0.376214, 0.189825], [0.212671, 0.715160, 0.072169], [0.017757, 0.109464, 0.872705]],
    "ydbdr": [[0.299, 0.587, 0.114], [-0.45, -0.883, 1.333], [-1.333, 1.116, 0.217]],
}


class ColorSpace(nn.Module):
    """Converts RGB to lab or ydbdr. kornia's `rgb_to_lab` synchronises the GPU and is inexact under autocast."""

    matrix: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.is_lab = name == "lab"
        self.register_buffer("matrix", torch.tensor(_MATRICES[name])[..., None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.is_lab:
            images = torch.where(images > 0.04045, ((images + 0.055) / 1.055) ** 2.4, images / 12.92)
        values = (images[:, None] * self.matrix).sum(2)  # autocast would round a matrix product
        if not self.is_lab:
            return values
        x, y, z = torch.where(values > 0.008856, values ** (1 / 3), 7.787 * values + 16 / 116).unbind(1)
        return torch.stack([116 * y - 16, 500 * (x - y), 200 * (y - z)], dim=1)


def color_bins() -> Tensor:
    """The (bins, 2) points of Lab's ab plane, on a grid of 10, that are nearest to some RGB colour or beside one."""
    return torch.tensor(_bins())


@cache
def _bins() -> list[list[float]]:
    with torch.device("cpu"):
        cube = torch.cartesian_prod(*[torch.linspace(0, 1, 32, dtype=torch.float64)] * 3)
        nearest = (ColorSpace("lab")(cube[..., None, None])[:, 1:, 0, 0] / 10).round()
        beside = nearest.unique(dim=0)[:, None] + torch.tensor([[0, 0], [0, 1], [0, -1], [1, 0], [-1, 0]])
        return (10 * beside.flatten(0, 1).unique(dim=0)).tolist()
