from collections.abc import Callable, Sequence
from typing import Any

import torch
from kornia.augmentation import AugmentationBase2D
from torch import Tensor

Params = dict[str, Tensor]

_SMALL_SIDE = 128  # up to here, the calls for single images would cost a CPU more than they save


def may_branch(images: Tensor) -> bool:
    """Whether control flow may depend on the random draws. On a GPU, reading the draws would stall the device.

    This is the only switch between the CPU's shortcuts and the device's path. Other modules call it as
    `operation.may_branch`, so that patching it here switches them all.
    """
    return images.is_cpu


def in_place(images: Tensor, chosen: Tensor, transform: Callable[..., Tensor], *params: Tensor) -> Tensor:
    """Overwrite the `chosen` images with their `transform`, which gets their rows of `params`."""
    (rows,) = chosen.nonzero(as_tuple=True)
    if len(rows):
        images.index_copy_(0, rows, transform(images.index_select(0, rows), *(value[rows] for value in params)))
    return images


class Operation(AugmentationBase2D):
    """A kornia augmentation that draws its parameters on the device and treats each sample on its own.

    A subclass defines `transform`, and kornia's `generate_parameters` if it has any.
    """

    def __init__(self, p: float) -> None:
        super().__init__(p=p)
        self._constants: dict[Any, Tensor] = {}

    def transform(self, images: Tensor, params: Params) -> Tensor:
        raise NotImplementedError

    def apply_transform(
        self, input: Tensor, params: Params, flags: dict[str, Any], transform: Tensor | None = None
    ) -> Tensor:
        moved = {name: value.to(input.device) for name, value in params.items() if isinstance(value, Tensor)}
        return self.transform(input.float(), moved).to(input.dtype)

    def run(self, images: Tensor, coins: Tensor | None = None) -> Tensor:
        """Apply the operation without kornia's bookkeeping, maybe in place. `coins` are (B,) uniform draws."""
        chosen = (torch.rand(len(images), device=images.device) if coins is None else coins) < self.p
        params = self.generate_parameters(images.shape)
        if not may_branch(images):
            return torch.where(chosen.view(-1, 1, 1, 1), self.transform(images, params), images)
        if min(images.shape[2:]) <= _SMALL_SIDE:
            return self.transform_chosen(images, params, chosen)
        for row in chosen.nonzero()[:, 0].tolist():
            self.transform_one(images[row : row + 1], {name: value[row : row + 1] for name, value in params.items()})
        return images

    def transform_one(self, image: Tensor, params: Params) -> None:
        """Transforms one large (1, C, H, W) image in place, while it is in a CPU's cache."""
        image.copy_(self.transform(image, params))

    def transform_chosen(self, images: Tensor, params: Params, chosen: Tensor) -> Tensor:
        """Transforms the `chosen` images in place, with no work spent on the others."""

        def transform(some: Tensor, *values: Tensor) -> Tensor:
            return self.transform(some, dict(zip(params, values, strict=True)))

        return in_place(images, chosen, transform, *params.values())

    def per_channel(self, values: tuple[float, ...], images: Tensor) -> Tensor:
        """A (C, 1, 1) constant. It is filled in on the device, as a copy from the host would stall a GPU."""
        key = values, images.device, images.dtype
        kept = {} if torch.compiler.is_compiling() else self._constants  # or the next call would compile again
        if key not in kept:
            kept[key] = torch.stack([images.new_full((1, 1), value) for value in values])
        return kept[key]

    def uniform(self, ranges: Sequence[Sequence[float]], batch: int) -> Tensor:
        """(batch, len(ranges)) uniform draws, with one column for each (low, high) range."""
        count = 1 if self.same_on_batch else batch
        if all(ends == ranges[0] for ends in ranges):
            draws = torch.empty(count, len(ranges), device=self.device, dtype=torch.float32).uniform_(*ranges[0])
        else:
            draws = torch.rand(len(ranges), 1, count, device=self.device, dtype=torch.float32)
            low, high = (self.per_channel(tuple(each[end] for each in ranges), draws) for end in (0, 1))
            draws = torch.addcmul(low, draws, high - low).squeeze(1).T
        return draws.expand(batch, -1) if self.same_on_batch else draws
