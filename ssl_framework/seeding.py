"""Random draws that depend only on a position, such as (seed, epoch, step), so resuming needs no generator state."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


def draw_seed() -> int:
    return int(torch.randint(2**31, (), device="cpu"))


def derive_seed(*position: int) -> int:
    """A seed that depends on every number of `position`, such as (run's seed, epoch, batch, rank)."""
    # The length goes in too, because SeedSequence ignores trailing zeros.
    return int(np.random.SeedSequence([len(position), *position]).generate_state(1)[0])


def seeded_permutation(length: int, *position: int) -> Tensor:
    """A permutation on the CPU, whichever device is the default."""
    return torch.randperm(length, generator=torch.Generator().manual_seed(derive_seed(*position)), device="cpu")


def turns_in_class(labels: Tensor, seed: int = 0) -> Tensor:
    """Each sample's place in a seeded shuffle of its class."""
    order = seeded_permutation(len(labels), seed).to(labels.device)
    order = order[labels[order].argsort(stable=True)]
    counts = labels.bincount()
    places = torch.arange(len(labels), device=labels.device) - (counts.cumsum(0) - counts)[labels[order]]
    return torch.empty_like(places).index_copy_(0, order, places)


def share_of_each_class(labels: Tensor, share: float, seed: int = 0) -> Tensor:
    """A mask that selects `share` of each class, and at least one sample. A larger share includes a smaller share."""
    quotas = (labels.bincount() * share).round().clamp(min=1)
    return turns_in_class(labels, seed) < quotas[labels]


@contextmanager
def seeded(*position: int, device: torch.device | None = None) -> Iterator[None]:
    """Within this block, torch's random numbers depend only on `position`. Its generators are restored afterwards."""
    kind, index = (device.type, device.index or 0) if device else ("cpu", 0)
    seed, has_generator = derive_seed(*position), kind in ("cuda", "mps")
    with torch.random.fork_rng([index] * has_generator, device_type=kind if has_generator else "cpu"):
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would also seed GPUs that aren't restored
        if kind == "cuda":
            torch.cuda.default_generators[index].manual_seed(seed)
        elif kind == "mps":
            torch.mps.manual_seed(seed)
        yield
