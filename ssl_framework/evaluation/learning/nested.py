"""Chooses among networks and fits a head, and scores all of that on images that had no say in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.data.groups import with_their_groups
from ssl_framework.evaluation.folds import Fold, Folds
from ssl_framework.evaluation.learning.calibration import fit_scale
from ssl_framework.evaluation.learning.learner import Head, Learner
from ssl_framework.evaluation.logistic import Logistic


class Learnt(NamedTuple):
    """A calibrated head, and the (scored rows, classes) logits of the heads that stood in for it in the folds."""

    head: Head
    logits: Tensor


@dataclass(frozen=True)
class Trial:
    """The labelled images' `folds`, and the `groups` of those images followed by the unlabelled ones."""

    folds: Folds
    groups: Tensor

    def learn(self, chosen: Learner, rivals: Sequence[Learner] = (), teacher: Learner | None = None) -> Learnt:
        """Fit the `chosen` network's head. A fold whose own labels prefer one of its `rivals` is scored with that one.

        Only the chosen network needs features of the unlabelled images. A `teacher` that has them labels those.
        """
        folds, places, own, honest = self.folds, [], [], []
        for train, test in progress(folds.repeats[0], "Testing on new images"):
            if not (test := test & folds.scored).any():
                continue
            fold, winner = Fold(train, test), best([chosen, *rivals], train)
            places.append(test.nonzero()[:, 0])
            own.append(self._fit(chosen, fold, teacher).linear(chosen.labelled.values[test]))
            honest.append(own[-1] if winner is chosen else self._fit(winner, fold).linear(winner.labelled.values[test]))
        order, train = torch.cat(places).argsort(), folds.learning
        head = self._fit(chosen, Fold(train, ~train), teacher)
        if not isinstance(head.linear, Logistic):  # a regression sets its own intervals
            return Learnt(head, torch.cat(honest)[order])
        scale, offset = fit_scale(torch.cat(own)[order], chosen.labelled.labels[folds.scored])
        linear = head.linear._replace(weight=scale * head.linear.weight, bias=scale * head.linear.bias + offset)
        return Learnt(head._replace(linear=linear), scale * torch.cat(honest)[order] + offset)

    def _fit(self, learner: Learner, fold: Fold, teacher: Learner | None = None) -> Head:
        """New images don't come with others of their group, so the test rows' are left out of the unlabelled too."""
        count = len(fold.test)
        tested = torch.cat([fold.test, fold.test.new_zeros(len(self.groups) - count)])
        usable = ~with_their_groups(tested, self.groups)[count:][: len(learner.unlabelled)]
        return learner.fit(fold.train, usable, teacher.fit(fold.train, usable).pseudo_labels if teacher else None)


def best(learners: Sequence[Learner], train: Tensor) -> Learner:
    return learners[0] if len(learners) == 1 else min(learners, key=lambda learner: learner.error(train))
