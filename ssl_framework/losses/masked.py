"""Losses on the patches of one view."""

from torch import Tensor
from torch.nn import functional as F

from ssl_framework.losses.numerics import no_autocast, unit, widen


def mae_loss(predictions: Tensor, patches: Tensor, normalize: bool = True) -> Tensor:
    """The mean squared error to (..., values) patches. With `normalize`, each is standardised first."""
    patches = widen(patches)
    if normalize:
        variance, mean = patches.var(-1, keepdim=True), patches.mean(-1, keepdim=True)
        patches = (patches - mean) * (variance + 1e-6).rsqrt()
    return F.mse_loss(widen(predictions), patches)


def ijepa_loss(predictions: Tensor, targets: Tensor) -> Tensor:
    """The mean smooth L1 distance to the layer-normalised (..., width) targets, which get no gradient."""
    return F.smooth_l1_loss(widen(predictions), F.layer_norm(widen(targets.detach()), targets.shape[-1:]))


def gram_loss(patches: Tensor, anchors: Tensor) -> Tensor:
    """The mean squared difference between the cosines among each image's (B, n, width) patches, and its anchors'."""
    own, fixed = unit(patches), unit(anchors.detach())
    with no_autocast(own):
        return F.mse_loss(own @ own.mT, fixed @ fixed.mT)
