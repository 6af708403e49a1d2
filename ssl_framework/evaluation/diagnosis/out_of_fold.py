"""Three classifiers that bear wrong labels. Each gives every row's logits from fits that saw nothing of its group."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.console import progress
from ssl_framework.evaluation.chunks import NUMBERS_AT_ONCE, row_chunks
from ssl_framework.evaluation.folds import held_out
from ssl_framework.seeding import seeded, seeded_permutation

_DIM, _AXES_FROM = 512, 4096
_FITTED_ON, _SHAPE_FROM = 50_000, 10_000
_REPEATS, _REPEATED = 3, 300_000  # rows x classes in all
_POOLED, _ROUND = 0.3, 0.6  # how much of a class's covariance is all classes', and how much of a sphere is added
_COVARIANCES = 10 * 256**2  # numbers in all, so with more classes each has fewer dimensions
_LANDMARKS, _SHARPNESS, _PENALTY = 1500, 1.0, 0.15
_CURVATURE = 0.05  # a typical p(1 - p). It only affects the speed
_ITERATIONS = 20

Classifier = Callable[[Tensor], Tensor]


class OutOfFold(NamedTuple):
    """Rows as unit vectors, with their folds, all on one device. The logits are given on the CPU.

    Attributes:
        points: (N, dim), with the widest principal axis first.
        held: (fits, N) masks of the rows that each fit scores.
        fitted: The rows to learn from, in random order.
    """

    points: Tensor
    labels: Tensor
    held: Tensor
    fitted: Tensor

    @classmethod
    def of(cls, values: Tensor, labels: Tensor, groups: Tensor) -> "OutOfFold":
        order, classes = seeded_permutation(len(labels), 0), int(labels.max()) + 1
        # A fit lacks a fifth of the rows. Where rows are few, averaging over several divisions makes up for that.
        repeats = min(max(_REPEATED // (len(labels) * classes), 1), _REPEATS)
        held = torch.stack([mask for seed in range(repeats) for mask in held_out(labels, seed, groups)])
        columns = labels, held, order[: max(_FITTED_ON, 50 * classes)]
        return cls(_on_sphere(values, order[:_AXES_FROM]), *(each.to(values.device) for each in columns))

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def linear(self, guesses: Tensor, weights: Tensor) -> Tensor:
        """Linear discriminant analysis: a Gaussian for the weighted rows of each guess, all of one shape."""
        guesses, weights = guesses.to(self.points.device), weights.to(self.points.device)

        def fit(rows: Tensor) -> Classifier:
            (_, means), some = self._means(self.points[rows], guesses[rows], weights[rows]), rows[:_SHAPE_FROM]
            offsets = _offsets(self.points[some], means[guesses[some]], weights[some])
            weight = torch.cholesky_solve(means.T, _factors(offsets.T @ offsets / weights[some].sum().add(1))).T
            return partial(F.linear, weight=weight, bias=-(weight * means).sum(1) / 2)

        return self._logits(fit, self.points, self.classes)

    def quadratic(self, guesses: Tensor, weights: Tensor) -> Tensor:
        """Regularised discriminant analysis (Friedman, 1989): the same on the widest axes, each of its own shape."""
        points = self.points[:, : math.isqrt(_COVARIANCES // self.classes)]
        guesses, weights = guesses.to(points.device), weights.to(points.device)

        def fit(rows: Tensor) -> Classifier:
            rows = rows[guesses[rows].argsort()]
            sizes, means = self._means(points[rows], guesses[rows], weights[rows])
            offsets = _offsets(points[rows], means[guesses[rows]], weights[rows])
            members = offsets.split(guesses[rows].bincount(minlength=self.classes).tolist())
            scatters = torch.stack([each.T @ each for each in members])
            factors = _factors((scatters / sizes[:, None, None]).lerp(scatters.sum(0) / sizes.sum(), _POOLED))
            whiten = torch.linalg.solve_triangular(factors, _identity_like(factors), upper=False)
            shift, volumes = -(whiten @ means[:, :, None]).flatten(), factors.diagonal(dim1=1, dim2=2).log().sum(1)
            whiten = whiten.flatten(0, 1)
            return lambda x: -F.linear(x, whiten, shift).unflatten(1, means.shape).square_().sum(2) / 2 - volumes

        return self._logits(fit, points, self.classes * points.shape[1])

    def kernel(self, mistakes: Tensor) -> Tensor:
        """Logistic regression on a Gaussian kernel, for the true class behind labels with these `mistakes`.

        Its loss is forward correction (Patrini et al., 2017), and its preconditioner is Falkon's (Rudi et al., 2017).
        """
        landmarks, shape = self.points[self.fitted[:_LANDMARKS]], (len(self.held), self.classes)
        mistakes = mistakes.to(landmarks.device)

        def likeness(points: Tensor) -> Tensor:
            return (points @ landmarks.T).sub_(1).mul_(_SHARPNESS).exp_()

        spectrum, axes = torch.linalg.eigh(likeness(landmarks))
        spectrum = spectrum.clamp(min=1e-3)
        scale = (_CURVATURE * len(self.fitted) / len(landmarks) * spectrum**2 + _PENALTY * spectrum).rsqrt()
        parts = self.fitted.split(NUMBERS_AT_ONCE // max(len(landmarks), math.prod(shape)))
        chunks = [(likeness(self.points[rows]), self.labels[rows], ~self.held[:, rows]) for rows in parts]
        v = landmarks.new_zeros(math.prod(shape), len(landmarks)).requires_grad_()  # all fits share each pass

        def objective() -> Tensor:
            weight = (v.detach() * scale @ axes.T).requires_grad_()
            total = _PENALTY / 2 * (spectrum * (v * scale).square()).sum()
            (penalty_gradient,), total = torch.autograd.grad(total, v), total.detach()
            for x, labels, is_seen in progress(chunks, "Fitting the classifier"):
                chances = (weight @ x.T).unflatten(0, shape).softmax(1)
                loss = -(chances * mistakes[labels].T).sum(1).log()[is_seen].sum()
                loss.backward()
                total += loss.detach()
            assert weight.grad is not None
            v.grad = weight.grad @ axes * scale + penalty_gradient
            return total

        torch.optim.LBFGS([v], max_iter=_ITERATIONS, history_size=5, line_search_fn="strong_wolfe").step(objective)
        weight, logits = v.detach() * scale @ axes.T, torch.empty(len(self.points), self.classes)
        for rows in row_chunks(len(logits), max(weight.shape), "Checking the labels"):
            by_fit = (likeness(self.points[rows]) @ weight.T).unflatten(1, shape)
            logits[rows] = (by_fit * self.held.T[rows, :, None]).sum(1)
        return logits.div_(int(self.held[:, 0].sum()))

    def _logits(self, fit: Callable[[Tensor], Classifier], points: Tensor, width: int) -> Tensor:
        logits = torch.zeros(len(points), self.classes)
        for held in progress(self.held, "Modelling the classes"):
            classifier = fit(self.fitted[~held[self.fitted]])
            for rows in held.nonzero()[:, 0].split(NUMBERS_AT_ONCE // max(width, points.shape[1])):
                logits[rows.cpu()] += classifier(points[rows]).cpu()
        return logits.div_(int(self.held[:, 0].sum()))

    def _means(self, points: Tensor, guesses: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Each class's size and mean. A row at the centre defines an empty class. It overwrites `points`."""
        sizes = points.new_ones(self.classes).index_add_(0, guesses, weights)
        sums = points.new_zeros(self.classes, points.shape[1]).index_add_(0, guesses, points.mul_(weights[:, None]))
        return sizes, sums / sizes[:, None]


def _offsets(points: Tensor, means: Tensor, weights: Tensor) -> Tensor:
    """Rows whose Gram matrix is the weighted scatter about the means."""
    return (points - means).mul_(weights.sqrt()[:, None])


def _on_sphere(values: Tensor, sample: Tensor) -> Tensor:
    """A root evens out the skewed features that follow a ReLU, and hardly changes others."""
    least = values.amin(0)
    roots = (values[sample] - least).sqrt_()
    mean = roots.mean(0)
    with seeded(0):  # on the CPU, so that every device gets the same axes
        axes = torch.svd_lowrank((roots - mean).cpu(), min(_DIM, *roots.shape))[2].to(values.device)
    points = values.new_empty(len(values), axes.shape[1])
    for rows in row_chunks(len(values), values.shape[1], "Projecting"):
        points[rows] = F.normalize((values[rows] - least).sqrt_().sub_(mean) @ axes)
    return points


def _factors(covariances: Tensor) -> Tensor:
    """Their Cholesky factors, after making them rounder."""
    added = _ROUND * covariances.diagonal(dim1=-2, dim2=-1).mean() + 1e-6
    return torch.linalg.cholesky(covariances + added * _identity_like(covariances))


def _identity_like(matrices: Tensor) -> Tensor:
    return torch.eye(matrices.shape[-1], device=matrices.device)
