"""The clean experiment and the noisy ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ssl_framework.errors import InputError
from ssl_framework.evaluation.descent import Descent
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.evaluation.rrm.gaps import Gaps, rrm_gaps
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.evaluation.streaming import predict
from ssl_framework.evaluation.task import Task
from ssl_framework.seeding import derive_seed

Classifier = Ridge | Descent
MAX_LABELS = 200_000_000
"""Samples x trials. The audit holds about 60 bytes for each."""


def build_classifier(task: Task, settings: Settings, device: torch.device) -> Classifier:
    if settings.classifier == "ridge":
        return Ridge(task.train.values, len(task.classes), settings.penalty, device)
    hidden_dim = settings.hidden_dim if settings.classifier == "mlp" else None
    return Descent(task.train.values, len(task.classes), settings.training, hidden_dim, settings.seed, device)


def require_size(count: int, classes: int, settings: Settings, etas: Sequence[float], copies: Sequence[int]) -> None:
    """Refuse too few or too many samples, for the audit and for its sweeps."""
    gentlest = replace(settings, eta=min([settings.eta, *etas]))
    if count * gentlest.change_probability(classes) < 1:
        raise InputError(
            f"{count:,} training samples are too few: at eta = {gentlest.eta:g} a trial would corrupt less than one. "
            "Use more samples, or raise eta."
        )
    if (most := count * max(copies, default=1)) * settings.trials > MAX_LABELS:
        raise InputError(
            f"{most:,} samples x {settings.trials:,} trials is over the limit of {MAX_LABELS:,}. Use fewer of either."
        )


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

    task: Task
    labelings: Tensor
    predictions: Tensor
    test_predictions: Tensor
    eta: float
    classifier_bits: int

    @classmethod
    def run(cls, task: Task, classifier: Classifier, settings: Settings) -> "Trials":
        labels, classes = task.train.labels, len(task.classes)
        noisy = corrupt(labels, classes, settings.eta, settings.noise, settings.seed, settings.trials)
        labelings = torch.cat([labels[None], noisy])
        predictions: list[Tensor] = []
        for scorer in classifier.fit(labelings):
            if not predictions:
                test_predictions = predict(scorer, task.test.values)[0]
            predictions.append(predict(scorer, task.train.values))
        eta = settings.change_probability(classes)
        return cls(task, labelings, torch.cat(predictions), test_predictions, eta, 32 * classifier.parameters)

    def gaps(self, trials: int | None = None) -> Gaps:
        """From the first so many noisy trials, or from all."""
        return rrm_gaps(
            self.labelings[0],
            self.predictions[0],
            self.labelings[1:][:trials],
            self.predictions[1:][:trials],
            (self.test_predictions == self.task.test.labels).double().mean().item(),
            len(self.task.classes),
            self.eta,
            self.classifier_bits,
        )

    def by_class(self) -> dict[str, list[float]]:
        """Each class's size and four accuracies; NaN where it has no such samples."""
        labels, test_labels, classes = self.labelings[0], self.task.test.labels, len(self.task.classes)

        def share(labels: Tensor, hits: Tensor, tries: Tensor) -> list[float]:
            hit, tried = (labels.bincount(x.double(), minlength=classes)[:classes] for x in (hits, tries))
            return (hit / tried).tolist()

        right, corrupted = self.predictions == labels, self.labelings != labels
        return {
            "samples": labels.bincount().tolist(),
            "train": share(labels, right[0], torch.ones_like(labels)),
            "test": share(test_labels, self.test_predictions == test_labels, torch.ones_like(test_labels)),
            "train_eta": share(labels, right[1:].count_nonzero(0), torch.full_like(labels, len(right) - 1)),
            "ntrain_eta": share(labels, (right & corrupted).count_nonzero(0), corrupted.count_nonzero(0)),
        }
