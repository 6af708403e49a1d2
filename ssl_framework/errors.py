"""Errors that the user can mend. The command line prints them without a traceback."""

import difflib
import importlib
import math
import textwrap
from collections.abc import Collection, Iterable
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import ClassVar


class InputError(ValueError):
    """Bad input. The message names the cause and the fix."""


class DivergenceError(InputError):
    """Training has produced NaN or infinity and can't recover."""


class Spelling:
    """How a message spells what the user should type. This is Python's spelling; the command line has its own."""

    current: ClassVar["Spelling"]
    help = "The options are the arguments of the method, of ImageDataModule and of Lightning's Trainer."
    importing = "import the module that defines it"
    recipes = "list_recipes() lists the recipes."

    def setting(self, name: str, value: str = "") -> str:
        is_literal = value.isupper() or value.isdecimal() or value in ("True", "False")
        return f"`{name}={value if is_literal else repr(value)}`" if value else f"`{name}`"

    def resuming(self, checkpoint: Path) -> str:
        return f"call pretrain again with ckpt_path={str(checkpoint)!r}"


Spelling.current = Spelling()


def setting(name: str, value: str = "") -> str:
    """A setting's name for a message: an argument in Python, and a flag on the command line."""
    return Spelling.current.setting(name, value)


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest of `known`, with a space before it, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=cutoff)
    return f" Did you mean {' or '.join(repr(by_lower_case[match]) for match in near)}?" if near else ""


def require_known(kind: str, name: object, known: Collection[str], hint: str = "") -> None:
    """Refuse a name outside `known`, with near matches, and `hint` or else the whole list."""
    if not isinstance(name, str) or name not in known:
        hint = hint or f"Choose from: {', '.join(known)}."
        raise InputError(f"Unknown {kind} {name!r}.{did_you_mean(str(name), known)} {hint}")


def require_positive(**values: float | None) -> None:
    """Refuse any value that isn't a finite number above zero. None, for "unset", passes."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
            raise InputError(f"{name} must be a positive number, but is {value!r}. Set it above 0.")


def require_between(low: float, high: float = math.inf, /, **values: float | None) -> None:
    """Refuse any value that isn't a finite number in [low, high]. None, for "unset", passes."""
    for name, value in values.items():
        if value is not None and not (isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high):
            allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            raise InputError(f"{name} must be a number {allowed}, but is {value!r}.")


def require_format(what: object, found: int, newest: int) -> None:
    """Refuse a file that a later release wrote."""
    if found > newest:
        raise InputError(f"{what} has format {found}, and this version reads up to {newest}. Upgrade it.")


def import_extra(module: str, purpose: str, package: str | None = None) -> ModuleType:
    """Import an optional dependency, or say which `package` to install. By default it has the module's name."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        fix = f"Run: pip install {package or module}"
        raise InputError(f"{purpose} needs another package: {first_line(error)}. {fix}") from error


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return textwrap.shorten(lines[0], 240, placeholder=" ...").rstrip(".!") if lines else type(error).__name__
