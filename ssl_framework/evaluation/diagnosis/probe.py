"""A linear probe's predictions for training images that it hasn't seen, from which the checks judge the data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ssl_framework.evaluation.chunks import predict
from ssl_framework.evaluation.comparison import Difference, best_penalty, paired_difference
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import halves
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.seeding import seeded_permutation

_TUNED_ON = 5000
_STRONGER = (10, 100, 1000, 10_000)
_MIN_GAIN = 0.005


@dataclass(frozen=True)
class Probe:
    """Ridge regression with a tuned penalty, and each training row's result when it is left out of the fit.

    Attributes:
        guesses: The predicted classes.
        margins: The best score minus the second best.
    """

    ridge: Ridge
    labels: Tensor
    guesses: Tensor
    margins: Tensor

    @classmethod
    def fit(cls, train: Features, classes: int) -> "Probe":
        sample = train.rows(seeded_permutation(len(train.labels), 0)[:_TUNED_ON])
        penalty = best_penalty(sample) * len(sample.labels) / len(train.labels)  # the same penalty in total
        return cls.of(Ridge(train.values, classes, penalty), train.labels)

    @classmethod
    def of(cls, ridge: Ridge, labels: Tensor) -> "Probe":
        guesses, margins = torch.empty_like(labels), torch.empty(len(labels), dtype=torch.float64)
        for rows, scores in ridge.left_out(labels):
            top = scores.topk(2)
            guesses[rows], margins[rows] = top.indices[:, 0], top.values[:, 0] - top.values[:, 1]
        return cls(ridge, labels, guesses, margins)

    @property
    def hits(self) -> Tensor:
        return self.guesses == self.labels

    def predict(self, values: Tensor) -> Tensor:
        (scorer,) = self.ridge.fit(self.labels[None])
        return predict(scorer, values)[0]

    def beats_guessing(self) -> bool:
        """Whether the mean accuracy over the classes is more than two standard errors above chance."""
        sizes = self.labels.bincount()
        accuracies, sizes = (self.labels.bincount(self.hits.double()) / sizes)[sizes > 0], sizes[sizes > 0]
        chance = 1 / len(sizes)
        return bool(accuracies.mean() > chance + 2 * (chance * (1 - chance) / sizes).sum().sqrt() * chance)

    def gain_from_doubling(self) -> Difference | None:
        """The accuracy with all labels against that with half of them, or None if they can't be halved."""
        halved = torch.empty_like(self.hits)
        for half in halves(self.labels):
            if len(self.labels[half].unique()) < 2:
                return None
            halved[half] = Probe.fit(Features(self.ridge.features, self.labels).rows(half), self.ridge.classes).hits
        return paired_difference(self.hits[None], halved[None])


def better_penalty(ridge: Ridge, labels: Tensor, penalty: float) -> dict[str, float] | None:
    """A stronger penalty than `ridge`'s, if one is clearly more accurate on left-out rows, with its gain."""
    hits, gains = Probe.of(ridge, labels).hits[None], {}
    for stronger in (penalty * factor for factor in _STRONGER):
        other = Probe.of(Ridge(ridge.features, ridge.classes, stronger, ridge.device), labels)
        gains[stronger] = paired_difference(other.hits[None], hits)
    best = max(gains, key=lambda stronger: gains[stronger].mean)
    is_clear = gains[best].low > _MIN_GAIN  # not 0, since the best of several is a little flattered
    return {"penalty": best} | gains[best]._asdict() if is_clear else None
