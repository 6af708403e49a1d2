"""The network behind `readout/NAME`: several layers of another network, pooled, and averaged over views of an image."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.backbones.backbone import Backbone, maps_of
from ssl_framework.types import Size, shape_of

OUTPUT = "output"
POOLINGS: dict[str, Callable[..., Tensor]] = {"mean": torch.mean, "maximum": torch.amax, "minimum": torch.amin}
_LAYERS = 4

Crops = Sequence[Sequence[float]]
"""For each view: the share of both sides that it keeps around the centre, and 1 if it is mirrored or else 0."""


class Readout(nn.Module):
    """Gives the `encoder`'s output, followed by each of the `POOLINGS` of up to four of its layers.

    Args:
        image_size: That of the images that it takes. The views are half as large, so resizing twice doesn't blur them.
    """

    rows: Tensor
    columns: Tensor

    def __init__(self, encoder: nn.Module, image_size: Size, crops: Crops) -> None:
        super().__init__()
        self.encoder, (height, width) = encoder, shape_of(image_size)
        # Resizing as a matrix product, which ONNX repeats exactly.
        rows = [_shrinking(height, share) for share, _ in crops]
        columns = [_shrinking(width, share).flip([0] if is_mirrored else []) for share, is_mirrored in crops]
        self.register_buffer("rows", torch.stack(rows)[:, None, None], persistent=False)
        self.register_buffer("columns", torch.stack(columns)[:, None, None].mT.contiguous(), persistent=False)

    @classmethod
    def built(
        cls, build: Callable[..., nn.Module], /, image_size: Size, channels: int, crops: Crops, **args: Any
    ) -> "Readout":
        return cls(build([side // 2 for side in shape_of(image_size)], channels=channels, **args), image_size, crops)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat(list(self.parts(x).values()), 1)

    def parts(self, x: Tensor) -> dict[str, Tensor]:
        views = self.rows @ x @ self.columns  # (views, B, C, h, w)
        output, maps = maps_of(self.encoder, views.flatten(0, 1), normalized=True)
        parts = {OUTPUT: output}
        for depth in spread_layers(len(maps)):
            parts |= {f"layer {depth} {name}": pool(maps[depth - 1], (2, 3)) for name, pool in POOLINGS.items()}
        return {name: part.unflatten(0, (len(views), -1)).mean(0) for name, part in parts.items()}


def spread_layers(count: int) -> list[int]:
    """Up to four evenly spaced layers among so many, counted from 1 and ending with the last."""
    return sorted({-(-count * step // _LAYERS) for step in range(1, _LAYERS + 1)} - {0})


def _shrinking(side: int, share: float) -> Tensor:
    """(side / 2, side) weights that resize the central `share` of a line of pixels."""
    margin = round(side * (1 - share) / 2)
    kept = torch.eye(side)[None, None, margin : side - margin]
    return F.interpolate(kept, (side // 2, side), mode="bicubic", antialias=True)[0, 0]


def read_out(encoder: Backbone, crops: Crops) -> Backbone:
    """The `readout/` backbone of `encoder`. The two share their weights."""
    size, listed = [2 * side for side in encoder.shape], [list(crop) for crop in crops]
    return encoder.cpu().wrapped("readout", Readout(encoder.net, size, crops), size, crops=listed).eval()


@torch.no_grad()
def part_widths(network: Backbone) -> dict[str, int]:
    """The name and the width of each stretch of a backbone's features."""
    if not isinstance(network.net, Readout):
        return {OUTPUT: network.dim}
    parts = network.net.parts(network.mean.new_zeros(1, network.channels, *network.shape))
    return {name: part.shape[1] for name, part in parts.items()}
