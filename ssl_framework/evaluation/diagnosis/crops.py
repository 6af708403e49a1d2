"""Where in an image a crop of it lies: roughly from the sketches, and then to a fraction of a pixel."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.data.pixels import Picture
from ssl_framework.data.sketches import SIDE, Sketches, bands_of, grey_of, shrinking, slope_of
from ssl_framework.evaluation.chunks import row_chunks
from ssl_framework.evaluation.diagnosis.matching import WHOLE, Box, resized

MIN_SIDE = 64
"""Among smaller images, chance matches are common."""

_STEPS, _COARSE = 12, 8
_SPANS = torch.tensor([(a, b) for a in range(_STEPS) for b in range(a + _STEPS // 2, _STEPS + 1)]) / _STEPS
"""The (start, end) of the crops that are tried along each side. They keep at least half of it."""

_SHORTEST = 0.3  # of a side, so that refining can't collapse a box
# The differences that are worth pursuing after the search and each refinement, as shares of the crop's contrast.
_ROUGH, _NEARER, _CLOSE = 0.5, 0.25, 0.15
_COMPRESSION, _RESAMPLING = 1, 0.1  # grey levels, and a share of the slope
_TEXTURED, _REPEATED = 0.2, 0.6  # the least share of a crop that has detail, and its greatest autocorrelation


def find_crops(
    sketches: Sketches, crops: Tensor, originals: Tensor, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """For each pair of rows: how much they differ at best (inf if too much), whether mirrored, and in which box."""
    errors, mirrored, boxes = (
        torch.empty(len(crops)),
        torch.empty(len(crops), dtype=torch.bool),
        torch.empty(len(crops), 4),
    )
    width = len(_SPANS) * SIDE**2 * 2 // (8 if device.type == "cuda" else 1)
    for rows in row_chunks(len(crops), width, "Looking for crops"):
        found = _located(*(sketches.finer[each[rows]].to(device).float() for each in (crops, originals)))
        errors[rows], mirrored[rows], boxes[rows] = found
    return errors, mirrored, boxes


def aligned(crop: Picture, original: Picture, box: Tensor) -> Box | None:
    """Refine a box from `find_crops` on ever larger versions of the pictures. None as soon as they plainly differ."""
    for side in (32, 96, 384):
        size = min(side, crop[0].width), min(side, crop[0].height)
        target = _grey(crop, WHOLE, size)
        solver = _solver(target)
        for _ in range(3):
            difference = target - _grey(original, _as_box(box), size)
            box = _moved(box, solver, difference)
        is_smoothed = 2 * side <= min(crop[0].size)  # so that little is left of what compression did
        if is_smoothed and _rms(difference) > _COMPRESSION + _RESAMPLING * slope_of(target):
            return None
    return _as_box(box)


def is_distinctive(crop: Picture) -> bool:
    """Whether it has enough irregular detail to show where it is from. Any dot or stripe is a crop of a smaller one."""
    detail = _grey(crop, WHOLE, (MIN_SIDE, MIN_SIDE)).diff(dim=0).diff(dim=1)
    # The autocorrelation, without the shifts of up to 3 pixels at which any detail resembles itself.
    echoes = torch.fft.irfft2(torch.fft.rfft2(detail, [2 * MIN_SIDE] * 2).abs().square()).abs().roll((3, 3), (0, 1))
    own, echoes[:7, :7] = float(echoes[3, 3]), 0
    return bool((detail.abs() > 1.5).float().mean() > _TEXTURED and echoes.max() < _REPEATED * own)


def _located(crops: Tensor, originals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    whole = torch.tensor(WHOLE, device=crops.device)
    errors, mirrored, boxes = _searched(_view(crops, whole, _COARSE), originals)
    crops, rows = crops.flip(2).where(mirrored[:, None, None], crops), (errors < _ROUGH).nonzero()[:, 0]
    for side, limit in ((_COARSE, _NEARER), (SIDE, _CLOSE)):
        target, sources, box = _view(crops[rows], whole, side), originals[rows], boxes[rows]
        solver = _solver(target)
        for _ in range(3):
            box = _moved(box, solver, target - _view(sources, box, side))
        boxes[rows], errors[rows] = box, _rms(target - _view(sources, box, side)) / _contrast(target)
        rows = rows[errors[rows] < limit]
    return errors.where(errors < _CLOSE, torch.inf), mirrored, boxes


def _searched(targets: Tensor, originals: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Try every pair of `_SPANS`, as it is and mirrored. The squared difference is expanded, which is far quicker."""
    spans = _SPANS.to(targets.device)
    mean, weights = targets.mean((1, 2), keepdim=True), shrinking(spans, SIDE, _COARSE)
    strips = torch.einsum("dyh,nhw->ndyw", weights, F.avg_pool2d(originals, 2) - mean).contiguous()
    squares = (strips.mT @ strips).flatten(2) @ (weights.mT @ weights).flatten(1).T
    spread = torch.einsum("nmyx,axw->nmayw", torch.stack([targets, targets.flip(2)], 1) - mean[:, None], weights)
    products = (spread.flatten(3).flatten(1, 2) @ strips.flatten(2).mT).unflatten(1, (2, -1)).mT
    least, best = (squares[:, None] - 2 * products).flatten(1).min(1)
    mirrored, down, across = torch.unravel_index(best, (2, len(_SPANS), len(_SPANS)))
    errors = (least / _COARSE**2 + _rms(targets - mean).square()).clamp(min=0).sqrt() / _contrast(targets)
    return errors, mirrored.bool(), torch.stack([spans[across], spans[down]], 2).flatten(1)


def _view(images: Tensor, boxes: Tensor, side: int) -> Tensor:
    across, down = (shrinking(boxes[..., axis::2], images.shape[-1], side) for axis in range(2))
    return down @ images @ across.mT


def _solver(targets: Tensor) -> Tensor:
    """The (..., 4, pixels) least-squares map from a difference to the moves of a box's edges (Lucas and Kanade)."""
    (height, width), (down, across) = targets.shape[-2:], torch.gradient(targets, dim=(-2, -1))
    x, y = ((torch.arange(side, device=targets.device) + 0.5) / side for side in (width, height))
    y = y[:, None]
    effects = [across * width * (1 - x), down * height * (1 - y), across * width * x, down * height * y]
    jacobian = torch.stack(effects, -3).flatten(-2)
    normal = (jacobian @ jacobian.mT).double()
    damping = 1e-6 * normal.amax((-2, -1), keepdim=True) + 1  # stripes don't fix the edges along them
    return torch.linalg.inv(normal + damping * torch.eye(4, device=normal.device)).float() @ jacobian


def _moved(boxes: Tensor, solver: Tensor, differences: Tensor) -> Tensor:
    steps = (solver @ differences.flatten(-2)[..., None])[..., 0]
    start, end = (boxes + steps * (boxes[..., 2:] - boxes[..., :2]).tile(2)).chunk(2, -1)
    start = start.clamp(0, 1 - _SHORTEST)
    return torch.cat([start, end.clamp(min=start + _SHORTEST).clamp(max=1)], -1)


def _grey(picture: Picture, box: Box, size: tuple[int, int]) -> Tensor:
    return grey_of(torch.from_numpy(bands_of(resized(picture, box, size))))


def _as_box(box: Tensor) -> Box:
    return cast(Box, tuple(box.tolist()))


def _rms(images: Tensor) -> Tensor:
    return images.square().mean((-2, -1)).sqrt()


def _contrast(images: Tensor) -> Tensor:
    return _rms(images - images.mean((-2, -1), keepdim=True))
