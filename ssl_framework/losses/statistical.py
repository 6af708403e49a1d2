"""Losses that prevent collapse through the statistics of a batch of embeddings."""

import torch
from torch import Tensor

from ssl_framework.distributed import copy_from_first_rank, gather, mean_across_ranks, world_size
from ssl_framework.losses.numerics import dot_products, unit, widen

_KNOTS, _LAST_KNOT = 17, 3.0


def barlow_twins_loss(a: Tensor, b: Tensor, off_diagonal: float = 0.0051) -> Tensor:
    """How far the cross-correlation of two (B, D) views, over the global batch, is from the identity."""
    invariance, redundancy = barlow_twins_terms(a, b)
    return invariance + off_diagonal * redundancy


def barlow_twins_terms(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The sums of the squared errors on the diagonal, and off it."""
    correlations = mean_across_ranks(dot_products(_standardised(a).T, _standardised(b).T) / len(a))
    return (1 - correlations.diagonal()).square().sum(), _off_diagonal_squares(correlations)


def vicreg_loss(
    a: Tensor, b: Tensor, invariance: float = 25.0, variance: float = 25.0, covariance: float = 1.0
) -> Tensor:
    """VICReg's loss for two (B, D) views, with the variance term halved as in the authors' code."""
    terms = vicreg_terms(a, b)
    return invariance * terms[0] + variance * terms[1] + covariance * terms[2]


def vicreg_terms(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The invariance, variance and covariance terms. The last two are over the global batch."""
    hinges, redundancies = [], []
    for z in (gather(widen(a)), gather(widen(b))):
        z = z - z.mean(0)
        covariances = dot_products(z.T, z.T) / max(1, len(z) - 1)
        hinges.append((1 - (covariances.diagonal() + 1e-4).sqrt()).relu().mean())
        redundancies.append(_off_diagonal_squares(covariances) / z.shape[1])
    return (widen(a) - widen(b)).square().mean(), (hinges[0] + hinges[1]) / 2, redundancies[0] + redundancies[1]


def koleo_loss(features: Tensor) -> Tensor:
    """Minus the mean log distance from each unit-length (B, D) row to its nearest other row **on this rank**."""
    x = unit(features)
    nearest = dot_products(x.detach(), x.detach()).fill_diagonal_(-2).argmax(1)
    distances = torch.linalg.vector_norm(x - x.index_select(0, nearest), dim=1)
    return -(distances + 1e-8).log().mean() * (len(x) > 1)


def sigreg_loss(embeddings: Tensor, slices: int = 1024) -> Tensor:
    """How far each view's (..., B, D) embeddings are from a standard normal, along random directions.

    It is the Epps-Pulley statistic over the global batch: about 1.05 for normal embeddings, and 0.402 B for zeros.
    """
    z = widen(embeddings)
    directions = torch.randn(z.shape[-1], slices, device=z.device).to(z.dtype)
    copy_from_first_rank([directions])
    knots = torch.linspace(0, _LAST_KNOT, _KNOTS, device=z.device, dtype=z.dtype)
    angles = dot_products(z, unit(directions.T))[..., None] * knots  # (..., B, slices, knots)
    real, imaginary = mean_across_ranks(torch.stack([angles.cos().mean(-3), angles.sin().mean(-3)]))
    normal = (-knots.square() / 2).exp()
    errors = ((real - normal).square() + imaginary.square()) * normal
    return z.shape[-2] * world_size() * 2 * torch.trapezoid(errors, dx=_LAST_KNOT / (_KNOTS - 1)).mean()


@torch.no_grad()
def embedding_spread(embeddings: Tensor) -> Tensor:
    """The deviation of the unit-length (B, D) rows on this rank, times √D: 0 if collapsed, and at most 1."""
    return unit(embeddings).var(0, correction=0).sum().sqrt()


def _standardised(z: Tensor) -> Tensor:
    z = widen(z) - mean_across_ranks(widen(z).mean(0))
    return z * (mean_across_ranks(z.square().mean(0)) + 1e-5).rsqrt()


def _off_diagonal_squares(matrix: Tensor) -> Tensor:
    return matrix.square().fill_diagonal_(0).sum()
