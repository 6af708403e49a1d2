"""Groups of options that are declared once, and that functions take as flat keywords. This imports no torch.

A group is a `TypedDict` or a dataclass, and an option is one of its fields with a description:

    image_size: Annotated[int | None, "The side of the images. By default the encoder's own."]

A default other than None follows the description:

    trials: Annotated[int, "The number of noisy trials.", 20]
"""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, NamedTuple, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

from ssl_framework.errors import did_you_mean

P = ParamSpec("P")
T = TypeVar("T")


class Option(NamedTuple):
    type: Any
    help: str
    default: Any = None


def options_of(*groups: type) -> dict[str, Option]:
    hints = {name: hint for group in groups for name, hint in get_type_hints(group, include_extras=True).items()}
    return {name: Option(*get_args(hint)) for name, hint in hints.items() if get_origin(hint) is Annotated}


def given(keywords: Mapping[str, Any], group: type) -> dict[str, Any]:
    """The `keywords` that belong to `group` and aren't None."""
    return {name: keywords[name] for name in options_of(group) if keywords.get(name) is not None}


def takes(*groups: type) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Make a function's `**keywords` the options of `groups`. Other keywords are refused.

    They show in its signature and at the end of its docstring, which must end with `Args`. An option that the caller
    leaves out is passed with its default, or is absent if that is None.
    """
    options = options_of(*groups)
    defaults = {name: option.default for name, option in options.items() if option.default is not None}

    def declare(function: Callable[P, T]) -> Callable[P, T]:
        signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
        *own, _ = signature.parameters.values()
        more = [
            inspect.Parameter(name, keyword, default=default, annotation=kind | None if default is None else kind)
            for name, (kind, _, default) in options.items()
        ]
        signature = signature.replace(parameters=[*own, *more])

        @wraps(function)
        def checked(*args: P.args, **keywords: P.kwargs) -> T:
            if unknown := next((name for name in keywords if name not in signature.parameters), None):
                near = did_you_mean(unknown, signature.parameters)
                raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {unknown!r}.{near}")
            keywords.update(defaults | keywords)
            return function(*args, **keywords)

        checked.__signature__ = signature  # type: ignore[attr-defined]
        described = (f"{name}: {option.help}" for name, option in options.items())
        checked.__doc__ = "\n    ".join([inspect.getdoc(function) or "", *described])
        return checked

    return declare
