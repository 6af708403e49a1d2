"""Helpers that keep the losses finite and accurate under mixed precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    device = x.device.type
    return torch.autocast(device, enabled=False) if torch.amp.is_autocast_available(device) else nullcontext()


def widen(x: Tensor) -> Tensor:
    """`x` in float32, or in float64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit(x: Tensor) -> Tensor:
    """Rows of length 1, in float32. A zero row stays zero."""
    x = widen(x)
    # Shrinking huge rows first keeps their squares from overflowing, and changes neither result nor gradient.
    return F.normalize(x / x.detach().abs().amax(-1, keepdim=True).clamp(min=1), dim=-1)


def mean_cosine(predictions: Tensor, targets: Tensor) -> Tensor:
    """The mean cosine between (..., D) rows and their targets, which get no gradient."""
    return (unit(predictions) * unit(targets.detach())).sum(-1).mean()


def dot_products(a: Tensor, b: Tensor) -> Tensor:
    """(N, D) and (M, D) -> (N, M). Autocast would round to 8 bits, and the temperature would magnify the error."""
    with no_autocast(a):
        return a @ b.T
