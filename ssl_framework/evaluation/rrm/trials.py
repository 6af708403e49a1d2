"""The clean experiment and the noisy ones, and what they train: a classifier on features, or a whole procedure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.evaluation.arrays import Arrays
from ssl_framework.evaluation.chunks import predict
from ssl_framework.evaluation.descent import Descent
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.evaluation.rrm import conditioned
from ssl_framework.evaluation.rrm.conditioned import Conditioned, Tally
from ssl_framework.evaluation.rrm.gaps import Gaps, rrm_gaps
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.seeding import derive_seed

Procedure = Callable[[Tensor], tuple[Any, Any]]
"""Trains on the (n,) labels that it is given, and returns its (n,) training and (m,) test predictions."""
MAX_LABELS = 200_000_000
"""The limit on samples x trials. The audit holds about 60 bytes for each label."""


@dataclass(frozen=True)
class Learner:
    """A function that fits classifiers to labels, together with the true labels.

    Attributes:
        fit: Takes (labelings, n) labels and a count k. Returns all training predictions and the first k test ones.
        bits: The size of one fitted classifier.
        fit_conditioned: For ridge: takes the clean and the noisy labelings and η. Returns the training predictions,
            the clean test predictions, and the conditioned estimates.
    """

    labels: Tensor
    test_labels: Tensor
    classes: int
    fit: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    bits: float
    fit_conditioned: Callable[[Tensor, float], tuple[Tensor, Tensor, Conditioned]] | None = None


def build_classifier(arrays: Arrays, settings: Settings, device: torch.device) -> Ridge | Descent:
    if settings.classifier == "ridge":
        return Ridge(arrays.train.values, len(arrays.classes), settings.penalty, device)
    hidden_dim = settings.hidden_dim if settings.classifier == "mlp" else None
    return Descent(arrays.train.values, len(arrays.classes), settings.training, hidden_dim, settings.seed, device)


def on_features(arrays: Arrays, classifier: Ridge | Descent) -> Learner:
    def fit(labelings: Tensor, tested: int) -> tuple[Tensor, Tensor]:
        train: list[Tensor] = []
        test: list[Tensor] = []
        for scorer in classifier.fit(labelings):
            if sum(map(len, test)) < tested:
                test.append(predict(scorer, arrays.test.values))
            train.append(predict(scorer, arrays.train.values))
        return torch.cat(train), torch.cat(test)[:tested]

    learner = Learner(arrays.train.labels, arrays.test.labels, len(arrays.classes), fit, 32 * classifier.parameters)
    if isinstance(classifier, Ridge) and learner.classes <= conditioned.MAX_CLASSES:
        return replace(learner, fit_conditioned=partial(_fit_conditioned, arrays, classifier))
    return learner


def _fit_conditioned(arrays: Arrays, ridge: Ridge, labelings: Tensor, eta: float) -> tuple[Tensor, Tensor, Conditioned]:
    tally, train, test = Tally(arrays.train.labels, ridge.own_leverage, ridge.classes, eta), [], None
    for group in labelings.split(max(1, min(ridge.at_once, conditioned.COUNTS_AT_ONCE // ridge.classes**2))):
        (scorer,) = ridge.fit(group)
        test = predict(scorer, arrays.test.values)[0] if test is None else test
        train.append(tally.predict(scorer, arrays.train.values, group))
    assert test is not None
    return torch.cat(train), test, tally.result()


def end_to_end(procedure: Procedure, labels: Tensor, test_labels: Tensor, classes: int, trainings: int) -> Learner:
    """A learner that runs `procedure` once per labeling. `trainings` is the planned total, for progress messages."""
    done: dict[bytes, tuple[Tensor, Tensor]] = {}  # a sweep asks for the true labels again and again

    def train(labeling: Tensor) -> tuple[Tensor, Tensor]:
        if (key := labeling.numpy().tobytes()) in done:
            return done[key]
        announce(f"Training {len(done) + 1} of {trainings}.")
        done[key] = predictions_of(procedure, labeling, classes, len(test_labels))
        return done[key]

    def fit(labelings: Tensor, tested: int) -> tuple[Tensor, Tensor]:
        on_train, on_test = zip(*map(train, labelings), strict=True)
        return torch.stack(on_train), torch.stack(on_test[:tested])

    return Learner(labels, test_labels, classes, fit, math.inf)


def predictions_of(procedure: Procedure, labels: Tensor, classes: int, tests: int) -> tuple[Tensor, Tensor]:
    """Run `procedure`, and check its training and its test predictions."""
    result = procedure(labels.clone())
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError("The procedure must return two arrays: its training and its test predictions.")
    return (
        as_classes("The procedure's training predictions", result[0], classes, len(labels)),
        as_classes("The procedure's test predictions", result[1], classes, tests),
    )


def as_classes(name: str, values: ArrayLike, classes: float = math.inf, count: int | None = None) -> Tensor:
    """Check that `values` are (count,) whole numbers below `classes`, and return a copy on the CPU."""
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


def require_size(count: int, classes: int, settings: Settings, etas: Sequence[float], copies: Sequence[int]) -> None:
    """Refuse too few or too many samples, for the audit and for its sweeps."""
    gentlest = replace(settings, eta=min([settings.eta, *etas]))
    if count * gentlest.change_probability(classes) < 1:
        raise InputError(
            f"{count:,} training samples are too few: at eta = {gentlest.eta:g} a trial would corrupt less than one. "
            "Use more samples, or raise eta."
        )
    if (most := count * max(copies, default=1)) * settings.trials > MAX_LABELS:
        raise InputError(f"{most:,} samples x {settings.trials:,} trials is over the limit, {MAX_LABELS:,}. Use fewer.")


def corrupt(labels: Tensor, classes: int, eta: float, noise: str, seed: int, trials: int) -> Tensor:
    """(trials, n) labels, each redrawn with probability `eta`: from the "other" classes, or "uniform" over all."""
    noisy = labels.repeat(trials, 1)
    for trial, row in enumerate(noisy):
        generator = torch.Generator().manual_seed(derive_seed(seed, trial, 1))
        shifts = torch.randint(1 if noise == "other" else 0, classes, row.shape, generator=generator)
        row.add_(shifts * (torch.rand(row.shape, generator=generator) < eta)).remainder_(classes)
    return noisy


@dataclass(frozen=True)
class Trials:
    """Labelings and their classifiers' training predictions, (1 + trials, n) with the clean ones first."""

    learner: Learner
    labelings: Tensor
    predictions: Tensor
    test_predictions: Tensor
    eta: float
    conditioned: Conditioned | None = None

    @classmethod
    def run(cls, learner: Learner, settings: Settings) -> "Trials":
        noisy = corrupt(learner.labels, learner.classes, settings.eta, settings.noise, settings.seed, settings.trials)
        labelings = torch.cat([learner.labels[None], noisy])
        eta = settings.change_probability(learner.classes)
        if learner.fit_conditioned:
            predictions, test_predictions, estimates = learner.fit_conditioned(labelings, eta)
            return cls(learner, labelings, predictions, test_predictions, eta, estimates)
        predictions, (test_predictions,) = learner.fit(labelings, 1)
        return cls(learner, labelings, predictions, test_predictions, eta)

    def gaps(self, trials: int | None = None) -> Gaps:
        """The gaps from the first `trials` noisy trials, or from all trials if it is None."""
        return rrm_gaps(
            self.labelings[0],
            self.predictions[0],
            self.labelings[1:][:trials],
            self.predictions[1:][:trials],
            (self.test_predictions == self.learner.test_labels).double().mean().item(),
            self.learner.classes,
            self.eta,
            self.learner.bits,
        )

    def row(self, trials: int | None = None) -> dict[str, Any]:
        """The `gaps` as plain data, with the conditioned estimates if there are any."""
        gaps = self.gaps(trials)
        return asdict(gaps) | (conditioned.keys_of(self.conditioned.gaps(gaps, trials)) if self.conditioned else {})

    def by_class(self) -> dict[str, list[float]]:
        """Each class's size and four accuracies; NaN where it has no such samples."""
        labels, test_labels, classes = self.labelings[0], self.learner.test_labels, self.learner.classes

        def share(labels: Tensor, hits: Tensor, tries: Tensor) -> list[float]:
            hit, tried = (labels.bincount(x.double(), minlength=classes)[:classes] for x in (hits, tries))
            return (hit / tried).tolist()

        right, corrupted = self.predictions == labels, self.labelings != labels
        return {
            "samples": labels.bincount(minlength=classes).tolist(),
            "train": share(labels, right[0], torch.ones_like(labels)),
            "test": share(test_labels, self.test_predictions == test_labels, torch.ones_like(test_labels)),
            "train_eta": share(labels, right[1:].count_nonzero(0), torch.full_like(labels, len(right) - 1)),
            "ntrain_eta": share(labels, (right & corrupted).count_nonzero(0), corrupted.count_nonzero(0)),
        }
