"""How far each patch of an image is from the nearest patches of normal images."""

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
_TOP, _NEIGHBOURS, _OWN_WEIGHT, _REACH = 3, 10, 0.25, 0.22  # the reach is a share of the side
_LEAST = 0.01  # a threshold below this would be within the rounding of the features


class Detector(Head):
    """Maps (B, C, rows, columns) features and their images to (B,) scores and (B, H, W) maps. Above 1 is anomalous.

    Attributes:
        bank: The `points` of normal patches.
        widths: Those of the layers in the features.
        lengths: The usual length of a patch in each layer. It is empty if only directions count, as in a transformer.
        neighbours: The number of nearest normal patches that a patch's distance averages.
        reach: How many patches away its own image counts as elsewhere. With 0, that image plays no part.
        top: The number of strangest patches that an image's score averages.
        threshold: The distance that is scored as 1.
    """

    bank: Tensor
    widths: Tensor
    lengths: Tensor
    neighbours: Tensor
    reach: Tensor
    top: Tensor
    threshold: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self._widths, self._top = tensors["widths"].tolist(), int(tensors["top"])  # a graph needs plain numbers
        self._neighbours, self._reach = int(tensors["neighbours"]), int(tensors["reach"])

    @property
    def kind(self) -> str:
        return "bank of normal patches"

    def forward(self, grid: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        distances = self.strangeness(self.points(grid)) / self.threshold
        maps = F.interpolate(distances.unflatten(1, grid.shape[2:])[:, None], images.shape[2:], mode="bilinear")
        return self.score(distances), maps[:, 0]

    def points(self, grid: Tensor) -> Tensor:
        """(..., patches, C + 1): features of about unit length, to which each layer adds as much, and `_alone`."""
        layers = grid.flatten(-2).mT.to(self.bank).split(self._widths, -1)
        scaled = [
            each / self.lengths[n] if len(self.lengths) else F.normalize(each, dim=-1) for n, each in enumerate(layers)
        ]
        features = torch.cat(scaled, -1) / math.sqrt(len(layers))
        return torch.cat([features, self._alone(features, *grid.shape[-2:])[..., None]], -1)

    def _alone(self, features: Tensor, rows: int, columns: int) -> Tensor:
        """Each patch's distance to the most similar patch elsewhere in its image. A defect is seldom repeated."""
        if not self._reach:
            return torch.zeros_like(features[..., 0])
        places = (torch.arange(count, device=features.device) for count in (rows, columns))
        in_rows, in_columns = ((each[:, None] - each).abs() < self._reach for each in places)
        is_near = (in_rows[:, None, :, None] & in_columns[None, :, None, :]).flatten(2).flatten(0, 1)
        squares = features.square().sum(-1, keepdim=True)
        return (squares + squares.mT - 2 * features @ features.mT).masked_fill(is_near, 4).amin(-1).clamp(min=0).sqrt()

    def strangeness(self, points: Tensor, is_barred: Tensor | None = None) -> Tensor:
        """The distance to the nearest normal patches. It is more if a patch is more alone in its image than they."""
        distances, rows = _nearest(points, self.bank, self._neighbours, is_barred)
        return (distances.mean(-1) + _OWN_WEIGHT * (points[..., -1] - self.bank[:, -1][rows].mean(-1))).clamp(min=0)

    def score(self, distances: Tensor) -> Tensor:
        return distances.topk(self._top).values.mean(-1)


def _nearest(points: Tensor, bank: Tensor, count: int, is_barred: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The distances and the rows of each point's `count` nearest in the `bank` that aren't barred."""
    points, bank = points[..., :-1], bank[:, :-1]
    squares = bank.square().sum(1) + (0 if is_barred is None else 1e9 * is_barred.to(bank))
    chunks = zip(bank.split(_AT_ONCE), squares.split(_AT_ONCE), strict=True)
    found = [F.linear(-2 * points, some, own).topk(min(count, len(some)), largest=False) for some, own in chunks]
    least, places = torch.cat([each.values for each in found], -1).topk(count, largest=False)
    rows = torch.cat([each.indices + n * _AT_ONCE for n, each in enumerate(found)], -1).gather(-1, places)
    return (least + points.square().sum(-1, keepdim=True)).clamp(min=0).sqrt(), rows


def fit_detector(patches: Patches, rows: Sequence[int], groups: Tensor, false_alarms: float, is_best: bool) -> Detector:
    """Learn from normal `rows`. `groups` has the group of every row of `patches`. The plain one is AnomalyDINO."""
    order, width = torch.tensor(rows)[torch.randperm(len(rows))].tolist(), patches.shape[0]
    groups = groups if len(groups[order].unique()) > 1 else torch.arange(len(groups))
    widths = torch.tensor(layer_widths(patches.network))
    layers = torch.cat([each.flatten(1).float() for _, each in patches.grids(order[:8])], 1).split(widths.tolist())
    is_transformer = has_tokens(patches.network.net.encoder)  # type: ignore[arg-type]
    lengths = torch.tensor([] if is_transformer else [each.norm(dim=0).mean() + 1e-12 for each in layers])
    cells, others = math.prod(patches.shape[1:]), len(order) - int(groups[order].unique(return_counts=True)[1].max())
    settings = {"top": math.ceil(cells / 100), "neighbours": 1, "reach": 0}
    if is_best:  # a part that each image has once can't have more neighbours than there are images
        settings = {"top": min(_TOP, math.ceil(cells / 4)), "neighbours": min(_NEIGHBOURS, others)}
        settings["reach"] = math.ceil(_REACH * math.sqrt(cells))
    numbers = {name: torch.tensor(value) for name, value in settings.items()}
    head = Detector(bank=torch.empty(0, width + 1), widths=widths, lengths=lengths, **numbers).to(patches.device)
    is_large = len(order) > 2 * _FIRST_IMAGES
    head.bank, owners = _sample(head, patches, order[:_FIRST_IMAGES] if is_large else order, groups)
    if is_large:  # the patches that are least like a random half of the bank make up its other half
        usual, owners = head.bank[: BANK // 2], owners[: BANK // 2]
        _, rare, of_rare = _rarest(head, patches, order, groups, usual)
        # Nothing was added near the random half, so barring one of its groups would leave a hole that new images lack.
        is_apart = ~torch.isin(groups, owners)
        order = (
            apart if len(groups[apart := [row for row in order if is_apart[row]]].unique()) >= _FEWEST_APART else order
        )
        head.bank, owners = torch.cat([usual, rare]), torch.cat([owners, of_rare])

    scores = {
        row: head.score(head.strangeness(head.points(features), owners == groups[row]))
        for row, features in progress(patches.grids(order[:_CALIBRATED_BY]), "Setting the threshold")
        if (owners != groups[row]).sum() >= head.neighbours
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


def _rarest(head: Detector, patches: Patches, rows: Sequence[int], groups: Tensor, usual: Tensor) -> list[Tensor]:
    """The distances, the points and the groups of the patches that are farthest from the `usual` ones."""
    found: list[Sequence[Tensor]] = []

    def farthest() -> list[Tensor]:
        columns = list(map(torch.cat, zip(*found, strict=True)))
        kept = columns[0].topk(min(BANK // 2, len(columns[0]))).indices.cpu()
        return [column[kept] for column in columns]

    for row, grid in progress(patches.grids(rows), "Collecting normal patches"):
        points = head.points(grid)
        distances, places = _nearest(points, usual, 1)[0][:, 0].topk(min(len(points), math.ceil(BANK / len(rows))))
        found.append((distances, points[places], groups[row].expand(len(places))))
        if len(found) > 1000:
            found[:] = [farthest()]
    return farthest()
