"""The help of `fit` and `validate`, from the source of the classes that they build. Importing those takes seconds."""

import argparse
import ast
import json
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ssl_framework.cli.definitions import find, parameters_of
from ssl_framework.errors import InputError
from ssl_framework.runs.options import OWN_OPTIONS, TRAINER_DEFAULTS

_DESCRIPTION = "Settings come from the checkpoint, then from each recipe in turn, then from the flags."
_OTHERS = {
    "--model NAME": "The method or agent, such as SimCLR. Its arguments are flags such as --model.lr.",
    "--model.help NAME": "List the arguments of that method.",
    "--print_config": "Print all settings as a YAML recipe, and stop.",
    "--import MODULE": "A module or .py file with your own methods or backbones.",
    "--ckpt_path PATH": "A checkpoint or run's folder to resume or measure. 'last' is the newest of that name, if any.",
}


def print_training_help(command: str) -> None:
    prog = f"ssl-framework {command}"
    parser = argparse.ArgumentParser(prog, f"{prog} [-c RECIPE] [--OPTION VALUE ...]", _DESCRIPTION)
    parser.add_argument("-c", "--config", metavar="RECIPE", help="A recipe, overlay or preset, by name or as a file.")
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


def print_class_help(command: str, option: str, name: str) -> None:
    """The flags that follow a choice such as --model NAME. This imports the class."""
    from jsonargparse import ArgumentParser

    from ssl_framework.runs.signatures import config_signature, find_class

    signature = config_signature()
    if not (name and option in signature.parameters and signature.classes(option)):
        raise InputError("Give an option that takes a class, and the class's name, as in --model.help SimCLR.")
    parser = ArgumentParser(usage=f"ssl-framework {command} --{option} {name} [--OPTION VALUE ...]", add_help=False)
    parser.add_class_arguments(find_class(name, signature.classes(option)), option, fail_untyped=False)
    parser.print_help()


def _add(parser: argparse._ActionsContainer, name: str, text: str, default: object) -> None:
    usual = "" if default is None else f" By default {json.dumps(default)}."
    parser.add_argument(f"--{name}", metavar="VALUE", help=(text + usual).replace("%", "%%"))


def _source(package: str, file: str) -> Path:
    spec = find_spec(package)
    assert spec is not None
    return Path(str(spec.origin)).parent / file


def _arguments(file: Path, name: str) -> Iterator[tuple[str, str, object]]:
    """The name, description and plain default of each argument of the class `name`."""
    kind = find(ast.ClassDef, name, ast.parse(file.read_bytes()).body)
    constructor = find(ast.FunctionDef, "__init__", kind.body)
    docstring = ast.get_docstring(constructor) or ast.get_docstring(kind) or ""
    for argument, (_, text, default) in parameters_of(constructor, docstring).items():
        text = re.sub(r"\s*Default: ``.*?``\.?", "", text)  # ours may differ from Lightning's
        yield argument, text.replace("``", ""), None if default is ... else default
