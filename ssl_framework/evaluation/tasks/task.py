"""What every task has: targets, a head that is fitted to them, and a score of that head."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.backbones import Backbone
from ssl_framework.data import Split, Splits
from ssl_framework.evaluation.diagnosis.findings import Finding, no_signal
from ssl_framework.evaluation.folds import Folds
from ssl_framework.evaluation.heads.base import Head
from ssl_framework.evaluation.intervals import Difference, student_t

RESAMPLES = 200

Answers = dict[str, Sequence[Any]]
"""What `predict` says of some images: for each attribute of its result, an entry for each image."""


class Score(NamedTuple):
    """A task's headline figure and its 95% interval.

    Attributes:
        baseline: The score of ignoring the image.
        more: Further figures that belong with it.
    """

    value: float
    interval: list[float]
    baseline: float
    more: Mapping[str, Any] = MappingProxyType({})


class Tested(NamedTuple):
    """What heads that hadn't seen them made of the scored rows of some `folds`.

    Attributes:
        predicted: All that `Task.score` needs to know of each row.
        previews: For a task on patches: each row's mask or map, as a small square of bytes.
    """

    predicted: Tensor
    targets: Tensor
    folds: Folds
    previews: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Evaluation:
    """A head that was fitted to frozen features, and how well it does.

    Attributes:
        scores: The content of evaluation.json.
        classifier: The head.
        fisher_ratios: Fisher's discriminant ratio of each pair of classes.
        predictions: The classifier's class for each test sample.
        mistakes: The test rows that a page should show, each with the lines of its caption.
        tested: What the headline was computed from.
    """

    scores: dict[str, Any]
    classifier: Any
    fisher_ratios: Tensor = field(default_factory=lambda: torch.empty(0))
    predictions: Tensor | None = None
    mistakes: Sequence[tuple[int, list[str]]] = ()
    tested: Tested | None = None


class Task(ABC):
    """One kind of thing to predict. The commands know a task only as an `ImageTask` or a `PatchTask`.

    Attributes:
        name: As the commands take and print it.
        metric: The key of its headline in evaluation.json.
        title: The name of that figure in a table.
        flag: The key that is true in the metadata and config.json of a saved head. Only the default task has none.
        head: The class of its heads, if they are more than a linear layer.
        outputs: The names of what `apply` gives.
        logits: How to read those, as sentences for an export's README.
        lowest: The least that its score can be.
    """

    name: str
    metric: str
    title: str
    flag: str | None
    head: type[Head] | None = None
    outputs: tuple[str, ...] = ("logits",)
    logits = ""
    lowest = 0.0

    def suits(self, splits: Splits) -> bool:
        """Whether a source's labels ask for this task."""
        return splits.targets is not None and splits.targets.task == self.name

    def classes(self, splits: Splits) -> Sequence[str]:
        """The names that its answers have."""
        return splits.classes

    def targets(self, split: Split, splits: Splits) -> Tensor:
        """What is to be predicted for each image of `split`, which is one of `splits`."""
        return split.column("amounts")

    def apply(self, encoder: Backbone, head: Any, images: Tensor) -> Any:
        """The `outputs` for a batch. An export's graph is this."""
        return head(encoder(images))

    @abstractmethod
    def score(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> Score:
        """How well the scored rows of `folds` were predicted."""

    def measure(self, predicted: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """The headline figure for each row of (samples, scored rows) `weights`. It is NaN where it has no meaning."""
        raise NotImplementedError

    def estimate(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> tuple[float, list[float]]:
        """The headline figure, and its interval from resampling the groups."""
        value, half = _spread(self.measure(predicted, targets, resampled(folds, seed)), folds, folds.widening())
        return value, [max(self.lowest, value - half), min(1.0, value + half)]

    def difference(
        self, ours: Tensor, theirs: Tensor, targets: Tensor, folds: Folds, seed: int, encoders: int = 2
    ) -> Difference:
        """By how much one prediction of the scored rows beats another, as one of the pairs among so many `encoders`."""
        weights = resampled(folds, seed)
        gains = self.measure(ours, targets, weights) - self.measure(theirs, targets, weights)
        gain, half = _spread(gains, folds, folds.widening(among=encoders))
        return Difference(gain, max(self.lowest - 1, gain - half), min(1 - self.lowest, gain + half))

    def doubts(self, scores: dict[str, Any]) -> Iterator[Finding]:
        """What the headline says against the head."""
        headline = scores["headline"]
        if headline["interval"][0] <= headline["baseline"] and not math.isnan(headline[self.metric]):
            yield no_signal(headline[self.metric], headline["baseline"])

    def headline(self, tested: Tested, seed: int) -> dict[str, Any]:
        value, interval, baseline, more = self.score(*tested[:3], seed)
        return {self.metric: value, "interval": interval, "baseline": baseline, **more, **tested.folds.about()}


def resampled(folds: Folds, seed: int) -> Tensor:
    """Weights of the scored rows. The first counts each once, and the others are bootstrap samples of their groups."""
    names, owners = folds.tested.groups.unique(return_inverse=True)
    draws = torch.randint(len(names), (RESAMPLES, len(names)), generator=torch.Generator().manual_seed(seed))
    counts = torch.zeros(draws.shape).scatter_add_(1, draws, torch.ones(draws.shape))
    return torch.cat([torch.ones(1, len(owners)), counts[:, owners]]).double()


def _spread(figures: Tensor, folds: Folds, widening: float) -> tuple[float, float]:
    """The first of the `figures`, and half the width of its interval by the others. One group shows no spread."""
    others, groups = figures[1:][figures[1:].isfinite()], len(folds.tested.groups.unique())
    if groups < 2 or len(others) < 2:
        return figures[0].item(), 1.0
    return figures[0].item(), student_t(groups) * math.sqrt(widening * others.var().item() * groups / (groups - 1))
