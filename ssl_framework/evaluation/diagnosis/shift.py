"""Whether test images differ from training images: in how well they are classified, and in their features."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.evaluation.arrays import Label
from ssl_framework.evaluation.ridge import Ridge
from ssl_framework.seeding import seeded_permutation
from ssl_framework.types import UNLABELLED

# A difference counts if it is both significant and large enough to matter.
FALSE_ALARMS = 0.005
MIN_DROP, MIN_CLASS_DROP, MIN_AUC = 0.05, 0.15, 0.8
_GIVEN_DISTINCT = 0.05  # where the images are known to differ, a drop needs less evidence
_ALIKE = 0.7
_MIN_IMAGES, _MAX_IMAGES = 5, 5000
_PENALTY = 0.3


class Side(NamedTuple):
    """One split's features and labels, and whether the probe, which hasn't seen them, classifies each correctly."""

    values: Tensor
    labels: Tensor
    hits: Tensor

    def rows(self, which: Tensor) -> "Side":
        return Side(*(column[which] for column in self))


def measure_shift(train: Side, test: Side, classes: Sequence[Label]) -> dict[str, Any]:
    """The comparison of two splits, overall and `by_class`, as docs/reference/findings.md describes it."""
    shared = sorted((set(train.labels.tolist()) & set(test.labels.tolist())) - {UNLABELLED})
    by_class, chances = [], []
    for label in progress(shared, "Comparing the splits"):
        ours, theirs = train.rows(train.labels == label), test.rows(test.labels == label)
        told_apart = _told_apart(ours, theirs, FALSE_ALARMS / len(shared))
        by_class.append({"class": classes[label]} | _accuracies(ours.hits, theirs.hits) | told_apart)
        chances.append(_chance_of_so_few(ours.hits, theirs.hits))
    aucs = sorted(row["auc"] for row in by_class if not math.isnan(row["auc"]))
    most_are_alike = len(aucs) > 1 and aucs[(len(aucs) - 1) // 2] < _ALIKE
    for row, chance in zip(by_class, chances, strict=True):
        has_dropped = row["drop"] >= MIN_CLASS_DROP and chance < (
            _GIVEN_DISTINCT if row["distinct"] else FALSE_ALARMS / len(shared)
        )
        row["shifted"] = has_dropped or (row["distinct"] and most_are_alike)

    overall = _pooled(by_class) | _told_apart(train, test, FALSE_ALARMS)
    allowed = _GIVEN_DISTINCT if overall["distinct"] else FALSE_ALARMS
    has_dropped = overall["drop"] >= MIN_DROP and _tail(overall["drop"] / overall["drop_se"]) < allowed
    is_shifted = has_dropped or any(row["shifted"] for row in by_class) if by_class else overall["distinct"]
    return overall | {"shifted": is_shifted, "by_class": by_class}


def _accuracies(held_out: Tensor, test: Tensor) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, hits in (("held_out", held_out), ("test", test)):
        row |= {name: int(hits.sum()) / len(hits), f"{name}_se": math.sqrt(_variance(hits) / len(hits))}
    # If the splits are alike, they share one accuracy. A few images that all happen to be right would hide their error.
    if_alike = math.sqrt(_variance(torch.cat([held_out, test])) * (1 / len(held_out) + 1 / len(test)))
    row |= {
        "drop": row["held_out"] - row["test"],
        "drop_se": max(if_alike, math.hypot(row["held_out_se"], row["test_se"])),
    }
    return {"train_images": len(held_out), "test_images": len(test)} | row


def _variance(hits: Tensor) -> float:
    """That of one hit. The accuracy is pulled a little towards a half, so that it is never 0."""
    pulled = (int(hits.sum()) + 0.5) / (len(hits) + 1)
    return pulled * (1 - pulled)


def _pooled(by_class: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Both accuracies with the test split's mix of classes, so that a different mix alone isn't a shift."""
    pooled: dict[str, Any] = {name: sum(row[name] for row in by_class) for name in ("train_images", "test_images")}
    for name in ("held_out", "test", "drop"):
        means, errors = ([row[key] * row["test_images"] for row in by_class] for key in (name, f"{name}_se"))
        total = pooled["test_images"] or math.nan
        pooled |= {name: sum(means) / total, f"{name}_se": math.hypot(*errors) / total}
    return pooled


def _told_apart(train: Side, test: Side, false_alarms: float) -> dict[str, Any]:
    """The area under the ROC curve of a linear classifier that guesses a left-out image's split within its class."""
    ours, theirs = (side.rows(seeded_permutation(len(side.labels), 0)[:_MAX_IMAGES]) for side in (train, test))
    values, labels = torch.cat([ours.values, theirs.values]), torch.cat([ours.labels, theirs.labels])
    _, classes, sizes = (labels * (labels != UNLABELLED).all()).unique(return_inverse=True, return_counts=True)
    has_mates = sizes[classes] > 1
    is_test = (torch.arange(len(labels)) >= len(ours.labels))[has_mates]
    if min(m := int((~is_test).sum()), n := int(is_test.sum())) < _MIN_IMAGES:
        return {"auc": math.nan, "auc_se": math.nan, "distinct": False}
    scores = _left_out_scores(values[has_mates], is_test.double(), classes[has_mates]).round(decimals=9)
    ordered = scores[:m].sort().values
    wins = sum(torch.searchsorted(ordered, scores[m:], right=right).sum().item() for right in (False, True)) / 2
    # Mann and Whitney's variance for splits that are alike, doubled since each image also helps to score the others.
    auc, error = wins / (m * n), math.sqrt(2 * (m + n + 1) / (12 * m * n))
    return {"auc": auc, "auc_se": error, "distinct": auc >= MIN_AUC and _tail((auc - 0.5) / error) < false_alarms}


def _left_out_scores(values: Tensor, targets: Tensor, classes: Tensor) -> Tensor:
    """What its features add to each row's prediction, by ridge regression on the others with intercepts by class.

    A row is left out of its class's means too. Otherwise those would give its split away, the more so in a small class.
    """

    def of_class(columns: Tensor) -> Tensor:
        own = classes.to(columns.device)
        sums = columns.new_zeros(int(own.max()) + 1, columns.shape[1]).index_add_(0, own, columns)
        return sums[own] / own.bincount()[own, None]

    values = values - of_class(values)
    ridge, sizes = Ridge(values, 2, _PENALTY), classes.bincount()[classes].double()
    (scorer,), shares = ridge.fit(targets.long()[None]), of_class(targets[:, None])[:, 0]
    fitted = scorer(values)[:, 0, 1].cpu().double() - targets.mean() + shares
    leverage = ridge.own_leverage - 1 / len(values) + 1 / sizes
    return (fitted - leverage * targets) / (1 - leverage) - (sizes * shares - targets) / (sizes - 1)


def _tail(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def _chance_of_so_few(held_out: Tensor, test: Tensor) -> float:
    """Fisher's exact test: the chance of at most this many hits among the test images, if the splits are alike."""
    total, hits, drawn = len(held_out) + len(test), int(held_out.sum() + test.sum()), len(test)

    def log_choose(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    counts = range(max(0, drawn - (total - hits)), int(test.sum()) + 1)
    ways = (log_choose(hits, k) + log_choose(total - hits, drawn - k) - log_choose(total, drawn) for k in counts)
    return sum(map(math.exp, ways))
