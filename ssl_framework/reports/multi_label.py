"""What `evaluate` gives for images that can have several classes at once."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ssl_framework.evaluation import Evaluation
from ssl_framework.evaluation.folds import CROSS_VALIDATED
from ssl_framework.evaluation.protocols import in_words
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.reports import formats
from ssl_framework.reports.evaluation import Mistake, TaskScores
from ssl_framework.reports.groups import Group, groups_html
from ssl_framework.types import Size

HEADER = ("Class", "Training images", "Test images", "Chance", "Average precision")
_PRINTED = 20


@dataclass(frozen=True, eq=False, repr=False)
class MultiLabelScores(TaskScores):
    """The result of `evaluate` on multi-label data, with the keys of evaluation.json. It serves as a classifier."""

    encoder: str
    data: str
    split: str
    image_size: Size
    headline: dict[str, Any]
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
    _groups: list[Group]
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
        yield from groups_html(self._groups)

    def _headline(self) -> str:
        headline, absent = self.headline, self.class_test_images.count(0)
        (low, high), is_crossed = headline["interval"], headline["protocol"] == CROSS_VALIDATED
        how = (
            f"cross-validated on {headline['samples']:,}"
            if is_crossed
            else f"scored on {headline['samples']:,} {self.split}"
        )
        sentences = [
            f"Mean average precision: {headline['mean_average_precision']:.1%} (95% interval {100 * low:.1f} to "
            f"{100 * high:.1f}), where chance is {headline['baseline']:.1%}. A logistic regression for each of "
            f"{len(self.classes):,} classes was {how} images.",
            *in_words(headline),
            f"The table is for {self.train_samples:,} training and {self.test_samples:,} {self.split} images.",
        ]
        if absent and not is_crossed:
            sentences.append(f"The mean leaves out the classes that no {self.split} image has ({absent:,}).")
        return " ".join(sentences)

    def _rows(self) -> Iterator[list[str]]:
        columns = self.classes, self.class_train_images, self.class_test_images, self.class_average_precision
        for name, train, test, precision in zip(*columns, strict=True):
            scores = ["", ""] if math.isnan(precision) else [f"{test / self.test_samples:.1%}", f"{precision:.1%}"]
            yield [name, f"{train:,}", f"{test:,}", *scores]
