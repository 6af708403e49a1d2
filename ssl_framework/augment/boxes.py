"""Where to crop. A box is (top, left, height, width), in whole pixels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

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
    area = torch.empty(count, _ATTEMPTS, device=device).uniform_(*scale) * (height * width)
    aspect = torch.empty_like(area).uniform_(math.log(ratio[0]), math.log(ratio[1])).exp()
    h, w = (area / aspect).sqrt().round(), (area * aspect).sqrt().round()
    found, attempt = ((h > 0) & (h <= height) & (w > 0) & (w <= width)).max(1, keepdim=True)

    # Where no attempt fits, take the largest central box whose shape is allowed.
    h = torch.where(found, h.gather(1, attempt), max(1, min(height, round(width / ratio[0]))))
    w = torch.where(found, w.gather(1, attempt), max(1, min(width, round(height * ratio[1]))))
    slack = torch.cat([height - h, width - w], dim=1)
    corner = torch.where(found, torch.rand_like(slack) * (slack + 1), slack / 2).floor()
    return torch.cat([corner, h, w], dim=1)


def center_box(height: int, width: int, size: int) -> tuple[int, int, int, int]:
    """The square that evaluation sees. An image that has the size already is taken whole."""
    if height == width == size:
        return 0, 0, size, size
    side = max(1, round(min(height, width) * center_share(size)))
    return (height - side) // 2, (width - side) // 2, side, side


def center_share(size: int) -> float:
    """Of the shorter side. Above 96 px a margin is dropped, as in "resize to 256, crop 224"."""
    return 0.875 if size > 96 else 1.0
