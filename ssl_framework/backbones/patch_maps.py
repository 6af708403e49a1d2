"""The network behind `patches/NAME`: some layers of another network as one map, stitched from tiles of the image."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.backbones.backbone import Backbone, maps_of
from ssl_framework.errors import InputError
from ssl_framework.types import Size, in_pixels

_MOST_OBLONG = 4.0
_FINEST = 12  # pixels for a cell. Finer maps are averaged, as they would take too much memory


class PatchMaps(nn.Module):
    """Gives (B, C, rows, columns): the `encoder`'s maps at some `depths`, counted from 0, on one grid.

    Args:
        tile: The height and width that the encoder takes.
        tiles: How many overlapping tiles cover each side of an image.
    """

    def __init__(self, encoder: nn.Module, tile: Sequence[int], depths: Sequence[int], tiles: int) -> None:
        super().__init__()
        self.encoder, self.tile, self.depths, self.tiles = encoder, tile, depths, tiles

    @classmethod
    def built(
        cls,
        build: Callable[..., nn.Module],
        /,
        image_size: Size,
        channels: int,
        tile: Sequence[int],
        depths: Sequence[int],
        tiles: int,
        step: int = 0,
        **args: Any,
    ) -> "PatchMaps":
        return cls(build(tile, channels=channels, **args), tile, depths, tiles)

    def forward_maps(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        grid = self(x)
        return grid, [grid]

    def forward(self, x: Tensor) -> Tensor:
        if self.tiles == 1:
            return self._of_tile(x)
        (height, width), (tops, lefts) = self.tile, map(self._starts, x.shape[2:], self.tile)
        strips = ([self._of_tile(x[..., y : y + height, z : z + width]) for z in lefts] for y in tops)
        return _stitched([_stitched(strip, lefts, width, 3) for strip in strips], tops, height, 2)

    def _of_tile(self, x: Tensor) -> Tensor:
        every = maps_of(self.encoder, x, normalized=True)[1]
        maps = [every[depth] for depth in self.depths]
        grid = next((each for each in maps if _FINEST * each.shape[2] <= x.shape[2]), maps[-1]).shape[2:]
        return torch.cat([each if each.shape[2:] == grid else _resized(each, grid) for each in maps], 1)

    def _starts(self, side: int, tile: int) -> list[int]:
        return [(side - tile) * n // max(1, self.tiles - 1) for n in range(self.tiles)]


def _resized(maps: Tensor, grid: Sequence[int]) -> Tensor:
    pooled = F.avg_pool2d(maps, max(1, round(maps.shape[2] / grid[0])), ceil_mode=True)
    return F.interpolate(pooled, tuple(grid), mode="bilinear")


def _stitched(maps: Sequence[Tensor], starts: Sequence[int], tile: int, dim: int) -> Tensor:
    """Neighbouring maps meet in the middle of their overlap."""
    cells = maps[0].shape[dim]
    firsts = [round(start * cells / tile) for start in starts]
    seams = [0, *((a + cells + b) // 2 for a, b in pairwise(firsts)), firsts[-1] + cells]
    return torch.cat(
        [each.narrow(dim, seams[n] - firsts[n], seams[n + 1] - seams[n]) for n, each in enumerate(maps)], dim
    )


def patch_maps(encoder: Backbone, depths: Sequence[int], tiles: int = 1) -> Backbone:
    """The `patches/` backbone of `encoder`, which takes whole images. The two share their weights."""
    if not depths or min(depths) < 0:
        raise InputError(
            f"{encoder.spec['name']} has no patch features at {in_pixels(encoder.size)}. Use another encoder."
        )
    unit, tile = encoder.patch_size, list(encoder.shape)
    size = [side + (tiles - 1) * (side - unit * (side // unit // 8)) for side in tile]  # an eighth overlaps
    return _of_whole_images(encoder, size, depths, tiles)


def _of_whole_images(encoder: Backbone, size: Size, depths: Sequence[int], tiles: int, **more: int) -> Backbone:
    args: dict[str, Any] = {"tile": list(encoder.shape), "depths": list(depths), "tiles": tiles}
    network = encoder.wrapped("patches", PatchMaps(encoder.net, **args), size, **args, **more)
    network.framing = encoder.framing.with_share(None, whole_image=True)
    return network


def with_any_shape(encoder: Backbone, depths: Sequence[int], usual: Sequence[int], step: int) -> Backbone:
    """As `patch_maps`, but each image keeps its proportions, with as many pixels as the `usual` shape has.

    The `encoder` is built for larger images, so that its table of positions is resized in the same way for all.
    """
    network = _of_whole_images(encoder, usual, depths, 1, step=step)
    tall = shaped_for(network, (4, 1))
    if network.patch_shape()[0] * tall.shape[0] != tall.patch_shape()[0] * network.shape[0]:
        raise InputError(f"The maps of {encoder.spec['name']} don't grow in step with its images.")
    return network


def step_of(network: Backbone) -> int:
    """The sides of its images are multiples of this, if they keep their proportions. Otherwise it is 0."""
    return network.spec["args"].get("step", 0) if isinstance(network.net, PatchMaps) else 0


def shaped_for(network: Backbone, own: Sequence[int]) -> Backbone:
    """The network for an image of this height and width. It shares its weights."""
    if not (step := step_of(network)):
        return network
    other = copy(network)
    other.shape = in_proportion(own, math.sqrt(math.prod(network.shape)), step)
    other.image_size = min(other.shape)
    return other


def in_proportion(own: Sequence[int], side: float, step: int) -> tuple[int, int]:
    """A shape like the `own` one, in multiples of `step`, with about the area of a square of this `side`."""
    root = math.sqrt(min(_MOST_OBLONG, max(1 / _MOST_OBLONG, own[0] / own[1])))
    return step * max(2, round(side * root / step)), step * max(2, round(side / root / step))


@torch.no_grad()
def layer_widths(network: Backbone) -> list[int]:
    """How many of a `patches/` backbone's features each of its layers gives."""
    net: Any = network.net
    with network.evaluating():
        maps = maps_of(net.encoder, network.mean.new_zeros(1, network.channels, *net.tile))[1]
    return [maps[depth].shape[1] for depth in net.depths]
