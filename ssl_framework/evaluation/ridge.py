"""A linear classifier in closed form."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.evaluation.features import Features


def ridge_scores(train: Features, queries: Tensor, penalty: float = 1e-4) -> Tensor:
    """(N, classes) scores from ridge regression onto one-hot labels.

    Features are standardised on `train`, the intercept is free, and the weights' penalty is `penalty` x len(train).
    """
    x, y = train.values.double(), F.one_hot(train.labels).double()
    std, mean = torch.std_mean(x, 0, correction=0)
    std = std.where(std > 1e-12, 1.0)
    x = (x - mean) / std
    ridge = penalty * len(x) * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    weights = torch.linalg.solve(x.T @ x + ridge, x.T @ y)
    return (queries.double() - mean) / std @ weights + y.mean(0)


def ridge_accuracy(train: Features, test: Features, penalty: float = 1e-4) -> float:
    return (ridge_scores(train, test.values, penalty).argmax(1) == test.labels).float().mean().item()
