"""A linear classifier in closed form, which fits any number of labelings for the price of one."""

from collections.abc import Iterator
from functools import cached_property, partial

import torch
from torch import Tensor

from ssl_framework.errors import InputError, require_positive
from ssl_framework.evaluation.chunks import WEIGHTS_AT_ONCE, Scorer, Standardizer, predict, row_chunks, score_chunks
from ssl_framework.evaluation.features import Features

MAX_SIDE = 16_384
"""The solver holds a float64 matrix of dim x min(dim, samples). It may have at most MAX_SIDE² entries, or 2 GiB."""

_BLOCK = 256


class Ridge:
    """Ridge regression onto one-hot labels. The constructor factors the Gram matrix once, for all labelings.

    Features are standardised, the intercept is free, and the weights' penalty is `penalty` x len(features).
    """

    def __init__(
        self, features: Tensor, classes: int, penalty: float = 1e-4, device: torch.device | None = None
    ) -> None:
        require_positive(penalty=penalty)
        count, dim = features.shape
        if min(count, dim) * dim > MAX_SIDE**2:
            raise InputError(
                f"With {count:,} samples, ridge regression takes at most {max(MAX_SIDE, MAX_SIDE**2 // count):,} "
                f"dimensions, not {dim:,}. Pool or project the features, or use the linear classifier."
            )
        self.features, self.classes, self.ridge = features, classes, penalty * count
        self.device = device or features.device
        self.parameters = (dim + 1) * classes
        self.at_once = max(1, WEIGHTS_AT_ONCE // self.parameters)  # labelings in a group
        # On large problems, float32 products summed in float64 halve the time, with errors far below the penalty.
        is_slow = self.device.type == "cpu" and count > dim and count * dim**2 > 1e10 and penalty >= 1e-4
        self.standardize = Standardizer(features, self.device, torch.float32 if is_slow else torch.float64)
        self._wide = self.standardize(features) if dim > count else None
        gram = self._gram() if self._wide is None else self._wide @ self._wide.T
        gram.diagonal().add_(self.ridge)
        self._factor, failed = torch.linalg.cholesky_ex(gram)
        if failed:
            raise InputError(f"The penalty {penalty:g} is too small to solve for these features. Raise it.")

    def fit(self, labelings: Tensor) -> Iterator[Scorer]:
        """Fit a classifier to each row of the (labelings, N) labels, and yield them in order, in groups."""
        for group in labelings.split(self.at_once):
            weights = self._solve(self._class_sums(group).T).to(self.standardize.dtype)
            counts = torch.stack([labels.bincount(minlength=self.classes) for labels in group])
            yield partial(self._scores, weights, (counts.double() / group.shape[1]).to(weights))

    def leverage(self, features: Tensor) -> Tensor:
        """Each new row's leverage h. Also training on it with target t moves its scores f to (f + ht) / (1 + h)."""
        leverage = torch.empty(len(features), dtype=torch.float64)
        factor = self._factor.to(self.standardize.dtype)
        for rows in row_chunks(len(features), min(features.shape[1], 2048), "Leverage"):
            z = self.standardize(features[rows])
            if self._wide is None:
                leverage[rows] = torch.linalg.solve_triangular(factor, z.T, upper=False).square_().sum(0)
            else:
                leverage[rows] = (z * self._solve(z.T).T).sum(1)
        return leverage + 1 / len(self.features)

    @cached_property
    def own_leverage(self) -> Tensor:
        """The weight of each training row's own label in its scores: the diagonal of the hat matrix."""
        return self.leverage(self.features)

    def left_out(self, labels: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """In chunks, each training row's (rows, classes) scores from a classifier fitted to all the other rows."""
        (scorer,) = self.fit(labels[None])
        for rows, scores in score_chunks(scorer, self.features):
            leverage = self.own_leverage[rows, None]
            others = scores[:, 0].cpu().double().scatter_add_(1, labels[rows, None], -leverage)
            yield rows, others / (1 - leverage).clamp(min=1e-12)

    def _scores(self, weights: Tensor, intercepts: Tensor, features: Tensor) -> Tensor:
        return (self.standardize(features) @ weights).unflatten(1, intercepts.shape).add_(intercepts)

    def _gram(self) -> Tensor:
        """The lower triangle of Z'Z, which is half of the work and all that Cholesky reads."""
        count, dim = self.features.shape
        gram = torch.zeros(dim, dim, dtype=torch.float64, device=self.device)
        for rows in row_chunks(count, min(dim, 2048), "Factoring"):
            z = self.standardize(self.features[rows])
            for start in range(0, dim, _BLOCK):
                end = start + _BLOCK
                gram[start:end, :end] += z[:, start:end].T @ z[:, :end]
        return gram

    def _class_sums(self, labelings: Tensor) -> Tensor:
        """Y'Z of each labeling, stacked. Later labelings reuse the first one's sums, corrected where labels differ."""
        count, dim = self.features.shape
        sums = torch.zeros(len(labelings), self.classes, dim, dtype=torch.float64, device=self.device)
        for rows in row_chunks(count, 4 * dim, "Solving"):
            z, (first, *others) = self.standardize(self.features[rows]).double(), labelings[:, rows].to(self.device)
            sums[0].index_add_(0, first, z)
            for difference, labels in zip(sums[1:], others, strict=True):
                moved = (labels != first).nonzero()[:, 0]
                part = z[moved]
                difference.index_add_(0, labels[moved], part).index_add_(0, first[moved], part.neg_())
        sums[1:] += sums[0]
        return sums.flatten(0, 1)

    def _solve(self, b: Tensor) -> Tensor:
        """(Z'Z + ridge I)^-1 b; with more dimensions than samples, through the smaller ZZ' (Woodbury)."""
        if self._wide is None:
            return torch.cholesky_solve(b, self._factor)
        return (b - self._wide.T @ torch.cholesky_solve(self._wide @ b, self._factor)) / self.ridge


def ridge_accuracy(train: Features, test: Features, penalty: float = 1e-4) -> float:
    (scorer,) = Ridge(train.values, int(train.labels.max()) + 1, penalty).fit(train.labels[None].cpu())
    return (predict(scorer, test.values)[0] == test.labels.cpu()).double().mean().item()
