"""The paper's further experiments. Each returns plain data for rrm.json and the figures."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.evaluation.arrays import Arrays
from ssl_framework.evaluation.chunks import score_chunks
from ssl_framework.evaluation.features import Features
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.evaluation.rrm.settings import Settings
from ssl_framework.evaluation.rrm.trials import Learner, Trials, build_classifier, corrupt, on_features

Rows = list[dict[str, Any]]


def sweep_eta(learner: Learner, settings: Settings, etas: Sequence[float]) -> Rows:
    """Figure D.1: the gaps and bounds at each noise level."""
    return [
        {"eta": eta, **Trials.run(learner, replace(settings, eta=eta)).row()}
        for eta in progress(sorted(set(etas)), "Noise levels")
    ]


def sweep_copies(
    arrays: Arrays, settings: Settings, augmented: Tensor, counts: Sequence[int], device: torch.device
) -> Rows:
    """Figure 5: the gaps from the first t of the (copies, n, dim) `augmented` features. Each copy has its own noise."""
    rows = []
    for count in progress(sorted(set(counts)), "Augmented copies"):
        larger = replace(arrays, train=Features(augmented[:count].flatten(0, 1), arrays.train.labels.repeat(count)))
        trials = Trials.run(on_features(larger, build_classifier(larger, settings, device)), settings)
        rows.append({"copies": count, **trials.row()})
    return rows


def sweep_trials(trials: Trials) -> Rows:
    """Figure D.2: the gaps and bounds from the first 2, 3, ... trials, in about ten steps."""
    total = len(trials.labelings) - 1
    changed = (trials.labelings[1:] != trials.labelings[0]).any(1)
    counts = sorted({round(total ** (step / 12)) for step in range(3, 13)})
    counts = [count for count in counts if changed[:count].any()]
    return [{"trials": count, **trials.row(count)} for count in progress(counts, "Trials")]


def fit_random_labels(learner: Learner, seed: int, runs: int) -> dict[str, float]:
    """Table D.1: how much of a random labeling the classifier fits, and its accuracy on the real test labels."""
    labelings = corrupt(learner.labels, learner.classes, 1.0, "uniform", seed, runs)
    train, test = learner.fit(labelings, runs)
    fitted, tested = (train == labelings).double().mean().item(), (test == learner.test_labels).double().mean().item()
    return {"train": fitted, "test": tested, "chance": 1 / learner.classes, "runs": runs}


def margin_bound(arrays: Arrays, ridge: Ridge, eta: float) -> dict[str, Any]:
    """Lemma F.1: Train(eta) >= p - 4 eta / gamma^2, where the share p is classified correctly with margin gamma.

    The proof needs only that the fit shrinks the noise vector, which holds for ridge as it does for a projection.
    """
    (scorer,), labels = ridge.fit(arrays.train.labels[None]), arrays.train.labels
    margins = torch.empty(len(labels), dtype=torch.float64)
    for rows, scores in score_chunks(scorer, arrays.train.values):
        scores, label = scores[:, 0].cpu(), labels[rows, None]
        margins[rows] = scores.gather(1, label)[:, 0] - scores.scatter(1, label, -torch.inf).amax(1)
    gammas = torch.arange(1, 151, dtype=torch.float64) / 100
    shares = 1 - torch.searchsorted(margins.sort().values, gammas).double() / len(labels)
    bounds = shares - 4 * eta / gammas**2
    best = bounds.argmax()
    top = {"train_eta_bound": max(bounds[best].item(), 0.0), "gamma": gammas[best].item(), "share": shares[best].item()}
    return top | {"curve": {"gamma": gammas.tolist(), "share": shares.tolist(), "bound": bounds.tolist()}}


def refit_with_each_test_point(arrays: Arrays, ridge: Ridge, noisy_labelings: Tensor) -> dict[str, float]:
    """Theorem 3.2: add a test point with a random label to a noisy training set, refit, and predict it.

    For ridge the refit is a rank-one update that adds the point's leverage to that label's score, so the mean over
    all labels is exact. The standardisation and the penalty stay those of the training set.
    """
    features, labels = arrays.test
    leverage = ridge.leverage(features)
    plain = refitted = 0.0
    for scorer in ridge.fit(noisy_labelings):
        for rows, scores in score_chunks(scorer, features):
            scores = scores.cpu()  # (rows, trials, classes)
            top, prediction = scores.max(2, keepdim=True)
            drawn_label_wins = scores + leverage[rows, None, None] > top
            outcomes = torch.where(drawn_label_wins, torch.arange(ridge.classes), prediction)
            refitted += (outcomes == labels[rows, None, None]).count_nonzero().item() / ridge.classes
            plain += (prediction == labels[rows, None, None]).count_nonzero().item()
    tries = len(labels) * len(noisy_labelings)
    return {"test_refitted": refitted / tries, "test_eta": plain / tries}
