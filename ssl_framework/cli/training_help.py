"""The help of `fit` and `validate`, from the source of the classes that they build. Importing those takes seconds."""

import argparse
import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import docstring_parser

from ssl_framework.runs.options import CONFIG_HELP, DESCRIPTION, OWN_OPTIONS, TRAINER_DEFAULTS

_OTHERS = {
    "--model NAME": "The method or agent, such as SimCLR. Its arguments are flags such as --model.lr.",
    "--model.help NAME": "List the arguments of that method.",
    "--print_config": "Print all settings as a YAML recipe, and stop.",
}


def print_training_help(command: str) -> None:
    prog = f"ssl-framework {command}"
    parser = argparse.ArgumentParser(prog, f"{prog} [-c RECIPE] [--OPTION VALUE ...]", DESCRIPTION)
    parser.add_argument("-c", "--config", metavar="RECIPE", help=CONFIG_HELP)
    for usage, text in _OTHERS.items():
        flag, *value = usage.split()
        takes: dict[str, Any] = {"metavar": value[0]} if value else {"action": "store_true"}
        parser.add_argument(flag, help=text, **takes)
    for name, option in OWN_OPTIONS.items():
        _add(parser, name, option.help, option.default)
    for section, file, kind, defaults in (
        ("data", _source("ssl_framework", "data/datamodule.py"), "ImageDataModule", {}),
        ("trainer", _source("pytorch_lightning", "trainer/trainer.py"), "Trainer", TRAINER_DEFAULTS),
    ):
        group = parser.add_argument_group(f"The arguments of {kind}")
        for name, text, default in _arguments(file, kind):
            _add(group, f"{section}.{name}", text, defaults.get(name, default))
    parser.print_help()


def _add(parser: Any, name: str, text: str, default: Any) -> None:
    usual = "" if default is None else f" By default {json.dumps(default)}."
    parser.add_argument(f"--{name}", metavar="VALUE", help=(text + usual).replace("%", "%%"))


def _source(package: str, file: str) -> Path:
    spec = find_spec(package)
    assert spec is not None
    return Path(str(spec.origin)).parent / file


def _arguments(file: Path, name: str) -> Iterator[tuple[str, str, Any]]:
    """The name, description and plain default of each argument of the class `name`."""
    kind = next(x for x in ast.parse(file.read_bytes()).body if isinstance(x, ast.ClassDef) and x.name == name)
    constructor = next(x for x in kind.body if isinstance(x, ast.FunctionDef) and x.name == "__init__")
    docstring = docstring_parser.parse(ast.get_docstring(constructor) or ast.get_docstring(kind) or "")
    texts, given = {each.arg_name: each.description or "" for each in docstring.params}, constructor.args
    defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    for argument, expression in list(zip([*given.args, *given.kwonlyargs], defaults, strict=True))[1:]:
        default = None
        with suppress(ValueError):
            default = expression and ast.literal_eval(expression)
        text = re.sub(r"\s*Default: ``.*?``\.?", "", texts.get(argument.arg, ""))  # ours may differ from Lightning's
        yield argument.arg, text.replace("``", ""), default
