from collections.abc import Mapping, Sequence
from typing import Any

import torch
from kornia.color import lab_to_rgb
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.augment import CROP_AND_FLIP, View
from ssl_framework.backbones.color_spaces import ColorSpace, color_bins
from ssl_framework.errors import InputError, require_between
from ssl_framework.losses import colorization_loss
from ssl_framework.methods.method import Method
from ssl_framework.nn import PixelDecoder
from ssl_framework.optim import Optimization
from ssl_framework.types import Batch, Output, Tokens


class Colorization(Method):
    """Colourisation (Zhang et al., 2016): from an image's lightness, predict a distribution over each pixel's colour.

    Args:
        rebalancing: From 0 to 1, how much more the pixels of rare colours weigh. 0 weighs all pixels alike.
        decoder_widths: The widths of the decoder's convolutions.
    """

    view_count = 1
    _needs_every_patch = True
    bins: Tensor

    def __init__(self, rebalancing: float = 0.5, decoder_widths: Sequence[int] = (256, 256), **kwargs: Any) -> None:
        require_between(0, 1, rebalancing=rebalancing)
        super().__init__(**kwargs)
        if (net := self.backbone).channels != 3:
            raise InputError(f"Colorization needs RGB images, but channels is {net.channels}. Use Inpainting instead.")
        size = self.views[0].size
        self.rebalancing, self.lab, self.side = rebalancing, ColorSpace("lab"), max(1, size // 4)
        self.register_buffer("bins", color_bins())
        self.decoder = PixelDecoder(net.dim, net.patch_shape(size), decoder_widths, len(self.bins), self.side)

    def objective(self, batch: Batch) -> Output:
        lightness, color = self.lab(batch.views[0]).split([1, 2], dim=1)
        tokens, color = self.encode(lightness), F.adaptive_avg_pool2d(color, self.side)
        logits, colors = (x.movedim(1, 3).flatten(0, 2) for x in (self.decoder(tokens), color))  # a row for each pixel
        loss = colorization_loss(logits, colors, self.bins, self.rebalancing)
        return Output(loss, tokens.pooled, {"chroma": colors.norm(dim=1).mean()})

    def encode(self, lightness: Tensor) -> Tokens:
        """The encoder sees a grey RGB image, so that it stays an ordinary network of three channels."""
        return self.backbone.forward_tokens((lightness / 100).expand(-1, 3, -1, -1))

    def own_pictures(self, images: Tensor) -> Mapping[str, Sequence[Tensor]]:
        """The lightness, and the paper's annealed mean of the predicted colours."""
        if images.shape[2] != self.views[0].size:
            return {}
        lightness = self.lab(images)[:, :1]
        shares = (self.decoder(self.encode(lightness)) / 0.38).softmax(1).to(self.bins)
        color = F.interpolate(torch.einsum("bkhw,kc->bchw", shares, self.bins), images.shape[2:], mode="bilinear")
        return {"reconstructions": [lab_to_rgb(torch.cat([lightness, ab], 1)) for ab in (0 * color, color)]}

    def collapse_sign(self, terms: Mapping[str, float]) -> str | None:
        return "The images have no colour to predict. Use another method." if terms["chroma"] < 0.5 else None

    def default_views(self) -> Sequence[View]:
        return [CROP_AND_FLIP.edit({"crop_scale": (0.35, 1.0)})]

    def default_optimization(self) -> Optimization:
        return Optimization("adamw", 1e-3, 0.05, warmup_epochs=1)
