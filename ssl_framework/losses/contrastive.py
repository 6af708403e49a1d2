"""Losses in which an embedding must pick its positive among negatives."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.distributed import gather, own_positions
from ssl_framework.errors import require_positive
from ssl_framework.losses.numerics import dot_products, unit, widen


def nt_xent_loss(a: Tensor, b: Tensor, temperature: float = 0.1) -> Tensor:
    """SimCLR's loss for two (B, D) views: each of the 2B embeddings picks its partner among all the others."""
    require_positive(temperature=temperature)
    z = unit(torch.cat([a, b]))
    logits = dot_products(z, gather(z)) / temperature  # (2B, 2B x ranks)
    itself = own_positions(z)
    return F.cross_entropy(logits.scatter(1, itself[:, None], -torch.inf), itself.roll(len(a)))


def moco_loss(query: Tensor, key: Tensor, queue: Tensor, temperature: float = 0.2) -> Tensor:
    """InfoNCE: each (B, D) query picks its key against the (K, D) queue. Only the queries get a gradient."""
    require_positive(temperature=temperature)
    query, key, queue = unit(query), unit(key.detach()), unit(queue.detach())
    positive = (query * key).sum(1, keepdim=True)  # (B, 1)
    logits = torch.cat([positive, dot_products(query, queue)], dim=1) / temperature  # (B, 1 + K)
    return -logits.log_softmax(1)[:, 0].mean()


def info_nce_loss(query: Tensor, key: Tensor, temperature: float = 0.2) -> Tensor:
    """MoCo v3's loss: each (B, D) query picks its key in the global batch by cosine. The keys get no gradient."""
    require_positive(temperature=temperature)
    return _pick(unit(query) / temperature, unit(key))


def nnclr_loss(neighbours: Tensor, predictions: Tensor, temperature: float = 0.1) -> Tensor:
    """Each (B, D) neighbour picks its image's prediction in the global batch. Only the predictions get a gradient."""
    require_positive(temperature=temperature)
    logits = dot_products(unit(neighbours.detach()), gather(unit(predictions))) / temperature
    return F.cross_entropy(logits, own_positions(neighbours))


def curl_loss(query: Tensor, key: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
    """CURL's loss: each query picks its key by the score `scale` x query @ weight @ key. The keys get no gradient."""
    return _pick(scale * dot_products(widen(query), widen(weight).T), widen(key))


def _pick(query: Tensor, key: Tensor) -> Tensor:
    return F.cross_entropy(dot_products(query, gather(key.detach())), own_positions(query))


def cpc_loss(predictions: Tensor, targets: Tensor, offset: int) -> Tensor:
    """Each position's prediction picks the target `offset` rows below it, among all positions of the global batch.

    Both are (B, D, H, W). The predictions of the last `offset` rows have no target, and are left out.
    """
    count, _, height, width = targets.shape
    anchors, candidates = (widen(x).movedim(1, 3).flatten(0, 2) for x in (predictions[:, :, :-offset], targets))
    positives = own_positions(candidates).view(count, height, width)[:, offset:].flatten()
    return F.cross_entropy(dot_products(anchors, gather(candidates)), positives)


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
