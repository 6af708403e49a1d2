"""One class for each image: a linear classifier's accuracy, beside other measures of how well the classes separate."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.data import Split, Splits
from ssl_framework.data.groups import named_groups
from ssl_framework.data.targets import CLASSIFY
from ssl_framework.errors import InputError
from ssl_framework.evaluation.diagnosis.findings import Finding, against_guessing
from ssl_framework.evaluation.features import Features, require_finite
from ssl_framework.evaluation.folds import CROSS_VALIDATED, Folds, Rows
from ssl_framework.evaluation.geometry import Classes
from ssl_framework.evaluation.imbalance import Accuracy
from ssl_framework.evaluation.intervals import Difference, accuracy, paired_difference
from ssl_framework.evaluation.knn import capped, knn_accuracy
from ssl_framework.evaluation.logistic import Logistic, require_classes
from ssl_framework.evaluation.tasks.image_task import ImageTask
from ssl_framework.evaluation.tasks.task import Answers, Evaluation, Score
from ssl_framework.seeding import share_of_each_class
from ssl_framework.types import UNLABELLED

LABEL_SHARES = (0.01, 0.1)
KNN_K, KNN_TEMPERATURE = 200, 0.1
_MAX_MISTAKES = 48


class Classify(ImageTask):
    name, metric, title, flag = CLASSIFY, "linear_top1", "Accuracy", None

    def suits(self, splits: Splits) -> bool:
        return splits.label_sets is None and splits.targets is None

    def targets(self, split: Split, splits: Splits) -> Tensor:
        return split.labels

    def summary(self, outputs: Tensor) -> Tensor:
        """Each image's top five classes. One that the head never saw is `UNLABELLED`."""
        top = outputs.topk(min(5, outputs.shape[1]))
        return top.indices.where(top.values > -math.inf, UNLABELLED)

    def score(self, predicted: Tensor, targets: Tensor, folds: Folds, seed: int) -> Score:
        more = folds.accuracy(predicted[:, 0] == targets)._asdict()
        return Score(more.pop("accuracy"), more.pop("interval"), more.pop("baseline"), more)

    def difference(
        self, ours: Tensor, theirs: Tensor, targets: Tensor, folds: Folds, seed: int, encoders: int = 2
    ) -> Difference:
        hits, others = ours[:, 0] == targets, theirs[:, 0] == targets
        return paired_difference(hits, others, folds.tested.groups, None, folds.widening(among=encoders))

    def doubts(self, scores: dict[str, Any]) -> Iterator[Finding]:
        headline = scores["headline"] | {"accuracy": scores["headline"][self.metric]}
        return against_guessing(Accuracy(*(headline[name] for name in Accuracy._fields)), scores["classes"])

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> Answers:
        confidences, labels = outputs.softmax(1).cpu().max(1)
        return {"classes": [classes[label] for label in labels.tolist()], "confidences": confidences.tolist()}

    def details(self, basic: Evaluation, score: Score, train: Features, test: Features, rows: Rows) -> Evaluation:
        head, headline, count = basic.classifier, basic.scores["headline"], len(basic.classifier.bias)
        best = self.predict(head, test.values).to(test.labels.device)
        confusion = (test.labels * count + best[:, 0]).bincount(minlength=count**2).view(count, count)
        by_class, tested = confusion.diag() / confusion.sum(1), Classes.of(test, count)
        on_device = test.to(head.weight.device)
        by_means = Classes.of(train, count).predict(on_device.values)
        ratios = tested.fisher_ratios().cpu()
        quantiles = ratios.quantile(ratios.new_tensor([0.25, 0.5, 0.75])).tolist() if len(ratios) else [math.nan] * 3
        crossed = {name: headline[name] for name in ("linear_top1", "interval", "samples")}
        scores = {name: value for name, value in basic.scores.items() if name != "chance"} | {
            "linear_top5": accuracy((best == test.labels[:, None]).any(1)),
            "balanced_accuracy": by_class.nanmean().item(),
            "knn_top1": knn_accuracy(train, on_device, KNN_K, KNN_TEMPERATURE),
            "knn_settings": {"k": capped(KNN_K, train), "temperature": KNN_TEMPERATURE},
            "mean_classifier_top1": accuracy(by_means == on_device.labels),
            "within_class_variance": tested.within_class_variance(),
            "fisher_ratio": dict(zip(("lower_quartile", "median", "upper_quartile"), quantiles, strict=True)),
            "by_label_share": [
                *self._with_fewer_labels(head, train, test, rows.subset(~rows.is_test), basic.scores["seed"]),
                {"share": 1.0, "labels": len(train.labels), "linear_top1": score.value},
            ],
            "cross_validation": crossed if headline["protocol"] == CROSS_VALIDATED else None,
            "class_accuracy": by_class.tolist(),
            "confusion": confusion.tolist(),
        }
        return Evaluation(
            scores, head, ratios, best[:, 0].cpu(), _mistakes(head, test, best[:, 0], basic.scores["classes"])
        )

    def _with_fewer_labels(
        self, like: Logistic, train: Features, test: Features, rows: Rows, seed: int
    ) -> Iterator[dict[str, float]]:
        top1, before = math.nan, None
        for share in progress(LABEL_SHARES, "Fewer labels"):
            kept = share_of_each_class(rows.labels, share, seed)
            if before is None or not torch.equal(kept, before):  # in small classes, both shares keep one image
                head = self.fit(train.rows(kept), rows.subset(kept), len(like.bias), like.bias.device)
                top1, before = accuracy(self.predict(head, test.values)[:, 0] == test.labels.cpu()), kept
            yield {"share": share, "labels": int(kept.sum()), "linear_top1": top1}


TASK = Classify()


def evaluate_features(
    train: Features,
    test: Features,
    classes: Sequence[str],
    seed: int = 0,
    device: torch.device | None = None,
    groups: ArrayLike | None = None,
) -> Evaluation:
    """Score frozen features whose labels index `classes`. No choice is made on `test`.

    The classifiers run on `device`, which then holds one copy of `train` at a time. By default it is the features' own.
    `groups` names the group of each training row, and then of each test row. By default they are inferred.
    """
    require_classes(len(classes))
    require_finite("The encoder", train, test)
    rows = Rows.plain(torch.cat([train.labels, test.labels]), len(test.labels))
    given = None if groups is None else named_groups(np.asarray(groups).tolist())
    if given is not None and len(given) != len(rows):
        raise InputError(
            f"There are {len(given):,} groups for {len(rows):,} training and test rows. Give one for each."
        )
    given, device = torch.zeros_like(rows.groups) if given is None else given, device or train.values.device
    rows = rows.grouped(given, [[train.values, test.values]], device=device)
    return TASK.evaluate(train, test, rows, classes, seed, device)


def _mistakes(head: Logistic, test: Features, guesses: Tensor, classes: Sequence[str]) -> list[tuple[int, list[str]]]:
    """The test rows that the head gets most confidently wrong."""
    (wrong,) = test.labels.ne(guesses).nonzero(as_tuple=True)
    confidences = head(test.values[wrong]).softmax(1).cpu().amax(1)
    mistakes = []
    for place in confidences.argsort(descending=True, stable=True)[:_MAX_MISTAKES].tolist():
        row = int(wrong[place])
        guess = f"taken for {classes[int(guesses[row])]} ({confidences[place]:.0%})"
        mistakes.append((row, [classes[int(test.labels[row])], guess]))
    return mistakes
