"""Losses on what a decoder predicts for each pixel."""

import torch
from torch import Tensor

from ssl_framework.distributed import mean_across_ranks
from ssl_framework.losses.numerics import widen

_NEIGHBOURS, _SIGMA = 5, 5.0


def restoration_terms(predictions: Tensor, images: Tensor, where: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The mean squared error over the (B, 1, H, W) pixels `where`, and its ratio to that of predicting zeros."""
    images = widen(images)
    weights = 1 if where is None else where / where.to(images).mean((1, 2, 3), keepdim=True)
    error, flat = ((weights * x.square()).mean() for x in (widen(predictions) - images, images))
    return error, error.detach() / (flat + 1e-12)


def colorization_loss(logits: Tensor, colors: Tensor, bins: Tensor, rebalancing: float = 0.5) -> Tensor:
    """The cross-entropy of (N, K) logits to (N, 2) colours, each spread over the five nearest of the (K, 2) bins.

    A pixel weighs more the rarer its nearest bin is in the global batch. The weights have a mean of 1.
    """
    distances, near = (widen(colors)[:, None] - bins).square().sum(2).topk(_NEIGHBOURS, largest=False)
    targets = (-distances / (2 * _SIGMA**2)).softmax(1)
    prior = targets.new_zeros(len(bins)).index_add(0, near.flatten(), targets.flatten()) / len(colors)
    weights = 1 / (rebalancing * mean_across_ranks(prior) + (1 - rebalancing) / len(bins))[near[:, 0]]
    losses = -(targets * torch.log_softmax(widen(logits), 1).gather(1, near)).sum(1)
    return (weights * losses).mean() / mean_across_ranks(weights.mean())
