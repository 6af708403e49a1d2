"""What `learn` knows of its model once the head is fitted: its scores, the familiar images, and which to label next."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.backbones.readout import OUTPUT
from ssl_framework.evaluation.diagnosis.coverage import label_next
from ssl_framework.evaluation.familiar import Familiar
from ssl_framework.evaluation.folds import Folds
from ssl_framework.evaluation.intervals import Difference, paired_difference
from ssl_framework.evaluation.learning.learner import Learner
from ssl_framework.evaluation.logistic import Logistic
from ssl_framework.evaluation.tasks import Task

TO_LABEL = 100


def gain(task: Task, ours: Tensor, theirs: Tensor, targets: Tensor, folds: Folds, seed: int) -> Difference:
    """By how much one `Task.summary` of the scored rows beats another."""
    if targets.ndim == 1:
        hits, others = ours[:, 0] == targets, theirs[:, 0] == targets
        return paired_difference(hits, others, folds.tested.groups, None, folds.widening(of_difference=True))
    # Without a figure for each image, the two scores count as independent, which errs on the wide side.
    a, b = (task.score(each, targets, folds, seed) for each in (ours, theirs))
    half = sum((high - low) ** 2 for low, high in (a.interval, b.interval)) ** 0.5 / 2
    return Difference(a.value - b.value, max(-1.0, a.value - b.value - half), min(1.0, a.value - b.value + half))


def scores_of(task: Task, logits: Tensor, plain: Tensor, targets: Tensor, folds: Folds, seed: int) -> dict[str, Any]:
    """The keys of learning.json that score the model's `logits` beside the `plain` probe's summary."""
    predicted = task.summary(logits)
    ours, theirs = (task.score(each, targets, folds, seed) for each in (predicted, plain))
    is_uneven = ours.more.get("uneven")
    return {
        "score": ours.value,
        "interval": ours.interval,
        "baseline": ours.baseline,
        "plain": theirs.value,
        "gain_interval": list(gain(task, predicted, plain, targets, folds, seed)[1:]),
        "balanced": [each.more["balanced_accuracy"] for each in (ours, theirs)] if is_uneven else None,
        "scored": folds.about(),
    }


def outputs_of(learner: Learner) -> Tensor:
    """The encoder's own features of the labelled images, followed by those of the unlabelled ones."""
    width = learner.widths[OUTPUT]
    return torch.cat([learner.labelled.values[:, :width], learner.unlabelled[:, :width]])


def familiar_to(learner: Learner, train: Tensor, groups: Tensor) -> Familiar:
    fitted = F.pad(train, (0, len(learner.unlabelled)), value=True)
    return Familiar.of(outputs_of(learner)[fitted], groups[fitted])


def worth_labelling(learner: Learner, head: Logistic, train: Tensor) -> Tensor:
    """Positions among the unlabelled images, best first. Each is typical of many that the `head` is unsure of."""
    values, count, logits = outputs_of(learner), len(train), head(learner.unlabelled)
    if learner.labelled.labels.ndim == 1:
        doubts = 1 + logits.softmax(1).topk(2).values.diff()[:, 0]
    else:
        doubts = 2 * (-logits.abs()).sigmoid().amax(1)
    points, rows = F.normalize(values - values.mean(0)), torch.arange(count, len(values))
    return label_next(points, rows, train.nonzero()[:, 0], TO_LABEL, F.pad(doubts, (count, 0))) - count
