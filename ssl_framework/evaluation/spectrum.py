"""Label-free measures of how much of its space an encoder uses."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F


def rankme(features: Tensor) -> float:
    """RankMe (Garrido et al., 2023): exp of the entropy of the singular values, from 1 (collapsed) to min(N, dim)."""
    if not features.isfinite().all():
        return math.nan
    x = features.double()
    gram = x.T @ x if len(x) > x.shape[1] else x @ x.T
    singular_values = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    return torch.special.entr(F.normalize(singular_values, p=1, dim=0)).sum().exp().item()


def spread(features: Tensor) -> float:
    """The root-mean-square distance of the unit-length features from their mean, from 0 (collapsed) to 1."""
    return F.normalize(features.double()).var(0, correction=0).sum().sqrt().item()
