"""An amount for each image: ridge regression, scored by R²."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ssl_framework.backbones import Backbone
from ssl_framework.data.targets import REGRESS
from ssl_framework.errors import InputError
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Folds, Rows
from ssl_framework.evaluation.heads.regressor import COVERAGE, Regressor, fit_regressor
from ssl_framework.evaluation.tasks.image_task import ImageTask
from ssl_framework.evaluation.tasks.task import Answers, Score


class Regress(ImageTask):
    name, metric, title, flag, head, lowest = REGRESS, "r_squared", "R²", "regress", Regressor, -math.inf
    outputs = "values", "intervals"
    logits = f"They are the (B,) amounts, and the (B, 2) ends of their {COVERAGE:.0%} intervals."

    def fit(self, train: Features, rows: Rows, classes: int, device: torch.device, penalty: Any = None) -> Regressor:
        if len(rows) < 3:
            raise InputError(f"Only {len(rows)} labelled images are left to fit a regression to. Label more.")
        return fit_regressor(train.values, train.labels.to(device), rows.groups).to(train.values.device)

    def apply(self, encoder: Backbone, head: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = head(encoder(images))
        return outputs[:, 0], outputs[:, 1:]

    def measure(self, predicted: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        centred = targets - (weights @ targets / weights.sum(1))[:, None]
        total = (weights * centred.square()).sum(1)
        return (1 - weights @ (predicted[:, 0] - targets).square() / total).where(
            total > 1e-20 * targets.square().sum(), math.nan
        )

    def estimate(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> tuple[float, list[float]]:
        """The unexplained share can't fall below 0, so the interval's upper end is taken on that share's logarithm."""
        value, (low, high) = super().estimate(predicted, targets, folds, seed)
        return value, [low, 1 - (1 - value) * math.exp((low - value) / (1 - value)) if value < 1 else high]

    def score(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> Score:
        values, low, high = predicted.T
        more = {
            "mean_absolute_error": (values - targets).abs().mean().item(),
            "baseline_absolute_error": (targets.median() - targets).abs().mean().item(),
            "coverage": ((low <= targets) & (targets <= high)).double().mean().item(),
            "stated_coverage": COVERAGE,
            "interval_width": (high - low).median().item(),
        }
        return Score(*self.estimate(predicted, targets, folds, seed), 0.0, more)

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> Answers:
        return {"values": outputs[:, 0].tolist(), "intervals": outputs[:, 1:].tolist()}


TASK = Regress()
