"""What `learn` knows of its model once the head is fitted: its scores, the familiar images, and which to label next."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.backbones.readout import OUTPUT
from ssl_framework.evaluation.diagnosis.coverage import label_next
from ssl_framework.evaluation.familiar import Familiar
from ssl_framework.evaluation.learning.learner import Learner
from ssl_framework.evaluation.tasks import DEFAULT, Task
from ssl_framework.evaluation.tasks.task import Tested

TO_LABEL = 100


def scores_of(task: Task, tested: Tested, plain: Tensor, seed: int) -> dict[str, Any]:
    """The keys of learning.json that score the model beside the `plain` probe's predictions."""
    predicted, targets, folds, _ = tested
    ours, theirs = (task.score(each, targets, folds, seed) for each in (predicted, plain))
    gain = [math.nan] * 3 if math.isnan(ours.value) else task.difference(predicted, plain, targets, folds, seed)
    is_uneven = ours.more.get("uneven")
    return {
        "score": ours.value,
        "interval": ours.interval,
        "baseline": ours.baseline,
        "plain": theirs.value,
        "gain_interval": list(gain[1:]),
        "balanced": [each.more["balanced_accuracy"] for each in (ours, theirs)] if is_uneven else None,
        "scored": folds.about(),
        "figures": {} if task is DEFAULT else dict(ours.more),
    }


def outputs_of(learner: Learner) -> Tensor:
    """The encoder's own features of the labelled images, followed by those of the unlabelled ones."""
    width = learner.widths[OUTPUT]
    return torch.cat([learner.labelled.values[:, :width], learner.unlabelled[:, :width]])


def familiar_to(learner: Learner, train: Tensor, groups: Tensor) -> Familiar:
    fitted = F.pad(train, (0, len(learner.unlabelled)), value=True)
    return Familiar.of(outputs_of(learner)[fitted], groups[fitted])


def strangers_among_unlabelled(learner: Learner, groups: Tensor) -> int:
    """How many of the unlabelled images are unlike all of the labelled ones."""
    values, count = outputs_of(learner), len(learner.rows)
    return int(Familiar.of(values[:count], groups[:count]).are_strange(values[count:]).sum())


def worth_labelling(learner: Learner, head: Any, train: Tensor) -> Tensor:
    """Positions among the unlabelled images, best first. Each is typical of many that the `head` is unsure of."""
    values, count, logits = outputs_of(learner), len(train), head(learner.unlabelled)
    if learner.labelled.labels.is_floating_point():  # a regression is equally unsure of all
        doubts = torch.ones(len(logits))
    elif learner.labelled.labels.ndim == 1:
        doubts = 1 + logits.softmax(1).topk(2).values.diff()[:, 0]
    else:
        doubts = 2 * (-logits.abs()).sigmoid().amax(1)
    points, rows = F.normalize(values - values.mean(0)), torch.arange(count, len(values))
    return label_next(points, rows, train.nonzero()[:, 0], TO_LABEL, F.pad(doubts, (count, 0))) - count
