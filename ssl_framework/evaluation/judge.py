"""Scores several encoders on the same folds, for `compare` and for the verdict of a run."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ssl_framework.data import Splits
from ssl_framework.evaluation.comparison import probe_hits
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Folds, Rows, folds
from ssl_framework.evaluation.intervals import Difference
from ssl_framework.evaluation.patches import Patches
from ssl_framework.evaluation.tasks import DEFAULT, Score, Task, task_for
from ssl_framework.evaluation.tasks.image_task import ImageTask
from ssl_framework.evaluation.tasks.patch_task import Effort, PatchTask, Study


class Seen(NamedTuple):
    """An encoder's features of the training images followed by the test images, with their `patches` if those count."""

    values: Tensor
    patches: Patches | None = None


@dataclass(frozen=True)
class Judge:
    """Classes are judged by a quick ridge probe, and every other task by the probe of `evaluate`."""

    task: Task
    splits: Splits
    folds: Folds
    seed: int = 0

    @classmethod
    def of(cls, splits: Splits, rows: Rows, seed: int = 0, repeats: int | None = None) -> "Judge":
        if isinstance(task := task_for(splits), PatchTask):
            return cls(task, splits, task.folds(rows, splits, seed), seed)
        return cls(task, splits, folds(rows, seed, repeats if task is DEFAULT else 1), seed)

    @property
    def targets(self) -> Tensor:
        return torch.cat([self.task.targets(side, self.splits) for side in (self.splits.train, self.splits.val)])

    @property
    def can_score(self) -> bool:
        """Anomalies and amounts need scored images that differ."""
        scored = self.folds.scored
        return bool(scored.any()) and (self.splits.val.amounts is None or len(self.targets[scored].unique()) > 1)

    def predictions(self, seen: Seen) -> Tensor:
        if self.task is DEFAULT:
            return probe_hits(seen.values, self.folds)
        if isinstance(self.task, PatchTask):
            assert seen.patches
            return Study(self.task, seen.patches, self.splits, self.folds, Effort(seed=self.seed)).tested().predicted
        assert isinstance(self.task, ImageTask)
        features, classes = Features(seen.values.cpu(), self.targets), len(self.splits.classes)
        none = features.rows(torch.arange(0))
        return self.task.out_of_fold(features, none, self.folds, classes, seen.values.device, None)

    def score(self, predictions: Tensor) -> Score:
        """With uneven classes, it is the balanced accuracy."""
        if self.task is not DEFAULT:
            return self.task.score(predictions, self.targets[self.folds.scored], self.folds, self.seed)
        if (found := self.folds.accuracy(predictions)).uneven:
            return Score(found.balanced_accuracy, found.balanced_interval, found.balanced_baseline)
        return Score(found.accuracy, found.interval, found.baseline)

    def difference(self, ours: Tensor, theirs: Tensor, encoders: int = 2) -> Difference:
        if self.task is DEFAULT:
            return self.folds.difference(ours, theirs, encoders)
        return self.task.difference(ours, theirs, self.targets[self.folds.scored], self.folds, self.seed, encoders)
