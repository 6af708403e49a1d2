"""What `evaluate` gives for images that can have several classes at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ssl_framework.evaluation import Evaluation
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.reports import formats
from ssl_framework.reports.evaluation import Mistake, TaskScores

HEADER = ("Class", "Training images", "Test images", "Chance", "Average precision")
_PRINTED = 20


@dataclass(frozen=True, eq=False, repr=False)
class MultiLabelScores(TaskScores):
    """The result of `evaluate` on multi-label data, with the keys of evaluation.json. It serves as a classifier."""

    encoder: str
    data: str
    split: str
    image_size: int
    mean_average_precision: float
    mean_average_precision_interval: list[float]
    chance: float
    penalty: float
    rankme: float
    train_samples: int
    test_samples: int
    seed: int
    classes: list[str]
    class_average_precision: list[float]
    class_train_images: list[int]
    class_test_images: list[int]
    findings: list[str]
    verdict: list[str]
    checks: dict[str, Any] | None
    _evaluation: Evaluation
    _fitted: Fitted | None
    _mistakes: list[Mistake]
    multi_label: bool = True

    def _text(self) -> str:
        rows = list(self._rows())
        more = f"\nevaluation.json has the other {len(rows) - _PRINTED:,} classes." * (len(rows) > _PRINTED)
        table = formats.text_table(HEADER, rows[:_PRINTED])
        return f"{formats.paragraphs([self._headline()])}\n{table}{more}\n{formats.paragraphs(self.verdict)}\n"

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", f"{self.encoder} on {self.data}")
        yield from formats.findings((self._headline(), *self.verdict))
        yield formats.table(HEADER, self._rows())

    def _headline(self) -> str:
        (low, high), absent = self.mean_average_precision_interval, self.class_test_images.count(0)
        return (
            f"Mean average precision: {self.mean_average_precision:.1%} (95% interval {100 * low:.1f} to "
            f"{100 * high:.1f}), where chance is {self.chance:.1%}. A logistic regression for each of "
            f"{len(self.classes):,} classes was fitted to {self.train_samples:,} training images, and scored on "
            f"{self.test_samples:,} {self.split} images."
        ) + f" The mean leaves out the classes that no {self.split} image has ({absent:,})." * bool(absent)

    def _rows(self) -> Iterator[list[str]]:
        columns = self.classes, self.class_train_images, self.class_test_images, self.class_average_precision
        for name, train, test, precision in zip(*columns, strict=True):
            scores = ["", ""] if math.isnan(precision) else [f"{test / self.test_samples:.1%}", f"{precision:.1%}"]
            yield [name, f"{train:,}", f"{test:,}", *scores]
