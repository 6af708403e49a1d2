"""What `evaluate` gives for a regression, a segmentation or anomalies."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ssl_framework.data.targets import ANOMALY
from ssl_framework.evaluation.folds import CROSS_VALIDATED
from ssl_framework.evaluation.protocols import in_words
from ssl_framework.evaluation.tasks import task_named
from ssl_framework.reports import formats
from ssl_framework.reports.details import Details
from ssl_framework.reports.evaluation import TaskScores
from ssl_framework.reports.groups import groups_html
from ssl_framework.types import Size, in_pixels


def unscored(task: str) -> str:
    needed = "both normal and anomalous images" if task == ANOMALY else "more labelled images"
    return f"There is no score. To measure one, give {needed} to test on."


class ProbeScores(TaskScores):
    """The result of `evaluate` for those tasks, with the keys of evaluation.json as attributes. `predict` takes it.

    Attributes:
        score: R², mIoU or image AUROC on new images, as a fraction.
        interval: Its 95% interval.
        baseline: The score of ignoring the image.
        headline: The same figures, with the task's further ones and with how they were measured.
    """

    task: str
    score: float
    interval: list[float]
    baseline: float
    headline: dict[str, Any]
    image_size: Size | None
    findings: list[str]
    _probe: str
    _details: Details

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        rows = [["This encoder", formats.with_interval(self.score, self.interval)]]
        return ["On new images", task_named(self.task).title], [
            *rows,
            ["Baseline: ignoring the image", f"{self.baseline:.1%}"],
        ]

    def _setup(self) -> str:
        size = f", with the encoder at {in_pixels(self.image_size)}" if self.image_size else ""
        how = "cross-validated on {:,}" if self.headline["protocol"] == CROSS_VALIDATED else "measured on {:,} held-out"
        scored = [
            f"Its score is {how.format(self.headline['samples'])} images.",
            *in_words(self.headline),
            "Ranges are 95% intervals.",
        ]
        return " ".join(
            [f"The probe is a {self._probe}{size}.", *([unscored(self.task)] if math.isnan(self.score) else scored)]
        )

    def _text(self) -> str:
        table = "" if math.isnan(self.score) else formats.text_table(*self._table())
        return (
            "\n".join(
                [formats.paragraphs([self._setup()]), table, self._details.text(), formats.paragraphs(self.verdict)]
            ).rstrip()
            + "\n"
        )

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", f"{self.encoder} on {self.data}")
        yield from formats.findings(self.verdict)
        yield "" if math.isnan(self.score) else formats.table(*self._table())
        yield formats.note(self._setup())
        yield from self._details.html()
        yield from groups_html(self._groups)
