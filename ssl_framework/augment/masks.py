"""Which patches a masked method hides. Masks are drawn on the device, and their sizes are known without asking it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.augment.view import require_range
from ssl_framework.errors import InputError, require_between, require_positive

Grid = tuple[int, int]
_RECTANGLES = 8


class Mask(NamedTuple):
    """Hidden patches, of which each image has its own number.

    Attributes:
        hidden: (B, patches) booleans.
        positions: (M,) the hidden patches among all B x patches.
        weights: (M,) weights that average over an image's hidden patches, and then over all images.
    """

    hidden: Tensor
    positions: Tensor
    weights: Tensor

    @classmethod
    def of(cls, hidden: Tensor, total: int) -> "Mask":
        """`total` is the number of hidden patches. Counting them here would make the host wait for the device."""
        positions = hidden.flatten().byte().argsort(descending=True, stable=True)[:total]
        counts = hidden.sum(1).index_select(0, positions.div(hidden.shape[1], rounding_mode="floor"))
        return cls(hidden, positions, 1 / (counts * len(hidden)))

    def select(self, patches: Tensor) -> Tensor:
        """The (M, width) hidden ones of (B, patches, width)."""
        return patches.flatten(0, 1).index_select(0, self.positions)


def random_patches(count: int, grid: Grid, share: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each of `count` images, the indices of (the kept patches, a uniformly drawn `share` that is hidden)."""
    patches = _require_patches(grid, 2)
    kept = min(max(1, int(patches * (1 - share))), patches - 1)
    order = torch.rand(count, patches, device=device).argsort(1)
    return order[:, :kept], order[:, kept:]


@dataclass(frozen=True)
class BlockMasking:
    """Hides rectangles in a share `probability` of a batch's images, with hidden shares spread evenly over `shares`."""

    grid: Grid
    shares: Sequence[float] = (0.1, 0.5)
    probability: float = 0.5

    def __post_init__(self) -> None:
        _require_patches(self.grid, 2)
        require_range("mask_share", self.shares, limit=1)
        require_positive(mask_probability=self.probability)
        require_between(0, 1, mask_probability=self.probability)

    def __call__(self, images: Tensor) -> Mask:
        count, grid, shares, device = len(images), self.grid, self.shares, images.device
        patches, masked = grid[0] * grid[1], max(1, round(count * self.probability))
        low, high = (min(max(1, round(share * patches)), patches - 1) for share in shares)

        def size(turn: Any) -> Any:
            return low + ((high - low) * (2 * turn + 1) + masked) // (2 * masked)

        turns = torch.randperm(count, device=device)
        sizes = (size(turns) * (turns < masked))[:, None]
        areas, aspects = torch.rand(2, count, _RECTANGLES, device=device)
        areas = torch.lerp(sizes.clamp(max=4).to(areas), sizes.to(areas), areas)
        heights = (areas * 0.3 ** (2 * aspects - 1)).sqrt().round().clamp(1, grid[0])
        covered = _rectangles(heights, (areas / heights).round().clamp(1, grid[1]), grid)
        # Patches are taken rectangle by rectangle and row by row, until the image has its number.
        in_one, first = covered.max(1)
        within = torch.arange(patches, device=device) / patches
        turn = torch.where(in_one, first + within, _RECTANGLES + torch.rand(count, patches, device=device))
        return Mask.of(turn.argsort(1).argsort(1) < sizes, sum(map(size, range(masked))))


@dataclass(frozen=True)
class TargetMasking:
    """Draws rectangles of one size to predict, and a context that doesn't touch them.

    The context has as many patches as are free even if no rectangles overlap: those nearest to a random point.
    """

    grid: Grid
    blocks: int = 4
    scale: Sequence[float] = (0.15, 0.2)
    ratio: Sequence[float] = (0.75, 1.5)

    def __post_init__(self) -> None:
        require_positive(targets=self.blocks)
        _require_patches(self.grid, self.blocks + 1)
        require_range("target_scale", self.scale, limit=1)
        require_range("target_ratio", self.ratio)

    def draw_size(self) -> tuple[int, int]:
        """The rectangles' height and width. They decide shapes, so they are drawn on the host, from torch's seed."""
        patches, draws = math.prod(self.grid), Random(torch.initial_seed())
        most = (patches - 1) // self.blocks
        area, aspect = min(most, draws.uniform(*self.scale) * patches), draws.uniform(*self.ratio)
        height = min(max(1, round(math.sqrt(area * aspect))), self.grid[0], most)
        return height, min(max(1, round(area / height)), self.grid[1], most // height)

    def __call__(self, images: Tensor, size: tuple[int, int] | None = None) -> tuple[Tensor, Tensor]:
        """The indices of (B, kept) context patches, and of (B, blocks, area) targets. `size` is drawn if not given."""
        count, grid, blocks, device = len(images), self.grid, self.blocks, images.device
        height, width = size or self.draw_size()
        ones = torch.ones(count, blocks, device=device)
        covered = _rectangles(height * ones, width * ones, grid)
        targets = covered.byte().argsort(dim=2, descending=True, stable=True)[..., : height * width]
        rows, columns = (
            torch.arange(0.5, side, device=device) - side * torch.rand(count, 1, device=device) for side in grid
        )
        distances = (rows[:, :, None].square() + columns[:, None].square()).flatten(1)
        nearest = distances.masked_fill(covered.any(1), math.inf).argsort(1)
        return nearest[:, : math.prod(grid) - blocks * height * width], targets


def take(patches: Tensor, indices: Tensor) -> Tensor:
    """The (B, n, width) rows of (B, patches, width) at (B, n) `indices`."""
    return patches.gather(1, indices[..., None].expand(-1, -1, patches.shape[2]))


def _rectangles(heights: Tensor, widths: Tensor, grid: Grid) -> Tensor:
    """(..., patches) booleans: a rectangle of each size, at a uniformly drawn place."""
    inside = []
    for lengths, side in zip((heights[..., None], widths[..., None]), grid, strict=True):
        starts = (torch.rand(lengths.shape, device=lengths.device) * (side - lengths + 1)).floor()
        offsets = torch.arange(side, device=lengths.device) - starts
        inside.append((offsets >= 0) & (offsets < lengths))
    return (inside[0][..., :, None] & inside[1][..., None, :]).flatten(-2)


def _require_patches(grid: Grid, least: int) -> int:
    if (patches := grid[0] * grid[1]) < least:
        raise InputError(f"Masking needs {least} patches, and there are {patches}. Use a smaller patch_size.")
    return patches
