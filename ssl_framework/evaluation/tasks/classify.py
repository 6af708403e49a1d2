"""One class for each image: a linear classifier's accuracy, beside other measures of how well the classes separate."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.data import Split, Splits
from ssl_framework.evaluation.comparison import accuracy, wilson_interval
from ssl_framework.evaluation.features import Features, Labelled
from ssl_framework.evaluation.folds import held_out
from ssl_framework.evaluation.geometry import Classes
from ssl_framework.evaluation.knn import capped, knn_accuracy
from ssl_framework.evaluation.logistic import Logistic, require_classes
from ssl_framework.evaluation.tasks.task import Answers, Evaluation, Score, Task
from ssl_framework.seeding import share_of_each_class

LABEL_SHARES = (0.01, 0.1)
FEW_LABELS = 2000
KNN_K, KNN_TEMPERATURE = 200, 0.1
_ROWS_AT_ONCE = 4096
_MAX_MISTAKES = 48


class Classify(Task):
    metric, flag = "linear_top1", None

    def suits(self, splits: Splits) -> bool:
        return splits.label_sets is None

    def targets(self, split: Split, splits: Splits) -> Tensor:
        return split.labels

    def score(self, head: Logistic, test: Features, seed: int) -> Score:
        """Its parts are each image's top five classes, or fewer if the head was trained on fewer."""
        top = min(5, int(head.bias.isfinite().sum()))
        best = torch.cat([head(chunk).topk(top).indices for chunk in test.values.split(_ROWS_AT_ONCE)])
        best = best.to(test.labels.device)
        top1 = accuracy(best[:, 0] == test.labels)
        return Score(top1, wilson_interval(top1, len(best)), None, best)

    def answers(self, outputs: Tensor, classes: Sequence[str]) -> Answers:
        confidences, labels = outputs.softmax(1).cpu().max(1)
        return Answers([classes[label] for label in labels.tolist()], confidences.double().numpy())

    def details(self, basic: Evaluation, score: Score, train: Features, test: Features) -> Evaluation:
        head, best, (count, _) = basic.classifier, score.parts, basic.classifier.weight.shape
        confusion = (test.labels * count + best[:, 0]).bincount(minlength=count**2).view(count, count)
        by_class, tested = confusion.diag() / confusion.sum(1), Classes.of(test, count)
        ratios = tested.fisher_ratios().cpu()
        quantiles = ratios.quantile(ratios.new_tensor([0.25, 0.5, 0.75])).tolist() if len(ratios) else [math.nan] * 3
        scores = basic.scores | {
            "linear_top5": accuracy((best == test.labels[:, None]).any(1)),
            "balanced_accuracy": by_class.nanmean().item(),
            "knn_top1": knn_accuracy(train, test.to(head.weight.device), KNN_K, KNN_TEMPERATURE),
            "knn_settings": {"k": capped(KNN_K, train), "temperature": KNN_TEMPERATURE},
            "mean_classifier_top1": accuracy(Classes.of(train, count).predict(test.values) == test.labels),
            "within_class_variance": tested.within_class_variance(),
            "fisher_ratio": dict(zip(("lower_quartile", "median", "upper_quartile"), quantiles, strict=True)),
            "by_label_share": [
                *self._with_fewer_labels(head, train, test, basic.scores["seed"]),
                {"share": 1.0, "labels": len(train.labels), "linear_top1": score.value},
            ],
            "cross_validation": self._cross_validate(head, train, test, basic.scores["seed"]),
            "class_accuracy": by_class.tolist(),
            "confusion": confusion.tolist(),
        }
        mistakes = _mistakes(head, test, best[:, 0], basic.scores["classes"])
        return Evaluation(scores | _headline(scores, may_pool=True), head, ratios, best[:, 0].cpu(), mistakes)

    def assess(self, labelled: Labelled, seed: int, device: torch.device, checks: bool) -> Evaluation:
        evaluation = super().assess(labelled, seed, device, checks)
        may_pool = not {"leak", "copies", "shift"} & set(evaluation.scores["findings"])  # pooling would hide these
        return replace(evaluation, scores=evaluation.scores | _headline(evaluation.scores, may_pool))

    def _hits(self, like: Logistic, train: Features, test: Features) -> Tensor:
        """The hits of a new head, with the classes and the device of `like`."""
        head = self.fit(train, len(like.bias), like.bias.device)
        return self.score(head, test, 0).parts[:, 0] == test.labels

    def _with_fewer_labels(
        self, head: Logistic, train: Features, test: Features, seed: int
    ) -> Iterator[dict[str, float]]:
        top1, before = math.nan, None
        for share in progress(LABEL_SHARES, "Fewer labels"):
            kept = share_of_each_class(train.labels, share, seed)
            if before is None or not torch.equal(kept, before):  # in small classes, both shares keep one image
                top1, before = accuracy(self._hits(head, train.rows(kept), test)), kept
            yield {"share": share, "labels": int(kept.sum()), "linear_top1": top1}

    def _cross_validate(self, head: Logistic, train: Features, test: Features, seed: int) -> dict[str, Any] | None:
        """Cross-validate over all labelled images, if there are so few that the test split alone is unreliable."""
        if (count := len(train.labels) + len(test.labels)) >= FEW_LABELS:
            return None
        pooled = Features.join([train, test])
        folds = progress(held_out(pooled.labels, seed), "Cross-validating")
        top1 = accuracy(torch.cat([self._hits(head, pooled.rows(~held), pooled.rows(held)) for held in folds]))
        return {"linear_top1": top1, "interval": wilson_interval(top1, count), "samples": count}


TASK = Classify()


def evaluate_features(
    train: Features, test: Features, classes: Sequence[str], seed: int = 0, device: torch.device | None = None
) -> Evaluation:
    """Score frozen features whose labels index `classes`. No choice is made on `test`.

    The classifiers run on `device`, which then holds one copy of `train` at a time. By default it is the features' own.
    """
    require_classes(len(classes))
    return TASK.evaluate(train, test, classes, seed, device or train.values.device)


def _headline(scores: dict[str, Any], may_pool: bool) -> dict[str, Any]:
    """The cross-validated accuracy if there is one, since a small test split alone can be far off."""
    if may_pool and scores["cross_validation"]:
        return {"headline": scores["cross_validation"] | {"protocol": "cross-validated"}}
    tested = {"interval": scores["linear_top1_interval"], "samples": scores["test_samples"], "protocol": "test split"}
    return {"headline": {"linear_top1": scores["linear_top1"]} | tested}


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
