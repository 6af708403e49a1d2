"""Orders a command line so that the more explicit wins: the checkpoint, then each -c in turn, then the flags."""

import argparse
import importlib
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ssl_framework.checkpoint import HEADER, checkpoint_file, read_checkpoint
from ssl_framework.cli.config_files import read_config
from ssl_framework.cli.recipes import find_config
from ssl_framework.errors import InputError, first_line
from ssl_framework.methods import Method


@dataclass
class Arguments:
    """A command line, ready for Lightning's parser, and the method that its checkpoint was trained with."""

    for_lightning: list[str]
    modules: list[str]
    saved_class: str | None = None
    saved_arguments: dict[str, Any] = field(default_factory=dict)


def arrange(args: Sequence[str]) -> Arguments:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--import", dest="modules", action="append", default=[])
    parser.add_argument("--ckpt_path")
    try:
        ours, flags = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise InputError(f"{error.argument_name} needs a value after it.") from error
    for module in ours.modules:
        _import(module)

    arranged, configs = Arguments([], ours.modules), [find_config(name) for name in ours.config]
    if ours.ckpt_path is not None:
        file = checkpoint_file(ours.ckpt_path)
        checkpoint = read_checkpoint(file)
        arranged = Arguments([], ours.modules, checkpoint[HEADER]["method"], checkpoint["hyper_parameters"])
        if class_path := _find_method(checkpoint[HEADER]["method"]):
            saved = {"model": {"class_path": class_path, "init_args": arranged.saved_arguments}}
            arranged.for_lightning.append(f"--config={json.dumps(saved)}")
        if not configs and file.with_name("config.yaml").is_file():
            configs = [file.with_name("config.yaml")]
        flags.append(f"--ckpt_path={file}")
    arranged.for_lightning += [f"--config={read_config(path)}" for path in configs] + flags
    return arranged


def subclasses(parent: type[Any]) -> Iterator[type[Any]]:
    """Every descendant of `parent` that has been imported."""
    for child in parent.__subclasses__():
        yield child
        yield from subclasses(child)


def _find_method(class_path: str) -> str | None:
    """A checkpoint never causes an import. A class from a notebook is found by its name in an imported module."""
    paths = [f"{method.__module__}.{method.__qualname__}" for method in subclasses(Method)]
    namesakes = (path for path in paths if path.rpartition(".")[2] == class_path.rpartition(".")[2])
    return class_path if class_path in paths else next(namesakes, None)


def _import(name: str) -> None:
    """Import a module by its name, also from the working directory, or by the path of its file."""
    path = Path(name).expanduser()
    folder, module = (path.parent, path.stem) if path.suffix == ".py" else (Path(), name)
    if str(folder.absolute()) not in sys.path:
        sys.path.insert(0, str(folder.absolute()))
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"Can't import {name}: {first_line(error)}. Give a .py file or a module's name, and install what it needs."
        ) from error
