"""Losses that make a student's features agree with a teacher's. No gradient reaches the teacher's."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.distributed import gather, own_positions
from ssl_framework.losses.numerics import dot_products, mean_cosine, unit, widen
from ssl_framework.types import Tokens


def direction_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """The mean of 1 - cos between (..., D) features."""
    return 1 - mean_cosine(student, teacher)


def similarity_loss(student: Tensor, teacher: Tensor, temperature: float = 0.1) -> Tensor:
    """The mean KL(teacher || student) between each image's softmax of cosines to the global batch's other images."""

    def log_probabilities(features: Tensor) -> Tensor:
        features = unit(features)
        logits = dot_products(features, gather(features)) / temperature
        # An image's cosine to itself is always 1, and would take nearly all of the probability.
        return logits.scatter(1, own_positions(features)[:, None], torch.finfo(logits.dtype).min).log_softmax(1)

    predicted, wanted = log_probabilities(student), log_probabilities(teacher.detach())
    return F.kl_div(predicted, wanted, reduction="batchmean", log_target=True)


def patch_loss(student: Tokens, teacher: Tokens) -> Tensor:
    """`direction_loss` between patches of equal width, with the student's resized to the teacher's grid."""
    maps = widen(student.patches).mT.unflatten(2, student.grid)
    resized = F.interpolate(maps, teacher.grid, mode="bilinear")
    return direction_loss(resized.flatten(2).mT, teacher.patches)
