"""A linear probe's predictions for training images that it hasn't seen, from which the checks judge the data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ssl_framework.data.groups import groups_in_class
from ssl_framework.evaluation.chunks import predict, score_chunks
from ssl_framework.evaluation.comparison import best_penalty
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Rows, halves, held_out
from ssl_framework.evaluation.imbalance import are_uneven, balancing_weights
from ssl_framework.evaluation.intervals import Difference, paired_difference, share_of
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.seeding import seeded_permutation

_TUNED_ON = 5000
_STRONGER = (10, 100, 1000, 10_000)
_FEW_GROUPS = 20
_MIN_GAIN = 0.005


@dataclass(frozen=True)
class Probe:
    """Ridge regression with a tuned penalty, and each training row's result when its group is left out of the fit.

    Attributes:
        guesses: The predicted classes.
        margins: The best score minus the second best.
        fair_guesses: The predicted classes if the probe allows for how rare each is.
    """

    ridge: Ridge
    labels: Tensor
    groups: Tensor
    guesses: Tensor
    margins: Tensor
    fair_guesses: Tensor

    @classmethod
    def fit(cls, train: Features, classes: int, groups: Tensor) -> "Probe":
        sample = seeded_permutation(len(train.labels), 0)[:_TUNED_ON]
        rows = replace(Rows.plain(train.labels), groups=groups).subset(sample)
        penalty = best_penalty(train.values[sample], rows) * len(sample) / len(train.labels)  # the same in total
        return cls.of(Ridge(train.values, classes, penalty), train.labels, groups)

    @classmethod
    def of(cls, ridge: Ridge, labels: Tensor, groups: Tensor) -> "Probe":
        guesses, fair, margins = *labels.new_empty(2, len(labels)), torch.empty(len(labels), dtype=torch.float64)
        sizes = labels.bincount(minlength=ridge.classes)
        for rows, scores in _left_out(ridge, labels, groups):
            top = scores.topk(2)
            guesses[rows], margins[rows] = top.indices[:, 0], top.values[:, 0] - top.values[:, 1]
            fair[rows] = (scores / sizes).where(sizes > 0, -torch.inf).argmax(1)
        return cls(ridge, labels, groups, guesses, margins, fair)

    @property
    def hits(self) -> Tensor:
        return self.guesses == self.labels

    def predict(self, values: Tensor) -> Tensor:
        (scorer,) = self.ridge.fit(self.labels[None])
        return predict(scorer, values)[0]

    def beats_guessing(self) -> bool | None:
        """Whether the mean accuracy over the classes is clearly above chance. None if there are too few groups."""
        if not (can_be_learnt := groups_in_class(self.labels, self.groups) > 1).any():
            return None
        hits = self.fair_guesses == self.labels if are_uneven(self.labels) else self.hits
        hits, labels, groups = (column[can_be_learnt] for column in (hits, self.labels, self.groups))
        if self.is_above_chance(hits, labels, groups):
            return True
        return None if len(self.groups.unique()) < _FEW_GROUPS and self.is_above_chance(hits, labels) else False

    def is_above_chance(self, hits: Tensor, labels: Tensor, groups: Tensor | None = None) -> bool:
        """Of rows that it hasn't seen. If they are of fewer classes than its own, chance is higher."""
        return len(labels) > 0 and share_of(hits, groups, balancing_weights(labels)).low > 1 / len(labels.unique())

    def gain_from_doubling(self) -> Difference | None:
        """The accuracy with all labels against that with half of them, or None if they can't be halved.

        Each half is scored by a fit to the other. Leaving rows out of a half would handicap small classes the most.
        """
        halved, train = torch.empty_like(self.hits), Features(self.ridge.features, self.labels)
        for half in halves(self.labels, self.groups):
            if len(self.labels[half].unique()) < 2:
                return None
            other, probe = train.rows(~half), Probe.fit(train.rows(half), self.ridge.classes, self.groups[half])
            halved[~half] = probe.predict(other.values) == other.labels
        return paired_difference(self.hits, halved, self.groups)


def _left_out(ridge: Ridge, labels: Tensor, groups: Tensor) -> Iterator[tuple[slice | Tensor, Tensor]]:
    """Some rows at a time, with their scores from a classifier that saw none of their group."""
    if len(groups.unique()) == len(groups) or len(masks := held_out(labels, groups=groups)) == 1:
        yield from ridge.left_out(labels)
        return
    for held in masks:
        others = Ridge(ridge.features[~held], ridge.classes, ridge.ridge / len(labels), ridge.device)
        (scorer,), places = others.fit(labels[~held][None]), held.nonzero()[:, 0]
        for rows, scores in score_chunks(scorer, ridge.features[held]):
            yield places[rows], scores[:, 0].cpu().double()


def better_penalty(ridge: Ridge, labels: Tensor, groups: Tensor, penalty: float) -> dict[str, float] | None:
    """A stronger penalty than `ridge`'s, if one is clearly more accurate on left-out groups, with its gain."""
    hits, gains = Probe.of(ridge, labels, groups).hits, {}
    for stronger in (penalty * factor for factor in _STRONGER):
        other = Probe.of(Ridge(ridge.features, ridge.classes, stronger, ridge.device), labels, groups)
        gains[stronger] = paired_difference(other.hits, hits, groups)
    best = max(gains, key=lambda stronger: gains[stronger].mean)
    is_clear = gains[best].low > _MIN_GAIN  # not 0, since the best of several is a little flattered
    return {"penalty": best} | gains[best]._asdict() if is_clear else None
