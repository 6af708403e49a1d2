"""Any number of classes for each image: a logistic regression for each class, scored by mean average precision."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.data import Split, Splits
from ssl_framework.errors import InputError
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Folds, Rows
from ssl_framework.evaluation.intervals import student_t
from ssl_framework.evaluation.tasks.task import Answers, Evaluation, Score, Task

RESAMPLES = 200


class MultiLabel(Task):
    name, metric, flag = "multi-label", "mean_average_precision", "multi_label"
    logits = "An image has each class whose logit is above 0."
    labelling = "can have several labels"

    def suits(self, splits: Splits) -> bool:
        return splits.label_sets is not None

    def targets(self, split: Split, splits: Splits) -> Tensor:
        """(N, classes) booleans."""
        assert splits.label_sets is not None
        return splits.label_sets[split.labels]

    def score(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> Score:
        if not targets.any():
            raise InputError("No test image has any class, so there is nothing to score. Label more images.")
        # The first row counts each test image once, and the others are bootstrap samples of their groups.
        names, owners = folds.tested.groups.unique(return_inverse=True)
        draws = torch.randint(len(names), (RESAMPLES, len(names)), generator=torch.Generator().manual_seed(seed))
        resampled = torch.zeros(draws.shape).scatter_add_(1, draws, torch.ones(draws.shape))
        weights = torch.cat([torch.ones(1, len(targets)), resampled[:, owners]])
        present = targets.any(0).nonzero()[:, 0].tolist()
        each = [average_precision(predicted[:, k], targets[:, k], weights) for k in progress(present, "Scoring")]
        value, *means = torch.stack(each, 1).nanmean(1).tolist()
        resampled = torch.tensor([mean for mean in means if not math.isnan(mean)])
        # A few positives that agree by luck leave resampling nothing to vary, and they inflate average precision.
        positives = torch.tensor([len(owners[targets[:, k]].unique()) for k in present])
        unsure = 1 / (positives + 1).double()
        variance = folds.widening() * resampled.var().item() + unsure.square().mean().item() / len(present)
        half, bias = student_t(len(names)) * math.sqrt(variance), unsure.mean().item()
        interval = [max(0.0, value - half - bias), min(1.0, value + half)]
        return Score(value, interval, targets[:, present].double().mean().item())

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> Answers:
        """An image's confidence is the probability that all of its classes are right."""
        each = outputs.sigmoid().cpu().double().numpy()
        names = ["|".join(compress(classes, row)) for row in each > 0.5]
        return Answers(names, np.maximum(each, 1 - each).prod(1), each)

    def details(self, basic: Evaluation, score: Score, train: Features, test: Features, rows: Rows) -> Evaluation:
        logits, once = self.predict(basic.classifier, test.values), torch.ones(1, len(test.labels))
        columns = zip(logits.T, test.labels.cpu().T, strict=True)
        by_class = {
            "class_average_precision": [average_precision(*column, once).item() for column in columns],
            "class_train_images": train.labels.sum(0).tolist(),
            "class_test_images": test.labels.sum(0).tolist(),
        }
        return replace(basic, scores=basic.scores | by_class)


TASK = MultiLabel()


def average_precision(scores: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """The mean precision at each positive's score, for each row of the images' `weights`. NaN without positives."""
    ranked, order = scores.sort(descending=True)
    _, tie, sizes = ranked.unique_consecutive(return_inverse=True, return_counts=True)
    ends, weights = (sizes.cumsum(0) - 1)[tie][truth[order]], weights[:, order].double()
    positives = weights * truth[order]
    precisions = positives.cumsum(1)[:, ends] / weights.cumsum(1)[:, ends].clamp(min=1)
    return (precisions * positives[:, truth[order]]).sum(1) / positives.sum(1)
