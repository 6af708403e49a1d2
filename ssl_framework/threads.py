"""Keeps small operations off torch's pool of threads. On busy cores, each would wait for a thread that has none."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import torch

_set_aside: ContextVar[int | None] = ContextVar("set_aside", default=None)


def cores() -> int:
    """How many threads torch may use outside `one_thread`."""
    return _set_aside.get() or torch.get_num_threads()


@contextmanager
def one_thread() -> Iterator[None]:
    before, token = torch.get_num_threads(), _set_aside.set(cores())
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _set_aside.reset(token)


def threads_for(device: torch.device) -> AbstractContextManager[None]:
    """If a GPU does the large products, only small operations are left for the host."""
    return one_thread() if device.type == "cuda" else nullcontext()
