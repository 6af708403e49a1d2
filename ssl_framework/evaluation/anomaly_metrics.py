"""AUROC and AUPRO. Pixels are counted in bins of their scores, so that any number of images fits in memory."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.data.groups import components

BINS = 1024
_MOST_FALSE = 0.3


def auroc(negatives: Tensor, positives: Tensor) -> Tensor:
    """From the (..., bins) weights of both kinds, lowest score first. A tie counts half. NaN if a kind is missing."""
    below = negatives.cumsum(-1) - negatives / 2
    return (positives * below).sum(-1) / (positives.sum(-1) * negatives.sum(-1))


def pixel_counts(scores: Tensor, is_defect: Tensor, is_sound: Tensor) -> Tensor:
    """(3, BINS) for an (H, W) map: its sound pixels, its defective ones, and those again as shares of their regions."""
    bins = (BINS * scores / (1 + scores)).long().clamp(0, BINS - 1)
    regions = regions_of(is_defect)
    shares = bins[is_defect].bincount(1 / regions.bincount()[regions].double(), BINS)
    return torch.stack([*(bins[which].bincount(minlength=BINS) for which in (is_sound, is_defect)), shares]).float()


def regions_of(mask: Tensor) -> Tensor:
    """For each true pixel of an (H, W) mask, row by row, a number that its 8-connected region shares."""
    numbers = F.pad(mask.flatten().cumsum(0).view_as(mask) * mask, (1, 1, 0, 1))
    own, below = numbers[:-1, 1:-1][mask], numbers[1:]
    neighbours = (numbers[:-1, 2:], below[:, :-2], below[:, 1:-1], below[:, 2:])
    pairs = torch.cat([torch.stack([own, each[mask]]) for each in neighbours], 1)
    return components(len(own), pairs[:, pairs[1] > 0] - 1)


def aupro(sound: Tensor, shares: Tensor) -> float:
    """The mean recall of the regions, averaged over the rates of false pixels from 0 to 0.3."""
    false, recall = (F.pad(each.flip(0).cumsum(0) / each.sum(), (1, 0)) for each in (sound, shares))
    within = false.clamp(max=_MOST_FALSE).diff()
    mean_recall = recall[:-1] + recall.diff() * (within / false.diff()).nan_to_num(0) / 2
    return (within @ mean_recall / _MOST_FALSE).item()
