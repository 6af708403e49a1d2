"""Embeddings remembered from earlier batches. Both kinds are equal on all ranks and change only in training.

In a training step, `vectors` keeps its address. Embeddings that have overflowed are left out.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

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
        self._is_updated_in_place = False

    def _writable(self, in_place: bool) -> Tensor:
        """Without `in_place`, whoever holds the old `vectors`, such as the backward pass, keeps them unchanged."""
        self._is_updated_in_place = in_place
        if not in_place:
            self.vectors = self.vectors.clone()
        return self.vectors

    def _from_all_ranks(self, embeddings: Tensor) -> Tensor:
        return F.normalize(gather(embeddings.to(self.vectors.dtype)))


class Queue(Memory):
    """The newest `size` unit vectors, oldest first, in `vectors`. They start random."""

    @torch.no_grad()
    def push(self, keys: Tensor, in_place: bool = False) -> None:
        """Add any number of (B, dim) keys.

        `in_place` saves copies of the queue. It is safe after `nearest` or `moco_loss`, which keep none of `vectors`.
        """
        if self.training:
            keys = self._from_all_ranks(keys)[-len(self.vectors) :]
            oldest, rest = self.vectors[: len(keys)], self.vectors[len(keys) :]
            self._writable(in_place).copy_(torch.cat([rest, _finite_or(keys, oldest)]))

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

        `in_place` saves copies of the whole bank. It is safe if the loss used only `contrast` and `sample`.
        """
        if self.training:
            indices = gather(indices)
            old = self.vectors[indices]
            mixed = _finite_or(self._from_all_ranks(embeddings), old).lerp(old, self.momentum)
            self._writable(in_place).index_copy_(0, indices, F.normalize(mixed).to(self.vectors.dtype))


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


@contextmanager
def keeping_addresses(memories: Iterable[Memory]) -> Iterator[None]:
    """A memory that isn't updated in place works on a copy within this block, and then gets the result in place."""
    homes = {memory: memory.vectors for memory in memories if not memory._is_updated_in_place}
    for memory, home in homes.items():
        memory.vectors = home.clone()
    try:
        yield
    finally:
        for memory, home in homes.items():
            memory.vectors = home.copy_(memory.vectors)


def _finite_or(new: Tensor, old: Tensor) -> Tensor:
    return new.where(new.isfinite().all(1, keepdim=True), old)
