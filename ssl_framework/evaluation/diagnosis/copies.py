"""Which images are copies of one another: saved again, resized, greyed, flipped or turned by right angles."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.console import progress
from ssl_framework.data import Split
from ssl_framework.data.files import UnreadableImage
from ssl_framework.evaluation.chunks import row_chunks
from ssl_framework.evaluation.diagnosis.neighbours import distances_to, nearest

SIDE = 16
CANDIDATES = 8
_DECODED_SIDE, _RANGE_FROM = 256, 20
_LUMA = torch.tensor([0.299, 0.587, 0.114])
# Copies differ by what compression leaves, in grey levels, and by resampling, which moves edges by part of a pixel.
_COMPRESSION, _RESAMPLING = 0.6, 0.12
_MAX_SLACK = 3
_OF_CONTRAST = 1 / 8  # any two faint images differ little, so the difference must also be small beside what they show
_BLANK = 0.5  # the standard deviation of an image that shows nothing, in grey levels


@dataclass(frozen=True)
class Sketches:
    """Small versions of whole images.

    Attributes:
        pixels: (N, 3, SIDE, SIDE) float16 from 0 to 255.
        sides: Each image's shorter side, or 0 if it can't be read.
        digests: A number that is equal for images of equal pixels.
    """

    pixels: Tensor
    sides: Tensor
    digests: Tensor

    @classmethod
    def of(cls, splits: Sequence[Split]) -> "Sketches":
        count = sum(map(len, splits))
        pixels = np.zeros((count, 3, SIDE, SIDE), np.float16)
        sides, digests, start = np.zeros(count, np.int64), np.zeros(count, np.int64), 0
        black, white = _deep_range(splits[0])
        for split in splits:
            read = split.store.shrinkable_to(_DECODED_SIDE).reader(torch.arange(len(split)))
            for row, position in enumerate(progress(range(len(split)), "Looking for copies"), start):
                if not isinstance(picture := read(position), UnreadableImage):
                    sketch, sides[row] = _sketch(picture), min(picture[0].size)
                    is_deep = picture[0].mode == "F"
                    pixels[row] = ((sketch - black) * (255 / (white - black))).clip(-1e4, 1e4) if is_deep else sketch
                    digest = hashlib.sha1(b"".join(plane.tobytes() for plane in picture), usedforsecurity=False)
                    digests[row] = int.from_bytes(digest.digest()[:7])
            start += len(split)
        return cls(*map(torch.from_numpy, (pixels, sides, digests)))

    def grey(self, rows: Tensor | slice) -> Tensor:
        return self.pixels[rows].float().movedim(-3, -1) @ _LUMA

    @cached_property
    def is_grey(self) -> Tensor:
        chunks = row_chunks(len(self.pixels), 3 * SIDE**2, "Looking for grey images")
        return torch.cat([self.pixels[rows].float().diff(dim=1).abs().mean((1, 2, 3)) < 1 for rows in chunks])

    @cached_property
    def blank(self) -> Tensor:
        chunks = row_chunks(len(self.pixels), 3 * SIDE**2, "Looking for blank images")
        return torch.cat([self.grey(rows).std((1, 2)) < _BLANK for rows in chunks]) & (self.sides > 0)


def _deep_range(split: Split) -> tuple[float, float]:
    """The shades that a sample's deep images use. Ten bits in a 16-bit file would otherwise look blank."""
    sample = split.sample(_RANGE_FROM).store
    pictures = map(sample.reader(torch.arange(len(sample))), range(len(sample)))
    deep = (p for p in pictures if not isinstance(p, UnreadableImage) and p[0].mode == "F")
    ends = np.array([plane.getextrema() for picture in deep for plane in picture] or [(0, 1)])
    return (ends.min(), ends.max()) if ends.min() < ends.max() else (0, 1)


def _sketch(picture: Sequence[Image.Image]) -> np.ndarray:
    """In floats, since rounding to 8 bits would add as much as compression does."""
    bands, (width, height) = (
        np.dstack([np.asarray(plane) for plane in picture]).transpose(2, 0, 1).astype(np.float32, "C"),
        picture[0].size,
    )
    small = _shrinking(height) @ bands @ _shrinking(width).T
    return small if len(small) == 3 else small.mean(0)


@lru_cache(1024)
def _shrinking(length: int) -> np.ndarray:
    """The (SIDE, length) weights of a triangular filter."""
    offsets = (np.arange(length) + 0.5) - (np.arange(SIDE)[:, None] + 0.5) * length / SIDE
    weights = (1 - np.abs(offsets) / max(1, length / SIDE)).clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def copies_by_pixels(sketches: Sketches, proposed: Tensor) -> Tensor:
    """Each row's group of copies, named by its first row. `proposed` has each row's neighbours in feature space.

    An encoder may put a flipped or greyed copy far from its original, so similar sketches are candidates too.
    """
    chunks = row_chunks(len(proposed), 8 * SIDE**2, "Describing pixels")
    outlines = torch.cat([_outline(sketches.grey(rows)) for rows in chunks])
    alike = nearest(outlines - outlines.mean(0), CANDIDATES)
    candidates = torch.cat([alike, proposed[:, :CANDIDATES]], 1)
    (differences, contrasts), is_usable = torch.empty(2, *candidates.shape), (sketches.sides > 0) & ~sketches.blank
    for rows in row_chunks(len(candidates), 8 * max(1, candidates.shape[1]) * SIDE**2, "Comparing pixels"):
        differences[rows], contrasts[rows] = _differences(sketches, rows, candidates[rows])
    limit = 1.0
    if alike.shape[1] == CANDIDATES and is_usable.any():
        # Where no two images look much alike, a rougher copy can be recognised without risk.
        look_alikes = differences[is_usable, :CANDIDATES].median(1).values
        limit = float((look_alikes.quantile(0.02) / 6).clamp(1, _MAX_SLACK))
    rows, columns = ((differences < limit) & (contrasts < _OF_CONTRAST)).nonzero().T
    _, equal = sketches.digests.unique(return_inverse=True)
    a, b = torch.cat([torch.stack([rows, candidates[rows, columns]]), _pairs_within(equal)], 1)
    return _groups(len(candidates), a[is_usable[a] & is_usable[b]], b[is_usable[a] & is_usable[b]])


def copies_by_features(values: Tensor, neighbours: Tensor) -> Tensor:
    """The groups of copies without images: rows that are far nearer to each other than chance would put any two."""
    distances = distances_to(values, neighbours)
    farthest = distances[:, -1:]
    if neighbours.shape[1] < CANDIDATES or not (spread := distances[:, 1] > 0).any():
        return torch.arange(len(values))
    # In d intrinsic dimensions, a neighbour lies within a share t of the farthest one's distance with chance t^d.
    one_over_d = (farthest / distances[:, 1:-1])[spread].log().mean(1).median()
    rows, columns = (distances < farthest * (1e-7**one_over_d).clamp(max=0.25)).nonzero().T
    return _groups(len(values), rows, neighbours[rows, columns])


def _orientations(grey: Tensor) -> Tensor:
    """(..., 8, H, W): the images turned and flipped in every way."""
    return torch.stack([side.rot90(turns, (-2, -1)) for side in (grey, grey.mT) for turns in range(4)], -3)


def _outline(grey: Tensor) -> Tensor:
    """80 numbers that no turn or flip changes: the sorted values at each set of places that they exchange."""
    rows, columns = torch.triu_indices(SIDE // 4, SIDE // 4)
    return _orientations(F.avg_pool2d(grey, 2))[..., rows, columns].sort(1).values.flatten(1)


def _differences(sketches: Sketches, rows: slice, candidates: Tensor) -> tuple[Tensor, Tensor]:
    """How much each candidate differs from its row at best: as a share of what copying causes, and of its contrast."""
    turned, others = _orientations(sketches.grey(rows)), sketches.grey(candidates)
    best = (others.flatten(2) @ turned.flatten(2).mT).argmax(2)
    row = torch.arange(len(best))[:, None].expand_as(best)
    own = turned[row, best]
    errors, contrast = (own - others).square().mean((2, 3)).sqrt(), turned[:, :1].std((2, 3))

    # Programs mix grey from the colours in different ways, so a grey image is also compared with the best mix.
    maybe = sketches.is_grey[rows, None] & ~sketches.is_grey[candidates]
    colours = sketches.pixels[candidates[maybe]].double().flatten(2)
    tints, residual = colours[:, ::2] - colours[:, 1:2], (own - others)[maybe].double().flatten(1)[..., None]
    mix = torch.linalg.solve(tints @ tints.mT + SIDE**2 * torch.eye(2), tints @ residual).clamp(-0.3, 0.3)
    errors[maybe] = (residual - tints.mT @ mix).square().mean((1, 2)).sqrt().float()

    slopes = torch.minimum(_slope(turned[:, :1]), _slope(others))
    sides = torch.minimum(sketches.sides[rows, None], sketches.sides[candidates]).clamp(SIDE, _DECODED_SIDE)
    allowed = _COMPRESSION + _RESAMPLING * slopes * SIDE / sides
    return errors / allowed, errors / contrast


def _slope(grey: Tensor) -> Tensor:
    return (grey.diff(dim=-1).square().mean((-2, -1)) + grey.diff(dim=-2).square().mean((-2, -1))).sqrt()


def _pairs_within(kinds: Tensor) -> Tensor:
    """(2, pairs) that chain together the rows of each kind."""
    ordered, order = kinds.sort(stable=True)
    return torch.stack([order[:-1], order[1:]])[:, ordered.diff() == 0]


def _groups(count: int, a: Tensor, b: Tensor) -> Tensor:
    """The connected components of the pairs (a, b), each named by its first row."""
    groups, sources, targets = torch.arange(count), torch.cat([a, b]), torch.cat([b, a])
    while not torch.equal(lowered := groups.scatter_reduce(0, targets, groups[sources], "amin"), groups):
        groups = lowered[lowered]
    return groups
