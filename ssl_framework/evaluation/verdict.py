"""Whether training improved an encoder, as verdict.json records it."""

import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from ssl_framework.errors import InputError, first_line
from ssl_framework.evaluation import rivals
from ssl_framework.evaluation.folds import CROSS_VALIDATED
from ssl_framework.evaluation.intervals import Difference
from ssl_framework.evaluation.judge import Judge
from ssl_framework.evaluation.protocols import in_words
from ssl_framework.evaluation.tasks import DEFAULT, task_named
from ssl_framework.storage.plain_files import write_json

FORMAT = 1
FILE = "verdict.json"
_OUTCOMES = {
    "better": "The trained encoder is better than its start",
    "worse": "The trained encoder is worse than its start",
    "unclear": "It is unclear whether the trained encoder is better than its start",
}


@dataclass(frozen=True)
class Verdict:
    """The accuracy of a linear probe on an encoder, before and after training.

    If the classes are `uneven`, its figures are balanced accuracies, but for `plain`.

    Attributes:
        start: The accuracy before the first step.
        end: The accuracy after the last step, on the same folds.
        interval: The 95% interval of `end` - `start`.
        outcome: "better" or "worse" if the interval excludes 0, and otherwise "unclear".
        images: The number of labelled images that were scored.
        trained_on: How many of those an encoder was trained on, counting the others of their groups.
        teacher: The teacher's accuracy, if there was a teacher.
        teacher_interval: The 95% interval of `end` - `teacher`.
        kept_step: If the run kept its best encoder, the step of that, which `end` then describes. 0 is the start.
        last: In that case, the accuracy after the last step.
        step: The step at which the verdict was made.
        baseline: The score of ignoring the image.
        plain: With uneven classes, the plain accuracies of the start, of the end, and of ignoring the image.
        beats_baseline: Whether `end` is clearly above `baseline`.
        scored: The protocol and the groups, with the keys of the `headline` in evaluation.json.
        rivals: With a teacher: the size, speed and score of the student, of the teacher and of the shrunk teacher.
        task: For regress, segment and anomaly, the figures are R², mIoU and image AUROC, and not accuracies.
    """

    start: float
    end: float
    interval: tuple[float, float]
    outcome: str
    images: int
    trained_on: int = 0
    teacher: float | None = None
    teacher_interval: tuple[float, float] | None = None
    kept_step: int | None = None
    last: float | None = None
    step: int | None = None
    baseline: float | None = None
    uneven: bool = False
    plain: tuple[float, float, float] | None = None
    beats_baseline: bool | None = None
    scored: dict[str, Any] | None = None
    rivals: dict[str, dict[str, Any]] | None = field(default=None, compare=False)
    task: str = DEFAULT.name

    @classmethod
    def of(cls, start: Tensor, end: Tensor, teacher: Tensor | None, judge: Judge, step: int) -> "Verdict":
        """From the judge's `predictions`."""
        gain, after, about, plain = judge.difference(end, start), judge.score(end), judge.folds.about(), None
        if judge.task is DEFAULT and (last := judge.folds.accuracy(end)).uneven:
            plain = judge.folds.accuracy(start).accuracy, last.accuracy, last.baseline
        return cls(
            judge.score(start).value,
            after.value,
            gain[1:],
            gain.outcome,
            about["samples"],
            about["trained_on"],
            None if teacher is None else judge.score(teacher).value,
            None if teacher is None else judge.difference(end, teacher)[1:],
            step=step,
            baseline=after.baseline,
            uneven=plain is not None,
            plain=plain,
            beats_baseline=after.interval[0] > after.baseline,
            scored=about,
            task=judge.task.name,
        )

    @classmethod
    def read(cls, folder: Path) -> "Verdict | None":
        if not (file := folder / FILE).is_file():
            return None
        try:
            saved, names = json.loads(file.read_bytes()), {each.name for each in fields(cls)}
            values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in saved.items()}
            return cls(**{name: values[name] for name in values.keys() & names})
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}. Delete it, or restore it.") from error

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, {"format": FORMAT, **asdict(self)})

    def sentences(self) -> list[str]:
        gain = Difference(self.end - self.start, *self.interval)
        lines = [f"{_OUTCOMES[self.outcome]}: {self.start:.1%} before and {self.end:.1%} after, {gain}."]
        if self.kept_step == 0:
            lines = [f"Training didn't beat the starting encoder, so the run keeps that. It has {self.start:.1%}."]
            lines.append(f"The encoder of the last step has {self.last:.1%}.")
        elif self.kept_step:
            lines.append(f"The run keeps the encoder of step {self.kept_step:,}. No image scores a step that it chose.")
        if self.teacher is not None and self.teacher_interval:
            gap = Difference(self.end - self.teacher, *self.teacher_interval)
            advice = " If its size and speed suit you, use the teacher." if gap.outcome == "worse" else ""
            plain = f"The teacher has {self.teacher:.1%}. Against it, the trained encoder has {gap}.{advice}"
            lines += rivals.in_words(self.rivals, gap) if self.rivals else [plain]
        if self.baseline is not None:
            doubt = "" if self.beats_baseline else ", and the run's encoder isn't clearly above that"
            lines.append(f"Ignoring the image scores {self.baseline:.1%}{doubt}.")
        is_crossed = not self.scored or self.scored["protocol"] == CROSS_VALIDATED
        figures = f"a linear probe's {'balanced ' * self.uneven}accuracies"
        if self.task != DEFAULT.name:
            figures = f"the standard probe's {task_named(self.task).title}"
        lines.append(
            f"These are {figures}"
            f"{' in cross-validation' * is_crossed} on {self.images:,} labelled images, "
            "with 95% intervals."
        )
        if self.plain:
            text = "The classes are uneven. Plain accuracy is {:.1%} before, {:.1%} after and {:.1%} by guessing."
            lines.append(text.format(*self.plain))
        lines += in_words(self.scored) if self.scored else []
        if self.trained_on:
            lines.append(
                f"The run trained on {self.trained_on:,} of these images or on their groups, so new images may "
                "score much lower."
            )
        if self.outcome != "better" and self.kept_step != 0:
            is_worse = self.outcome == "worse"
            lines.append("Keep the starting encoder." if is_worse else "More labels or a longer run may settle it.")
        return lines

    def __str__(self) -> str:
        return "Verdict: " + "\n  ".join(self.sentences())
