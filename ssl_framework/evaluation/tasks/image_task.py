"""The tasks that give one answer for each image, from its pooled features."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ssl_framework.console import progress
from ssl_framework.evaluation.chunks import float64_device, with_room
from ssl_framework.evaluation.diagnosis import Part, check_a_sample, findings_of, names_of, verdict_of
from ssl_framework.evaluation.diagnosis.findings import trained_on
from ssl_framework.evaluation.features import Features, Labelled
from ssl_framework.evaluation.folds import CROSS_VALIDATED, Folds, Rows, folds
from ssl_framework.evaluation.geometry import rankme
from ssl_framework.evaluation.logistic import fit_logistic
from ssl_framework.evaluation.tasks.task import Answers, Evaluation, Score, Task, Tested
from ssl_framework.storage.plain_files import as_json
from ssl_framework.threads import threads_for
from ssl_framework.types import UNLABELLED

_ROWS_AT_ONCE = 4096


class ImageTask(Task):
    def fit(self, train: Features, rows: Rows, classes: int, device: torch.device, penalty: float | None = None) -> Any:
        """A head for `train`, whose labels are targets. It chooses its `penalty` if it isn't given one."""
        return fit_logistic(train, classes, penalty, device, rows.groups, rows.uneven)

    def predict(self, head: Any, values: Tensor) -> Tensor:
        chunks = values.split(_ROWS_AT_ONCE)
        return torch.cat([self.summary(head(chunk)).cpu() for chunk in chunks])

    def summary(self, outputs: Tensor) -> Tensor:
        """What `score` needs to know of a head's outputs for each row."""
        return outputs

    @abstractmethod
    def answers(self, outputs: Tensor, classes: Sequence[str]) -> Answers:
        """A batch of the head's outputs in words."""

    def details(self, basic: Evaluation, score: Score, train: Features, test: Features, rows: Rows) -> Evaluation:
        """`basic` with the task's further measures. `score` is that of the split as it stands."""
        return basic

    def evaluate(
        self, train: Features, test: Features, rows: Rows, classes: Sequence[str], seed: int, device: torch.device
    ) -> Evaluation:
        """Fit a head and score it. The labels of both sides are targets, and no choice is made on `test`."""
        head = self.fit(train, rows.subset(~rows.is_test), len(classes), device)
        predicted = self.predict(head, test.values)
        score = self.score(predicted, test.labels.cpu(), Folds.as_split(rows), seed)
        chosen = folds(rows, seed, may_pool=rows.has_few_tests())
        targets = torch.cat([train.labels, test.labels]).cpu()[chosen.scored]
        tested = Tested(self.out_of_fold(train, test, chosen, len(classes), device, head), targets, chosen)
        scores = {
            "headline": self.headline(tested, seed),
            self.metric: score.value,
            f"{self.metric}_interval": score.interval,
            "chance": score.baseline,
            "penalty": float(head.penalty),
            "rankme": rankme(test.values.to(float64_device(device))),
            "train_samples": len(train.labels),
            "test_samples": len(test.labels),
            "seed": seed,
            "classes": list(classes),
        }
        return self.details(Evaluation(scores, head, tested=tested), score, train, test, rows)

    def out_of_fold(
        self, train: Features, test: Features, chosen: Folds, classes: int, device: torch.device, head: Any
    ) -> Tensor:
        """What `predict` gives for each scored row in its fold. `head` is that of `train`, if it has been fitted."""
        rows, each, places = chosen.rows, [], []
        penalty = None if chosen.protocol == CROSS_VALIDATED or head is None else head.penalty
        for fold in progress(chosen.repeats[0], "Testing on new groups"):
            own = head
            if own is None or not torch.equal(fold.train, ~rows.is_test):
                own = self.fit(_rows_of(train, test, fold.train), rows.subset(fold.train), classes, device, penalty)
            places.append((fold.test & chosen.scored).nonzero()[:, 0])
            each.append(self.predict(own, _rows_of(train, test, fold.test & chosen.scored).values))
        return torch.cat(each)[torch.cat(places).argsort()]

    def assess(self, labelled: Labelled, seed: int, device: torch.device, checks: bool) -> Evaluation:
        """`evaluate` on a source's features, with the findings of the checks of its data."""
        splits = labelled.splits
        train = Features(labelled.train.values, self.targets(splits.train, splits))
        test = Features(labelled.test.values, self.targets(splits.val, splits))
        with threads_for(device := with_room(device, train.values)):
            evaluation = self.evaluate(train, test, labelled.rows, splits.classes, seed, device)
            facts = _check(labelled, evaluation.predictions, device) if checks else None
        found = findings_of(facts, [*self.doubts(evaluation.scores), *trained_on(evaluation.scores["headline"])])
        checked = {"findings": names_of(found), "verdict": verdict_of(facts, found), "checks": as_json(facts)}
        return replace(evaluation, scores=evaluation.scores | checked)


def _rows_of(train: Features, test: Features, which: Tensor) -> Features:
    """The marked rows of both, without a copy of the others."""
    first, second = which.tensor_split([len(train.labels)])
    return Features.join([train.rows(first), test.rows(second)]) if second.any() else train.rows(first)


def _check(labelled: Labelled, predictions: Tensor | None, device: torch.device) -> dict[str, Any]:
    """The checks of labels need one class for each image, so they are run only if there are `predictions` of those."""
    (train, test, splits, rows), (of_train, of_test) = labelled, labelled.readable_images() or (None, None)
    if predictions is None:
        train, test = (Features(values, torch.full_like(labels, UNLABELLED)) for values, labels in (train, test))
        return check_a_sample(Part(train, of_train), Part(test, of_test), [], splits.val_part, rows, device)
    tested = Part(test, of_test, predictions == test.labels)
    return check_a_sample(Part(train, of_train), tested, splits.classes, splits.val_part, rows, device)
