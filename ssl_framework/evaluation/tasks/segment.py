"""A class for each pixel, scored by the mean intersection over union of the classes."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from ssl_framework.backbones import Backbone
from ssl_framework.backbones.readout import spread_layers
from ssl_framework.console import progress
from ssl_framework.data import Splits
from ssl_framework.data.masks import IGNORED
from ssl_framework.data.pixels import Picture
from ssl_framework.data.targets import SEGMENT
from ssl_framework.evaluation.folds import Folds
from ssl_framework.evaluation.heads.segmenter import Segmenter, fit_segmenter, likeliest, resized_mask
from ssl_framework.evaluation.patches import as_input, own_shape
from ssl_framework.evaluation.tasks.patch_task import PREVIEW, PatchTask, Study
from ssl_framework.evaluation.tasks.task import Answers, Score

_LARGE = 2  # times the pixels of the largest training image


class Segment(PatchTask):
    name, metric, title, flag, head = SEGMENT, "mean_iou", "mIoU", "segment", Segmenter
    side, pooled_up_to, outputs = 546, 200, ("probabilities",)
    logits = (
        "They are (B, classes, H, W), in the order of `classes` in config.json. For a mask, resize them to the "
        "image's own size with bilinear interpolation, and take the likeliest class."
    )

    def classes(self, splits: Splits) -> Sequence[str]:
        assert splits.targets
        assert splits.targets.masks
        return splits.targets.masks.classes

    def depths(self, encoder: Backbone, is_best: bool) -> list[int]:
        count = len(encoder.map_widths())
        return [layer - 1 for layer in spread_layers(count)] if is_best else [count - 1]

    def fit(self, study: Study, train: Tensor) -> Segmenter:
        rows, classes, effort = train.nonzero()[:, 0].tolist(), len(self.classes(study.splits)), study.effort
        mask_of: Any = study.mask  # every row has one
        return fit_segmenter(study.patches, rows, mask_of, classes, effort.is_best, effort.seconds)

    def summary(self, outputs: Any, mask: Tensor | None, shape: Sequence[int], target: Tensor) -> tuple[Tensor, Tensor]:
        assert mask is not None
        found = likeliest(outputs[0], shape)
        return overlaps(found, mask, outputs.shape[1]), resized_mask(found, PREVIEW)

    def measure(self, predicted: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        return class_ious(torch.tensordot(weights, predicted.double(), 1)).nanmean(-1)

    def score(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> Score:
        both, _, true = counts = predicted.sum(0).double()
        more = {
            "pixel_accuracy": (both.sum() / true.sum()).item(),
            "class_iou": class_ious(counts).tolist(),
            "class_share": (true / true.sum()).tolist(),
        }
        one_class_everywhere = (true.max() / true.sum() / true.count_nonzero()).item()
        return Score(*self.estimate(predicted, targets, folds, seed), one_class_everywhere, more)

    def answers(self, encoder: Backbone, head: Any, picture: Picture, tiled: bool | None) -> Answers:
        """An image that is far larger than those of training may show more, or the same in more pixels."""

        def seen(top: int, bottom: int, left: int, right: int) -> tuple[Tensor, Tensor]:
            images = as_input([plane.crop((left, top, right, bottom)) for plane in picture], encoder)
            return encoder.net(encoder.normalize(images)), images

        (height, width), (usual, largest) = (shape := own_shape(picture)), head.sizes.tolist()
        whole, windows = seen(0, height, 0, width), list(product(*map(_windows, shape, usual)))
        if tiled is None and (tiled := height * width > _LARGE * math.prod(largest)):
            trials = [seen(*down[:2], *across[:2])[0] for down, across in windows[:: math.ceil(len(windows) / 4)]]
            tiled = head.likeness(torch.cat(trials)) > head.likeness(whole[0])
        if not tiled or len(windows) == 1:
            return {"masks": [likeliest(head(*whole)[0], shape).numpy()], "tiled": [False]}
        mask = torch.empty(shape, dtype=torch.uint8)
        for (top, bottom, y), (left, right, x) in progress(windows, "Segmenting tiles"):
            tile = likeliest(head(*seen(top, bottom, left, right))[0], (bottom - top, right - left))
            mask[y:bottom, x:right] = tile[y - top :, x - left :]
        return {"masks": [mask.numpy()], "tiled": [True]}


TASK = Segment()


def overlaps(found: Tensor, truth: Tensor, classes: int) -> Tensor:
    """(3, classes) counts of the labelled pixels: those in both masks, those `found`, and the true ones."""
    found, truth = found[is_known := truth != IGNORED], truth[is_known]
    return torch.stack([each.bincount(minlength=classes) for each in (truth[found == truth], found, truth)])


def class_ious(counts: Tensor) -> Tensor:
    """From (..., 3, classes) `overlaps`. A class that the true masks lack has NaN, and so stays out of the mean."""
    both, found, true = counts.unbind(-2)
    return (both / (found + true - both)).where(true > 0, math.nan)


def _windows(side: int, tile: int) -> Iterator[tuple[int, int, int]]:
    """The start and the end of each window along a side, and where it takes over from the one before."""
    count, end = math.ceil(max(0, side - tile) / (tile - tile // 8)), 0
    for start in (max(0, side - tile) * n // max(1, count) for n in range(count + 1)):
        yield start, min(side, start + tile), (start + end) // 2
        end = start + tile
