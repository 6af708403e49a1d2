from typing import Any

import torch
from kornia.augmentation import AugmentationBase2D
from torch import Tensor


class Operation(AugmentationBase2D):
    """A kornia augmentation that draws its parameters on the device and treats each sample on its own.

    A subclass defines `transform`, and kornia's `generate_parameters` if it has any.
    """

    def transform(self, images: Tensor, params: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def apply_transform(
        self, input: Tensor, params: dict[str, Tensor], flags: dict[str, Any], transform: Tensor | None = None
    ) -> Tensor:
        return self.transform(input, params)

    def uniform(self, low: float, high: float, batch: int, *shape: int) -> Tensor:
        draws = torch.empty(1 if self.same_on_batch else batch, *shape, device=self.device).uniform_(low, high)
        return draws.expand(batch, *shape)
