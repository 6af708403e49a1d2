"""A class for each pixel, from frozen patch features: a linear probe, or a small decoder with sharp edges."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.clock import now
from ssl_framework.console import progress
from ssl_framework.data.masks import IGNORED
from ssl_framework.errors import InputError
from ssl_framework.evaluation.heads.base import Head
from ssl_framework.evaluation.patches import Patches

UP = 4
"""A mask is learnt at this many times the resolution of the patches."""

_WIDTH, _DROPOUT, _RARITY = 64, 0.2, 0.25
_BATCH, _WINDOW, _LR = 2, 48, 3e-3
_EDGE = 1e-3  # the variance of grey within a window from which it counts as an edge
_SAMPLED = 512


class Segmenter(Head):
    """Maps (B, C, rows, columns) features and their images to (B, classes, H, W) probabilities.

    A decoder also has `mix`, `mix_bias` and `spread`, and its `weight` has a row for each hidden unit too.

    Attributes:
        absent: A large negative number for each class that the training masks lack, and otherwise 0.
        samples: The standardised features of some training patches, at unit length.
        sizes: The median height and width of the training images, and those of the largest.
    """

    mean: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor
    absent: Tensor
    samples: Tensor
    sizes: Tensor

    @property
    def kind(self) -> str:
        return "small decoder" if hasattr(self, "mix") else "linear layer"

    def forward(self, grid: Tensor, images: Tensor) -> Tensor:
        probabilities = self.logits((grid - self.mean) * self.scale).softmax(1)
        if hasattr(self, "mix"):
            return guided_filter(probabilities, images.mean(1, keepdim=True))
        return F.interpolate(probabilities, images.shape[2:], mode="bilinear")

    def logits(self, standardised: Tensor) -> Tensor:
        mixed, classes, own = F.conv2d(standardised, self.weight, self.bias), len(self.absent), self._buffers
        logits = F.interpolate(mixed[:, :classes], scale_factor=UP, mode="bilinear") + self.absent
        if "mix" not in own:
            return logits
        hidden = F.gelu(mixed[:, classes:])
        hidden = hidden + F.gelu(F.conv2d(F.pad(hidden, (1, 1, 1, 1), "replicate"), own["mix"], own["mix_bias"]))  # type: ignore[arg-type]
        return logits + F.pixel_shuffle(F.conv2d(hidden, own["spread"]), UP)  # type: ignore[arg-type]

    def likeness(self, grid: Tensor) -> float:
        """How near the patches of some views are to those of training, and how many of those each view shows."""
        unit = F.normalize((grid - self.mean) * self.scale).flatten(2).mT
        cosines = unit @ self.samples.T.to(unit)
        return (cosines.amax(2).mean() + cosines.amax(1).mean()).item()


def guided_filter(probabilities: Tensor, grey: Tensor) -> Tensor:
    """Moves the edges of coarse `probabilities` onto those of an image (He and Sun, 2015)."""

    def around(x: Tensor) -> Tensor:
        return F.avg_pool2d(F.pad(x, (1, 1, 1, 1), "replicate"), 3, 1)

    blurred = F.avg_pool2d(grey, max(1, grey.shape[2] // probabilities.shape[2]))
    small = F.interpolate(blurred, probabilities.shape[2:], mode="bilinear")
    level, usual = around(small), around(probabilities)
    slope = (around(small * probabilities) - level * usual) / (around(small * small) - level * level + _EDGE)
    slope, offset = (F.interpolate(around(x), grey.shape[2:], mode="bilinear") for x in (slope, usual - slope * level))
    return (slope * grey + offset).clamp(0, 1)


def likeliest(probabilities: Tensor, shape: Sequence[int]) -> Tensor:
    """The (H, W) uint8 classes of (classes, h, w) probabilities at another `shape`. One class is enlarged at a time."""
    best, mask = probabilities.new_full(tuple(shape), -1), probabilities.new_zeros(tuple(shape), dtype=torch.uint8)
    for number, each in enumerate(probabilities):
        each = F.interpolate(each[None, None], tuple(shape), mode="bilinear")[0, 0]
        mask, best = mask.masked_fill_(each > best, number), best.maximum(each)
    return mask.cpu()


def resized_mask(mask: Tensor, shape: Sequence[int]) -> Tensor:
    """Plain `nearest` would shift it by half a pixel."""
    return F.interpolate(mask[None, None], tuple(shape), mode="nearest-exact")[0, 0]


class Example(NamedTuple):
    grid: Tensor
    mask: Tensor


def steps_for(images: int) -> int:
    return min(2000, max(100, round(45 * math.sqrt(images))))


def fit_segmenter(
    patches: Patches,
    rows: Sequence[int],
    mask_of: Callable[[int], Tensor],
    classes: int,
    is_decoder: bool,
    seconds: float = math.inf,
) -> Segmenter:
    """Train on these `rows`, as many at a time as fit in memory, for fewer steps if they take more than `seconds`."""
    device, (width, height, across) = patches.device, patches.shape
    masks, shapes = dict[int, Tensor](), []
    for row in torch.tensor(rows)[torch.randperm(len(rows))][: _BATCH * steps_for(len(rows))].tolist():
        shapes.append((mask := mask_of(row)).shape)
        masks[row] = resized_mask(mask, (UP * height, UP * across))
    pixels = sum(mask.flatten().bincount(minlength=IGNORED + 1)[:classes] for mask in masks.values())
    if not torch.as_tensor(pixels).any():
        raise InputError(
            f"The training masks, such as that of {patches.name(rows[0])}, are all unlabelled. Label them."
        )
    pixels = torch.as_tensor(pixels).to(device)
    rounds = [
        part.tolist() for part in torch.tensor(list(masks)).tensor_split(math.ceil(len(masks) / patches.capacity))
    ]

    first = torch.cat(
        [grid.flatten(1).T[:: max(1, height * across // 200)] for _, grid in patches.grids(rounds[0][:64])]
    ).float()
    mean, scale = first.mean(0), (first.var(0, correction=0) + 1e-6).rsqrt()
    learnt = {name: each.to(device).requires_grad_() for name, each in _start(width, classes, is_decoder).items()}
    head = Segmenter(
        mean=mean[:, None, None],
        scale=scale[:, None, None],
        absent=-1e4 * (pixels == 0)[:, None, None],
        samples=F.normalize((first[torch.randperm(len(first))[:_SAMPLED]] - mean) * scale).half(),
        sizes=torch.stack([torch.tensor(shapes).median(0).values, torch.tensor(max(shapes, key=math.prod))]),
    ).to(device)
    for name, each in learnt.items():
        head.register_buffer(name, each)

    weights = pixels.clamp(min=1) ** -_RARITY if is_decoder else None
    optimizer, steps = torch.optim.AdamW(learnt.values(), weight_decay=0.05), steps_for(len(rows)) // len(rounds)
    for number, some in enumerate(rounds):
        batches, began = _batches([Example(grid, masks[row]) for row, grid in patches.grids(some)]), now()
        for step in progress(range(steps), "Fitting the head"):
            if (done := max((step + 0.5) / steps, (now() - began) * len(rounds) / seconds)) >= 1:
                break
            share = (number + done) / len(rounds)
            optimizer.param_groups[0]["lr"] = _LR * min(10 * share, (1 + math.cos(math.pi * share)) / 2)
            grids, truth = (part.to(device) for part in next(batches))
            kept = (torch.rand(*grids.shape[:2], 1, 1) > _DROPOUT).to(device) / (1 - _DROPOUT)
            optimizer.zero_grad()
            _loss(head.logits(grids.float().sub_(head.mean).mul_(head.scale * kept)), truth.long(), weights).backward()
            optimizer.step()
        del batches  # before the next round's features arrive
    return Segmenter.from_state(head.state_dict())


def _start(width: int, classes: int, is_decoder: bool) -> dict[str, Tensor]:
    def filters(*shape: int) -> Tensor:
        return torch.randn(shape) / math.sqrt(3 * math.prod(shape[1:]))

    outputs = classes + _WIDTH * is_decoder
    linear = {"weight": filters(outputs, width, 1, 1), "bias": torch.zeros(outputs)}
    linear["weight"][:classes] = 0
    decoder = {"mix": filters(_WIDTH, _WIDTH, 3, 3), "mix_bias": torch.zeros(_WIDTH)}
    return linear | decoder | {"spread": torch.zeros(classes * UP**2, _WIDTH, 1, 1)} if is_decoder else linear


def _batches(examples: Sequence[Example]) -> Iterator[tuple[Tensor, Tensor]]:
    """Endless batches. A large image gives a random window, so that every step costs the same."""

    def window(grid: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        y, x = (
            int(torch.randint(-_WINDOW // 2, side - _WINDOW // 2, ()).clamp(max=side - _WINDOW).clamp(min=0))
            for side in grid.shape[1:]
        )
        cut = grid[:, y : y + _WINDOW, x : x + _WINDOW].permute(1, 2, 0)
        return cut, mask[UP * y : UP * (y + _WINDOW), UP * x : UP * (x + _WINDOW)]

    while True:
        for some in torch.randperm(len(examples)).split(_BATCH):
            grids, masks = zip(*(window(*examples[n]) for n in some.tolist()), strict=True)
            yield torch.stack(grids).permute(0, 3, 1, 2), torch.stack(masks)


def _loss(logits: Tensor, truth: Tensor, weights: Tensor | None) -> Tensor:
    """Cross-entropy. With the classes' `weights`, also 1 - the soft IoU of each class that the batch has."""
    is_known, logs = truth != IGNORED, logits.log_softmax(1)
    truth = truth * is_known
    own, shares = logs.gather(1, truth[:, None])[:, 0], is_known * (1.0 if weights is None else weights[truth])
    entropy = -(own * shares).sum() / shares.sum().clamp(min=1e-9)
    if weights is None:
        return entropy
    true = truth[is_known].bincount(minlength=len(weights))
    both = torch.zeros_like(weights).index_add(0, truth.flatten(), (own.exp() * is_known).flatten())
    either = (logs.exp() * is_known[:, None]).sum((0, 2, 3)) + true - both
    return entropy + ((1 - both / either.clamp(min=1)) * (true > 0)).sum() / (true > 0).sum().clamp(min=1)
