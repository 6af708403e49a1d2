"""What programs may rely on. `python -m tests.released.public_api` adds what is new to public_api.json.

It never removes or changes an entry: that would break someone's program.
"""

import argparse
import dataclasses
import inspect
import json
import re
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from ssl_framework.cli import COMMANDS, main
from ssl_framework.runs.recipes import overlays, presets, recipes

PINNED = Path(__file__).with_suffix(".json")
MODULES = ("", "agents", "augment", "backbones", "callbacks", "data", "distributed", "encoders", "evaluation")
MODULES += ("loggers", "losses", "methods", "nn", "optim", "evaluation.rrm.figures", "evaluation.rrm.wording")


def present():
    """Each entry is a name, an argument with its place and default, a flag, or a recipe."""
    return {*_python(), *_flags(), *(f"-c {name}" for name in recipes() | overlays() | presets())}


def _python():
    described = set()
    for module in (import_module(f"ssl_framework.{name}".rstrip(".")) for name in MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
            value = getattr(module, name)
            if callable(value) and value not in described:
                described.add(value)
                yield from _members(name, value)


def _members(name, value):
    if not inspect.isclass(value):
        yield from _arguments(name, value)
        return
    for member in (field.name for field in dataclasses.fields(value)) if dataclasses.is_dataclass(value) else ():
        yield f"{name}.{member}"
    yield from (f"{name}.{member}" for member in getattr(value, "_fields", ()))
    ours = [kind for kind in value.__mro__ if kind.__module__.startswith("ssl_framework")]
    theirs = {member for kind in value.__mro__ if kind not in ours for member in vars(kind)}
    for kind in (kind for kind in ours if kind is value or kind.__name__ == "Player"):  # the others are listed apart
        for member, function in vars(kind).items():
            if member == "__init__" or not (member.startswith("_") or member in theirs):
                function = getattr(function, "__func__", function)  # of a class method
                if inspect.isfunction(function):
                    yield from _arguments(f"{kind.__name__}.{member}".removesuffix(".__init__"), function)
                else:
                    yield f"{name}.{member}"
        documented = (kind.__doc__ or "").partition("Attributes:")[2]
        yield from (f"{name}.{attribute}" for attribute in re.findall(r"^ {4,8}(\w+): ", documented, re.MULTILINE))


def _arguments(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    yield f"{name}()"
    for place, p in enumerate(parameters):
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            is_plain = isinstance(p.default, bool | int | float | str | tuple | None)
            default = "" if p.default is p.empty else f"={p.default!r}" if is_plain else "=..."
            yield f"{name}({'*' if p.kind is p.KEYWORD_ONLY else place}: {p.name}{default})"


class _Built(Exception):
    pass


def _flags():
    def capture(parser, *_, **__):
        if parser.add_help:  # not the one that sorts out -c beforehand
            raise _Built(parser)
        return parse(parser, *_, **__)

    parse = argparse.ArgumentParser.parse_known_args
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
    PINNED.write_text(json.dumps(sorted(pinned() | present()), indent=0) + "\n")
