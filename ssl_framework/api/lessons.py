"""The steps of `learn`, from its open inputs to a network with a head."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.api.features import Encoding
from ssl_framework.api.inputs import Encoder
from ssl_framework.backbones import Backbone
from ssl_framework.clock import Budget, now
from ssl_framework.console import announce
from ssl_framework.data import Split, Splits
from ssl_framework.data.groups import components, groups_of, pairs_within, sketches_of
from ssl_framework.data.identity import are_copies
from ssl_framework.errors import InputError
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Folds, folds
from ssl_framework.evaluation.learning import outcome
from ssl_framework.evaluation.learning.learner import FEW_LABELS, MOST_UNLABELLED, Learner
from ssl_framework.evaluation.learning.looks import Search, encoded_in_time
from ssl_framework.evaluation.learning.nested import Learnt, Trial
from ssl_framework.evaluation.tasks.image_task import ImageTask
from ssl_framework.evaluation.tasks.task import Tested
from ssl_framework.types import Size

_FOLDS = 10  # with five, each fold would lack a fifth of the few labels, and score points too low
_CLOSING_SECONDS = 8.0


class Made(NamedTuple):
    """A network with its head, the `unlabelled` images whose features the `learner` has, and how it was scored."""

    network: Backbone
    learner: Learner
    learnt: Learnt
    unlabelled: Split
    trial: Trial
    rivals: dict[str, dict[str, Any]] | None = None
    teacher_interval: list[float] | None = None


@dataclass(frozen=True)
class Lesson:
    """Labelled images with their folds, and what `evaluate`'s probe makes of them.

    Attributes:
        features: The encoder's usual features of the `images`, with the task's targets.
        plain: The probe's `Task.summary` of each scored image.
        seconds: How long the encoding took, and how long the probe did.
    """

    encoder: Encoder
    source: Encoding
    task: ImageTask
    splits: Splits
    images: Split
    pool: Split
    features: Features
    folds: Folds
    plain: Tensor
    seed: int
    seconds: tuple[float, float]

    @classmethod
    def of(cls, encoder: Encoder, source: Encoding, task: ImageTask, pool: Split, seed: int) -> "Lesson":
        began = now()
        labelled, encoded = source.labelled(), now()
        splits, rows = labelled.splits, labelled.rows
        train = Features(labelled.train.values, task.targets(splits.train, splits))
        test = Features(labelled.test.values, task.targets(splits.val, splits))
        chosen = folds(rows, seed, may_pool=len(rows) <= FEW_LABELS, parts=_FOLDS)
        if not chosen.scored.any():
            raise InputError("No class has two unlike images, so nothing is left to test on. Label more.")
        plain = task.out_of_fold(train, test, chosen, len(splits.classes), torch.device("cpu"), None)
        images, features = splits.train.followed_by(splits.val), Features.join([train, test])
        return cls(
            encoder,
            source,
            task,
            splits,
            images,
            pool,
            features,
            chosen,
            plain,
            seed,
            (encoded - began, now() - encoded),
        )

    @property
    def classes(self) -> int:
        return len(self.source.splits.classes)

    def closing_seconds(self, unlabelled: int) -> float:
        """About how long one core takes for all that follows the encoding."""
        labelled, probe = len(self.images), self.seconds[1]
        if labelled > FEW_LABELS:  # logistic regressions like the probe's, on several times its features
            return 3 * _CLOSING_SECONDS + 8 * probe
        solving = 0.3 * (labelled / 1000) ** 3 + 0.04 * ((labelled + unlabelled) / 1000) ** 3
        return _CLOSING_SECONDS + (len(self.folds.repeats[0]) + 1) * (solving + min(1.5, labelled / 500))

    def encoder_at(self, size: Size) -> Backbone:
        return self.source.reopened(self.encoder, size)

    def with_best_look(self, budget: Budget, is_free: bool) -> Made:
        """`is_free` says whether the framing is ours to choose."""
        source, pool, train = self.source, self.unlabelled(MOST_UNLABELLED), self.folds.learning
        labels = self.images, self.features.labels, self.folds.rows, self.classes, train
        search = Search(self.encoder_at, *labels, source.device, budget, self.closing_seconds(len(pool)))
        search.add(source.network, self.features.values, self.seconds[0])
        search.try_framings(encoder := self.encoder_at(source.network.size), is_free)
        if budget.minutes is not None:
            search.try_larger(encoder, len(pool))
        look = search.chosen
        announce(f"Chose {look}." + f" Encoding {len(pool):,} unlabelled images." * bool(pool))
        values, positions = encoded_in_time(look.network, pool, source.device, search.deadline)
        learner, pool = look.learner.with_unlabelled(values), pool.subset(positions)
        trial = Trial(self.folds, self.groups_with(pool, outcome.outputs_of(learner)))
        rivals = [each.learner for each in search.looks if each is not look]
        return Made(look.network, learner, trial.learn(learner, rivals), pool, trial)

    def unlabelled(self, limit: int) -> Split:
        """Some of the pool, without the labelled images. Any first part of it is a `sample` too."""
        some = self.pool.subset(self.pool.sample_order()[: limit + len(self.images)])
        is_new = ~are_copies(some.images, self.images.images) if some else torch.zeros(0, dtype=torch.bool)
        if len(self.pool) > len(some) or is_new.sum() > limit:
            announce(f"Using {limit:,} of the {len(self.pool):,} unlabelled images.")
        return some.subset(is_new.nonzero()[:limit, 0])

    def groups_with(self, pool: Split, values: Tensor | None = None) -> Tensor:
        """The groups of the labelled images followed by the `pool`. `values` are the features of them all."""
        own = self.folds.rows.groups
        if not pool:
            return own
        labels, given = (torch.cat([s.column(name) for s in (self.images, pool)]) for name in ("labels", "groups"))
        labels[: len(own)] = self.folds.rows.labels
        found = groups_of(labels, given, [] if values is None else [[values]], sketches_of([self.images, pool]))
        return components(len(found), torch.cat([pairs_within(own + 1), pairs_within(found + 1)], 1))

    def tested(self, made: Made) -> tuple[Tested, Tensor]:
        """The model's predictions, and the plain probe's of the same rows."""
        scored = made.trial.folds.scored
        ours = Tested(self.task.summary(made.learnt.logits), self.features.labels[scored], made.trial.folds)
        return ours, self.plain[scored[self.folds.scored]]
