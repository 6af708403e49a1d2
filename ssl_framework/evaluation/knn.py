"""The weighted nearest-neighbour classifier of Wu et al. (2018)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.evaluation.features import Features

_SIMILARITIES_AT_ONCE = 2**24


@torch.no_grad()
def knn_predict(bank: Features, queries: Tensor, k: int = 200, temperature: float = 0.1) -> Tensor:
    """Predict classes by a vote of the `k` nearest in `bank`, weighted by exp(cosine / temperature).

    It runs on the device of the `queries`.
    """
    keys, labels = bank.values.to(queries.device, copy=True), bank.labels.to(queries.device)
    keys, classes = F.normalize(keys, out=keys), int(labels.max()) + 1
    predictions = []
    for chunk in F.normalize(queries).split(max(1, _SIMILARITIES_AT_ONCE // len(keys))):
        cosines, nearest = (chunk @ keys.T).topk(min(k, len(keys)))
        weights = (cosines / temperature).softmax(1)
        votes = weights.new_zeros(len(chunk), classes).scatter_add_(1, labels[nearest], weights)
        predictions.append(votes.argmax(1))
    return torch.cat(predictions)


def knn_accuracy(train: Features, test: Features, k: int = 200, temperature: float = 0.1) -> float:
    """Top-1 accuracy. `k` is capped at the mean class size, or the largest class of a small set would always win."""
    return (knn_predict(train, test.values, capped(k, train), temperature) == test.labels).float().mean().item()


def capped(k: int, train: Features) -> int:
    return min(k, len(train.labels) // len(train.labels.unique()))
