"""What every task has: targets, a head that is fitted to them, and a score of that head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_framework.data import Split, Splits
from ssl_framework.errors import InputError
from ssl_framework.evaluation.chunks import with_room
from ssl_framework.evaluation.diagnosis import Part, check_a_sample, findings_of, names_of, verdict_of
from ssl_framework.evaluation.features import Features, Labelled
from ssl_framework.evaluation.geometry import rankme
from ssl_framework.evaluation.logistic import Logistic, fit_logistic
from ssl_framework.storage.plain_files import as_json
from ssl_framework.types import UNLABELLED


class Score(NamedTuple):
    """A task's headline figure and its 95% interval.

    Attributes:
        chance: The score of ignoring the image, if the task reports one.
        parts: What the figure is made of, for each image or for each class.
    """

    value: float
    interval: list[float]
    chance: float | None
    parts: Tensor


class Answers(NamedTuple):
    """What `predict` says of N images: (N,) names, (N,) confidences, and optionally (N, classes) probabilities."""

    names: list[str]
    confidences: np.ndarray
    probabilities: np.ndarray | None = None

    @classmethod
    def join(cls, parts: Sequence["Answers"]) -> "Answers":
        names, confidences, probabilities = zip(*parts, strict=True)
        each = None if probabilities[0] is None else np.concatenate(probabilities)
        return cls(list(chain(*names)), np.concatenate(confidences), each)

    def rows(self, which: list[int]) -> "Answers":
        each = None if self.probabilities is None else self.probabilities[which]
        return Answers([self.names[row] for row in which], self.confidences[which], each)


@dataclass(frozen=True)
class Evaluation:
    """A head that was fitted to frozen features, and how well it does.

    Attributes:
        scores: The content of evaluation.json.
        classifier: The head.
        fisher_ratios: Fisher's discriminant ratio of each pair of classes.
        predictions: The classifier's class for each test sample.
        mistakes: The test rows that a page should show, each with the lines of its caption.
    """

    scores: dict[str, Any]
    classifier: Logistic
    fisher_ratios: Tensor = field(default_factory=lambda: torch.empty(0))
    predictions: Tensor | None = None
    mistakes: Sequence[tuple[int, list[str]]] = ()


class Task(ABC):
    """One kind of thing to predict from features. `evaluate`, `predict` and `export` know a task only by this.

    Attributes:
        metric: The key of its headline in evaluation.json.
        flag: The key that is true in the metadata and config.json of a saved head. Only the default task has none.
        logits: How to read the head's outputs, as a sentence for an export's README.
        labelling: What the images have, for the message of a command that takes only one class for each image.
    """

    metric: str
    flag: str | None
    logits = ""
    labelling = "have other labels than classes"

    @abstractmethod
    def suits(self, splits: Splits) -> bool:
        """Whether a source's labels ask for this task."""

    @abstractmethod
    def targets(self, split: Split, splits: Splits) -> Tensor:
        """What is to be predicted for each image of `split`, which is one of `splits`."""

    def fit(self, train: Features, classes: int, device: torch.device) -> Logistic:
        """A linear head for `train`, whose labels are targets."""
        return fit_logistic(train, classes, device=device)

    @abstractmethod
    def score(self, head: Logistic, test: Features, seed: int) -> Score:
        """How well `head` predicts the targets of `test`."""

    @abstractmethod
    def answers(self, outputs: Tensor, classes: Sequence[str]) -> Answers:
        """A batch of the head's outputs in words."""

    def details(self, basic: Evaluation, score: Score, train: Features, test: Features) -> Evaluation:
        """`basic` with the task's further measures."""
        return basic

    def evaluate(
        self, train: Features, test: Features, classes: Sequence[str], seed: int, device: torch.device
    ) -> Evaluation:
        """Fit a head and score it. The labels of both sides are targets, and no choice is made on `test`."""
        if not (train.are_finite() and test.are_finite()):
            raise InputError("The encoder gives NaN or infinite features. Use an earlier checkpoint.")
        head = self.fit(train, len(classes), device)
        score = self.score(head, test, seed)
        scores = {
            self.metric: score.value,
            f"{self.metric}_interval": score.interval,
            **({} if score.chance is None else {"chance": score.chance}),
            "penalty": head.penalty,
            "rankme": rankme(test.values),
            "train_samples": len(train.labels),
            "test_samples": len(test.labels),
            "seed": seed,
            "classes": list(classes),
        }
        return self.details(Evaluation(scores, head), score, train, test)

    def assess(self, labelled: Labelled, seed: int, device: torch.device, checks: bool) -> Evaluation:
        """`evaluate` on a source's features, with the findings of the checks of its data."""
        splits = labelled.splits
        train = Features(labelled.train.values, self.targets(splits.train, splits))
        test = Features(labelled.test.values, self.targets(splits.val, splits))
        evaluation = self.evaluate(train, test, splits.classes, seed, with_room(device, train.values))
        facts = _check(labelled, evaluation.predictions) if checks else None
        found = findings_of(facts)
        checked = {"findings": names_of(found), "verdict": verdict_of(facts, found), "checks": as_json(facts)}
        return replace(evaluation, scores=evaluation.scores | checked)


def _check(labelled: Labelled, predictions: Tensor | None) -> dict[str, Any]:
    """The checks of labels need one class for each image, so they are run only if there are `predictions` of those."""
    (train, test, splits), (of_train, of_test) = labelled, labelled.readable_images() or (None, None)
    if predictions is None:
        train, test = (Features(values, torch.full_like(labels, UNLABELLED)) for values, labels in (train, test))
        return check_a_sample(Part(train, of_train), Part(test, of_test), [], splits.val_part)
    tested = Part(test, of_test, predictions == test.labels)
    return check_a_sample(Part(train, of_train), tested, splits.classes, splits.val_part)
