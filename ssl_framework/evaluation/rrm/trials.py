"""The clean experiment and the noisy ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ssl_framework.errors import InputError
from ssl_framework.evaluation.rrm.gaps import Gaps, rrm_gaps
from ssl_framework.evaluation.rrm.learners import Learner
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.seeding import derive_seed

MAX_LABELS = 200_000_000
"""Samples x trials. The audit holds about 60 bytes for each."""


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

    learner: Learner
    labelings: Tensor
    predictions: Tensor
    test_predictions: Tensor
    eta: float

    @classmethod
    def run(cls, learner: Learner, settings: Settings) -> "Trials":
        noisy = corrupt(learner.labels, learner.classes, settings.eta, settings.noise, settings.seed, settings.trials)
        labelings = torch.cat([learner.labels[None], noisy])
        predictions, (test_predictions,) = learner.fit(labelings, 1)
        return cls(learner, labelings, predictions, test_predictions, settings.change_probability(learner.classes))

    def gaps(self, trials: int | None = None) -> Gaps:
        """From the first so many noisy trials, or from all."""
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
