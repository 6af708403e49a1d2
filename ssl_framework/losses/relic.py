from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.distributed import gather, own_positions
from ssl_framework.errors import require_between, require_positive
from ssl_framework.losses.numerics import dot_products, unit


def relic_loss(
    online_a: Tensor, online_b: Tensor, target_a: Tensor, target_b: Tensor, temperature: float = 0.2, alpha: float = 0.5
) -> Tensor:
    """Equation 3 of the ReLIC paper for two (B, D) views: contrastive + alpha * invariance.

    With one network, pass the online embeddings as the targets too; gradients flow through all four.
    """
    require_between(0, alpha=alpha)
    contrastive, invariance = relic_terms([online_a, online_b], [target_a, target_b], temperature)
    return contrastive + alpha * invariance


def relic_terms(
    online: Sequence[Tensor], target: Sequence[Tensor], temperature: float, same_crop_pairs: bool = False
) -> tuple[Tensor, Tensor]:
    """ReLIC's contrastive and invariance terms for any number of crops, each a mean over pairs of crops.

    p[i, k] is the softmax, over the batch, of the similarities of an image's online crop i to all target crops k.
    The invariance term is the mean of both KL directions between p[i, k] and its mirror p[k, i]. If there is no
    mirror, because i is a small crop or equals k, the next large crop's p[k + 1, k] is used instead.

    Args:
        online: A (B, D) embedding of each crop, large crops first.
        target: A (B, D) embedding of each large crop; at least two.
        temperature: Divides the cosines.
        same_crop_pairs: Whether the pairs with i = k count, as in ReLICv2.
    """
    require_positive(temperature=temperature)
    anchors, candidates = [unit(z) for z in online], [gather(unit(z)) for z in target]
    log_p = {
        (i, k): (dot_products(anchors[i], candidates[k]) / temperature).log_softmax(1)  # (B, B x ranks)
        for i in range(len(online))
        for k in range(len(target))
        if i != k or same_crop_pairs
    }

    def mirror(i: int, k: int) -> tuple[int, int]:
        return (k, i) if i != k and i < len(target) else ((k + 1) % len(target), k)

    positives = own_positions(online[0])
    contrastive = [F.nll_loss(log_p[pair], positives) for pair in log_p]
    invariance = [_symmetric_kl(log_p[pair], log_p[mirror(*pair)]) for pair in log_p]
    return torch.stack(contrastive).mean(), torch.stack(invariance).mean()


def euclidean_penalty(original: Tensor, augmented: Sequence[Tensor], rho: float = 0.0) -> Tensor:
    """The mean violation of the constraint in the appendix's equation 5: |f(x) - f(x^a)|² <= rho, for unit-length f."""
    require_between(0, rho=rho)
    distances = (torch.stack([unit(z) for z in augmented]) - unit(original)).square().sum(2)
    return (distances - rho).relu().mean()


def _symmetric_kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return ((log_p.exp() - log_q.exp()) * (log_p - log_q)).sum(1).mean() / 2
