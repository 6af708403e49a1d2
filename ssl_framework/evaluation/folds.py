"""Which labelled rows are scored, and which rows the classifier that scores them may learn from."""

import torch
from torch import Tensor

from ssl_framework.seeding import turns_in_class

FOLDS = 5


def folds(labels: Tensor, seed: int = 0, groups: Tensor | None = None) -> Tensor:
    """Each row's fold. Every class is spread evenly, and small classes don't all start in the same fold.

    Rows that share a number in `groups` all go to the fold of the first of them.
    """
    own = (turns_in_class(labels, seed) + labels) % FOLDS
    if groups is None:
        return own
    rows, group_of = torch.arange(len(labels)), groups.unique(return_inverse=True)[1]
    return own[torch.full_like(rows, len(rows)).scatter_reduce(0, group_of, rows, "amin")[group_of]]


def held_out(labels: Tensor, seed: int = 0, groups: Tensor | None = None) -> list[Tensor]:
    """A mask of the rows of each fold that has any."""
    numbers = folds(labels, seed, groups)
    return [numbers == fold for fold in numbers.unique()]


def held_for_tuning(labels: Tensor) -> Tensor:
    """A mask of a fifth of each class, on which to choose a penalty. A class of one row isn't held out.

    For (N, classes) booleans, the rows with the same number of classes count as one class.
    """
    return turns_in_class(labels if labels.ndim == 1 else labels.sum(1)) % FOLDS == 1


def halves(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Masks of the two halves of each class."""
    first = turns_in_class(labels) % 2 == 0
    return first, ~first
