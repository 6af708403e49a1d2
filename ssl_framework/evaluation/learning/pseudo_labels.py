"""Labels for unlabelled images, from a classifier that has learnt from few."""

import torch
from torch import Tensor

from ssl_framework.evaluation.learning.calibration import fit_scale

NEIGHBOURS = 10
_SMOOTHING = 0.25  # the share of an image's scores that comes from its neighbours
_TEMPERATURE = 0.3  # as a share of the scores' deviation
_ANCHOR = 0.1  # the pull of the labels' class shares on the estimate of the unlabelled images' shares
_CHANCE_SHIFT = 2.0  # how far that estimate strays by chance, in chi-squared for each class
_ROUNDS = 40


def pseudo_labels(scores: Tensor, of_neighbours: Tensor, left_out: Tensor, labels: Tensor) -> Tensor:
    """(images, classes) probabilities, whose mean is the likely share of each class among these images.

    Few labels give some classes too much of the feature space. Evening that out is most of what self-training gains.

    Args:
        scores: The classifier's (images, classes) outputs for the unlabelled images.
        of_neighbours: The mean of its outputs for each image's nearest neighbours.
        left_out: Its outputs for the labelled images, each from a fit without that image's group.
        labels: Their classes. Every class has some.
    """
    smooth = scores.lerp(of_neighbours, _SMOOTHING)
    logits = smooth / (_TEMPERATURE * (smooth - smooth.mean(0)).std()).clamp(min=1e-9)
    return (logits + _offsets(logits, class_shares(scores, left_out, labels))).softmax(1)


def class_shares(scores: Tensor, left_out: Tensor, labels: Tensor) -> Tensor:
    """Those of the labels, unless the `scores` show others, as they do if someone has labelled ten of each class."""
    counted = labels.bincount() / len(labels)
    expected, scale = _evened(counted, len(labels)), fit_scale(left_out, labels)[0]
    likelihoods = (scale * scores + _offsets(scale * left_out, counted)).softmax(1) / counted
    found = expected
    for _ in range(_ROUNDS):  # expectation maximisation, after Saerens et al. (2002)
        joint = likelihoods * found
        found = ((joint / joint.sum(1, keepdim=True)).mean(0) + _ANCHOR * expected) / (1 + _ANCHOR)
    chi_squared = 4 * len(labels) * (found.sqrt() - expected.sqrt()).square().sum()
    return expected.lerp(found, _beyond_chance(chi_squared, _CHANCE_SHIFT * (len(counted) - 1)))


def _evened(shares: Tensor, count: int) -> Tensor:
    """James and Stein's estimate: shares that could be even but for chance become so."""
    even = torch.full_like(shares, 1 / len(shares))
    return even.lerp(shares, _beyond_chance(count * ((shares - even).square() / even).sum(), max(0, len(shares) - 3)))


def _beyond_chance(chi_squared: Tensor, by_chance: float) -> Tensor:
    return (1 - by_chance / chi_squared.clamp(min=1e-9)).clamp(min=0)


def _offsets(logits: Tensor, shares: Tensor) -> Tensor:
    """What to add to each class's logits for the mean probabilities to be `shares`, by Sinkhorn's iteration."""
    offsets = torch.zeros_like(shares)
    for _ in range(_ROUNDS):
        offsets += (len(logits) * shares).log() - (logits + offsets).log_softmax(1).logsumexp(0)
    return offsets
