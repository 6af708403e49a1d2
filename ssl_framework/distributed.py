"""Collectives that do the obvious thing in a single process."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def own_rows(x: Tensor) -> Tensor:
    """This rank's share of a gathered tensor."""
    return x.chunk(world_size())[rank()]


def own_positions(x: Tensor) -> Tensor:
    """Where the rows of `x` land in `gather(x)`."""
    return torch.arange(rank() * len(x), (rank() + 1) * len(x), device=x.device)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.contiguous()
        parts = [torch.empty_like(x) for _ in range(world_size())]
        dist.all_gather(parts, x)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every rank's loss depends on our rows. Sum here; DDP then takes the mean over ranks.
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient)
        return own_rows(gradient)


def gather(x: Tensor) -> Tensor:
    """The rows of every rank in rank order, with gradients. All ranks must call it, with equal shapes."""
    return _Gather.apply(x) if world_size() > 1 else x


def shuffled(encode: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`encode(x)`, but computed with the global batch dealt out to the ranks in a random order."""
    everything = gather(x)
    order = torch.randperm(len(everything), device=x.device)
    if world_size() > 1:
        dist.broadcast(order, src=0)
    encoded = gather(encode(everything[own_rows(order)]))
    return encoded[own_rows(order.argsort())]
