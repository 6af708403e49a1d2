"""Cheaper passes early in a run: smaller images, and fewer of a transformer's patches."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

_STAGES = ((0.5, 1.0), (0.8, 0.5))  # up to this share of the run, this much of the shortcuts is taken
_SMALLEST = 8


class Shortcuts(NamedTuple):
    """The share of an image's sides that is kept, and the share of its patches that is dropped."""

    side: float = 1.0
    dropped: float = 0.0

    def at(self, share: float) -> "Shortcuts":
        """They fade out in steps, since each shape needs kernels and a graph of its own."""
        taken = next((taken for end, taken in _STAGES if share < end), 0.0)
        return Shortcuts(1 - taken * (1 - self.side), taken * self.dropped)

    def shrunk(self, side: int, patch: int) -> int:
        """In whole patches."""
        return side if self.side == 1 else min(side, patch * max(2, round(max(_SMALLEST, side * self.side) / patch)))


NO_SHORTCUTS = Shortcuts()
_TAKEN = ContextVar("shortcuts", default=NO_SHORTCUTS)


def shortcuts_taken() -> Shortcuts:
    return _TAKEN.get()


@contextmanager
def taking(shortcuts: Shortcuts) -> Iterator[None]:
    """Within this block, a `Backbone` in training mode takes these shortcuts to its pooled features."""
    token = _TAKEN.set(shortcuts)
    try:
        yield
    finally:
        _TAKEN.reset(token)
