"""How far each patch of an image is from the nearest patch of normal images."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.backbones.patch_maps import layer_widths
from ssl_framework.backbones.vit import has_tokens
from ssl_framework.console import progress
from ssl_framework.evaluation.heads.base import Head, conformal_bound
from ssl_framework.evaluation.patches import Patches

BANK = 12_000
"""The most patches that a detector keeps."""

_FIRST_IMAGES, _CALIBRATED_BY, _FEWEST_APART, _AT_ONCE = 100, 400, 20, 3000
_LEAST = 0.01  # a threshold below this would be within the rounding of the features


class Detector(Head):
    """Maps (B, C, rows, columns) features and their images to (B,) scores and (B, H, W) maps. Above 1 is anomalous.

    Attributes:
        bank: The `points` of normal patches.
        widths: Those of the layers in the features.
        lengths: The usual length of a patch in each layer. It is empty if only directions count, as in a transformer.
        top: The number of strangest patches that an image's score averages.
        threshold: The distance that is scored as 1.
    """

    bank: Tensor
    widths: Tensor
    lengths: Tensor
    top: Tensor
    threshold: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self._widths, self._top = tensors["widths"].tolist(), int(tensors["top"])  # a graph needs plain numbers

    @property
    def kind(self) -> str:
        return "bank of normal patches"

    def forward(self, grid: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        distances = _nearest(self.points(grid), self.bank) / self.threshold
        maps = F.interpolate(distances.unflatten(1, grid.shape[2:])[:, None], images.shape[2:], mode="bilinear")
        return self.score(distances), maps[:, 0]

    def points(self, grid: Tensor) -> Tensor:
        """(..., patches, C) of about unit length, to which each layer adds as much."""
        layers = grid.flatten(-2).mT.to(self.bank).split(self._widths, -1)
        scaled = [
            each / self.lengths[n] if len(self.lengths) else F.normalize(each, dim=-1) for n, each in enumerate(layers)
        ]
        return torch.cat(scaled, -1) / math.sqrt(len(layers))

    def score(self, distances: Tensor) -> Tensor:
        return distances.topk(self._top).values.mean(-1)


def _nearest(points: Tensor, bank: Tensor, is_barred: Tensor | None = None) -> Tensor:
    """The distance from each of the `points` to the nearest row of the `bank` that isn't barred."""
    # norm makes no copy of the bank. One for each image would fragment the heap.
    squares = bank.norm(dim=1).square() + (0 if is_barred is None else 1e9 * is_barred.to(bank))
    chunks = zip(bank.split(_AT_ONCE), squares.split(_AT_ONCE), strict=True)
    least = torch.stack([F.linear(-2 * points, *chunk).amin(-1) for chunk in chunks]).amin(0)
    return (least + points.square().sum(-1)).clamp(min=0).sqrt()


def fit_detector(patches: Patches, rows: Sequence[int], groups: Tensor, false_alarms: float, top: int) -> Detector:
    """Learn from normal `rows`. `groups` has the group of every row of `patches`."""
    order, width = torch.tensor(rows)[torch.randperm(len(rows))].tolist(), patches.shape[0]
    groups = groups if len(groups[order].unique()) > 1 else torch.arange(len(groups))
    widths = torch.tensor(layer_widths(patches.network))
    layers = torch.cat([each.flatten(1).float() for _, each in patches.grids(order[:8])], 1).split(widths.tolist())
    is_transformer = has_tokens(patches.network.net.encoder)  # type: ignore[arg-type]
    lengths = torch.tensor([] if is_transformer else [each.norm(dim=0).mean() + 1e-12 for each in layers])
    head = Detector(bank=torch.empty(0, width), widths=widths, lengths=lengths, top=torch.tensor(top)).to(
        patches.device
    )
    is_large = len(order) > 2 * _FIRST_IMAGES
    head.bank, owners = _sample(head, patches, order[:_FIRST_IMAGES] if is_large else order, groups)
    if is_large:  # the patches that are least like a random half of the bank make up its other half
        usual, owners = head.bank[: BANK // 2], owners[: BANK // 2]
        rare, of_rare = _rarest(head, patches, order, groups, usual)
        # Nothing was added near the random half, so barring one of its groups would leave a hole that new images lack.
        is_apart = ~torch.isin(groups, owners)
        order = (
            apart if len(groups[apart := [row for row in order if is_apart[row]]].unique()) >= _FEWEST_APART else order
        )
        head.bank, owners = torch.cat([usual, rare]), torch.cat([owners, of_rare])

    scores = {
        row: head.score(_nearest(head.points(features), head.bank, owners == groups[row]))
        for row, features in progress(patches.grids(order[:_CALIBRATED_BY]), "Setting the threshold")
        if (owners != groups[row]).any()
    }
    threshold = conformal_bound(torch.stack(list(scores.values())), groups[list(scores)], false_alarms)
    return Detector(**head.state_dict(), threshold=threshold.clamp(min=_LEAST))


def _sample(head: Detector, patches: Patches, rows: Sequence[int], groups: Tensor) -> tuple[Tensor, Tensor]:
    """The points of at most `BANK` patches of the `rows` in a random order, and the group of each."""
    points, owners = [], []
    for row, grid in patches.grids(rows):
        points.append(head.points(grid)[torch.randperm(grid[0].numel())[: BANK // len(rows)]])
        owners.append(groups[row].expand(len(points[-1])))
    order = torch.randperm(sum(map(len, points)))
    return torch.cat(points)[order], torch.cat(owners)[order]


def _rarest(
    head: Detector, patches: Patches, rows: Sequence[int], groups: Tensor, usual: Tensor
) -> tuple[Tensor, Tensor]:
    """The points of the patches that are farthest from the `usual` ones, and the group of each."""
    # These are filled in place. Small tensors kept from each image would fragment the heap by gigabytes.
    room = BANK // 2
    farthest, rare, owners = usual.new_full((room,), -1), usual.new_empty(room, usual.shape[1]), groups.new_empty(room)
    for row, grid in progress(patches.grids(rows), "Collecting normal patches"):
        points = head.points(grid)
        distances, places = _nearest(points, usual).topk(min(len(points), room, math.ceil(BANK / len(rows))))
        least, slots = farthest.topk(len(places), largest=False)
        is_farther = distances > least
        slots, distances, places = (column[is_farther] for column in (slots, distances, places))
        farthest[slots], rare[slots], owners[slots.cpu()] = distances, points[places], groups[row]
    kept = farthest.topk(int((farthest >= 0).sum())).indices
    return rare[kept], owners[kept.cpu()]
