"""The geometry of features: their effective rank, their spread, and how far apart the classes are."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.evaluation.chunks import row_chunks
from ssl_framework.evaluation.features import Features


def rankme(features: Tensor) -> float:
    """RankMe (Garrido et al., 2023): exp of the entropy of the singular values, from 1 (collapsed) to min(N, dim)."""
    if not features.isfinite().all():
        return math.nan
    x = features.double()
    gram = x.T @ x if len(x) > x.shape[1] else x @ x.T
    return _effective_rank(torch.linalg.eigvalsh(gram).clamp(min=0).sqrt())


def lidar(views: Tensor, delta: float = 1e-4) -> float:
    """LiDAR (Thilak et al., 2024): the effective rank of what tells images apart, but not an image's views.

    `views` is (images, views of each, dim). The score is at most the number of images less one.
    """
    if not views.isfinite().all() or len(views) < 2:
        return math.nan
    x, (count, each, dim) = views.double(), views.shape
    means = x.mean(1)
    residuals = (x - means[:, None]).flatten(0, 1)
    within = residuals.T @ residuals / (count * (each - 1)) + delta * torch.eye(dim, device=x.device)
    whitened = torch.linalg.solve_triangular(torch.linalg.cholesky(within), (means - means.mean(0)).T, upper=False)
    return _effective_rank(torch.linalg.svdvals(whitened).square())


def _effective_rank(spectrum: Tensor) -> float:
    return torch.special.entr(F.normalize(spectrum, p=1, dim=0)).sum().exp().item()


def drift(start: Tensor, now: Tensor) -> float:
    """One less the linear CKA (Kornblith et al., 2019) of two sets of features. Turning or scaling them gives 0."""
    a, b = (x.double() - x.double().mean(0) for x in (start, now))
    norms = (a @ a.T).norm() * (b @ b.T).norm()
    return 1 - ((a.T @ b).square().sum() / norms.clamp(min=1e-300)).item()


def spread(features: Tensor) -> float:
    """The root-mean-square distance of the unit-length features from their mean, from 0 (collapsed) to 1."""
    return F.normalize(features.double()).var(0, correction=0).sum().sqrt().item()


class Classes(NamedTuple):
    """Each class's size, mean, and unbiased variance summed over the dimensions. Too small a class has NaN.

    The features are scaled to unit length first, so that encoders can be compared.
    """

    counts: Tensor
    means: Tensor
    variances: Tensor

    @classmethod
    def of(cls, features: Features, classes: int) -> "Classes":
        values, labels = features
        sums = values.new_zeros(classes, values.shape[1], dtype=torch.float64)
        squares = sums.new_zeros(classes)
        for rows in row_chunks(len(values), values.shape[1], "Averaging"):
            unit = F.normalize(values[rows].double())
            sums.index_add_(0, labels[rows], unit)
            squares.index_add_(0, labels[rows], unit.square().sum(1))
        counts = labels.bincount(minlength=classes)
        means = sums / counts[:, None]
        variances = (squares - counts * means.square().sum(1)).clamp(min=0) / (counts - 1)
        return cls(counts, means, variances.where(counts > 1, torch.nan))

    def predict(self, values: Tensor) -> Tensor:
        """The mean classifier of the appendix's Theorem 2: the class whose mean has the largest inner product."""
        return (values @ self.means.T.to(values)).nan_to_num(-torch.inf).argmax(1)

    def within_class_variance(self) -> float:
        """The σ² of the appendix's Lemma 1, half the mean squared distance of two images, averaged over the classes."""
        return self.variances.nanmean().item()

    def fisher_ratios(self) -> Tensor:
        """For each ordered pair of classes, their means' squared distance over twice the first class's variance."""
        ratios = torch.cdist(self.means, self.means).square() / (2 * self.variances[:, None])
        return ratios[ratios.fill_diagonal_(torch.nan).isfinite()]
