"""The audit, of frozen features or of a whole procedure. The `RRMGaps` callback and the `rrm` command call it."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike

from ssl_framework.data import Split
from ssl_framework.data.groups import sketches_of
from ssl_framework.errors import InputError, require_between
from ssl_framework.evaluation.arrays import Arrays, Label
from ssl_framework.evaluation.diagnosis import Part, check_a_sample
from ssl_framework.evaluation.diagnosis.findings import names_of, verdict_of
from ssl_framework.evaluation.diagnosis.probe import better_penalty
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.folds import Folds, Rows
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.evaluation.rrm import experiments
from ssl_framework.evaluation.rrm.causes import causes, tries_penalties
from ssl_framework.evaluation.rrm.conditioned import SUFFIX, keys_of
from ssl_framework.evaluation.rrm.gaps import require_eta
from ssl_framework.evaluation.rrm.keeping import keeping
from ssl_framework.evaluation.rrm.measurements import Measurements
from ssl_framework.evaluation.rrm.settings import END_TO_END, Settings
from ssl_framework.evaluation.rrm.trials import (
    Procedure,
    Trials,
    as_classes,
    build_classifier,
    end_to_end,
    on_features,
    require_size,
)
from ssl_framework.types import CPU


@dataclass(frozen=True)
class Audit(Measurements):
    """An audit's result: its measurements, and the findings that follow from them. `as_dict` is what rrm.json holds."""

    @property
    def findings(self) -> list[str]:
        """The names of the findings, weightiest first. There are none when all is well."""
        return names_of(causes(self))

    @property
    def verdict(self) -> list[str]:
        """The findings in words."""
        return verdict_of(self.checks, causes(self))

    def as_dict(self) -> dict[str, Any]:
        names = (field.name for field in fields(self) if field.name not in ("gaps", "settings", "conditioned"))
        details = {name: getattr(self, name) for name in names}
        changed = self.settings.change_probability(len(self.classes))
        derived: dict[str, Any] = {"test_se": self.test_se, "vacuous": self.vacuous, "change_probability": changed}
        derived[f"vacuous{SUFFIX}"] = self.conditioned and self.is_vacuous(self.conditioned)
        found = {"findings": self.findings, "verdict": self.verdict}
        return asdict(self.gaps) | keys_of(self.conditioned) | derived | found | self.settings.recorded() | details


def rrm_audit(
    train_features: ArrayLike,
    train_labels: ArrayLike,
    test_features: ArrayLike,
    test_labels: ArrayLike,
    *,
    class_names: Sequence[str] | None = None,
    device: torch.device | str | None = None,
    sweep_eta: Sequence[float] = (),
    augmented_features: ArrayLike | None = None,
    copies: Sequence[int] = (),
    convergence: bool = False,
    random_labels: bool = False,
    margin: bool = False,
    refit: bool = False,
    checks: bool = True,
    images: tuple[Split, Split] | None = None,
    rows: Rows | None = None,
    **settings: Any,
) -> Audit:
    """Fit a simple classifier to clean and to noisy labels, and split its generalization gap into three.

    Args:
        train_features: (n, dim), as an array, memory map or tensor of any real type. It is streamed.
        train_labels: (n,) integers or strings. -1 means no label, unless it is part of a scale such as -1, 0, 1.
        test_features: (m, dim).
        test_labels: (m,).
        class_names: Names for labels that count from 0.
        device: Where to compute. By default a GPU if there is one.
        sweep_eta: Repeat the audit at these noise levels.
        augmented_features: (t, n, dim) features of augmented copies of the training images.
        copies: Repeat the audit with each of these numbers of augmented copies. By default 1 to t.
        convergence: Record the bounds as trials accumulate.
        random_labels: Fit fully random labels.
        margin: Compute the margin bound of Lemma F.1. Ridge only.
        refit: Run the procedure of Theorem 3.2. Ridge only.
        checks: Check the data for copies, shift and wrong labels, and try stronger ridge penalties.
        images: The labelled training and test images, whose pixels confirm copies.
        rows: Their groups, if those have been looked for already.
        settings: `eta` (0.05); `trials` (20); `noise`, "other" or "uniform"; `seed` (0); and `classifier`: "ridge" with
            its `penalty` (1e-4), or "linear" or "mlp" (with `hidden_dim`, 64), which take the fields of `Training`.
    """
    sweep_eta, copies = [float(eta) for eta in sweep_eta], [int(count) for count in copies]
    chosen = plan(sweep_eta, copies, margin or refit, **settings)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    arrays = Arrays.of(train_features, train_labels, test_features, test_labels, are_indices=class_names is not None)
    count, dim = arrays.train.values.shape
    classes = arrays.named(class_names)
    if augmented_features is not None or copies:
        augmented = torch.as_tensor([] if augmented_features is None else augmented_features)
        copies = copies or list(range(1, len(augmented) + 1))
        if augmented.shape[1:] != (count, dim) or len(augmented) < max(copies) or not augmented.sum(2).isfinite().all():
            shape = f"({max(copies, default='t')}, {count}, {dim})"
            raise InputError(f"augmented_features must be finite, with the shape {shape}.")
    require_size(count, len(classes), chosen, sweep_eta, copies)
    _require_images(images, arrays.train, arrays.test)

    classifier = build_classifier(arrays, chosen, device)
    learner = on_features(arrays, classifier)
    trials = Trials.run(learner, chosen)
    results = _experiments(trials, chosen, sweep_eta, convergence, random_runs=5 * random_labels)
    if copies:
        results["copies"] = experiments.sweep_copies(arrays, chosen, augmented, copies, device)
    if margin and isinstance(classifier, Ridge):
        results["margin"] = experiments.margin_bound(arrays, classifier, trials.eta)
    if refit and isinstance(classifier, Ridge):
        results["refit"] = experiments.refit_with_each_test_point(arrays, classifier, trials.labelings[1:])

    gaps, test_count = trials.gaps(), len(arrays.test.labels)
    conditioned = trials.conditioned.gaps(gaps) if trials.conditioned else None
    audit = Audit(gaps, chosen, count, test_count, dim, classes, learner.bits, trials.by_class(), results, conditioned)
    rows = rows or _rows_of(arrays.train, arrays.test, images, checks, device)
    audit = replace(audit, scored=_scored(trials, arrays.test, rows))
    if not checks:
        return audit
    if isinstance(classifier, Ridge) and tries_penalties(audit):
        better = better_penalty(classifier, arrays.train.labels, rows.common_groups()[:count], chosen.penalty)
        audit = replace(audit, better_penalty=better)
    return replace(audit, checks=_checked(arrays.train, arrays.test, images, trials, classes, rows, device))


def rrm_audit_procedure(
    procedure: Procedure,
    train_labels: ArrayLike,
    test_labels: ArrayLike,
    *,
    class_names: Sequence[str] | None = None,
    eta: float = 0.05,
    trials: int = 20,
    noise: str = "other",
    seed: int = 0,
    sweep_eta: Sequence[float] = (),
    convergence: bool = False,
    random_labels: bool = False,
    images: tuple[Split, Split] | None = None,
    keep: str | os.PathLike[str] | None = None,
) -> Audit:
    """The audit of an end-to-end training procedure, which runs once on the true labels and again for each trial.

    The other arguments are those of `rrm_audit`, and the same `seed` draws the same noise.

    Args:
        procedure: Takes a tensor of (n,) labels, trains on them from the start, and returns its (n,) predictions for
            the training samples and (m,) for the test samples. `ssl_framework.retraining` makes one.
        train_labels: (n,) classes, counted from 0.
        test_labels: (m,).
        random_labels: Train once more, on fully random labels.
        images: The training and test images, in which to look for copies.
        keep: A folder for each finished training's predictions, which a later call uses instead of training again.
            Only the labels are compared, so give another procedure or other data another folder.
    """
    sweep_eta = [float(level) for level in sweep_eta]
    chosen = replace(plan(sweep_eta, (), False, eta=eta, trials=trials, noise=noise, seed=seed), classifier=END_TO_END)
    most = math.inf if class_names is None else len(class_names)
    labels, test = as_classes("train_labels", train_labels, most), as_classes("test_labels", test_labels, most)
    if len(labels.unique()) < 2:
        raise InputError("The training labels have only one class. At least two are needed.")
    count = int(max(labels.max(), test.max())) + 1
    classes: list[Label] = list(range(count)) if class_names is None else [str(name) for name in class_names]
    require_size(len(labels), len(classes), chosen, sweep_eta, ())
    of_train, of_test = (Features(torch.empty(len(each), 0), each) for each in (labels, test))  # without columns
    _require_images(images, of_train, of_test)

    if keep is not None:
        procedure = keeping(procedure, Path(keep).expanduser(), len(classes), len(test))
    trainings = 1 + chosen.trials * len({chosen.eta, *sweep_eta}) + random_labels
    done = Trials.run(end_to_end(procedure, labels, test, len(classes), trainings), chosen)
    results = _experiments(done, chosen, sweep_eta, convergence, random_runs=int(random_labels))
    audit = Audit(done.gaps(), chosen, len(labels), len(test), None, classes, None, done.by_class(), results)
    audit = replace(audit, scored=_scored(done, of_test, rows := _rows_of(of_train, of_test, images, infers=True)))
    return replace(audit, checks=_checked(of_train, of_test, images, done, classes, rows)) if images else audit


def _rows_of(
    train: Features, test: Features, images: tuple[Split, Split] | None, infers: bool, device: torch.device = CPU
) -> Rows:
    rows = Rows.plain(torch.cat([train.labels, test.labels]), len(test.labels))
    given, seen = torch.zeros_like(rows.groups), rows.seen
    if images:
        given, seen = (torch.cat([side.column(name) for side in images]) for name in ("groups", "seen"))
    if not infers:
        return replace(rows, seen=seen).grouped(given, [])
    return replace(rows, seen=seen).grouped(
        given, [[train.values, test.values]], sketches_of(images or ()), device=device
    )


def _scored(trials: Trials, test: Features, rows: Rows) -> dict[str, Any]:
    split = Folds.as_split(rows)
    return split.accuracy(trials.test_predictions == test.labels.cpu())._asdict() | split.about()


def _require_images(images: tuple[Split, Split] | None, *splits: Features) -> None:
    if images and (given := [len(split) for split in images]) != (needed := [len(split.labels) for split in splits]):
        raise InputError(
            f"images must be two splits of {needed} labelled images, not {given}. Match them to the labels."
        )


def _checked(
    train: Features,
    test: Features,
    images: tuple[Split, Split] | None,
    trials: Trials,
    classes: Sequence[Label],
    rows: Rows,
    device: torch.device = CPU,
) -> dict[str, Any]:
    (of_train, of_test), hits = images or (None, None), trials.test_predictions == test.labels
    return check_a_sample(Part(train, of_train), Part(test, of_test, hits), classes, "test", rows, device)


def _experiments(
    trials: Trials, settings: Settings, etas: Sequence[float], convergence: bool, random_runs: int
) -> dict[str, Any]:
    """Run the experiments that work for any learner, including an end-to-end procedure."""
    results: dict[str, Any] = {}
    if etas:
        results["sweep_eta"] = experiments.sweep_eta(trials.learner, settings, etas)
    if convergence:
        results["convergence"] = experiments.sweep_trials(trials)
    if random_runs:
        results["random_labels"] = experiments.fit_random_labels(trials.learner, settings.seed, random_runs)
    return results


def plan(sweep_eta: Sequence[float], copies: Sequence[int], needs_ridge: bool, **settings: Any) -> Settings:
    """Check the settings before there are features, so that a mistake is found before any time is spent on encoding."""
    chosen = Settings.of(**settings)
    for eta in sweep_eta:
        require_eta(eta)
    for count in copies:
        require_between(1, 100, copies=count)
    if needs_ridge and chosen.classifier != "ridge":
        raise InputError("margin and refit are results about least squares. Use the ridge classifier for them.")
    return chosen
