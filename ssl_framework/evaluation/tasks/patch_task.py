"""The tasks whose heads read every patch of an image."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.backbones import Backbone
from ssl_framework.backbones.patch_maps import patch_maps
from ssl_framework.console import progress
from ssl_framework.data import Splits
from ssl_framework.data.loader import loader_for
from ssl_framework.data.pixels import Picture
from ssl_framework.evaluation.diagnosis.findings import findings_of, names_of, trained_on
from ssl_framework.evaluation.folds import Folds, Rows, folds
from ssl_framework.evaluation.heads.base import Head
from ssl_framework.evaluation.patches import Loading, Patches, as_input, own_shape
from ssl_framework.evaluation.tasks.task import Answers, Evaluation, Task, Tested
from ssl_framework.seeding import seeded

PREVIEW = 160, 160


class Effort(NamedTuple):
    """How to fit a head.

    Attributes:
        is_best: `learn`'s head, or else the standard probe.
        seconds: For each fit, if its steps can be cut short.
    """

    is_best: bool = False
    seed: int = 0
    false_alarms: float = 0.05
    seconds: float = math.inf


class PatchTask(Task):
    """Its rows are those of `splits.train`, followed by those of `splits.val`.

    Attributes:
        side: Of a square with as many pixels as `learn` shows to the encoder.
        pooled_up_to: So many images without a split are cross-validated.
        keeps_proportions: Whether `learn` avoids stretching images of different shapes to one.
    """

    side: int
    pooled_up_to: int
    keeps_proportions = False

    @abstractmethod
    def depths(self, encoder: Backbone, is_best: bool) -> list[int]:
        """Which of the encoder's maps the head reads."""

    def patches(
        self, encoder: Backbone, splits: Splits, device: torch.device, loading: Loading = loader_for
    ) -> Patches:
        """Those that the standard probe reads."""
        network = patch_maps(encoder, self.depths(encoder, is_best=False))
        return Patches(network, splits.train.followed_by(splits.val), device, loading)

    def settings(self, effort: Effort) -> dict[str, Any]:
        """What a result records of the `effort`."""
        return {}

    def learnt_from(self, targets: Tensor) -> int:
        """How many of these training images a head uses."""
        return len(targets)

    def is_scored(self, splits: Splits) -> bool:
        return True

    def folds(self, rows: Rows, splits: Splits, seed: int) -> Folds:
        return folds(rows, seed, may_pool=len(rows) <= self.pooled_up_to)

    @abstractmethod
    def fit(self, study: "Study", train: Tensor) -> Head:
        """A head from the rows that `train` marks."""

    @abstractmethod
    def summary(self, outputs: Any, mask: Tensor | None, shape: Sequence[int], target: Tensor) -> tuple[Tensor, Tensor]:
        """What `score` needs to know of the head's `outputs` for one image of this `shape`, and a `PREVIEW` of them."""

    @abstractmethod
    def answers(self, encoder: Backbone, head: Any, picture: Picture, tiled: bool | None) -> Answers:
        """What `predict` says of one image."""

    def apply(self, encoder: Backbone, head: Any, images: Tensor) -> Any:
        return head(encoder.net(encoder.normalize(images)), images)


@dataclass
class Study:
    """Fits a task's heads to the `patches` of the images of `splits`, and tests them in the `folds`."""

    task: PatchTask
    patches: Patches
    splits: Splits
    folds: Folds
    effort: Effort
    _heads: dict[bytes, Head] = field(default_factory=dict)

    @property
    def targets(self) -> Tensor:
        return self.task.targets(self.patches.images, self.splits)

    def mask(self, row: int, shape: Sequence[int] | None = None) -> Tensor | None:
        assert self.splits.targets
        if (masks := self.splits.targets.masks) is None or (name := self.patches.name(row)) not in masks:
            return None
        height, width = shape or own_shape(self.patches.picture(row))
        return masks.read(name, (height, width))

    def head(self, train: Tensor) -> Head:
        """Each set of rows is fitted once."""
        if (key := train.numpy().tobytes()) not in self._heads:
            with seeded(self.effort.seed), torch.enable_grad():
                self._heads[key] = self.task.fit(self, train)
        return self._heads[key]

    @torch.no_grad()
    def tested(self) -> Tested:
        found, patches, targets = dict[int, tuple[Tensor, Tensor]](), self.patches, self.targets
        for train, test in progress(self.folds.repeats[0], "Testing on new images"):
            if not (rows := (test & self.folds.scored).nonzero()[:, 0].tolist()):
                continue
            head = self.head(train)
            for row, grid in patches.grids(rows):
                picture = patches.picture(row)
                images = as_input(picture, patches.network).to(patches.device)
                outputs, shape = head(grid[None].to(images), images), own_shape(picture)
                found[row] = self.task.summary(outputs, self.mask(row, shape), shape, targets[row])
        predicted = torch.stack([found[row][0] for row in sorted(found)]) if found else torch.empty(0, 1)
        return Tested(predicted, targets[self.folds.scored], self.folds, [found[row][1] for row in sorted(found)])

    def evaluation(self) -> Evaluation:
        """The content of evaluation.json, and a head from all images but for a test split that the source came with."""
        tested, train, task = self.tested(), self.folds.learning, self.task
        headline = task.headline(tested, self.effort.seed) | task.settings(self.effort)
        counts = {"train_samples": task.learnt_from(self.targets[train]), "test_samples": len(tested.targets)}
        scores = {"headline": headline, task.metric: headline[task.metric], **counts, "seed": self.effort.seed}
        found = findings_of(None, [*task.doubts(scores), *trained_on(headline)])
        scores |= {
            "classes": list(task.classes(self.splits)),
            "findings": names_of(found),
            "verdict": [each.text for each in found],
        }
        return Evaluation(scores, self.head(train), tested=tested)
