"""Whether training improved an encoder, as verdict.json records it."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from ssl_framework.errors import InputError, first_line
from ssl_framework.evaluation.comparison import Difference, accuracy, paired_difference
from ssl_framework.evaluation.folds import FOLDS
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
    """The cross-validated accuracy of a linear probe on an encoder, before and after training.

    Attributes:
        start: The accuracy before the first step.
        end: The accuracy after the last step, on the same folds.
        interval: The 95% interval of `end` - `start`.
        outcome: "better" or "worse" if the interval excludes 0, and otherwise "unclear".
        images: The number of labelled images that were used.
        trained_on: How many of those the run trained on, without their labels.
        teacher: The teacher's accuracy, if there was a teacher.
        teacher_interval: The 95% interval of `end` - `teacher`.
        kept_step: If the run kept its best encoder, the step of that, which `end` then describes. 0 is the start.
        last: In that case, the accuracy after the last step.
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

    @classmethod
    def of(cls, start: Tensor, end: Tensor, teacher: Tensor | None, trained_on: int) -> "Verdict":
        """From the results of `cross_validated_hits`."""
        gain = paired_difference(end, start)
        taught = (None, None) if teacher is None else (accuracy(teacher), paired_difference(end, teacher)[1:])
        return cls(accuracy(start), accuracy(end), gain[1:], gain.outcome, end.shape[1], trained_on, *taught)

    @classmethod
    def read(cls, folder: Path) -> "Verdict | None":
        if not (file := folder / FILE).is_file():
            return None
        try:
            saved, names = json.loads(file.read_bytes()), {field.name for field in fields(cls)}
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
            lines.append(
                f"The run keeps the encoder of step {self.kept_step:,}. To be fair to the start, each fold was scored "
                "with the step that the other folds chose."
            )
        if self.teacher is not None and self.teacher_interval:
            gap = Difference(self.end - self.teacher, *self.teacher_interval)
            advice = " If its size and speed suit you, use the teacher." if gap.outcome == "worse" else ""
            lines.append(f"The teacher has {self.teacher:.1%}. Against it, the trained encoder has {gap}.{advice}")
        lines.append(
            f"These are a linear probe's accuracies in {FOLDS}-fold cross-validation on {self.images:,} labelled "
            "images, with 95% intervals."
        )
        if self.trained_on:
            lines.append(
                f"The run trained on {self.trained_on:,} of these images, without their labels, so new images may "
                "score lower."
            )
        if self.outcome != "better" and self.kept_step != 0:
            is_worse = self.outcome == "worse"
            lines.append("Keep the starting encoder." if is_worse else "More labels or a longer run may settle it.")
        return lines

    def __str__(self) -> str:
        return "Verdict: " + "\n  ".join(self.sentences())
