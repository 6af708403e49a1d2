"""Notes and progress on standard error, from the first process only."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from tqdm.auto import tqdm

from ssl_framework.distributed import is_first_process

T = TypeVar("T")
_said: ContextVar[set[str]] = ContextVar("said")


def announce(message: str) -> None:
    """Print a line without tearing a progress bar."""
    said = _said.get(set())
    if is_first_process() and message not in said:
        tqdm.write(message, file=sys.stderr)
    said.add(message)


@contextmanager
def without_repeats() -> Iterator[None]:
    """Announce each line once, for work that may read the same files several times."""
    token = _said.set(set())
    try:
        yield
    finally:
        _said.reset(token)


def progress(items: Iterable[T], description: str) -> Iterable[T]:
    """Iterate under a progress bar that appears only if the work takes a while."""
    # A log file keeps every redraw, and can't follow the cursor to a second line.
    style: dict[str, Any] = {"mininterval": 0.2} if sys.stderr.isatty() else {"mininterval": 10.0, "position": 0}
    return tqdm(items, desc=description, delay=2, leave=False, disable=not is_first_process(), **style)
