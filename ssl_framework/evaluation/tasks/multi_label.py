"""Any number of classes for each image: a logistic regression for each class, scored by mean average precision."""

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
from ssl_framework.evaluation.logistic import Logistic
from ssl_framework.evaluation.tasks.task import Answers, Evaluation, Score, Task

RESAMPLES = 200


class MultiLabel(Task):
    metric, flag = "mean_average_precision", "multi_label"
    logits = "An image has each class whose logit is above 0."
    labelling = "can have several labels"

    def suits(self, splits: Splits) -> bool:
        return splits.label_sets is not None

    def targets(self, split: Split, splits: Splits) -> Tensor:
        """(N, classes) booleans."""
        assert splits.label_sets is not None
        return splits.label_sets[split.labels]

    def score(self, head: Logistic, test: Features, seed: int) -> Score:
        """Its parts are each class's average precision."""
        logits, truth = head(test.values).cpu(), test.labels.cpu()
        if not truth.any():
            raise InputError("No test image has any class, so there is nothing to score. Label more images.")
        # The first row counts each test image once, and the others are bootstrap samples of them.
        draws = torch.randint(len(truth), (RESAMPLES, len(truth)), generator=torch.Generator().manual_seed(seed))
        resampled = torch.zeros(draws.shape).scatter_add_(1, draws, torch.ones(draws.shape))
        weights = torch.cat([torch.ones(1, len(truth)), resampled])
        columns = progress(range(truth.shape[1]), "Scoring")
        precisions = torch.stack([average_precision(logits[:, k], truth[:, k], weights) for k in columns], 1)
        means = precisions.nanmean(1)
        # Resampling inflates average precision, so the interval takes only its spread from the samples.
        low, middle, high = means[1:].nanquantile(means.new_tensor([0.025, 0.5, 0.975])).tolist()
        value, chance = means[0].item(), truth[:, truth.any(0)].double().mean().item()
        return Score(value, [max(0.0, value + low - middle), min(1.0, value + high - middle)], chance, precisions[0])

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> Answers:
        """An image's confidence is the probability that all of its classes are right."""
        each = outputs.sigmoid().cpu().double().numpy()
        names = ["|".join(compress(classes, row)) for row in each > 0.5]
        return Answers(names, np.maximum(each, 1 - each).prod(1), each)

    def details(self, basic: Evaluation, score: Score, train: Features, test: Features) -> Evaluation:
        by_class = {
            "class_average_precision": score.parts.tolist(),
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
