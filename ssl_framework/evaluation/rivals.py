"""A student beside its teacher, and beside that teacher on smaller images, which needs no training."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ssl_framework.backbones import Backbone
from ssl_framework.distributed import from_all_ranks
from ssl_framework.errors import InputError
from ssl_framework.evaluation.intervals import Difference
from ssl_framework.evaluation.ranking import size_and_speed
from ssl_framework.types import Size, in_pixels

STUDENT, TEACHER, SHRUNK = "student", "teacher", "shrunk teacher"
_SLOWER = 2.0
_TIE = 0.01


def scaled(encoder: Backbone, factor: float) -> list[int]:
    """Its shape times `factor`, in whole patches."""
    unit = encoder.patch_size if encoder.patch_size > 1 else 16 if encoder.image_size * factor >= 64 else 4
    return [unit * max(1, round(side * factor / unit)) for side in encoder.shape]


def rivals_of(
    student: Backbone, teacher: Backbone, teacher_at: Callable[[Size], Backbone] | None
) -> tuple[dict[str, Backbone], dict[str, dict[str, Any]]]:
    """The teacher, and its form that takes about twice the student's time if that is smaller. Then all their speeds.

    Every rank must call this.
    """
    speeds, rivals = {STUDENT: _speed_of(student), TEACHER: _speed_of(teacher)}, {TEACHER: teacher}
    lead = speeds[STUDENT]["images_per_second"] / speeds[TEACHER]["images_per_second"]
    size = scaled(teacher, math.sqrt(_SLOWER / lead))
    if teacher_at and min(size) < teacher.image_size and (shrunk := opened_at(size, teacher_at)):
        shrunk.framing = teacher.framing
        rivals[SHRUNK], speeds[SHRUNK] = shrunk, _speed_of(shrunk.to(teacher.mean))
    return rivals, speeds


def opened_at(size: Size, encoder_at: Callable[[Size], Backbone]) -> Backbone | None:
    try:
        return encoder_at(size)
    except InputError:  # some networks have one size
        return None


def _speed_of(encoder: Backbone) -> dict[str, Any]:
    with encoder.evaluating():
        return from_all_ranks(size_and_speed(encoder))[0]


def choice_among(rivals: Mapping[str, Mapping[str, Any]], against_teacher: Difference) -> str:
    """The name of the one to use, if speed matters. Each has a `score` and its `images_per_second`."""
    student, teacher = rivals[STUDENT], rivals[TEACHER]
    if teacher["images_per_second"] >= student["images_per_second"] and against_teacher.mean < 0:
        return TEACHER
    return SHRUNK if SHRUNK in rivals and rivals[SHRUNK]["score"] > student["score"] + _TIE else STUDENT


def in_words(rivals: Mapping[str, Mapping[str, Any]], against_teacher: Difference) -> list[str]:
    lines = [
        f"The {name} has {each['score']:.1%} at {in_pixels(each['image_size'])}, "
        f"and encodes {each['images_per_second']:,.0f} images a second."
        for name, each in rivals.items()
    ]
    advice = {
        TEACHER: "Use the teacher, which is no slower.",
        SHRUNK: "Use the shrunk teacher, unless you need the student's speed.",
        STUDENT: "Use the student.",
    }[choice := choice_among(rivals, against_teacher)]
    low, high = rivals.get(SHRUNK, {}).get("interval", (0, 0))
    doubt = f" These labels can't tell the student from the {SHRUNK}." * (choice != TEACHER and low < 0 < high)
    if choice != TEACHER and (against_teacher.outcome == "worse" or against_teacher.mean < -2 * _TIE):
        advice = f"If the teacher is fast enough, use it. If not, {advice[0].lower()}{advice[1:]}"
    return [*lines, f"Against the teacher, the student has {against_teacher}. {advice}{doubt}"]
