"""Embeddings remembered from earlier batches. Both kinds are equal on all ranks and change only in training.

Updates are made in place, so `vectors` keeps its address. Embeddings that have overflowed are left out.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.distributed import gather
from ssl_framework.errors import require_between, require_positive


class Memory(nn.Module):
    vectors: Tensor

    def __init__(self, size: int | None, dim: int) -> None:
        super().__init__()
        require_positive(size=size, dim=dim)
        self.register_buffer("vectors", F.normalize(torch.randn(size or 0, dim)))

    def _from_all_ranks(self, embeddings: Tensor) -> Tensor:
        return F.normalize(gather(embeddings.to(self.vectors.dtype)))


class Queue(Memory):
    """The newest `size` unit vectors, oldest first, in `vectors`. They start random."""

    @torch.no_grad()
    def push(self, keys: Tensor) -> None:
        """Add any number of (B, dim) keys."""
        if self.training:
            keys = self._from_all_ranks(keys)[-len(self.vectors) :]
            oldest, rest = self.vectors[: len(keys)], self.vectors[len(keys) :]
            self.vectors.copy_(torch.cat([rest, _finite_or(keys, oldest)]))

    @torch.no_grad()
    def nearest(self, queries: Tensor) -> Tensor:
        """The vector with the highest cosine to each (B, dim) query."""
        # Autocast leaves cdist in float32, and would round a product until close neighbours tie.
        return self.vectors.index_select(0, torch.cdist(queries.float(), self.vectors.float()).argmin(1))


class MemoryBank(Memory):
    """One unit vector for each of `size` training images, in `vectors`. An update keeps `momentum` of the old vector.

    If `size` is None, the training data sets it. The slots start random. With `empty` they start as zeros, and
    one pass over the data fills them before training.
    """

    def __init__(self, size: int | None, dim: int, momentum: float = 0.5, empty: bool = False) -> None:
        super().__init__(size, dim)
        require_between(0, 1, momentum=momentum)
        self.momentum, self.empty = momentum, empty
        self.vectors *= not empty

    def resize(self, size: int) -> None:
        """Reinitialise the bank with `size` slots."""
        self.vectors = F.normalize(torch.randn(size, self.vectors.shape[1])).to(self.vectors) * (not self.empty)

    def sample(self, count: int) -> Tensor:
        """The vectors of `count` slots, drawn uniformly with replacement."""
        return self.vectors[torch.randint(len(self.vectors), (count,), device=self.vectors.device)]

    def contrast(self, indices: Tensor, negatives: int, unaugmented: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
        """The positives and negatives for a batch: its images' slots, and a random sample of all slots.

        Validation images have no slots, so their positives are the embeddings that `unaugmented` computes.
        """
        return self.vectors[indices] if self.training else unaugmented(), self.sample(negatives)

    @torch.no_grad()
    def update(self, indices: Tensor, embeddings: Tensor, in_place: bool = False) -> None:
        """Move the slots of the images `indices` towards their (B, dim) embeddings.

        The update is in place whatever `in_place` says.
        """
        if self.training:
            indices = gather(indices)
            old = self.vectors[indices]
            mixed = _finite_or(self._from_all_ranks(embeddings), old).lerp(old, self.momentum)
            self.vectors.index_copy_(0, indices, F.normalize(mixed).to(self.vectors.dtype))


def memories_of(module: nn.Module) -> dict[str, Memory]:
    """The queues and memory banks inside `module`, by the key of their vectors in its state dict."""
    return {f"{name}.vectors": part for name, part in module.named_modules() if isinstance(part, Memory)}


def banks_of(module: nn.Module) -> dict[str, MemoryBank]:
    return {key: part for key, part in memories_of(module).items() if isinstance(part, MemoryBank)}


def resize_banks(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Give each bank as many slots as it has in `state`, which is about to be loaded."""
    for key, bank in banks_of(module).items():
        if key in state:
            bank.resize(len(state[key]))


def sparing_memories(memories: Collection[Memory]) -> AbstractContextManager[None]:
    """Within this block, a memory may change after a loss has used its `vectors`: the backward pass keeps a copy."""

    def keep(x: Tensor) -> tuple[Tensor, int]:
        is_memory = any(memory.vectors is x or memory.vectors is x._base for memory in memories)
        kept = x.clone() if is_memory else x.detach()
        return kept, kept._version

    def recall(saved: tuple[Tensor, int]) -> Tensor:
        kept, version = saved
        if kept._version != version:  # torch makes this check only without hooks
            raise RuntimeError("A tensor that the backward pass needs has been modified by an in-place operation.")
        return kept

    return torch.autograd.graph.saved_tensors_hooks(keep, recall) if memories else nullcontext()


def _finite_or(new: Tensor, old: Tensor) -> Tensor:
    return new.where(new.isfinite().all(1, keepdim=True), old)
