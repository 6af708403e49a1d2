from collections.abc import Callable
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.types import Size, Tokens

if TYPE_CHECKING:
    from ssl_framework.backbones import Backbone


class Frozen(nn.Module):
    """A trained `Backbone` that never changes, such as a teacher. It resizes images to its own size.

    The backbone isn't a submodule, so it stays in evaluation mode, and out of checkpoints, optimisers and DDP.
    It does follow its owner to another device or precision.

    Args:
        at_size: Opens it again for images of another size, so that the verdict can try it as a rival of its student.
    """

    def __init__(self, encoder: "Backbone", at_size: "Callable[[Size], Backbone] | None" = None) -> None:
        super().__init__()
        self.at_size = at_size
        self._held = (encoder.eval().requires_grad_(False),)

    @property
    def encoder(self) -> "Backbone":
        return self._held[0]

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return self.encoder(self._resized(images))

    @torch.no_grad()
    def forward_tokens(self, images: Tensor) -> Tokens:
        return self.encoder.forward_tokens(self._resized(images))

    def _resized(self, images: Tensor) -> Tensor:
        size, mode = self.encoder.shape, self.encoder.framing.interpolation
        if images.shape[2:] == size:
            return images
        wide = images.to(torch.promote_types(images.dtype, torch.float32))  # antialiasing has no half-precision kernel
        return F.interpolate(wide, size, mode=mode, antialias=True).clamp(0, 1).to(images.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.encoder._apply(fn)
        return self
