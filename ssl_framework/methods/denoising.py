from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ssl_framework.augment import CROP_AND_FLIP, View
from ssl_framework.errors import require_between
from ssl_framework.losses import restoration_terms
from ssl_framework.methods.method import Method
from ssl_framework.nn import PixelDecoder
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output


class Denoising(Method):
    """The denoising autoencoder (Vincent et al., 2008): restore an image from the features of a corrupted copy.

    Args:
        noise: The standard deviation of the Gaussian noise that is added to the values, which run from 0 to 1.
        drop_share: The share of the values that are then set to 0.
        decoder_widths: The widths of the decoder's convolutions.
    """

    view_count = 1
    _needs_every_patch = True

    def __init__(
        self, noise: float = 0.1, drop_share: float = 0.0, decoder_widths: Sequence[int] = (256, 128, 64), **kwargs: Any
    ) -> None:
        require_between(0, 1, noise=noise, drop_share=drop_share)
        super().__init__(**kwargs)
        self.noise, self.drop_share, net, size = noise, drop_share, self.backbone, self.views[0].size
        self.decoder = PixelDecoder(
            net.dim, net.patch_shape(size), decoder_widths, net.channels, net.framing.shape(size)
        )

    def objective(self, batch: Batch) -> Output:
        (images,) = batch.views
        tokens = self.backbone.forward_tokens(self.corrupt(images))
        loss, unexplained = restoration_terms(self.decoder(tokens), self.backbone.normalize(images))
        return Output(loss, tokens.pooled, {"unexplained": unexplained})

    def corrupt(self, images: Tensor) -> Tensor:
        noisy = images + self.noise * torch.randn_like(images) if self.noise else images
        return noisy * (torch.rand_like(images) >= self.drop_share) if self.drop_share else noisy

    def own_pictures(self, images: Tensor) -> Mapping[str, Sequence[Tensor]]:
        if min(images.shape[2:]) != self.views[0].size:
            return {}
        restored = self.decoder(self.backbone.forward_tokens(corrupted := self.corrupt(images)))
        return {"reconstructions": [corrupted, restored * self.backbone.std + self.backbone.mean]}

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        if terms["unexplained"] > 0.98:
            return "The decoder does no better than the mean colour. Lower lr, noise or drop_share."
        return None

    def default_views(self) -> Sequence[View]:
        return [CROP_AND_FLIP.edit({"crop_scale": (0.35, 1.0)})]

    def default_optimization(self) -> Optimization:
        return Optimization("adamw", 1e-3, 0.05, warmup_epochs=1)
