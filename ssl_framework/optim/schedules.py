"""Schedules are functions of the step, so they have no state to save."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ssl_framework.errors import InputError, require_between, require_positive


class Progress(NamedTuple):
    """How far a run is, in optimiser steps. The default is a run that has ended."""

    step: float = 1
    total: float = 1
    steps_per_epoch: float = 1

    @property
    def share(self) -> float:
        return min(1.0, self.step / self.total)

    def ramp(self, epochs: float, at_most: float = 0.5) -> float:
        """Rises from 0 to 1 within the first `epochs`, or within the share `at_most` of the run if that is sooner."""
        steps = min(epochs * self.steps_per_epoch, at_most * self.total) if epochs else 0
        return min(1.0, self.step / steps) if steps else 1.0


class Ramp(NamedTuple):
    """A value that goes linearly from `start` to `end` in the first `epochs`, or in half of a shorter run."""

    start: float
    end: float
    epochs: float

    @classmethod
    def of(cls, name: str, given: float | Sequence[float], epochs: float, below: float = math.inf) -> "Ramp":
        """From an argument that is a positive constant or [start, end]."""
        ends = [given, given] if isinstance(given, int | float) else list(given)
        require_between(0, **{f"The epochs of {name}": epochs})
        if len(ends) != 2 or max(ends) >= below:
            raise InputError(f"{name} is one number or [start, end], below {below:g}, but is {given}.")
        require_positive(**{name: min(ends)})
        return cls(ends[0], ends[1], epochs)

    def __call__(self, progress: Progress) -> float:
        return self.start + (self.end - self.start) * progress.ramp(self.epochs)


def cosine(progress: float, start: float, end: float) -> float:
    """Half a cosine from `start`, at progress 0, to `end`, at 1 and after."""
    return end + (start - end) * (1 + math.cos(math.pi * min(progress, 1.0))) / 2


def decay_ends(decay: float | Sequence[float]) -> tuple[float, float]:
    """The start and end of an EMA decay that was given as a constant or as both."""
    ends = [decay, decay] if isinstance(decay, int | float) else list(decay)
    if len(ends) != 2:
        raise InputError(f"The EMA decay is one number or [start, end], but is {decay}.")
    for end in ends:
        require_between(0, 1, ema_decay=end)
    return ends[0], ends[1]


def warmup_cosine(step: float, total: float, warmup: int, end: float = 0.0) -> float:
    """A factor that rises linearly to 1 over `warmup` steps, and falls along a cosine to `end` at `total`."""
    if step < warmup:
        return (step + 1) / warmup
    return cosine((step - warmup) / max(total - warmup, 1), 1.0, end)


def warmup_staircase(step: float, total: float, warmup: int, milestones: Sequence[float], decay: float) -> float:
    """A factor that rises linearly to 1, and is multiplied by `decay` at each milestone, a fraction of `total`."""
    if step < warmup:
        return (step + 1) / warmup
    return decay ** sum(step >= milestone * total for milestone in milestones)
