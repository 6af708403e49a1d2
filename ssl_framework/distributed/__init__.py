"""Collective operations that also work in a single process."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["gather", "mean_across_ranks", "own_positions", "own_rows", "rank", "shuffled", "world_size"]

T = TypeVar("T")

_PATIENCE = timedelta(days=1)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def is_first_process() -> bool:
    """Whether this is rank 0. Before the process group exists, the launcher's environment variables decide."""
    if world_size() > 1:
        return rank() == 0
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def slurm_tasks() -> int:
    """The number of ranks that `srun` has started. It is 0 under torchrun, and in an interactive allocation."""
    is_interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")  # as Lightning tells them
    return 0 if is_interactive or "TORCHELASTIC_RUN_ID" in os.environ else int(os.environ.get("SLURM_NTASKS", 0))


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


class _Mean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x)
        return x.div_(world_size())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Mean.forward(ctx, gradient)  # every rank's loss depends on our part of the mean


def mean_across_ranks(x: Tensor) -> Tensor:
    """The mean of every rank's `x`, with gradients. All ranks must call it, with equal shapes."""
    return _Mean.apply(x) if world_size() > 1 else x


def largest(value: int, device: torch.device) -> int:
    """The largest `value` among the ranks. All must call it."""
    return int(gather(torch.tensor([value], device=device)).max()) if world_size() > 1 else value


def from_all_ranks(value: T) -> list[T]:
    """Each rank's small Python `value`. All must call it."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def to_first_rank(value: T) -> list[T]:
    """On the first rank, each rank's Python `value`, and on the others an empty list. All must call it."""
    if rank():
        dist.send_object_list([value], dst=0)
        return []
    values = [value]
    for source in range(1, world_size()):  # one at a time, since a value is copied several times on its way
        dist.recv_object_list(received := [value], src=source)
        values += received
    return values


@contextmanager
def waiting_patiently() -> Iterator[None]:
    """All ranks leave this block together, even if one works in it for longer than the timeout of collectives."""
    if world_size() == 1:
        yield
        return
    group: Any = dist.new_group(timeout=_PATIENCE)
    dist.barrier(group)  # NCCL connects at a group's first use, under the usual timeout
    try:
        yield
    finally:  # after an error too, or the others would wait out the day
        dist.barrier(group)
        dist.destroy_process_group(group)


def disconnect() -> None:
    """Run this at exit. A gloo thread that still holds a tensor when Python shuts down aborts the process."""
    if world_size() > 1 and dist.get_backend() == "gloo":  # Lightning does it for NCCL
        dist.destroy_process_group()


def first_rank_first(work: Callable[[], T]) -> T:
    """Every rank's `work`, which the others start only when the first has finished it, as it may download files."""
    with waiting_patiently():
        done = [work()] if rank() == 0 else []
    return done[0] if done else work()


def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, src=0)


def shuffled(encode: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`encode(x)`, computed with the global batch shuffled across the ranks, as in MoCo's shuffled batch norm."""
    everything = gather(x)
    order = torch.randperm(len(everything), device=x.device)
    copy_from_first_rank([order])
    encoded = gather(encode(everything[own_rows(order)]))
    return encoded[own_rows(order.argsort())]
