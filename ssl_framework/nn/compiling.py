"""Compilation. It wraps no module, so the keys of a checkpoint never change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch

from ssl_framework.console import announce
from ssl_framework.errors import first_line

P = ParamSpec("P")
T = TypeVar("T")

_IS_ON = ContextVar("compiling", default=False)
_MOST_CASES = 64


@contextmanager
def compiling(device: torch.device, enabled: bool = True) -> Iterator[None]:
    """Within this block, `compilable` functions run compiled if `device` has a compiler."""
    token = _IS_ON.set(is_on := enabled and has_compiler(device))
    try:
        # Each network, view and size is a case of its own, and past the limit torch would stop compiling.
        with torch._dynamo.config.patch(recompile_limit=_MOST_CASES) if is_on else nullcontext():
            yield
    finally:
        _IS_ON.reset(token)


def compilable(any_shape: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let `compiling` compile a function: once for each shape of its arguments, or with `any_shape` once for all.

    `nn.Module.compile` covers only `forward`, not feature maps or views, and a `Target`'s copy would be uncompiled.
    """

    def mark(function: Callable[P, T]) -> Callable[P, T]:
        compiled = cache(lambda: torch.compile(function, dynamic=None if any_shape else False))

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            is_outermost = not torch.compiler.is_compiling() and _IS_ON.get()
            return (compiled() if is_outermost else function)(*args, **kwargs)

        return call

    return mark


@cache
def has_compiler(device: torch.device) -> bool:
    advice = " Leave it out on a CPU, where training has been slower with it in our runs." * (device.type == "cpu")
    announce(f"Compiling. The first steps can take minutes.{advice}")
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(2, device=device))
    except Exception as error:  # each backend reports a missing tool with a type of its own
        cause = first_line(getattr(error, "inner_exception", error))
        announce(f"Going on without compilation, which needs a C++ compiler, and Triton on a GPU: {cause}.")
        return False
    return True
