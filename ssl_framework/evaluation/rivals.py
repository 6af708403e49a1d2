"""A student beside its teacher, and beside that teacher on smaller images, which needs no training."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ssl_framework.backbones import Backbone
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


def shrunk_size(teacher: Backbone, speeds: Mapping[str, Mapping[str, Any]]) -> list[int] | None:
    """The size at which it takes about twice the student's time. None if it takes no more than that already."""
    lead = speeds[STUDENT]["images_per_second"] / speeds[TEACHER]["images_per_second"]
    size = scaled(teacher, math.sqrt(_SLOWER / lead))
    return size if min(size) < teacher.image_size else None


def opened_at(size: Size | None, encoder_at: Callable[[Size], Backbone]) -> Backbone | None:
    try:
        return None if size is None else encoder_at(size)
    except InputError:  # some networks have one size
        return None


def speeds_of(encoders: Mapping[str, Backbone]) -> dict[str, dict[str, Any]]:
    speeds = {}
    for name, encoder in encoders.items():
        with encoder.evaluating():
            speeds[name] = size_and_speed(encoder)
    return speeds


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
    if choice != TEACHER and against_teacher.outcome == "worse":
        advice = f"If the teacher is fast enough, use it. If not, {advice[0].lower()}{advice[1:]}"
    return [*lines, f"Against the teacher, the student has {against_teacher}. {advice}"]
