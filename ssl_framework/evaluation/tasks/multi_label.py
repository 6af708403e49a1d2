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
from ssl_framework.data.targets import MULTI_LABEL
from ssl_framework.errors import InputError
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Folds, Rows
from ssl_framework.evaluation.intervals import student_t
from ssl_framework.evaluation.tasks.image_task import ImageTask
from ssl_framework.evaluation.tasks.task import Answers, Evaluation, Score, resampled


class MultiLabel(ImageTask):
    name, metric, title, flag = MULTI_LABEL, "mean_average_precision", "Mean average precision", "multi_label"
    logits = "An image has each class whose logit is above 0."

    def suits(self, splits: Splits) -> bool:
        return splits.label_sets is not None

    def targets(self, split: Split, splits: Splits) -> Tensor:
        """(N, classes) booleans."""
        assert splits.label_sets is not None
        return splits.label_sets[split.labels]

    def measure(self, predicted: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        present = progress(targets.any(0).nonzero()[:, 0].tolist(), "Scoring")
        return torch.stack([average_precision(predicted[:, k], targets[:, k], weights) for k in present], 1).nanmean(1)

    def score(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> Score:
        if not targets.any():
            raise InputError("No test image has any class, so there is nothing to score. Label more images.")
        (names, owners), present = (
            folds.tested.groups.unique(return_inverse=True),
            targets.any(0).nonzero()[:, 0].tolist(),
        )
        value, *means = self.measure(predicted, targets, resampled(folds, seed)).tolist()
        others = torch.tensor([mean for mean in means if not math.isnan(mean)])
        # A few positives that agree by luck leave resampling nothing to vary, and they inflate average precision.
        positives = torch.tensor([len(owners[targets[:, k]].unique()) for k in present])
        unsure = 1 / (positives + 1).double()
        variance = folds.widening() * others.var().item() + unsure.square().mean().item() / len(present)
        half, bias = student_t(len(names)) * math.sqrt(variance), unsure.mean().item()
        interval = [max(0.0, value - half - bias), min(1.0, value + half)]
        return Score(value, interval, targets[:, present].double().mean().item())

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> Answers:
        """An image's confidence is the probability that all of its classes are right."""
        each = outputs.sigmoid().cpu().double().numpy()
        names = ["|".join(compress(classes, row)) for row in each > 0.5]
        return {
            "classes": names,
            "confidences": np.maximum(each, 1 - each).prod(1).tolist(),
            "probabilities": list(each),
        }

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
