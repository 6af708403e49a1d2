"""Each query picks its own key among those of the global batch."""

from torch import Tensor
from torch.nn import functional as F

from ssl_framework.distributed import gather, own_positions
from ssl_framework.errors import require_positive
from ssl_framework.losses.numerics import dot_products, unit, widen


def info_nce_loss(query: Tensor, key: Tensor, temperature: float = 0.2) -> Tensor:
    """By cosine, as in MoCo v3. Only the (B, D) queries get a gradient."""
    require_positive(temperature=temperature)
    return _pick(unit(query) / temperature, unit(key))


def curl_loss(query: Tensor, key: Tensor, weight: Tensor, scale: float = 1.0) -> Tensor:
    """By the bilinear score `scale` x query @ weight @ key. The keys get no gradient."""
    return _pick(scale * dot_products(widen(query), widen(weight).T), widen(key))


def _pick(query: Tensor, key: Tensor) -> Tensor:
    return F.cross_entropy(dot_products(query, gather(key.detach())), own_positions(query))
