"""The networks behind `cmc/NAME` and `cpc/NAME`, which apply another network to parts of an image."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_framework.backbones.backbone import pool
from ssl_framework.backbones.color_spaces import ColorSpace
from ssl_framework.errors import InputError, require_between, require_known

# The centre and the scale of each colour space's channels.
_SPACES = {"lab": ([50, 6.03, -6.69], [50, 92.2, 101.2]), "ydbdr": ([0.457, -0.082, -0.052], [0.5, 1.331, 1.333])}


class TwoEncoders(nn.Module):
    """One network for an image's lightness and one for its colour, with their features side by side.

    `color_space` is lab, ydbdr or none. With none, each network gets half of the channels unchanged.
    """

    centre: Tensor
    scale: Tensor

    def __init__(
        self,
        build: Callable[..., nn.Module],
        /,
        image_size: int,
        channels: int,
        color_space: str | None = None,
        **args: Any,
    ) -> None:
        super().__init__()
        self.color_space = color_space or ("lab" if channels == 3 else "none")
        require_known("color_space", self.color_space, [*_SPACES, "none"] if channels == 3 else ["none"])
        if channels < 2:
            raise InputError("CMC contrasts some of an image's channels with the others, so it needs at least two.")
        self.split = [channels // 2, channels - channels // 2]
        self.encoder1, self.encoder2 = (build(image_size, channels=count, **args) for count in self.split)
        if self.color_space != "none":
            self.space = ColorSpace(self.color_space)
            for name, values in zip(("centre", "scale"), _SPACES[self.color_space], strict=True):
                self.register_buffer(name, torch.tensor(values)[..., None, None], persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        first, second = self.convert(images).split(self.split, dim=1)
        return torch.cat([pool(self.encoder1(first)), pool(self.encoder2(second))], dim=1)

    def convert(self, images: Tensor) -> Tensor:
        return images if self.color_space == "none" else (self.space(images) - self.centre) / self.scale


class PatchGrid(nn.Module):
    """Encodes each patch alone. The default 6 x 6 grid has CPC v2's proportions: 80 px, 36 apart, in 260."""

    def __init__(
        self,
        build: Callable[..., nn.Module],
        /,
        image_size: int,
        channels: int,
        patch_size: int | None = None,
        stride: int | None = None,
        **args: Any,
    ) -> None:
        super().__init__()
        require_between(1, image_size, patch_size=patch_size, stride=stride)
        self.stride = stride or max(1, round(image_size * 36 / 260))
        self.patch_size = patch_size or max(1, image_size - 5 * self.stride)
        self.side = (image_size - self.patch_size) // self.stride + 1
        self.encoder = build(self.patch_size, channels=channels, **args)
        _use_layer_norm(self.encoder)

    def cut(self, images: Tensor) -> Tensor:
        """(B, C, H, W) -> (B, rows, columns, C, P, P)."""
        patches = images.unfold(2, self.patch_size, self.stride).unfold(3, self.patch_size, self.stride)
        return patches.permute(0, 2, 3, 1, 4, 5)

    def encode(self, patches: Tensor) -> Tensor:
        """(B, rows, columns, C, P, P) -> (B, dim, rows, columns)."""
        return pool(self.encoder(patches.flatten(0, 2))).unflatten(0, patches.shape[:3]).permute(0, 3, 1, 2)

    def forward(self, images: Tensor) -> Tensor:
        return self.encode(self.cut(images))

    def forward_maps(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        grid = self(images)
        return grid, [grid]


def _use_layer_norm(module: nn.Module) -> None:
    """Replace batch norm with layer norm, because batch statistics would leak information between patches."""
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):  # timm keeps the activation inside its norm layers
            module.add_module(name, nn.Sequential(nn.GroupNorm(1, child.num_features), *child.children()))
        else:
            _use_layer_norm(child)
