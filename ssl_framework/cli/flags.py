"""Reads a command line into the arguments of a function of `api/`.

The flags and their help come from the function's source and from its group of options. jsonargparse's
`add_function_arguments` would import torch, and takes neither `--encoder A B` nor a bare `--onnx`.
"""

import argparse
import ast
import importlib
import inspect
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import docstring_parser
import yaml

from ssl_framework.api import options as groups
from ssl_framework.cli.definitions import find, parameters_of
from ssl_framework.errors import InputError, Spelling, did_you_mean, first_line
from ssl_framework.options import Option, options_of
from ssl_framework.storage.locations import Table

_API = Path(__file__).parents[1] / "api"
_MANY: dict[str, Any] = {"nargs": "+", "action": "extend"}
_RECIPE_EDITS = r"--(model\.|trainer\.|data\.(batch_size|num_workers))"
_UNDER_FIT = {"recipe": "-c", "data": "--data.source", "backbone": "--model.backbone"}
_UNDER_FIT |= {"backbone_args": "--model.init_from_args"}
_ELSEWHERE = {"data.root": "--data_root", "data.labels": "--labels", "data.task": "--task", "data.normal": "--normal"}
_ELSEWHERE |= {f"data.{name}": f"--{name}" for name in options_of(Table)}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        near = ""
        if message.startswith("unrecognized arguments: "):
            near = did_you_mean(message.split()[2].partition("=")[0], self._option_string_actions)
        raise InputError(f"{message[0].upper()}{message[1:]}.{near} `{self.prog} --help` lists the options.")


def arguments_for(
    function: str, command: str, args: Sequence[str], needs_out: bool
) -> tuple[dict[str, Any], list[str]]:
    """The arguments that were given, and the modules after --import. Without `needs_out`, --out may be left out."""
    description, parameters = _declared(function)
    parser = _Parser(f"ssl-framework {command}", description=description, allow_abbrev=False)
    for name, (annotation, text, default) in parameters.items():
        if name == "overrides":
            parser.epilog = "Flags such as --model.lr, --trainer.max_epochs and --data.batch_size edit a --recipe."
            continue
        usual = f"a new one in runs/{command}" if name == "out" and not needs_out else default
        note = f" By default {usual}." if type(usual) in (int, float, str) else ""
        if default is True:  # a switch can't turn it off
            annotation, note = "bool | None", " By default true."
        required = default is ... or (name == "out" and needs_out)
        text = text.replace("%", "%%") + note
        parser.add_argument(f"--{name}", help=text, required=required, default=None, **_kind(annotation))
    parser.add_argument("--import", metavar="MODULE", help="Modules or .py files with your own backbones.", **_MANY)
    own, edits = [], []
    for word in (words := iter(args)):
        if parser.epilog and re.match(_RECIPE_EDITS, word):
            edits.append(word[2:] if "=" in word else f"{word[2:]}={next(words, '')}")
        else:
            own.append(word)
    flags = Counter(word.partition("=")[0] for word in own)
    for action in parser._actions:
        if not isinstance(action, argparse._ExtendAction) and flags[flag := action.option_strings[-1]] > 1:
            print(f"{flag} is given {flags[flag]} times, and takes one value. The last is used.", file=sys.stderr)
    given = {name: value for name, value in vars(parser.parse_args(own)).items() if value is not None}
    modules = given.pop("import", [])
    return given | ({"overrides": edits} if edits else {}), modules


def import_users_module(name: str) -> None:
    """Import a module by its name, also from the working directory, or by the path of its file."""
    path = Path(name).expanduser()
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
    if str(folder.absolute()) not in sys.path:
        sys.path.insert(0, str(folder.absolute()))
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        fix = "Give a .py file or a module's name, and install what it needs."
        raise InputError(f"Can't import {name}: {first_line(error)}. {fix}") from error


def _declared(function: str) -> tuple[str | None, dict[str, Option]]:
    """A function's description and its parameters. Each type is given as text, and a missing default as `...`."""
    statements = (statement for file in _API.glob("*.py") for statement in ast.parse(file.read_bytes()).body)
    definition = find(ast.FunctionDef, function, statements)
    docstring = ast.get_docstring(definition) or ""
    parameters = parameters_of(definition, docstring)
    taken = (group for call in definition.decorator_list if isinstance(call, ast.Call) for group in call.args)
    for name, option in options_of(*(getattr(groups, ast.unparse(group)) for group in taken)).items():
        parameters[name] = option._replace(type=inspect.formatannotation(option.type))
    return docstring_parser.parse(docstring).description, parameters


def _kind(annotation: str) -> dict[str, Any]:
    """How argparse reads a value of this type."""
    kind = next((each for each in (str, int, float) if re.search(rf"\b{each.__name__}\b", annotation)), str)
    special: dict[str, dict[str, Any]] = {
        "int | collections.abc.Sequence": {"type": int, "nargs": "+", "metavar": "PIXELS"},
        "bool": {"action": "store_true"},
        "bool | None": {"type": _truth, "metavar": "{true,false}"},
        "dict": {"type": _mapping, "metavar": "'{NAME: VALUE}'"},
        "tuple": {"type": float, "nargs": 2, "metavar": ("LOW", "HIGH")},
    }
    return special.get(annotation.partition("[")[0], {"type": kind, **(_MANY if "Sequence[" in annotation else {})})


def _mapping(text: str) -> dict[str, Any]:
    with suppress(yaml.YAMLError, RecursionError):
        if isinstance(mapping := yaml.safe_load(text), dict):
            return mapping
    raise argparse.ArgumentTypeError(f"must be a dict such as '{{num_heads: 12}}', but is {text[:80]!r}")


def _truth(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"must be true or false, but is {text!r}")
    return text.lower() == "true"


@dataclass
class _Flags(Spelling):
    """While a command runs, messages spell settings as flags."""

    command: str
    args: Sequence[str]
    help = "--help lists the options, and --model.help NAME a method's."
    importing = "import its module with --import MODULE"
    recipes = "`ssl-framework recipes` lists the recipes."

    def setting(self, name: str, value: str = "") -> str:
        flag = (_UNDER_FIT if self.command in ("fit", "validate") else _ELSEWHERE).get(name, f"--{name}")
        return f"{flag} {shlex.quote(value.lower() if value in ('True', 'False') else value)}" if value else flag

    def resuming(self, checkpoint: Path) -> str:
        """The same command line, from `checkpoint`."""
        pairs = zip(["", *self.args], self.args, strict=False)
        kept = [arg for before, arg in pairs if "--ckpt_path" not in (before, arg.partition("=")[0])]
        command = shlex.join(["ssl-framework", "fit", *kept, "--ckpt_path", str(checkpoint)])
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return f"{command}  # after the same torchrun options, and --no-python"
        from ssl_framework.distributed import slurm_tasks

        return f"srun {command}" if slurm_tasks() > 1 else command


@contextmanager
def as_flags(command: str, args: Sequence[str]) -> Iterator[None]:
    before, Spelling.current = Spelling.current, _Flags(command, args)
    try:
        yield
    finally:
        Spelling.current = before
