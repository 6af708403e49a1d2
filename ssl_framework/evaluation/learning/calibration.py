"""Turns a head's scores into logits whose probabilities come true."""

import torch
from torch import Tensor
from torch.nn import functional as F

_SCALES = torch.logspace(-1, 2.3, 100)
_MOST_NUMBERS = 2**20
_LOWEST = -1e4  # stands for the score of a class that the head never saw


def fit_scale(scores: Tensor, targets: Tensor) -> tuple[float, float]:
    """The factor and the offset that best suit (N, classes) scores of images that their head didn't learn from.

    The `targets` are classes, or (N, classes) booleans. As in Platt (1999), they are softened by one mistake in N + 2,
    so that a few right answers don't give certainty.
    """
    step = 1 + scores.numel() // _MOST_NUMBERS
    scores, targets = scores[::step].float(), targets[::step]
    if targets.ndim == 2:
        return _of_each_class(scores, targets)
    is_known = scores.gather(1, targets[:, None])[:, 0].isfinite()
    if not is_known.any():
        return 1.0, 0.0
    scores, targets = scores[is_known].clamp(min=_LOWEST), targets[is_known]
    rival = scores.scatter(1, targets[:, None], -torch.inf).argmax(1)
    doubt = (scores.gather(1, rival[:, None])[:, 0] > _LOWEST) / (len(scores) + 2)
    soft = (
        torch.zeros_like(scores)
        .scatter(1, rival[:, None], doubt[:, None])
        .scatter(1, targets[:, None], 1 - doubt[:, None])
    )
    losses = torch.stack([F.cross_entropy(scale * scores, soft) for scale in _SCALES])
    return _SCALES[losses.argmin()].item(), 0.0


def _of_each_class(scores: Tensor, targets: Tensor) -> tuple[float, float]:
    scores, targets = scores[scores.isfinite()], targets[scores.isfinite()]
    soft = torch.where(targets, 1 - 1 / (targets.sum() + 2), 1 / ((~targets).sum() + 2))
    line = torch.tensor([1.0, 0.0], requires_grad=True)
    solver = torch.optim.LBFGS([line], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        solver.zero_grad()
        (loss := F.binary_cross_entropy_with_logits(line[0] * scores + line[1], soft)).backward()
        return loss

    solver.step(objective)
    scale, offset = line.tolist()
    # Scores that point the wrong way do so by chance.
    return (scale, offset) if scale > 0 else (_SCALES[0].item(), soft.mean().logit().item())
