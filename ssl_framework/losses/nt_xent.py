import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.distributed import gather, own_positions
from ssl_framework.errors import require_positive
from ssl_framework.losses.numerics import dot_products, unit


def nt_xent_loss(a: Tensor, b: Tensor, temperature: float = 0.1) -> Tensor:
    """SimCLR's loss for two (B, D) views: each of the 2B embeddings picks its partner among all the others."""
    require_positive(temperature=temperature)
    z = unit(torch.cat([a, b]))
    logits = dot_products(z, gather(z)) / temperature  # (2B, 2B x ranks)
    itself = own_positions(z)
    return F.cross_entropy(logits.scatter(1, itself[:, None], -torch.inf), itself.roll(len(a)))
