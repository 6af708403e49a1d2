"""One switch for `torch.compile`. It compiles functions and never wraps a module, so no key of a checkpoint changes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch

from ssl_framework.console import announce
from ssl_framework.errors import first_line

P = ParamSpec("P")
T = TypeVar("T")

_IS_ON = ContextVar("compiling", default=False)


@contextmanager
def compiling(device: torch.device, enabled: bool = True) -> Iterator[None]:
    """Inside, each `compilable` function runs compiled, if `device` has a compiler."""
    token = _IS_ON.set(enabled and has_compiler(device))
    try:
        yield
    finally:
        _IS_ON.reset(token)


def compilable(any_shape: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Marks a function. It is compiled for each shape of its arguments, or with `any_shape` once for many."""

    def mark(function: Callable[P, T]) -> Callable[P, T]:
        compiled = cache(lambda: torch.compile(function, dynamic=None if any_shape else False))

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return (compiled() if _IS_ON.get() else function)(*args, **kwargs)

        return call

    return mark


@cache
def has_compiler(device: torch.device) -> bool:
    announce("Compiling. The first steps can take minutes.")
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(2, device=device))
    except Exception as error:  # each backend reports a missing tool with a type of its own
        cause = first_line(getattr(error, "inner_exception", error))
        announce(f"Going on without compilation, which needs a C++ compiler, and Triton on a GPU: {cause}.")
        return False
    return True
