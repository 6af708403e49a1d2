"""Images with their labels, and how a validation split is made where there is none."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ssl_framework.seeding import seeded_permutation
from ssl_framework.types import UNLABELLED


@dataclass(frozen=True)
class Split:
    """Images, as one uint8 (N, 3, H, W) tensor or as paths of photos, and their (N,) labels."""

    images: Tensor | Sequence[str]
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: Tensor) -> "Split":
        if isinstance(self.images, Tensor):
            return Split(self.images[indices], self.labels[indices])
        return Split([self.images[index] for index in indices.tolist()], self.labels[indices])

    def sample(self, limit: int | None, labelled: bool = False) -> "Split":
        """At most `limit` images, always the same ones, in their present order."""
        order = seeded_permutation(len(self), 0)
        if labelled:
            order = order[self.labels[order] != UNLABELLED]
        order = order[:limit]
        return self if len(order) == len(self) else self.subset(order.sort().values)

    def hold_out(self, one_in: int) -> tuple["Split", "Split"]:
        """(the rest, a fixed share of each class). A class of two or more images appears in both."""
        order = seeded_permutation(len(self), 0)
        by_class = order[self.labels[order].argsort(stable=True)].split(
            self.labels.unique(return_counts=True)[1].tolist()
        )
        held = torch.zeros(len(self), dtype=torch.bool)
        for members in by_class:
            if len(members) > 1:
                held[members[: max(1, len(members) // one_in)]] = True
        return self.subset((~held).nonzero()[:, 0]), self.subset(held.nonzero()[:, 0])


@dataclass(frozen=True)
class Splits:
    """A whole dataset. `classes` names the labels, and is empty if there are none."""

    train: Split
    val: Split
    classes: Sequence[str]
