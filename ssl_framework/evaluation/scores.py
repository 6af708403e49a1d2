"""The scores of frozen features that `evaluate` reports."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.errors import InputError
from ssl_framework.evaluation.comparison import Z_95, folds_of
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.geometry import Classes, rankme
from ssl_framework.evaluation.knn import capped, knn_accuracy
from ssl_framework.evaluation.logistic import Logistic, fit_logistic
from ssl_framework.seeding import share_of_each_class

LABEL_SHARES = (0.01, 0.1)
FEW_LABELS = 2000
KNN_K, KNN_TEMPERATURE = 200, 0.1
MAX_CLASSES = 2000
_ROWS_AT_ONCE = 4096
_Fit = Callable[[Features], Logistic]


@dataclass(frozen=True)
class Evaluation:
    """`scores` is evaluation.json's content, which docs/reference/scores.md describes.

    `predictions` has the classifier's class for each test sample.
    """

    scores: dict[str, Any]
    classifier: Logistic
    fisher_ratios: Tensor
    predictions: Tensor | None = None


def require_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"There are {count:,} classes, and the limit is {MAX_CLASSES:,}. Evaluate on some of them.")


def evaluate_features(
    train: Features, test: Features, classes: Sequence[str], seed: int = 0, device: torch.device | None = None
) -> Evaluation:
    """Score frozen features whose labels index `classes`. No choice is made on `test`.

    The classifiers run on `device`, which then holds one copy of `train` at a time. By default it is the features' own.
    """
    count, device = len(classes), device or train.values.device
    fit = partial(fit_logistic, classes=count, device=device)
    require_classes(count)
    if not all(end.isfinite() for part in (train, test) for end in part.values.aminmax()):
        raise InputError("The encoder gives NaN or infinite features. Use an earlier checkpoint.")
    classifier = fit(train)
    best = _best_classes(classifier, test.values)
    hits = best == test.labels[:, None]
    confusion = (test.labels * count + best[:, 0]).bincount(minlength=count**2).view(count, count)
    by_class = confusion.diag() / confusion.sum(1)
    top1, tested = _share(hits[:, 0]), Classes.of(test, count)
    ratios = tested.fisher_ratios().cpu()
    quantiles = ratios.quantile(ratios.new_tensor([0.25, 0.5, 0.75])).tolist() if len(ratios) else [math.nan] * 3
    scores: dict[str, Any] = {
        "linear_top1": top1,
        "linear_top1_interval": wilson_interval(top1, len(hits)),
        "linear_top5": _share(hits.any(1)),
        "balanced_accuracy": by_class.nanmean().item(),
        "penalty": classifier.penalty,
        "knn_top1": knn_accuracy(train, test.to(device), KNN_K, KNN_TEMPERATURE),
        "knn_settings": {"k": capped(KNN_K, train), "temperature": KNN_TEMPERATURE},
        "mean_classifier_top1": _share(Classes.of(train, count).predict(test.values) == test.labels),
        "within_class_variance": tested.within_class_variance(),
        "fisher_ratio": dict(zip(("lower_quartile", "median", "upper_quartile"), quantiles, strict=True)),
        "rankme": rankme(test.values),
        "by_label_share": [
            *_with_fewer_labels(train, test, fit, seed),
            {"share": 1.0, "labels": len(train.labels), "linear_top1": top1},
        ],
        "cross_validation": _cross_validate(train, test, fit, seed),
        "train_samples": len(train.labels),
        "test_samples": len(test.labels),
        "seed": seed,
        "classes": list(classes),
        "class_accuracy": by_class.tolist(),
        "confusion": confusion.tolist(),
    }
    return Evaluation(scores | {"headline": headline_of(scores)}, classifier, ratios, best[:, 0].cpu())


def headline_of(scores: dict[str, Any], may_pool: bool = True) -> dict[str, Any]:
    """The cross-validated accuracy if there is one, since a small test split alone can be far off."""
    if may_pool and scores["cross_validation"]:
        return scores["cross_validation"] | {"protocol": "cross-validated"}
    tested = {"interval": scores["linear_top1_interval"], "samples": scores["test_samples"], "protocol": "test split"}
    return {"linear_top1": scores["linear_top1"]} | tested


def wilson_interval(accuracy: float, samples: int) -> list[float]:
    """Wilson's 95% interval. Unlike ± 2 standard errors, it stays valid for few samples and near 100%."""
    pull = Z_95**2 / samples
    half = math.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4)
    return [min(1.0, max(0.0, (accuracy + pull / 2 + sign * half) / (1 + pull))) for sign in (-1, 1)]


def _best_classes(classifier: Logistic, values: Tensor) -> Tensor:
    """Each sample's top five classes, or fewer if the classifier was trained on fewer."""
    top = min(5, int(classifier.bias.isfinite().sum()))
    return torch.cat([classifier(chunk).topk(top).indices for chunk in values.split(_ROWS_AT_ONCE)]).to(values.device)


def _hits(train: Features, test: Features, fit: _Fit) -> Tensor:
    return _best_classes(fit(train), test.values)[:, 0] == test.labels


def _share(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits)


def _with_fewer_labels(train: Features, test: Features, fit: _Fit, seed: int) -> Iterator[dict[str, float]]:
    top1, before = math.nan, None
    for share in progress(LABEL_SHARES, "Fewer labels"):
        kept = share_of_each_class(train.labels, share, seed)
        if before is None or not torch.equal(kept, before):  # with small classes, both shares keep one image of each
            top1, before = _share(_hits(train.rows(kept), test, fit)), kept
        yield {"share": share, "labels": int(kept.sum()), "linear_top1": top1}


def _cross_validate(train: Features, test: Features, fit: _Fit, seed: int) -> dict[str, Any] | None:
    """Cross-validate over all labelled images, if there are so few that the test split alone is unreliable."""
    if len(train.labels) + len(test.labels) >= FEW_LABELS:
        return None
    pooled = Features.join([train, test])
    folds = folds_of(pooled.labels, seed)
    held_out = (folds == fold for fold in progress(folds.unique(), "Cross-validating"))
    hits = torch.cat([_hits(pooled.rows(~held), pooled.rows(held), fit) for held in held_out])
    return {"linear_top1": _share(hits), "interval": wilson_interval(_share(hits), len(hits)), "samples": len(hits)}
