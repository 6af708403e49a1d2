"""Compares encoders on the same labelled images: a cross-validated probe, and an interval for each difference."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.console import progress
from ssl_framework.evaluation.chunks import Standardizer, float64_device
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import FOLDS, held_out
from ssl_framework.seeding import derive_seed

MIN_IMAGES = 2 * FOLDS
Z_95 = 1.959964
_PENALTIES = [10 ** (exponent / 2) for exponent in range(-8, 6)]  # for each sample, on standardised features


class Estimate(NamedTuple):
    """A figure and its 95% interval."""

    mean: float
    low: float
    high: float


class Difference(Estimate):
    """How much more accurate one encoder is than another."""

    @property
    def outcome(self) -> str:
        return "better" if self.low > 0 else "worse" if self.high < 0 else "unclear"

    def __str__(self) -> str:
        return "{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * value for value in self))


def cross_validated_hits(features: Features, repeats: int | None = None, seed: int = 0) -> Tensor:
    """(repeats, N): whether a probe fitted on the other folds classifies each sample correctly.

    The folds depend on the labels and the seed alone, so two encoders' results are paired. By default there are
    enough repeats for 2,000 predictions, and at most 10.
    """
    return cross_validate(features, repeats, seed)[0]


def cross_validate(features: Features, repeats: int | None = None, seed: int = 0) -> tuple[Tensor, Tensor]:
    """The `cross_validated_hits`, and for each the probe's leave-one-out error on the folds that it was fitted on."""
    values, labels = features.values.nan_to_num(0, 0, 0), features.labels.cpu()
    repeats = repeats or min(10, math.ceil(2000 / len(labels)))
    hits, errors = torch.zeros(repeats, len(labels), dtype=torch.bool), torch.zeros(repeats, len(labels))
    for repeat in progress(range(repeats), "Cross-validating"):
        for held in held_out(labels, derive_seed(seed, repeat)):
            if not held.all():
                _, predict, errors[repeat, held] = _tuned(Features(values[~held], labels[~held]))
                hits[repeat, held] = predict(values[held]) == labels[held]
    return hits, errors


class Choice(NamedTuple):
    """The best of several encoders, and an estimate of its accuracy that the choosing hasn't flattered.

    Attributes:
        step: Names the encoder whose probe has the least leave-one-out error on all the labels.
        error: That error.
        hits: Nested cross-validation: each fold is classified with the encoder that the other folds chose.
        fold_errors: The errors by which they chose.
    """

    step: int
    error: float
    hits: Tensor
    fold_errors: Tensor

    @classmethod
    def of(cls, step: int, features: Features) -> "Choice":
        error = _tuned(Features(features.values.nan_to_num(0, 0, 0), features.labels))[2]
        return cls(step, error, *cross_validate(features))

    def against(self, other: "Choice") -> "Choice":
        """The choice among the encoders of both. A tie goes to this one."""
        best, wins = other if other.error < self.error else self, other.fold_errors < self.fold_errors
        errors = other.fold_errors.where(wins, self.fold_errors)
        return Choice(best.step, best.error, other.hits.where(wins, self.hits), errors)


def tuned_ridge(train: Features, queries: Tensor) -> Tensor:
    """The classes that ridge regression predicts, with the `best_penalty`."""
    return _tuned(train)[1](queries)


def best_penalty(train: Features) -> float:
    """The ridge penalty whose leave-one-out squared error is least."""
    return _tuned(train)[0]


def _tuned(train: Features) -> tuple[float, Callable[[Tensor], Tensor], float]:
    """The best penalty, its classifier, and its mean leave-one-out squared error."""
    device = float64_device(train.values.device)
    standardize = Standardizer(train.values, device, torch.float64)
    z, (classes, labels) = standardize(train.values), train.labels.to(device).unique(return_inverse=True)
    targets = F.one_hot(labels).double()
    priors, (count, dim) = targets.mean(0), z.shape
    variances, axes = torch.linalg.eigh(z @ z.T if dim > count else z.T @ z)
    kept = variances > 1e-10 * variances.max()
    variances, axes = variances[kept], axes[:, kept]
    basis = axes if dim > count else z @ axes / variances.sqrt()  # the left singular vectors of z
    projected, squares = basis.T @ (targets - priors), basis.square()

    def left_out_error(penalty: float) -> float:
        shrinkage = variances / (variances + penalty * count)
        residuals = targets - priors - basis @ (shrinkage[:, None] * projected)
        return (residuals / (1 - 1 / count - squares @ shrinkage)[:, None]).square().sum().item()

    penalty = min(_PENALTIES, key=left_out_error)
    weights = z.T @ (basis @ (projected / (variances + penalty * count)[:, None]))
    error = left_out_error(penalty) / count
    return penalty, lambda queries: classes[(standardize(queries) @ weights + priors).argmax(1)].cpu(), error


def accuracy(hits: Tensor) -> float:
    return int(hits.sum()) / hits.numel() if hits.numel() else math.nan


def wilson_interval(share: float, samples: int) -> list[float]:
    """Wilson's 95% interval. Unlike ± 2 standard errors, it stays valid for few samples and near 100%."""
    pull = Z_95**2 / samples
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return [min(1.0, max(0.0, (share + pull / 2 + sign * half) / (1 + pull))) for sign in (-1, 1)]


def paired_difference(hits: Tensor, baseline: Tensor) -> Difference:
    """The gain of `hits` over `baseline`, from the same folds.

    Repeats reuse the same images, so they steady the mean but don't narrow the interval: its variance is that of
    one repeat, plus one image's worth so that it never has no width.
    """
    gains, count = hits.double() - baseline.double(), hits.shape[1]
    half = Z_95 * math.sqrt((gains.var(1).mean().item() + 1 / count) / count)
    mean = gains.mean().item()
    return Difference(mean, max(-1.0, mean - half), min(1.0, mean + half))
