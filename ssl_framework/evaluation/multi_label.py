"""The scores of frozen features for images that can have several classes at once."""

from typing import Any

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.errors import InputError
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.geometry import rankme
from ssl_framework.evaluation.logistic import Logistic, fit_logistic

RESAMPLES = 200


def evaluate_label_sets(train: Features, test: Features, seed: int = 0) -> tuple[dict[str, Any], Logistic]:
    """The scores, and one logistic regression for each class. The labels are (N, classes) booleans."""
    if not (train.values.isfinite().all() and test.values.isfinite().all()):
        raise InputError("The encoder gives NaN or infinite features. Use an earlier checkpoint.")
    if not test.labels.any():
        raise InputError("No test image has any class, so there is nothing to score. Label more images.")
    classifier = fit_logistic(train, train.labels.shape[1])
    logits, truth = classifier(test.values).cpu(), test.labels.cpu()
    # The first row counts each test image once, and the others are bootstrap samples of them.
    draws = torch.randint(len(truth), (RESAMPLES, len(truth)), generator=torch.Generator().manual_seed(seed))
    weights = torch.cat(
        [torch.ones(1, len(truth)), torch.zeros(draws.shape).scatter_add_(1, draws, torch.ones(draws.shape))]
    )
    columns = progress(range(truth.shape[1]), "Scoring")
    precisions = torch.stack([average_precision(logits[:, k], truth[:, k], weights) for k in columns], 1)
    means, is_present = precisions.nanmean(1), truth.any(0)
    # Resampling inflates average precision, so the interval takes only its spread from the samples.
    low, middle, high = means[1:].nanquantile(means.new_tensor([0.025, 0.5, 0.975])).tolist()
    value = means[0].item()
    return {
        "mean_average_precision": value,
        "mean_average_precision_interval": [max(0.0, value + low - middle), min(1.0, value + high - middle)],
        "chance": truth[:, is_present].double().mean().item(),
        "class_average_precision": precisions[0].tolist(),
        "class_train_images": train.labels.sum(0).tolist(),
        "class_test_images": truth.sum(0).tolist(),
        "penalty": classifier.penalty,
        "rankme": rankme(test.values),
        "train_samples": len(train.labels),
        "test_samples": len(truth),
        "seed": seed,
    }, classifier


def average_precision(scores: Tensor, truth: Tensor, weights: Tensor) -> Tensor:
    """The mean precision at each positive's score, for each row of the images' `weights`. NaN without positives."""
    ranked, order = scores.sort(descending=True)
    _, tie, sizes = ranked.unique_consecutive(return_inverse=True, return_counts=True)
    ends, weights = (sizes.cumsum(0) - 1)[tie][truth[order]], weights[:, order].double()
    positives = weights * truth[order]
    precisions = positives.cumsum(1)[:, ends] / weights.cumsum(1)[:, ends].clamp(min=1)
    return (precisions * positives[:, truth[order]]).sum(1) / positives.sum(1)
