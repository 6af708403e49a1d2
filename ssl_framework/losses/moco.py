import torch
from torch import Tensor

from ssl_framework.errors import require_positive
from ssl_framework.losses.numerics import dot_products, unit


def moco_loss(query: Tensor, key: Tensor, queue: Tensor, temperature: float = 0.2) -> Tensor:
    """InfoNCE: each (B, D) query picks its key against the (K, D) queue. Only the queries get a gradient."""
    require_positive(temperature=temperature)
    query, key, queue = unit(query), unit(key.detach()), unit(queue.detach())
    positive = (query * key).sum(1, keepdim=True)  # (B, 1)
    logits = torch.cat([positive, dot_products(query, queue)], dim=1) / temperature  # (B, 1 + K)
    return -logits.log_softmax(1)[:, 0].mean()
