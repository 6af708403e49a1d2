"""Embeddings remembered from earlier batches. Both kinds are equal on all ranks and change only in training.

A change makes a new tensor, since the step's backward pass may still need the old one. An embedding
that has overflowed is left out.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ssl_framework.distributed import gather
from ssl_framework.errors import require_between, require_positive


class _Memory(nn.Module):
    vectors: Tensor

    def __init__(self, size: int | None, dim: int) -> None:
        super().__init__()
        require_positive(size=size, dim=dim)
        self.register_buffer("vectors", F.normalize(torch.randn(size or 0, dim)))

    def _from_all_ranks(self, embeddings: Tensor) -> Tensor:
        return F.normalize(gather(embeddings.to(self.vectors.dtype)))


class Queue(_Memory):
    """The newest `size` unit vectors, oldest first, in `vectors`. They start random."""

    @torch.no_grad()
    def push(self, keys: Tensor) -> None:
        """Add any number of (B, dim) keys."""
        if self.training:
            keys = self._from_all_ranks(keys)[-len(self.vectors) :]
            oldest, rest = self.vectors[: len(keys)], self.vectors[len(keys) :]
            self.vectors = torch.cat([rest, _finite_or(keys, oldest)])


class MemoryBank(_Memory):
    """One unit vector for each of `size` training images, in `vectors`. An update keeps `momentum` of the old one.

    A `Method` sets a `size` of None from its data. The slots start random, or if `empty` as zeros, which a
    `Method` fills by one pass over the data before it trains.
    """

    def __init__(self, size: int | None, dim: int, momentum: float = 0.5, empty: bool = False) -> None:
        super().__init__(size, dim)
        require_between(0, 1, momentum=momentum)
        self.momentum, self.empty = momentum, empty
        self.vectors *= not empty

    def resize(self, size: int) -> None:
        """Start again with that many slots."""
        self.vectors = F.normalize(torch.randn(size, self.vectors.shape[1])).to(self.vectors) * (not self.empty)

    def sample(self, count: int) -> Tensor:
        """Slots drawn uniformly, with replacement."""
        return self.vectors[torch.randint(len(self.vectors), (count,), device=self.vectors.device)]

    @torch.no_grad()
    def update(self, indices: Tensor, embeddings: Tensor) -> None:
        """Move the slots of the images `indices` towards their (B, dim) embeddings."""
        if self.training:
            indices = gather(indices)
            old = self.vectors[indices]
            mixed = _finite_or(self._from_all_ranks(embeddings), old).lerp(old, self.momentum)
            self.vectors = self.vectors.index_copy(0, indices, F.normalize(mixed).to(self.vectors.dtype))


def _finite_or(new: Tensor, old: Tensor) -> Tensor:
    return new.where(new.isfinite().all(1, keepdim=True), old)
