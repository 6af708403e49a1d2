"""Which images are copies of one another: saved again, resized, greyed, flipped, turned by right angles or cropped.

Sketches propose the pairs, and the images themselves confirm them. Each copy is confirmed against the one image that it
could have been made from, so that a grey or a small image never joins two that differ.
"""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.data.groups import components, pairs_within
from ssl_framework.data.pixels import Picture
from ssl_framework.data.sketches import DECODED_SIDE, SIDE, Pictures, Sketches, grey_of, orientations, slope_of
from ssl_framework.evaluation.chunks import row_chunks
from ssl_framework.evaluation.diagnosis.crops import MIN_SIDE, aligned, find_crops, is_distinctive
from ssl_framework.evaluation.diagnosis.matching import GREYS, shows_no_more
from ssl_framework.evaluation.diagnosis.neighbours import distances_to, nearest
from ssl_framework.threads import one_thread
from ssl_framework.types import CPU, UNLABELLED

CANDIDATES = 8
# Sketches of copies differ by what compression leaves, in grey levels, and by resampling, which moves edges a little.
_COMPRESSION, _RESAMPLING = 0.6, 0.12
_MAX_SLACK = 3
_TINT = 6  # the most that compression changes a channel's mean
_NEARLY_ALL = 0.98  # of an image's area
_TRIES = 3  # the most originals that an image is compared with at full size, whole and again as a crop
_HELD = 2 * _TRIES + 2  # decoded images
_TURNS = [Image.Transpose(way) for way in (2, 3, 4, 5, 1, 6, 0)]  # Pillow's numbers for the other seven `orientations`
_MIRRORED = 7


class Copies(NamedTuple):
    """Each row's group of copies, named by its first row, and its rank there.

    The lowest rank shows the most: it is uncropped, then in colour, then the largest, then the least compressed.
    Equal images share a rank.
    """

    groups: Tensor
    ranks: Tensor


def copies_by_pixels(sketches: Sketches, proposed: Tensor, labels: Tensor, device: torch.device = CPU) -> Copies:
    """`proposed` has each row's neighbours in feature space. The sketches are compared on `device`.

    A cropped or greyed image with a label of its own is no copy: what it leaves out may be what the label is about.
    """
    rows, is_usable = torch.arange(len(labels)), (sketches.sides > 0) & ~sketches.blank
    pairs, limit = _look_alikes(sketches, proposed[:, :CANDIDATES], is_usable, device)
    originals, ranks = _whole_copies(sketches, pairs, limit, labels)
    pairs = _possible_crops(sketches, proposed[:, :CANDIDATES], labels, originals, is_usable)
    sources = _cropped_copies(sketches, pairs, *find_crops(sketches, pairs[0], pairs[1], device))
    above, depths = originals, torch.zeros_like(rows)
    while (is_crop := sources[above] != above).any():
        above, depths = sources[above], depths + is_crop
    groups = components(len(rows), torch.stack([rows, above]))
    _, equal = torch.stack([groups, sketches.digests]).unique(dim=1, return_inverse=True)
    return Copies(groups, rows.scatter_reduce(0, equal, depths * len(rows) + ranks, "amin", include_self=False)[equal])


def copies_by_features(values: Tensor, neighbours: Tensor) -> Tensor:
    """The groups of copies without images: rows that are far nearer to each other than chance would put any two."""
    distances = distances_to(values, neighbours)
    farthest = distances[:, -1:]
    if neighbours.shape[1] < CANDIDATES or not (spread := distances[:, 1] > 0).any():
        return torch.arange(len(values))
    # In d intrinsic dimensions, a neighbour lies within a share t of the farthest one's distance with chance t^d.
    one_over_d = (farthest / distances[:, 1:-1])[spread].log().mean(1).median()
    rows, columns = (distances < farthest * (1e-7**one_over_d).clamp(max=0.25)).nonzero().T
    return components(len(values), torch.stack([rows, neighbours[rows, columns]]))


@one_thread()
def _whole_copies(sketches: Sketches, pairs: Tensor, limit: float, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's original, which is itself unless it is a copy, and its rank among its look-alikes."""
    near, families = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for a, b in [*pairs.T.tolist(), *pairs.flip(0).T.tolist()]:
        near[a].append(b)
    for row, family in enumerate(components(len(labels), pairs).tolist()):
        if row in near:
            families[family].append(row)
    read, originals = _cached(sketches, pairs.unique()), torch.arange(len(labels))
    ranks, stored = torch.zeros_like(originals), sketches.store.contents(pairs.unique())
    for family in progress(list(families.values()), "Confirming copies"):
        areas = {row: picture[0].width * picture[0].height for row in family if (picture := read(row))}
        order = sorted(areas, key=lambda row: (bool(sketches.is_grey[row]), -areas[row], -len(stored(row))))
        ranks[order] = torch.arange(len(order))
        for row in order[1:]:
            # The first is always tried, since all of a row's neighbours in a large family may come after it.
            earlier = [other for other in [order[0], *near[row]] if ranks[other] < ranks[row]]
            originals[row] = _original(sketches, read, row, originals[earlier].unique(), labels, limit)
    return originals, ranks


def _look_alikes(sketches: Sketches, proposed: Tensor, is_usable: Tensor, device: torch.device) -> tuple[Tensor, float]:
    """The (2, pairs) whose sketches differ as little as those of copies do, and that limit on `_differences`.

    An encoder may put a flipped or greyed copy far from its original, so similar sketches are candidates too.
    """
    outlines = sketches.outlines().to(device)
    alike = nearest(outlines - outlines.mean(0), CANDIDATES)
    candidates = torch.cat([alike, proposed], 1)
    differences = torch.empty(candidates.shape)
    for rows in row_chunks(len(candidates), 8 * max(1, candidates.shape[1]) * SIDE**2, "Comparing pixels"):
        differences[rows] = _differences(sketches, rows, candidates[rows], device).flatten(2).amin(2)
    limit = float(_MAX_SLACK)
    if alike.shape[1] == CANDIDATES and is_usable.any():
        # Where many images look alike, only the closest pairs are worth decoding.
        look_alikes = differences[is_usable, :CANDIDATES].median(1).values.nan_to_num()
        limit = float((look_alikes.quantile(0.02) / 6).clamp(1, _MAX_SLACK))
    rows, columns = (differences < limit).nonzero().T
    pairs = torch.cat([torch.stack([rows, candidates[rows, columns]]), pairs_within(sketches.digests)], 1)
    return pairs[:, is_usable[pairs].all(0)], limit


def _original(sketches: Sketches, read: Pictures, row: int, others: Tensor, labels: Tensor, limit: float) -> int:
    """Which of `others` the row is a whole copy of, or else the row."""
    differences = _differences(sketches, slice(row, row + 1), others[None], CPU)[0]
    differences[_has_own_label(labels, row, others) & (labels[others] != UNLABELLED), :, 1:] = torch.inf
    # The sketch of a fine pattern is flat, and fits every way round, so try it unturned first.
    differences[:, 1:] += 0.1
    differences[sketches.digests[others] == sketches.digests[row], 0, 0] = -1
    least, mixes = differences.min(2)
    for index in least.flatten().argsort(stable=True)[: min(_TRIES, int((least < limit).sum()))].tolist():
        other, turn = divmod(index, 8)
        copy, original, mix = read(row), read(int(others[other])), int(mixes[other, turn])
        if copy and original and shows_no_more(_turned(copy, turn), original, grey=GREYS[mix - 1] if mix else None):
            return int(others[other])
    return row


def _possible_crops(
    sketches: Sketches, proposed: Tensor, labels: Tensor, originals: Tensor, is_usable: Tensor
) -> Tensor:
    """(2, pairs) of the `originals`, of which the first may have been cropped from the second."""
    rows, others = torch.arange(len(labels))[:, None].expand_as(proposed).flatten(), proposed.flatten()
    is_possible = is_usable[rows] & is_usable[others] & (sketches.sides[others] >= MIN_SIDE)
    pairs = originals[torch.stack([rows, others])[:, is_possible]].unique(dim=1)
    shared = labels.scatter_reduce(0, originals, labels, "amax")  # a label on any of an image's copies counts
    return pairs[:, (pairs[0] != pairs[1]) & ~_has_own_label(shared, *pairs)]


@one_thread()
def _cropped_copies(sketches: Sketches, pairs: Tensor, errors: Tensor, mirrored: Tensor, boxes: Tensor) -> Tensor:
    """For each row, the one that it was cropped from, or else itself. It confirms what `find_crops` has found."""
    sources = torch.arange(len(sketches.sides))
    is_crop = errors.isfinite() & ((boxes[:, 2:] - boxes[:, :2]).prod(1) < _NEARLY_ALL)
    options = defaultdict[int, list[int]](list)
    for index in is_crop.nonzero()[errors[is_crop].argsort(stable=True), 0].tolist():
        options[int(pairs[0, index])].append(index)
    read = _cached(sketches, pairs[:, is_crop].unique())
    for row in progress(sorted(options), "Confirming crops"):
        if not (crop := read(row)) or not is_distinctive(crop):
            continue
        for index in options[row][:_TRIES]:
            other, upright = int(pairs[1, index]), _turned(crop, _MIRRORED * int(mirrored[index]))
            if not (original := read(other)) or _descends(sources, other, row):
                continue
            grey = GREYS[0] if sketches.is_grey[row] and not sketches.is_grey[other] else None
            if (box := aligned(upright, original, boxes[index])) and shows_no_more(upright, original, box, grey):
                sources[row] = other
                break
    return sources


def _descends(sources: Tensor, row: int, ancestor: int) -> bool:
    return row == ancestor or (int(sources[row]) != row and _descends(sources, int(sources[row]), ancestor))


def _has_own_label(labels: Tensor, rows: Tensor | int, others: Tensor) -> Tensor:
    return (labels[rows] != UNLABELLED) & (labels[rows] != labels[others])


def _cached(sketches: Sketches, rows: Tensor) -> Pictures:
    return lru_cache(_HELD)(sketches.at_full_size(rows))


def _turned(picture: Picture, orientation: int) -> Picture:
    """One of the `orientations`."""
    return [plane.transpose(_TURNS[orientation - 1]) for plane in picture] if orientation else picture


def _differences(sketches: Sketches, rows: slice, candidates: Tensor, device: torch.device) -> Tensor:
    """How much each row's sketch differs from its candidates', as a share of what copying causes.

    The result is (rows, candidates, 8, 4): for each orientation of the row, with the candidate as it is and in `GREYS`.
    """
    ours, theirs = (sketches.pixels[which].to(device).float() for which in (rows, candidates))
    own, others = grey_of(ours), grey_of(theirs)
    mean = own.mean((1, 2), keepdim=True)
    turned = orientations(own - mean).flatten(2)
    errors = turned.new_full((*candidates.shape, 8, 1 + len(GREYS)), torch.inf)
    is_greyed = (sketches.is_grey[rows, None] & ~sketches.is_grey[candidates]).to(device)
    is_tinted = (ours[:, None].mean((3, 4)) - theirs.mean((3, 4))).abs().amax(2) > _TINT
    plain = torch.cdist(others.flatten(2) - mean, turned) / SIDE + 0.01 * is_greyed[..., None]  # `GREYS` win a tie
    errors[..., 0] = plain.masked_fill_(is_tinted[..., None], torch.inf)
    row, place = is_greyed.nonzero().T
    mixed = GREYS.to(device) @ theirs[row, place].flatten(2)
    errors[row, place, :, 1:] = torch.cdist(turned[row], mixed - mean[row]) / SIDE
    slopes = torch.minimum(slope_of(own[:, None]), slope_of(others))
    sides = torch.minimum(sketches.sides[rows, None], sketches.sides[candidates]).clamp(SIDE, DECODED_SIDE)
    return errors / (_COMPRESSION + _RESAMPLING * slopes * SIDE / sides.to(device))[..., None, None]
