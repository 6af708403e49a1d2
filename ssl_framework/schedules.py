"""Schedules are functions of the step, so they have no state to save."""

import math
from collections.abc import Sequence

from ssl_framework.errors import InputError, require_between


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


def warmup_cosine(step: int, total: float, warmup: int) -> float:
    """A factor that rises linearly to 1 over `warmup` steps, and falls along a cosine to 0 at `total`."""
    if step < warmup:
        return (step + 1) / warmup
    return cosine((step - warmup) / max(total - warmup, 1), 1.0, 0.0)


def warmup_staircase(step: int, total: float, warmup: int, milestones: Sequence[float], decay: float) -> float:
    """A factor that rises linearly to 1, and is multiplied by `decay` at each milestone, a fraction of `total`."""
    if step < warmup:
        return (step + 1) / warmup
    return decay ** sum(step >= milestone * total for milestone in milestones)
