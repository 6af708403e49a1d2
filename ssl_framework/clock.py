"""The clock of a time budget. It starts with the command, and stands still during downloads."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_stopped_seconds = 0.0
_command_start: ContextVar[float | None] = ContextVar("command_start", default=None)


def now() -> float:
    return time.monotonic() - _stopped_seconds


@contextmanager
def stopped() -> Iterator[None]:
    global _stopped_seconds
    before = now()
    try:
        yield
    finally:
        _stopped_seconds = time.monotonic() - before


@contextmanager
def counting() -> Iterator[None]:
    """Budgets within this block count from its start, so that they include the imports and opening the inputs."""
    earlier = _command_start.get()
    token = _command_start.set(now() if earlier is None else earlier)
    try:
        yield
    finally:
        _command_start.reset(token)


class Budget:
    """So many `minutes`, or None for no limit."""

    def __init__(self, minutes: float | None) -> None:
        start = _command_start.get()
        self.minutes, self.seconds = minutes, math.inf if minutes is None else 60 * minutes
        self._start = now() if start is None else start

    @property
    def spent(self) -> float:
        return now() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.spent


def in_words(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if (count := seconds / length) >= 1.5:
            return f"about {count:,.{1 if count < 10 else 0}f} {unit}"
    return f"about {max(2, round(seconds))} seconds"
