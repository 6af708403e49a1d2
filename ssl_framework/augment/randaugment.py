"""RandAugment (Cubuk et al., 2020) with a random operation for each image. kornia draws one for the whole batch."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.augment.color import grey, luma
from ssl_framework.augment.operation import Operation, Params, in_place

Step = Callable[[Tensor, Tensor], Tensor]
"""Transforms images, given (B, 1, 1, 1) magnitudes between -1 and 1."""


class RandAugmentStep(Operation):
    """Applies one of 13 `steps` to each image: torchvision's at `magnitude` x 30, but bilinear and about the centre."""

    def __init__(self, magnitude: float = 1.0, p: float = 0.5) -> None:
        super().__init__(p=p)
        self.magnitude = magnitude

    @property
    def steps(self) -> dict[str, Step]:
        return {
            "shear_x": lambda x, m: _warp(x, lambda u, v: (u + 0.3 * m * v, v)),
            "shear_y": lambda x, m: _warp(x, lambda u, v: (u, v + 0.3 * m * u)),
            "translate_x": lambda x, m: _warp(x, lambda u, v: (u - (0.45 * m * x.shape[3]).trunc(), v)),
            "translate_y": lambda x, m: _warp(x, lambda u, v: (u, v - (0.45 * m * x.shape[2]).trunc())),
            "rotate": lambda x, m: _rotate(x, math.radians(30) * m),
            "brightness": lambda x, m: _enhance(x, torch.zeros_like(m), m),
            "color": lambda x, m: _enhance(x, grey(x, luma(self, x)), m),
            "contrast": lambda x, m: _enhance(x, grey(x, luma(self, x)).mean((2, 3), keepdim=True), m),
            "sharpness": lambda x, m: _enhance(x, _smooth(x), m),
            "posterize": _posterize,
            "solarize": lambda x, m: torch.where(x >= 1 - m.abs(), 1 - x, x),
            "autocontrast": lambda x, _: _autocontrast(x),
            "equalize": lambda x, _: _equalize(x),
        }

    def generate_parameters(self, batch_shape: tuple[int, ...]) -> Params:
        kinds, signs = self.uniform([(0, len(self.steps)), (-1, 1)], batch_shape[0]).view(-1, 2, 1, 1, 1).unbind(1)
        return {"kinds": kinds.long(), "magnitudes": signs.sign() * self.magnitude}

    def transform(self, images: Tensor, params: Params) -> Tensor:
        outputs = images
        for kind, step in enumerate(self.steps.values()):
            outputs = torch.where(params["kinds"] == kind, step(images, params["magnitudes"]), outputs)
        return outputs

    def transform_chosen(self, images: Tensor, params: Params, chosen: Tensor) -> Tensor:
        for kind, step in enumerate(self.steps.values()):
            in_place(images, chosen & (params["kinds"].view(-1) == kind), step, params["magnitudes"])
        return images


def _warp(images: Tensor, source_of: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Tensor:
    """Resample images. `source_of` maps an output pixel's (right, down) offsets from the centre to its source's."""
    height, width = images.shape[2:]
    down, right = (torch.arange(n, device=images.device, dtype=images.dtype) - (n - 1) / 2 for n in (height, width))
    u, v = torch.broadcast_tensors(*source_of(right, down[:, None]))
    grid = torch.stack([2 * u / width, 2 * v / height], dim=-1)[:, 0]
    return F.grid_sample(images - 0.5, grid, align_corners=False) + 0.5  # grey outside


def _rotate(images: Tensor, angle: Tensor) -> Tensor:
    cos, sin = angle.cos(), angle.sin()
    return _warp(images, lambda u, v: (cos * u - sin * v, sin * u + cos * v))


def _enhance(images: Tensor, dull: Tensor, magnitude: Tensor) -> Tensor:
    return torch.addcmul(images, images - dull, magnitude, value=0.9).clamp_(0, 1)


def _smooth(images: Tensor) -> Tensor:
    """Pillow's smoothing: a 3x3 kernel of ones with 5 in the middle. Border pixels are unchanged."""
    inner = images[:, :, 1:-1, 1:-1]
    return images + F.pad((F.avg_pool2d(images, 3, stride=1) - inner) * (9 / 13), [1] * 4)


def _posterize(images: Tensor, magnitude: Tensor) -> Tensor:
    levels = 2 ** (8 - (4 * magnitude.abs()).round())
    return torch.minimum((images * levels).floor(), levels - 1) / levels


def _autocontrast(images: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) / (high - low), images)


def _equalize(images: Tensor) -> Tensor:
    levels = (images * 255.999).long().clamp(0, 255).flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255  # as Pillow, without the brightest
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step > 0, table.gather(2, levels), levels).view_as(images).to(images.dtype) / 255
