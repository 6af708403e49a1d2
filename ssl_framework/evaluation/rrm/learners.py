"""What the trials train: a simple classifier on frozen features, or any procedure from the start."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.evaluation.chunks import predict
from ssl_framework.evaluation.descent import Descent
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.evaluation.task import Task

Procedure = Callable[[Tensor], tuple[Any, Any]]
"""Trains on the (n,) labels that it is given, and returns its (n,) training and (m,) test predictions."""


@dataclass(frozen=True)
class Learner:
    """A way to fit labels, with the true ones.

    Attributes:
        fit: From (labelings, n) labels to the training predictions of each, and the test predictions of the first few.
        bits: The size of one fitted classifier.
    """

    labels: Tensor
    test_labels: Tensor
    classes: int
    fit: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    bits: float


def build_classifier(task: Task, settings: Settings, device: torch.device) -> Ridge | Descent:
    if settings.classifier == "ridge":
        return Ridge(task.train.values, len(task.classes), settings.penalty, device)
    hidden_dim = settings.hidden_dim if settings.classifier == "mlp" else None
    return Descent(task.train.values, len(task.classes), settings.training, hidden_dim, settings.seed, device)


def on_features(task: Task, classifier: Ridge | Descent) -> Learner:
    def fit(labelings: Tensor, tested: int) -> tuple[Tensor, Tensor]:
        train: list[Tensor] = []
        test: list[Tensor] = []
        for scorer in classifier.fit(labelings):
            if sum(map(len, test)) < tested:
                test.append(predict(scorer, task.test.values))
            train.append(predict(scorer, task.train.values))
        return torch.cat(train), torch.cat(test)[:tested]

    return Learner(task.train.labels, task.test.labels, len(task.classes), fit, 32 * classifier.parameters)


def end_to_end(procedure: Procedure, labels: Tensor, test_labels: Tensor, classes: int, trainings: int) -> Learner:
    """`trainings` is how many are planned, for the notes on progress."""
    done: dict[bytes, tuple[Tensor, Tensor]] = {}  # a sweep asks for the true labels again and again

    def train(labeling: Tensor) -> tuple[Tensor, Tensor]:
        if (key := labeling.numpy().tobytes()) in done:
            return done[key]
        announce(f"Training {len(done) + 1} of {trainings}.")
        result = procedure(labeling.clone())
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise InputError("The procedure must return two arrays: its training and its test predictions.")
        done[key] = (
            as_classes("The procedure's training predictions", result[0], classes, len(labels)),
            as_classes("The procedure's test predictions", result[1], classes, len(test_labels)),
        )
        return done[key]

    def fit(labelings: Tensor, tested: int) -> tuple[Tensor, Tensor]:
        on_train, on_test = zip(*map(train, labelings), strict=True)
        return torch.stack(on_train), torch.stack(on_test[:tested])

    return Learner(labels, test_labels, classes, fit, math.inf)


def as_classes(name: str, values: Any, classes: float = math.inf, count: int | None = None) -> Tensor:
    """(count,) whole numbers under `classes`, on the CPU."""
    try:
        numbers = torch.as_tensor(values).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be numbers that count the classes from 0.") from None
    if numbers.ndim != 1 or not len(numbers) or count not in (None, len(numbers)):
        raise InputError(f"{name} must have the shape ({count or 'n'},), not {tuple(numbers.shape)}: a class for each.")
    if (numbers != numbers.long()).any() or not 0 <= numbers.min().item() <= numbers.max().item() < classes:
        top = "" if math.isinf(classes) else f" to {classes - 1}"
        raise InputError(f"{name} must be whole numbers from 0{top}. Renumber them.")
    return numbers.to(torch.long, copy=True)
