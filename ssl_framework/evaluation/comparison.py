"""The probe that compares encoders: ridge regression, with a penalty that is chosen by leaving out each group."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.evaluation.chunks import Standardizer, float64_device, row_chunks
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import FOLDS, Folds, Rows
from ssl_framework.evaluation.imbalance import probe_weights
from ssl_framework.evaluation.left_out import PENALTIES, LeftOutRidge

MIN_IMAGES = 2 * FOLDS
_CODE_WIDTH = 128


def probe_hits(values: Tensor, folds: Folds) -> Tensor:
    """(repeats, scored rows): whether each row's probe classifies it correctly. Two encoders' results are paired."""
    return _cross_validate(values, folds)[0]


def _cross_validate(values: Tensor, folds: Folds) -> tuple[Tensor, Tensor]:
    """The `probe_hits`, and for each the probe's left-out error on the rows that it was fitted on."""
    rows = folds.rows
    hits, errors = torch.zeros(2, len(folds.repeats), len(rows))
    for repeat, each in enumerate(progress(folds.repeats, "Cross-validating")):
        for train, test in each:
            if (test := test & folds.scored).any():
                _, predict, errors[repeat, test] = _tuned(values[train], rows.subset(train))
                hits[repeat, test] = (predict(values[test]) == rows.labels[test]).float()
    return hits[:, folds.scored].bool(), errors[:, folds.scored]


class Choice(NamedTuple):
    """The best of several encoders, and an estimate of its accuracy that the choosing hasn't flattered.

    Attributes:
        step: Names the encoder whose probe has the least left-out error. The test split has no say in that.
        error: That error.
        hits: Nested cross-validation: each fold is classified with the encoder that its training rows chose.
        fold_errors: The errors by which they chose.
    """

    step: int
    error: float
    hits: Tensor
    fold_errors: Tensor

    @classmethod
    def of(cls, step: int, values: Tensor, folds: Folds) -> "Choice":
        train = ~folds.rows.is_test
        return cls(step, _tuned(values[train], folds.rows.subset(train))[2], *_cross_validate(values, folds))

    def against(self, other: "Choice") -> "Choice":
        """The choice among the encoders of both. A tie goes to this one."""
        best, wins = other if other.error < self.error else self, other.fold_errors < self.fold_errors
        errors = other.fold_errors.where(wins, self.fold_errors)
        return Choice(best.step, best.error, other.hits.where(wins, self.hits), errors)


def tuned_ridge(train: Features, queries: Tensor, rows: Rows | None = None) -> Tensor:
    """The classes that ridge regression predicts, with the `best_penalty`."""
    return _tuned(train.values, rows or Rows.plain(train.labels))[1](queries)


def best_penalty(values: Tensor, rows: Rows) -> float:
    """The ridge penalty whose squared error on left-out groups is least."""
    return _tuned(values, rows)[0]


def _tuned(values: Tensor, rows: Rows) -> tuple[float, Callable[[Tensor], Tensor], float]:
    """The best penalty, its classifier, and its mean squared error on left-out groups."""
    device, (count, dim) = float64_device(values.device), values.shape
    standardize = Standardizer(values, device, torch.float64)
    classes, labels = rows.labels.to(device).unique(return_inverse=True)
    roots = (probe_weights(labels) if rows.uneven else torch.ones_like(labels).double()).sqrt()[:, None]
    z = standardize(values)
    centre, priors = (
        roots.T.square() @ z / count,
        z.new_zeros(len(classes)).index_add_(0, labels, roots[:, 0].square()) / count,
    )
    ridge, codes = LeftOutRidge(z.sub_(centre).mul_(roots), roots, rows.groups), _codes(len(classes)).to(z)
    targets = (codes[labels] - priors @ codes) * roots
    errors = {penalty: float(ridge.residuals(targets, penalty).square().sum()) for penalty in PENALTIES}
    penalty = min(errors, key=errors.__getitem__)
    sums = z.new_zeros(len(classes), len(ridge.variances)).index_add_(0, labels, ridge.basis * roots)
    weights = ridge.weights(sums, penalty)

    def predict(queries: Tensor) -> Tensor:
        chunks = (queries[some] for some in row_chunks(len(queries), max(dim, len(classes)), "Predicting"))
        return torch.cat([classes[((standardize(x) - centre) @ weights + priors).argmax(1)] for x in chunks]).cpu()

    return penalty, predict, errors[penalty] / count


def _codes(classes: int) -> Tensor:
    """One-hot rows. For many classes, short random ones, which give nearly the same errors in bounded memory."""
    if classes <= _CODE_WIDTH:
        return torch.eye(classes)
    return torch.randn(classes, _CODE_WIDTH, generator=torch.Generator().manual_seed(0)) / _CODE_WIDTH**0.5
