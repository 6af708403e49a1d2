"""The result of `learn`: as text, as learning.json and as a page."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ssl_framework.data import Split
from ssl_framework.data.targets import ANOMALY
from ssl_framework.evaluation import rivals
from ssl_framework.evaluation.folds import CROSS_VALIDATED
from ssl_framework.evaluation.intervals import Difference
from ssl_framework.evaluation.protocols import in_words
from ssl_framework.evaluation.saved_classifier import Fitted
from ssl_framework.evaluation.tasks import DEFAULT, task_named
from ssl_framework.evaluation.tasks.patch_task import PatchTask
from ssl_framework.reports import formats
from ssl_framework.reports.details import Details
from ssl_framework.reports.evaluation import Mistake, TaskScores
from ssl_framework.reports.pictures import thumbnail_of
from ssl_framework.reports.probe_scores import unscored
from ssl_framework.storage.locations import Place
from ssl_framework.storage.plain_files import as_text, write_csv
from ssl_framework.storage.user_files import discard
from ssl_framework.types import Size, in_pixels

LABEL_NEXT = "label_next.csv"
_PICTURED, _IMAGES_PER_CLASS = 24, 5


@dataclass(frozen=True, eq=False, repr=False)
class Model(TaskScores):
    """The result of `learn`, with the keys of learning.json as attributes. `predict` and `export` take it.

    Attributes:
        score: On new images, as a fraction: the accuracy, mean average precision, R², mIoU or image AUROC.
        interval: Its 95% interval.
        baseline: The score of ignoring the image.
        plain: The score of `evaluate`'s probe on the same folds, with the encoder at `plain_size`.
        gain_interval: The 95% interval of `score` - `plain`.
        balanced: If the classes are uneven: the mean accuracy over the classes, of the model and of the plain probe.
        scored: The protocol and the groups, with the keys of the `headline` in evaluation.json.
        figures: The task's further figures, such as the mean absolute error or each class's IoU.
        choices: The `look` at the images, the `head`, and each part's share of the `features`.
        image_size: That of the images that the model takes.
        label_next: The unlabelled images that are most worth labelling, best first.
        rivals: For a student: the size, speed and score of it, of its teacher and of the shrunk teacher.
        teacher_interval: For a student: the 95% interval of its score minus its teacher's.
    """

    encoder: str
    data: str
    task: str
    score: float
    interval: list[float]
    baseline: float
    plain: float
    gain_interval: list[float]
    balanced: list[float] | None
    scored: dict[str, Any]
    choices: dict[str, Any]
    image_size: Size
    plain_size: Size
    labelled_images: int
    classes: list[str]
    seed: int
    figures: dict[str, Any]
    _fitted: Fitted
    _details: Details
    unlabelled_images: int = 0
    label_next: list[str] = field(default_factory=list)
    rivals: dict[str, dict[str, Any]] | None = None
    teacher_interval: list[float] | None = None
    _pictures: list[Mistake] = field(default_factory=list)

    def save(self, out: Place) -> None:
        """Write learning.json, learning.html, label_next.csv and classifier/ to a folder."""
        folder = self._write_with_classifier(out, "learning", "Model")
        if self.label_next:
            write_csv(
                folder / LABEL_NEXT, ["path", "label"], ([as_text(p), ""] for p in self.label_next), self.label_next
            )
        else:
            discard(folder / LABEL_NEXT)

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        header, probe = (
            ["On new images", task_named(self.task).title],
            "probe" if self.task == ANOMALY else "linear probe",
        )
        rows = [
            ["This model", formats.with_interval(self.score, self.interval)],
            [
                f"Plain {probe}{' of the teacher' * bool(self.rivals)} at {in_pixels(self.plain_size)}",
                f"{self.plain:.1%}",
            ],
            ["Baseline: ignoring the image", f"{self.baseline:.1%}"],
        ]
        if not self.balanced:
            return header, rows
        balanced = (*self.balanced, 1 / (len(self.classes) - self.scored["unscored_classes"]))
        return [*header, "Balanced"], [[*row, f"{each:.1%}"] for row, each in zip(rows, balanced, strict=True)]

    def _findings(self) -> Iterator[str]:
        gain = Difference(self.score - self.plain, *self.gain_interval)
        if math.isnan(self.score):
            yield unscored(self.task)
            return
        if self.rivals and self.teacher_interval:
            gap = Difference(self.score - self.rivals[rivals.TEACHER]["score"], *self.teacher_interval)
            yield " ".join(rivals.in_words(self.rivals, gap))
        elif gain.mean <= 0:
            yield f"This model gained nothing over the plain probe: {gain}."
        elif gain.outcome == "better":
            yield f"This model beats the plain probe by {gain}."
        else:
            yield f"This model is ahead of the plain probe by {gain}, which could be chance."
        is_crossed = self.scored["protocol"] == CROSS_VALIDATED
        if is_crossed and self.task == DEFAULT.name and self.labelled_images < _IMAGES_PER_CLASS * len(self.classes):
            yield (
                "Each fold lacks much of a class this small, so the score and the confidences may be far too low. "
                f"Label {_IMAGES_PER_CLASS} or more images of each class."
            )
        if self.interval[0] <= self.baseline:
            yield "It isn't clearly better than ignoring the image. Label more images, or try a larger size."
        if self.scored["trained_on"]:
            yield f"The encoder was trained on {self.scored['trained_on']:,} scored images, which flatters it."

    def _setup(self) -> str:
        uses_them = "self-trained" in self.choices["head"] or self.rivals is not None
        task, head = task_named(self.task), self.choices["head"]
        classes = f" in {len(self.classes):,} classes" * bool(self.classes)
        learnt = f"{self.labelled_images:,} {'normal images' if self.task == ANOMALY else f'labelled images{classes}'}"
        learnt += f" and {self.unlabelled_images:,} unlabelled images" * uses_them
        is_crossed, count = self.scored["protocol"] == CROSS_VALIDATED, self.scored["samples"]
        chooses = is_crossed and not isinstance(task, PatchTask)
        how = f"cross-validated on {count:,} images" if is_crossed else f"measured on {count:,} held-out images"
        sentences = [
            f"The model is a {head}{' classifier' * (not task.head)} on {self.choices['look']}, from {learnt}.",
            f"Its score is {how}{', and each fold made its own choices' * chooses}.",
        ]
        return " ".join(
            [*sentences, *in_words(self.scored), "Ranges are 95% intervals."][: 1 if math.isnan(self.score) else None]
        )

    def _text(self) -> str:
        table = "" if math.isnan(self.score) else formats.text_table(*self._table())
        details = f"\n{text}" if (text := self._details.text()) else ""
        return f"{formats.paragraphs([self._setup()])}\n{table}\n{formats.paragraphs(self._findings())}\n{details}"

    def _html(self) -> Iterator[str]:
        yield formats.text("h2", f"{self.encoder} on {self.data}")
        yield from formats.findings(self._findings())
        yield "" if math.isnan(self.score) else formats.table(*self._table())
        yield formats.note(self._setup())
        yield from self._details.html()
        shares = sorted(self.choices["features"].items(), key=lambda pair: -pair[1])
        rows = ([name.capitalize(), f"{share:.1%}"] for name, share in shares)
        if shares:
            yield formats.folded("The features that it uses", formats.table(["Part of the encoder", "Share"], rows))
        if self._pictures:
            yield formats.text("h3", "Label these next")
            yield formats.note(
                f"Each is typical of images that the model is unsure of. {LABEL_NEXT} has {len(self.label_next)}."
            )
            yield formats.gallery(self._pictures)


def pictured(images: Split) -> list[Mistake]:
    name_of = images.namer("unlabelled")
    return [(thumbnail_of(images, row), [Path(name_of(row)).name]) for row in range(min(_PICTURED, len(images)))]
