"""Losses in which each view predicts another's distribution over prototypes."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ssl_framework.distributed import gather
from ssl_framework.errors import require_positive
from ssl_framework.losses.numerics import widen


@torch.no_grad()
def sinkhorn(scores: Tensor, epsilon: float | Tensor, iterations: int = 3, counted: Tensor | None = None) -> Tensor:
    """Soft assignments from (N, K) scores. Each row sums to 1, and the rows of all ranks use the prototypes evenly.

    With (N,) booleans in `counted`, only those rows are shared evenly, and the others have no effect on them.
    """
    require_positive(epsilon=None if isinstance(epsilon, Tensor) else epsilon, iterations=iterations)
    logs = widen(scores) / epsilon  # in logarithms, since a small epsilon would overflow
    for _ in range(iterations):
        shared = logs if counted is None else logs.where(counted[:, None], -math.inf)
        logs = (logs - gather(shared.logsumexp(0, keepdim=True)).logsumexp(0)).log_softmax(1)
    return logs.exp()


def cross_view_loss(targets: Tensor, scores: Tensor, temperature: float = 0.1) -> Tensor:
    """The mean cross-entropy from each view's (G, B, K) `targets` to each other view's (V, B, K) `scores`.

    The first G views of the scores are those of the targets.
    """
    require_positive(temperature=temperature)
    logs, targets = (widen(scores) / temperature).log_softmax(2), targets.detach()
    others = logs.sum(0) - logs[: len(targets)]  # for each target, the sum over the other views
    return -(targets * others).sum(2).mean() / (len(scores) - 1)


def masked_patch_loss(targets: Tensor, scores: Tensor, weights: Tensor, temperature: float = 0.1) -> Tensor:
    """The cross-entropy from the hidden patches' (M, K) `targets` to their `scores`, summed with a `Mask`'s weights."""
    require_positive(temperature=temperature)
    return -((targets.detach() * (widen(scores) / temperature).log_softmax(1)).sum(1) * weights).sum()


@torch.no_grad()
def entropies(targets: Tensor) -> dict[str, Tensor]:
    """The entropy of each (..., K) target and of their mean, as shares of ln K. A collapse takes one to 1 or to 0."""
    targets, most = targets.flatten(0, -2), math.log(targets.shape[-1])
    each, overall = (torch.special.entr(p).sum(-1).mean() / most for p in (targets, targets.mean(0)))
    return {"target_entropy": each, "prototype_entropy": overall}


def collapse_of_targets(terms: Mapping[str, float]) -> str | None:
    """What `entropies` say has gone wrong, if anything."""
    if terms["target_entropy"] > 0.99:
        return "The teacher's softmax is uniform. Lower teacher_temperature, prototypes or ema_decay."
    if terms["prototype_entropy"] < 0.05:
        return "The teacher gives every image the same prototype. Raise teacher_temperature, or lower lr."
    return None
