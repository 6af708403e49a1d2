import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.distributed import gather, own_positions
from ssl_framework.losses.numerics import dot_products, widen


def amdim_loss(anchors: Tensor, targets: Tensor, clip: float = 20.0, penalty: float = 0.05) -> Tensor:
    """AMDIM's loss in one direction, for (B, C) anchors against (B, C, H, W) maps: nce + reg."""
    nce, reg = amdim_terms(anchors, targets, clip, penalty)
    return nce + reg


def amdim_terms(anchors: Tensor, targets: Tensor, clip: float = 20.0, penalty: float = 0.05) -> tuple[Tensor, Tensor]:
    """The two terms of `amdim_loss`.

    Each location of an anchor's own image is a positive in turn, against every location of the other images.
    """
    width = anchors.shape[1]
    locations = gather(widen(targets).flatten(2).mT)  # (images, HW, C)
    scores = dot_products(widen(anchors), locations.flatten(0, 1)) / width**0.5
    reg = penalty * scores.square().mean()
    scores = clip * torch.tanh(scores / clip).unflatten(1, locations.shape[:2])  # (B, images, HW)

    own_image = own_positions(anchors)[:, None, None].expand(-1, 1, scores.shape[2])
    positives = scores.gather(1, own_image)  # (B, 1, HW)
    # The lowest float and not -inf, so that a batch of one image, with no negatives, has a finite gradient.
    negatives = scores.scatter(1, own_image, torch.finfo(scores.dtype).min).logsumexp((1, 2), keepdim=True)
    return F.softplus(negatives - positives).mean(), reg  # softplus(n - p) = -log(e^p / (e^p + e^n))
