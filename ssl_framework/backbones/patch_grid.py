"""`cpc/NAME`: a network applied to each of an image's overlapping patches alone, giving a grid of features."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_framework.backbones.backbone import pool
from ssl_framework.errors import require_between


class PatchGrid(nn.Module):
    """By default a 6 x 6 grid, in the proportions of CPC v2's 80 px patches, 36 apart, in 260 px."""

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
    """Batch statistics would tell each patch about the others."""
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):  # timm keeps the activation inside it
            module.add_module(name, nn.Sequential(nn.GroupNorm(1, child.num_features), *child.children()))
        else:
            _use_layer_norm(child)
