"""A linear head on one network's features, from any of the labelled images and any of the unlabelled ones."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Rows
from ssl_framework.evaluation.learning.kernels import Kernels, Ridge
from ssl_framework.evaluation.learning.pseudo_labels import NEIGHBOURS, pseudo_labels
from ssl_framework.evaluation.logistic import Logistic, fit_logistic
from ssl_framework.seeding import seeded_permutation

FEW_LABELS = 2000
"""With more, unlabelled images add little, and the head is a logistic regression."""

MOST_UNLABELLED = 2000
_FEWEST_UNLABELLED = 30
_WEIGHED_BY = 500  # labels are enough to weigh the parts of a read-out
_PENALTY, _UNLABELLED_WEIGHT = 0.3, 0.2  # in self-training
_WORTH_A_COLUMN = 0.02


class Head(NamedTuple):
    """A fitted head, with what was chosen for it.

    Attributes:
        shares: How much each part of the features counts, by name.
        pseudo_labels: If it was self-trained: (unlabelled images, classes) probabilities, with zeros for unused rows.
    """

    linear: Any
    kind: str
    shares: dict[str, float]
    pseudo_labels: Tensor | None = None


class Learner:
    """Holds the features of `labelled` images, whose labels are a task's targets, and of `unlabelled` images.

    Args:
        widths: The parts of the features, as `part_widths` gives them.
        rows: Those of the labelled images.
    """

    def __init__(
        self, labelled: Features, unlabelled: Tensor, widths: Mapping[str, int], rows: Rows, classes: int
    ) -> None:
        self.labelled, self.unlabelled, self.widths, self.rows = labelled, unlabelled, widths, rows
        self.classes, self.has_few = classes, len(rows) <= FEW_LABELS
        self._near = seeded_permutation(len(rows), 0)[: FEW_LABELS if self.has_few else 2 * _WEIGHED_BY]

    def with_unlabelled(self, values: Tensor) -> "Learner":
        return type(self)(self.labelled, values, self.widths, self.rows, self.classes)

    @cached_property
    def _kernels(self) -> Kernels:
        """Of the `_near` labelled images, followed by the unlabelled ones."""
        values = [self.labelled.values[self._near], self.unlabelled if self.has_few else self.unlabelled[:0]]
        return Kernels(torch.cat(values), self.widths)

    def error(self, train: Tensor) -> float:
        """How well the marked labelled images predict one another. It ranks networks, and leaves all others out."""
        rows = self._places(train)[:_WEIGHED_BY]
        kernel = torch.tensordot(self._shares(train), self._kernels.grams[:, rows[:, None], rows], 1)
        return self._ridge(kernel, rows).error

    def fit(self, train: Tensor, usable: Tensor, taught: Tensor | None = None) -> Head:
        """Learn from the labelled images that `train` marks, and from the unlabelled ones that `usable` marks.

        `taught` are the `pseudo_labels` of a better model, to use in place of its own.
        """
        shares, kernels = self._shares(train), self._kernels
        named = self._named(shares)
        if not self.has_few:
            return self._logistic(train, {name for name, share in named.items() if share >= _WORTH_A_COLUMN})
        kernel, rows, (spare,) = kernels.blend(shares), self._places(train), usable.nonzero().T
        ridge, targets, labels = (
            self._ridge(kernel[rows[:, None], rows], rows),
            self._codes(rows),
            self.labelled.labels[self._near[rows]],
        )
        coefficients, guessed, is_present = ridge.coefficients, None, targets.any(0)
        if len(spare) >= _FEWEST_UNLABELLED and labels.ndim == 1 and is_present.sum() > 1:
            both = torch.cat([rows, len(self._near) + spare])
            kernel, guessed = kernel[both[:, None], both], taught
            if guessed is None:
                guessed = torch.zeros(len(usable), self.classes)
                guessed[spare[:, None], is_present] = _guesses(kernel, ridge, labels, is_present)
            penalty = min(_PENALTY, ridge.penalty)
            penalties = torch.cat([torch.full((len(rows),), 1.0), torch.full((len(spare),), 1 / _UNLABELLED_WEIGHT)])
            factor = torch.linalg.cholesky((kernel + 1 + (penalty * penalties).diag()).double())
            coefficients = torch.cholesky_solve(torch.cat([targets, guessed[spare]]).double(), factor).float()
            rows = both
        weight, bias = kernels.linear(shares, rows, coefficients)
        linear = Logistic(weight, bias.where(is_present, -math.inf), None)
        return Head(linear, "ridge" if guessed is None else "self-trained ridge", named, guessed)

    def _logistic(self, train: Tensor, parts: set[str]) -> Head:
        is_used = torch.tensor([name in parts for name in self.widths]).repeat_interleave(
            torch.tensor(list(self.widths.values()))
        )
        values, labels = self.labelled
        some = Features(values[train.nonzero(), is_used.nonzero().T], labels[train])
        head = fit_logistic(some, self.classes, groups=self.rows.groups[train])
        weight = head.weight.new_zeros(self.classes, len(is_used))
        weight[:, is_used] = head.weight
        shares = {name: 1 / len(parts) for name in self.widths if name in parts}
        return Head(head._replace(weight=weight), "logistic", shares)

    def _named(self, shares: Tensor) -> dict[str, float]:
        return {name: share for name, share in zip(self.widths, shares.tolist(), strict=True) if share}

    def _places(self, train: Tensor) -> Tensor:
        """The marked labelled images' rows in the kernels, which are in a random order."""
        return train[self._near].nonzero()[:, 0]

    def _codes(self, places: Tensor) -> Tensor:
        targets = self.labelled.labels[self._near[places]]
        return (F.one_hot(targets, self.classes) if targets.ndim == 1 else targets).float()

    def _shares(self, train: Tensor) -> Tensor:
        rows = self._places(train)[:_WEIGHED_BY]
        return self._kernels.shares(rows, self._codes(rows), self.rows.groups[self._near[rows]])

    def _ridge(self, kernel: Tensor, places: Tensor) -> Ridge:
        groups = self.rows.groups[self._near[places]]
        return Ridge.of(kernel + 1, self._codes(places), groups)


def _guesses(kernel: Tensor, ridge: Ridge, labels: Tensor, is_present: Tensor) -> Tensor:
    """The `pseudo_labels` of the kernel's later rows, for the classes that are present among its first."""
    count, lengths = len(labels), kernel.diag().sqrt().clamp(min=1e-9)
    scores = (kernel[:, :count] + 1) @ ridge.coefficients[:, is_present]
    neighbours = (kernel / lengths).fill_diagonal_(-math.inf)[count:].topk(NEIGHBOURS).indices
    classes = labels.unique(return_inverse=True)[1]
    return pseudo_labels(scores[count:], scores[neighbours].mean(1), ridge.left_out[:, is_present], classes)
