"""How the images cover feature space: which lie far from all others, and which would be most useful to label."""

import torch
from torch import Tensor

from ssl_framework.evaluation.diagnosis.neighbours import distances_to, nearest_among
from ssl_framework.seeding import seeded_permutation

_NEAREST = 5
_FAR = 4  # in robust standard deviations above the median distance
_CANDIDATES, _LABELLED = 4000, 50_000


def outliers(values: Tensor, neighbours: Tensor, groups: Tensor) -> Tensor:
    """The rows that are unusually far from their nearest neighbours other than copies, farthest first."""
    is_other = groups[neighbours] != groups[:, None]
    counted = is_other & (is_other.cumsum(1) <= _NEAREST)
    distances = (distances_to(values, neighbours) * counted).sum(1) / counted.sum(1)
    excess = distances - distances.nanmedian()
    scores = (excess / (1.4826 * excess.abs().nanmedian())).nan_to_num(0, 0, 0)
    order = scores.argsort(descending=True, stable=True)
    return order[scores[order] > _FAR]


def label_next(
    values: Tensor, unlabelled: Tensor, labelled: Tensor, count: int, doubts: Tensor | None = None
) -> Tensor:
    """Some `unlabelled` rows, each chosen to bring the most images close to a labelled one.

    With a classifier's `doubts` of every row, an image counts by those.
    """
    if not len(rows := unlabelled[seeded_permutation(len(unlabelled), 0)[:_CANDIDATES]]):
        return rows
    pool, known = values[rows], values[labelled[seeded_permutation(len(labelled), 0)[:_LABELLED]]]
    squares = torch.cdist(pool, pool).square_()
    width = squares.mean().clamp(min=1e-30) / 2
    closeness, covered = squares.div_(-width).exp_(), pool.new_zeros(len(pool))
    if len(known):
        covered = ((pool - known[nearest_among(pool, known, 1)[:, 0]]).square().sum(1) / -width).exp()
    chosen, weights = list[int](), torch.ones(len(pool)) if doubts is None else doubts[rows].float()
    weights = weights.to(pool.device)
    for _ in range(min(count, len(pool))):
        gains = torch.cat(
            [(chunk - covered).relu_() @ weights for chunk in closeness.split(len(pool) if pool.is_cuda else 256)]
        )
        gains[chosen] = -1
        chosen.append(int(gains.argmax()))
        covered = covered.maximum(closeness[chosen[-1]])
    return rows[chosen]
