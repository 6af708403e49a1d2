"""Where to crop. A box is (top, left, height, width), in whole pixels."""

import math
from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

Box = tuple[int, int, int, int]

_ATTEMPTS = 10


def random_boxes(
    count: int,
    height: int,
    width: int,
    scale: Sequence[float],
    ratio: Sequence[float],
    device: torch.device | None = None,
) -> Tensor:
    """(count, 4) boxes, distributed as those of torchvision's `RandomResizedCrop`, with all attempts made at once."""
    pixels = height * width
    area = torch.empty(count, _ATTEMPTS, 1, device=device, dtype=torch.float32)
    area.uniform_(scale[0] * pixels, scale[1] * pixels)
    log_aspect = torch.empty_like(area).uniform_(math.log(ratio[0]), math.log(ratio[1]))
    sides = (log_aspect * _pair(-1, 1, device)).exp_().mul_(area).sqrt_().round_()  # (count, attempts, 2)
    limits = _pair(height, width, device)
    found, attempt = ((sides > 0) & (sides <= limits)).all(2, keepdim=True).max(1, keepdim=True)

    fallback = _pair(*_largest_allowed(height, width, ratio), device)
    sides = torch.where(found, sides.take_along_dim(attempt, 1), fallback)
    slack = limits - sides
    corner = torch.where(found, torch.rand_like(slack) * (slack + 1), slack / 2).floor_()
    return torch.cat([corner, sides], dim=2).view(count, 4)


def random_box(draws: Random, height: int, width: int, scale: Sequence[float], ratio: Sequence[float]) -> Box:
    """Draw one box as `random_boxes` does, in a loader's worker. On scalars, Python is many times faster than torch."""
    for _ in range(_ATTEMPTS):
        area, aspect = draws.uniform(*scale) * height * width, math.exp(draws.uniform(*map(math.log, ratio)))
        h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return draws.randint(0, height - h), draws.randint(0, width - w), h, w
    h, w = _largest_allowed(height, width, ratio)
    return (height - h) // 2, (width - w) // 2, h, w


def _largest_allowed(height: int, width: int, ratio: Sequence[float]) -> tuple[int, int]:
    """The sides of the central box that is taken where no attempt fits."""
    return max(1, min(height, round(width / ratio[0]))), max(1, min(width, round(height * ratio[1])))


def _pair(first: int, second: int, device: torch.device | None) -> Tensor:
    """The tensor [first, second], built on the device. `torch.tensor` would copy it from the host."""
    return torch.linspace(first, second, 2, device=device, dtype=torch.float32)


def center_box(height: int, width: int, size: int) -> Box:
    """The square that evaluation sees. An image that has the size already is taken whole."""
    if height == width == size:
        return 0, 0, size, size
    side = max(1, round(min(height, width) * center_share(size)))
    return (height - side) // 2, (width - side) // 2, side, side


def center_share(size: int) -> float:
    """The centre crop's share of the shorter side. Above 96 px it drops a margin, as in "resize to 256, crop 224"."""
    return 0.875 if size > 96 else 1.0
