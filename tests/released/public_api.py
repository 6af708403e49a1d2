"""What programs may rely on. Each entry is a name, an argument with its place and default, a flag, or a recipe.

`python -m tests.released.public_api` pins whatever new is offered to users, and never removes or changes an entry.
A new method or attribute of a class is pinned only if you name it, as in `... public_api Run.encoder`.
"""

import dataclasses
import inspect
import json
import re
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from ssl_framework import Run, list_recipes
from ssl_framework.agents.player import Player
from ssl_framework.api.results import Result
from ssl_framework.cli import COMMANDS, main

PINNED = Path(__file__).with_suffix(".json")
MODULES = ("", "agents", "augment", "backbones", "callbacks", "data", "distributed", "encoders", "evaluation")
MODULES += ("loggers", "losses", "methods", "nn", "optim", "evaluation.rrm.figures", "evaluation.rrm.wording")


def offered():
    """The public names, the arguments of their functions and constructors, the flags and the recipes."""
    made_by_users = ((path, value) for path, value in _public() if callable(value) and not _is_only_returned(value))
    calls = (entry for path, value in made_by_users for entry in arguments(_last(path), value))
    return {*dict(_public()), *calls, *_flags(), *(f"-c {name}" for name in list_recipes())}


def reachable():
    """All that, and the members of the public classes, whichever base class defines them."""
    classes = {_last(path): value for path, value in _public() if inspect.isclass(value)} | {"Player": Player}
    entries = offered() | {entry for name, kind in classes.items() for entry in members(name, kind)}
    return entries | {re.sub(r"=.*\)$", ")", entry) for entry in entries}  # a required argument may gain a default


def members(name, kind):
    yield from arguments(name, kind)
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    documented = "".join((parent.__doc__ or "").partition("Attributes:")[2] for parent in kind.__mro__)
    for member in {*dir(kind), *fields, *re.findall(r"^ {4,8}(\w+): ", documented, re.MULTILINE)}:
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(function := getattr(kind, member, None)):
                yield from arguments(f"{name}.{member}", function)


def arguments(name, value):
    function = value.__init__ if inspect.isclass(value) else value
    if not inspect.isfunction(function := getattr(function, "__func__", function)):
        return
    parameters = [p for p in inspect.signature(function).parameters.values() if not re.match("self$|cls$|_job", p.name)]
    yield f"{name}()"
    for place, p in enumerate(parameters):
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            is_plain = isinstance(p.default, bool | int | float | str | tuple | None)
            default = "" if p.default is p.empty else f"={p.default!r}" if is_plain else "=..."
            yield f"{name}({'*' if p.kind is p.KEYWORD_ONLY else place}: {p.name}{default})"


def _public():
    for module in (import_module(f"ssl_framework.{name}".rstrip(".")) for name in MODULES):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def _is_only_returned(value):
    return inspect.isclass(value) and issubclass(value, Result) and value is not Run


def _last(path):
    return path.rpartition(".")[2]


class _Built(Exception):
    pass


def _flags():
    def capture(parser, *_, **__):
        raise _Built(parser)

    for command in COMMANDS:
        with (
            patch("argparse.ArgumentParser.parse_known_args", capture),
            patch("jsonargparse.ArgumentParser.parse_args", capture),
        ):
            try:
                main([command])
            except _Built as built:
                flags = [flag for action in built.args[0]._actions for flag in action.option_strings]
        # The trainer's are Lightning's, and those with a colon or for help are the parser's own.
        yield from (
            f"ssl-framework {command} {f}" for f in flags if not re.search(r"--trainer\.|--print_s|:|a\..*help", f)
        )


def pinned():
    return set(json.loads(PINNED.read_text()))


if __name__ == "__main__":
    named = {entry for entry in reachable() if re.split(r"\(", entry)[0] in sys.argv[1:]}
    PINNED.write_text(json.dumps(sorted(pinned() | offered() | named), indent=0) + "\n")
