"""Whether an image is unlike the normal ones, and where. It learns from normal images alone, and is scored by AUROC."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.backbones import Backbone
from ssl_framework.data import Splits
from ssl_framework.data.masks import IGNORED
from ssl_framework.data.pixels import Picture
from ssl_framework.data.splits import HELD_OUT
from ssl_framework.data.targets import ANOMALY
from ssl_framework.errors import InputError
from ssl_framework.evaluation.anomaly_metrics import aupro, auroc, pixel_counts
from ssl_framework.evaluation.folds import TEST_SPLIT, Folds, Rows
from ssl_framework.evaluation.heads.detector import Detector, fit_detector
from ssl_framework.evaluation.intervals import share_of
from ssl_framework.evaluation.patches import as_input
from ssl_framework.evaluation.tasks.patch_task import PREVIEW, Effort, PatchTask, Study
from ssl_framework.evaluation.tasks.task import Answers, Score

CLASSES = "normal", "anomalous"
THRESHOLD_SHADE = 128
"""In a map of bytes, the shade of the score 1."""

_FEWEST, _TOP = 3, 3


class Anomaly(PatchTask):
    name, metric, title, flag, head = ANOMALY, "image_auroc", "Image AUROC", "anomaly", Detector
    side, pooled_up_to, keeps_proportions, outputs = 312, 2000, True, ("scores", "maps")
    logits = "They are (B,) scores and (B, H, W) maps. An image whose score is above 1 is anomalous."

    def classes(self, splits: Splits) -> Sequence[str]:
        return CLASSES

    def depths(self, encoder: Backbone, is_best: bool) -> list[int]:
        """A convolutional network's last map is too coarse."""
        last = len(encoder.map_widths()) - 1
        if encoder.patch_size == 1:
            return [depth for depth in (last - 2, last - 1) if depth >= 0] or [last]
        return sorted({3 * last // 4, last}) if is_best else [last]

    def settings(self, effort: Effort) -> dict[str, Any]:
        return {"stated_false_alarms": effort.false_alarms}

    def learnt_from(self, targets: Tensor) -> int:
        return int((targets == 0).sum())

    def is_scored(self, splits: Splits) -> bool:
        """Normal images alone are tested on only if the user has set some aside for that."""
        return splits.val_part != HELD_OUT or any(
            self.targets(side, splits).any() for side in (splits.train, splits.val)
        )

    def folds(self, rows: Rows, splits: Splits, seed: int) -> Folds:
        """No head learns from anomalies, so a split of ours tests on them all."""
        is_anomalous = torch.cat([self.targets(side, splits) for side in (splits.train, splits.val)]) > 0
        if not self.is_scored(splits):
            return Folds(rows, [[]], is_anomalous, TEST_SPLIT)
        return super().folds(
            rows if rows.is_users_split else replace(rows, is_test=rows.is_test | is_anomalous), splits, seed
        )

    def fit(self, study: Study, train: Tensor) -> Detector:
        if len(rows := (train & (study.targets == 0)).nonzero()[:, 0].tolist()) < _FEWEST:
            raise InputError(f"A threshold needs {_FEWEST} normal images to learn from, and has {len(rows)}. Add more.")
        cells = math.prod(study.patches.shape[1:])
        top = min(_TOP, math.ceil(cells / 4)) if study.effort.is_best else math.ceil(cells / 100)
        return fit_detector(study.patches, rows, study.folds.rows.groups, study.effort.false_alarms, top)

    def summary(self, outputs: Any, mask: Tensor | None, shape: Sequence[int], target: Tensor) -> tuple[Tensor, Tensor]:
        """The score, followed by the `pixel_counts`. An anomaly without a mask counts no pixel."""
        score, heat = (each.cpu() for each in outputs)
        mask = torch.full(tuple(shape), IGNORED if target else 0) if mask is None else mask
        counts = pixel_counts(resized_map(heat[0], shape), (mask != 0) & (mask != IGNORED), mask == 0)
        return torch.cat([score, counts.flatten()]), as_bytes(resized_map(heat[0], PREVIEW))

    def measure(self, predicted: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        values, ranks = predicted[:, 0].unique(return_inverse=True)
        empty = weights.new_zeros(len(weights), len(values))
        return auroc(*(empty.index_add(1, ranks, weights * (targets == kind)) for kind in (0, 1)))

    def score(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> Score:
        more, groups = dict[str, Any](anomalies=int(targets.sum())), folds.tested.groups
        for kind, name in enumerate(("false_alarms", "detected")):
            found = share_of(predicted[own, 0] > 1, groups[own]) if (own := targets == kind).any() else None
            more |= {name: found and found.mean, f"{name}_interval": found and list(found[1:])}
        if len(targets.unique()) < 2:
            return Score(math.nan, [math.nan] * 2, 0.5, more | {"pixel_auroc": None, "aupro": None})
        sound, defective, shares = predicted[:, 1:].sum(0, dtype=torch.float64).view(3, -1)
        more["pixel_auroc"], more["aupro"] = (
            (auroc(sound, defective).item(), aupro(sound, shares)) if defective.any() else (None, None)
        )
        # If the two kinds don't overlap, resampling has nothing to vary. One more group could have been missed.
        value, (low, high) = self.estimate(predicted, targets, folds, seed)
        fewest = min(len(groups[targets == kind].unique()) for kind in (0, 1))
        return Score(value, [min(low, value * fewest / (fewest + 1)), high], 0.5, more)

    def answers(self, encoder: Backbone, head: Any, picture: Picture, tiled: bool | None) -> Answers:
        (score,), (heat,) = self.apply(encoder, head, as_input(picture, encoder))
        return {"scores": [score.item()], "classes": [CLASSES[bool(score > 1)]], "maps": [heat.half().cpu().numpy()]}


TASK = Anomaly()


def resized_map(heat: Tensor, shape: Sequence[int]) -> Tensor:
    return F.interpolate(heat[None, None], tuple(shape), mode="bilinear")[0, 0]


def as_bytes(heat: Tensor) -> Tensor:
    return (THRESHOLD_SHADE * heat).round().clamp(0, 255).byte()
