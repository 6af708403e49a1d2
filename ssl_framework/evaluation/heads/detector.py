"""How far each patch of an image is from the nearest patch of normal images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.console import progress
from ssl_framework.evaluation.chunks import NUMBERS_AT_ONCE
from ssl_framework.evaluation.heads.base import Head, conformal_bound
from ssl_framework.evaluation.patches import Patches

BANK = 12_000
"""The most patches that a detector keeps."""

_AXES, _FIRST_IMAGES, _CALIBRATED_BY = 256, 100, 400


class Detector(Head):
    """Maps (B, C, rows, columns) features and their images to (B,) scores and (B, H, W) maps. Above 1 is anomalous.

    Attributes:
        projection: (C, axes), which takes a patch's features to the space of the `bank` of normal patches.
        top: An empty tensor whose length is the number of strangest patches that an image's score averages.
        threshold: The distance that is scored as 1.
    """

    mean: Tensor
    projection: Tensor
    bank: Tensor
    top: Tensor
    threshold: Tensor

    @property
    def kind(self) -> str:
        return "bank of normal patches"

    def forward(self, grid: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        distances = _nearest(self.points(grid), self.bank) / self.threshold
        maps = F.interpolate(distances.unflatten(1, grid.shape[2:])[:, None], images.shape[2:], mode="bilinear")
        return self.score(distances), maps[:, 0]

    def points(self, grid: Tensor) -> Tensor:
        return (grid.flatten(-2).mT.to(self.mean) - self.mean) @ self.projection

    def score(self, distances: Tensor) -> Tensor:
        return distances.topk(len(self.top)).values.mean(-1)


def _nearest(points: Tensor, bank: Tensor) -> Tensor:
    """The distance from each of (..., patches, axes) `points` to the `bank`."""
    lengths, chunks = bank.square().sum(1), points.split(max(1, 2 * NUMBERS_AT_ONCE // len(bank)), -2)
    nearest = torch.cat([F.linear(-2 * chunk, bank, lengths).amin(-1) for chunk in chunks], -1)
    return (nearest + points.square().sum(-1)).clamp(min=0).sqrt()


def fit_detector(
    patches: Patches, rows: Sequence[int], groups: Tensor, false_alarms: float, widths: Sequence[int] | None
) -> Detector:
    """Learn from normal `rows`. `groups` has the group of every row of `patches`.

    With the `widths` of the layers, those count alike, the features are whitened, and a few patches make a score.
    Without them, it is the usual method: plain distances, and the mean of the largest 1%.
    """
    order, cells = torch.tensor(rows)[torch.randperm(len(rows))].tolist(), math.prod(patches.shape[1:])
    groups = groups if len(groups[order].unique()) > 1 else torch.arange(len(groups))
    sample, owners = _sample(patches, order[:_FIRST_IMAGES], groups)
    mean, top = sample.mean(0), min(cells, 3) if widths else math.ceil(cells / 100)
    projection = _principal_axes(sample - mean, widths)
    head = Detector(mean=mean, projection=projection, bank=(sample - mean) @ projection, top=torch.empty(top, 0))

    # The patches of all images that are least like a random half of the bank make up its other half.
    if len(order) * cells > len(sample):
        usual, rare = head.bank[: BANK // 2], []
        for row, grid in progress(patches.grids(order), "Collecting normal patches"):
            points = head.points(grid)
            distances, places = _nearest(points, usual).topk(min(cells, math.ceil(BANK / len(order))))
            rare.append((distances, points[places], groups[row].expand(len(places))))
            if len(rare) > 1000:
                rare = [_rarest(rare)]
        _, points, of_points = _rarest(rare)
        head.bank, owners = torch.cat([usual, points]), torch.cat([owners[: len(usual)], of_points])

    scores = {
        row: head.score(_nearest(head.points(grid), head.bank[owners != groups[row]]))
        for row, grid in progress(patches.grids(order[:_CALIBRATED_BY]), "Setting the threshold")
        if (owners != groups[row]).any()
    }
    threshold = conformal_bound(torch.stack(list(scores.values())), groups[list(scores)], false_alarms)
    least = 1e-2 * head.bank.norm(dim=1).mean() + 1e-12  # or rounding would make an image's own copy anomalous
    return Detector(**head.state_dict(), threshold=threshold.maximum(least))


def _sample(patches: Patches, rows: Sequence[int], groups: Tensor) -> tuple[Tensor, Tensor]:
    """At most `BANK` patches of the `rows` in a random order, and the group of each."""
    values, owners = [], []
    for row, grid in patches.grids(rows):
        values.append(grid.flatten(1).T[torch.randperm(grid[0].numel())[: BANK // len(rows)]])
        owners.append(groups[row].expand(len(values[-1])))
    order = torch.randperm(sum(map(len, values)))
    return torch.cat(values)[order].to(patches.device).float(), torch.cat(owners)[order]


def _principal_axes(centred: Tensor, widths: Sequence[int] | None) -> Tensor:
    scale = torch.ones_like(centred[0])
    if widths:
        layers = centred.split(list(widths), 1)
        scale = torch.cat([(each.square().sum(1).mean() + 1e-12).rsqrt().expand(each.shape[1]) for each in layers])
    scaled = centred * scale
    variances, axes = (each.to(centred) for each in torch.linalg.eigh((scaled.T @ scaled / len(scaled)).cpu().double()))
    # Whitening stops at the mean variance, below which it would magnify noise.
    whitening = (variances + variances.mean() + 1e-12).rsqrt() if widths else torch.ones_like(variances)
    return (scale[:, None] * axes * whitening)[:, -_AXES:].contiguous()


def _rarest(found: Sequence[tuple[Tensor, Tensor, Tensor]]) -> tuple[Tensor, Tensor, Tensor]:
    distances, points, owners = map(torch.cat, zip(*found, strict=True))
    kept = distances.topk(min(BANK // 2, len(distances))).indices
    return distances[kept], points[kept], owners[kept.cpu()]
