"""Logistic regression on standardised features, by L-BFGS. At the smallest penalties it stops short of the minimum."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.console import progress
from ssl_framework.errors import InputError
from ssl_framework.evaluation.chunks import NUMBERS_AT_ONCE, Standardizer
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import held_for_tuning
from ssl_framework.evaluation.imbalance import probe_weights

MAX_CLASSES = 2000
PENALTIES = tuple(10 ** (-exponent / 2) for exponent in range(-2, 13))
_MAX_ITERATIONS = 500
_TOLERANCE = 1e-7
_SEARCH_TOLERANCE = 1e-4  # as a share of the loss. It is enough to rank the penalties


class Logistic(NamedTuple):
    """A classifier of raw features: (classes, dim) weights, and a bias that is -inf for a class it never saw.

    It records the `penalty` that it was solved with, or the `lr` that it was trained at.
    """

    weight: Tensor
    bias: Tensor
    penalty: float | None
    lr: float | None = None

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features.to(self.weight), self.weight, self.bias)


def require_classes(count: int) -> None:
    if count > MAX_CLASSES:
        raise InputError(f"There are {count:,} classes, and the limit is {MAX_CLASSES:,}. Evaluate on some of them.")


def fit_logistic(
    train: Features,
    classes: int,
    penalty: float | None = None,
    device: torch.device | None = None,
    groups: Tensor | None = None,
    weighted: bool = False,
) -> Logistic:
    """Minimises the mean cross-entropy plus penalty / 2 |W|², on `device` or else on the features' own.

    If `penalty` is None, it is chosen to minimise the cross-entropy on a held-out fifth of each class, in whole
    `groups`. (N,) labels give a multinomial regression, and (N, classes) booleans a binary one for each class.
    If `weighted`, half of the total weight is shared equally among the classes, and half among the rows.
    """
    device = device or train.values.device
    weights = probe_weights(train.labels) if weighted else torch.ones(len(train.labels), device=train.labels.device)
    if penalty is not None:
        return _Problem(train, weights, classes, device).solve(penalty)
    if not (held := held_for_tuning(train.labels, groups)).any():
        return _Problem(train, weights, classes, device).solve(1 / len(held))
    best = _search(_Problem(train.rows(~held), weights[~held], classes, device), train.rows(held), weights[held])
    assert best.penalty is not None
    problem = _Problem(train, weights, classes, device)
    problem.start_from(best)
    return problem.solve(best.penalty)


def _search(problem: "_Problem", held: Features, weights: Tensor) -> Logistic:
    """The classifier whose penalty gives the least loss on `held`."""
    losses, device, before = list[float](), problem.x.device, problem.weight
    for penalty in progress(PENALTIES, "Choosing the penalty"):
        # The weights move about as far from one penalty to the next as they did from the one before.
        before, problem.weight = problem.weight, 2 * problem.weight - before
        classifier = problem.solve(penalty, max(_TOLERANCE, _SEARCH_TOLERANCE * problem.loss))
        chunks = zip(*(x.split(problem.rows) for x in (*held, weights)), strict=True)
        losses.append(sum(_loss(classifier(x), labels.to(device), w.to(device)).item() for x, labels, w in chunks))
        if len(losses) == 1 or losses[-1] < min(losses[:-1]):
            best = classifier
        if min(losses[-2:]) > min(losses):  # stop after two penalties in a row that are worse
            break
    return best


def _loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum over the rows. A class that was never seen says nothing of a penalty, so it adds none."""
    if labels.ndim == 1:
        return F.cross_entropy(logits, labels, reduction="none").nan_to_num(posinf=0) @ weights.to(logits)
    losses = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
    return losses.where(logits > -math.inf, 0).sum(1) @ weights.to(logits)


def _losses_and_errors(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and its gradient by the logits, which it overwrites."""
    if labels.ndim == 1:
        logs = torch.log_softmax(logits, 1, out=logits)
        own = logs.gather(1, labels[:, None])
        return -own[:, 0], logs.exp_().scatter_(1, labels[:, None], own.expm1())
    targets = labels.to(logits)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1), logits.sigmoid_().sub_(targets)


class _Problem:
    """Rotates the features onto their principal axes and scales them, so that L-BFGS converges in tens of steps."""

    def __init__(self, train: Features, weights: Tensor, classes: int, device: torch.device) -> None:
        self.shares = (weights / weights.sum()).to(device, torch.float32)
        self.standardize, labels = Standardizer(train.values, device, torch.float32), train.labels.to(device)
        if labels.ndim == 1:
            self.seen, self.labels = labels.unique(return_inverse=True)
        else:
            self.seen = labels.any(0).nonzero()[:, 0]
            self.labels = labels[:, self.seen]
        self.classes, self.rows = classes, max(1, NUMBERS_AT_ONCE // max(train.values.shape[1], classes))
        self.x = torch.empty(train.values.shape, dtype=torch.float32, device=device)  # the device's only copy
        for chunk, given in zip(self.x.split(self.rows), train.values.split(self.rows), strict=True):
            chunk.copy_(self.standardize(given))
        covariance = sum((chunk.T @ chunk).double() for chunk in self.x.split(self.rows)) / len(self.x)
        variances, axes = torch.linalg.eigh(covariance)
        self.variances, self.axes = variances.clamp(min=0).float(), axes.float()
        for chunk in self.x.split(self.rows):
            chunk.copy_(chunk @ self.axes)
        self.weight = self.x.new_zeros(len(self.seen), self.x.shape[1])  # each solve starts from the last solution
        self.bias, self.loss = self.x.new_zeros(len(self.seen)), 0.0

    def start_from(self, classifier: Logistic) -> None:
        weight, scale = classifier.weight[self.seen], self.standardize.scale
        self.weight = (weight / scale).where(scale > 0, 0).float() @ self.axes
        self.bias = (classifier.bias[self.seen] + weight @ self.standardize.mean.double()).nan_to_num(0, 0, 0).float()
        self.loss = self._cross_entropy(self.weight, self.bias)[0].item()

    def _cross_entropy(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its weighted mean and both gradients. Autograd would make several more copies of the logits."""
        loss, by_weight, by_bias = (
            bias.new_zeros((), dtype=torch.float64),
            torch.zeros_like(weight),
            torch.zeros_like(bias),
        )
        for x, labels, shares in zip(*(t.split(self.rows) for t in (self.x, self.labels, self.shares)), strict=True):
            losses, errors = _losses_and_errors(F.linear(x, weight, bias), labels)
            loss += losses @ shares
            by_weight.addmm_(errors.mul_(shares[:, None]).T, x)
            by_bias += errors.sum(0)
        return loss, by_weight, by_bias

    def solve(self, penalty: float, tolerance: float = _TOLERANCE) -> Logistic:
        curvature = min(1, self.loss or 1) / max(1, len(self.seen))  # about the mean p(1 - p)
        scale, bias_scale = (curvature * self.variances + penalty).rsqrt(), curvature**-0.5
        v, c = (self.weight / scale).requires_grad_(), (self.bias / bias_scale).requires_grad_()
        solver = torch.optim.LBFGS(
            [v, c],
            max_iter=_MAX_ITERATIONS,
            tolerance_grad=1e-5,
            tolerance_change=tolerance,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        passes = iter(progress(itertools.count(), "Fitting the classifier"))

        def objective() -> float:
            next(passes)
            weight = v.detach() * scale
            loss, by_weight, by_bias = self._cross_entropy(weight, c.detach() * bias_scale)
            v.grad, c.grad = by_weight.add_(weight, alpha=penalty).mul_(scale), by_bias * bias_scale
            self.loss = (loss + penalty / 2 * weight.square().sum()).item()
            return self.loss

        solver.step(objective)
        self.weight, self.bias = v.detach() * scale, c.detach() * bias_scale
        # In float64, or the large mean of a nearly constant feature would cancel badly.
        weight = (self.weight @ self.axes.T).double() * self.standardize.scale.double()
        bias = self.bias - weight @ self.standardize.mean.double()
        weight = weight.new_zeros(self.classes, weight.shape[1]).index_copy(0, self.seen, weight)
        return Logistic(weight, bias.new_full((self.classes,), -math.inf).index_copy(0, self.seen, bias), penalty)
