"""The audit: the one function behind the `RRMGaps` callback and the `rrm` command."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ssl_framework.errors import InputError, require_between
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.evaluation.rrm import experiments
from ssl_framework.evaluation.rrm.gaps import Gaps
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.evaluation.rrm.trials import Trials, build_classifier, require_size
from ssl_framework.evaluation.task import Task


@dataclass(frozen=True)
class Audit:
    """An audit's result. `as_dict` is what rrm.json holds."""

    gaps: Gaps
    settings: Settings
    train_samples: int
    test_samples: int
    dim: int
    classes: list[Any]
    classifier_bits: int
    by_class: dict[str, list[float]]
    experiments: dict[str, Any]

    @property
    def test_se(self) -> float:
        """The test accuracy's sampling error, which the rationality gap shares and more trials don't lower."""
        return math.sqrt(self.gaps.test * (1 - self.gaps.test) / self.test_samples)

    @property
    def vacuous(self) -> bool:
        """Whether Theorem II's bound promises no more test accuracy than guessing the commonest class has."""
        return self.gaps.train - self.gaps.generalization_bound <= max(self.by_class["samples"]) / self.train_samples

    def as_dict(self) -> dict[str, Any]:
        details = {name: value for name, value in vars(self).items() if name not in ("gaps", "settings")}
        derived = {
            "test_se": self.test_se,
            "vacuous": self.vacuous,
            "change_probability": self.settings.change_probability(len(self.classes)),
        }
        return asdict(self.gaps) | derived | self.settings.recorded() | details


def rrm_audit(
    train_features: Any,
    train_labels: Any,
    test_features: Any,
    test_labels: Any,
    *,
    class_names: Sequence[str] | None = None,
    device: torch.device | str | None = None,
    sweep_eta: Sequence[float] = (),
    augmented_features: Any = None,
    copies: Sequence[int] = (),
    convergence: bool = False,
    random_labels: bool = False,
    margin: bool = False,
    refit: bool = False,
    **settings: Any,
) -> Audit:
    """Fit a simple classifier to clean and to noisy labels, and split its generalization gap into three.

    Args:
        train_features: (n, dim), as an array, memory map or tensor of any real type. It is streamed.
        train_labels: (n,) integers or strings. -1 means no label, unless the classes are -1 and 1.
        test_features: (m, dim).
        test_labels: (m,).
        class_names: Names for labels that count from 0.
        device: Where to compute. By default a GPU if there is one.
        sweep_eta: Repeat the audit at these noise levels.
        augmented_features: (t, n, dim) features of augmented copies of the training images.
        copies: Repeat the audit on so many of those copies. By default on 1 to t.
        convergence: Record the bounds as trials accumulate.
        random_labels: Fit fully random labels.
        margin: Compute the margin bound of Lemma F.1. Ridge only.
        refit: Run the procedure of Theorem 3.2. Ridge only.
        settings: `eta` (0.05); `trials` (20); `noise`, "other" or "uniform"; `seed` (0); and `classifier`: "ridge" with
            its `penalty` (1e-4), or "linear" or "mlp" (with `hidden_dim`, 64), which take the fields of `Training`.
    """
    sweep_eta, copies = [float(eta) for eta in sweep_eta], [int(count) for count in copies]
    chosen = plan(sweep_eta, copies, margin or refit, **settings)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    task = Task.of(train_features, train_labels, test_features, test_labels)
    count, dim = task.train.values.shape
    classes = task.named(class_names)
    if augmented_features is not None or copies:
        augmented = torch.as_tensor([] if augmented_features is None else augmented_features)
        copies = copies or list(range(1, len(augmented) + 1))
        if augmented.shape[1:] != (count, dim) or len(augmented) < max(copies) or not augmented.sum(2).isfinite().all():
            shape = f"({max(copies, default='t')}, {count}, {dim})"
            raise InputError(f"augmented_features must be finite, with the shape {shape}.")
    require_size(count, len(classes), chosen, sweep_eta, copies)

    classifier = build_classifier(task, chosen, device)
    trials = Trials.run(task, classifier, chosen)
    gaps, results = trials.gaps(), dict[str, Any]()
    if sweep_eta:
        results["sweep_eta"] = experiments.sweep_eta(task, classifier, chosen, sweep_eta)
    if copies:
        results["copies"] = experiments.sweep_copies(task, chosen, augmented, copies, device)
    if convergence:
        results["convergence"] = experiments.sweep_trials(trials)
    if random_labels:
        results["random_labels"] = experiments.fit_random_labels(task, classifier, chosen.seed)
    if margin and isinstance(classifier, Ridge):
        results["margin"] = experiments.margin_bound(task, classifier, trials.eta)
    if refit and isinstance(classifier, Ridge):
        results["refit"] = experiments.refit_with_each_test_point(task, classifier, trials.labelings[1:])

    test_count = len(task.test.labels)
    return Audit(gaps, chosen, count, test_count, dim, classes, trials.classifier_bits, trials.by_class(), results)


def plan(sweep_eta: Sequence[float], copies: Sequence[int], needs_ridge: bool, **settings: Any) -> Settings:
    """Check all that can be checked without features, so that a mistake costs no encoding."""
    chosen = Settings.of(**settings)
    for eta in sweep_eta:
        replace(chosen, eta=eta)
    for count in copies:
        require_between(1, 100, copies=count)
    if needs_ridge and chosen.classifier != "ridge":
        raise InputError("margin and refit are results about least squares. Use the ridge classifier for them.")
    return chosen
