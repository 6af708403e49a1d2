"""Mixes each image of a batch with the one before it: CutMix (Yun et al., 2019), with scattered patches for its box."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

_CELL = 16  # pixels, for a network that has no patches


class PatchMix(NamedTuple):
    """`swapped` is (B, 1, rows, columns), and is True where a patch comes from the other image."""

    swapped: Tensor

    @classmethod
    def draw(cls, images: Tensor, patch_size: int, most: float) -> "PatchMix":
        """Each patch is swapped with a chance of `most` u², where u is uniform for each image, so most swap few."""
        grid = [max(1, side // (patch_size if patch_size > 1 else _CELL)) for side in images.shape[2:]]
        chances = most * torch.rand(len(images), 1, 1, 1, device=images.device).square()
        return cls(torch.rand(len(images), 1, *grid, device=images.device) < chances)

    def images(self, images: Tensor) -> Tensor:
        return images.roll(1, 0).where(F.interpolate(self.swapped.float(), images.shape[2:]).bool(), images)

    def targets(self, targets: Tensor) -> Tensor:
        """(B, D) targets, mixed by the shares of the patches."""
        return targets.lerp(targets.roll(1, 0), self.swapped.float().mean((2, 3)).to(targets))

    def all(self, holds: Tensor) -> Tensor:
        """From (B,) booleans about the images, whether that holds for every patch of each mix."""
        return holds.roll(1)[:, None].where(self.swapped.flatten(1), holds[:, None]).all(1)
