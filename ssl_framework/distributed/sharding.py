"""Arithmetic on tensors that FSDP has split across ranks by their rows. Each function takes whole tensors too."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(x: object) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "placements")  # importing DTensor takes a while


def own_shard(x: Any) -> Tensor:
    """This rank's rows of `x`. Writing to them changes `x`."""
    return x.detach().to_local() if is_sharded(x) else x


def whole(x: Any) -> Any:
    """All rows of `x`. All ranks must call it."""
    return x.full_tensor() if is_sharded(x) else x


def sharded_like(x: Tensor, other: Any) -> Tensor:
    """Split `x`, which is whole and equal on all ranks, as `other` is split."""
    if not is_sharded(other):
        return x
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(x.contiguous(), other.device_mesh, other.placements, src_data_rank=None)


def norms(tensors: Sequence[Tensor], like: Sequence[Tensor] = ()) -> Tensor:
    """The norm of each whole tensor. With `like`, `tensors` are own shards, split as those are. All ranks call it."""
    own = list(torch._foreach_norm([own_shard(x) for x in tensors]))
    if split := [place for place, x in enumerate(like or tensors) if is_sharded(x)]:
        squares = torch.stack([own[place] for place in split]).square()
        dist.all_reduce(squares)
        for place, norm in zip(split, squares.sqrt(), strict=True):
            own[place] = norm
    return torch.stack(own)
