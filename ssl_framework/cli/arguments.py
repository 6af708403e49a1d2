"""Orders a command line so that the more explicit wins: the checkpoint, then each -c in turn, then the flags."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ssl_framework.checkpoint import HEADER, checkpoint_file, read_checkpoint
from ssl_framework.cli.config_files import read_config
from ssl_framework.cli.imports import import_users_module
from ssl_framework.cli.recipes import find_config, presets
from ssl_framework.console import announce
from ssl_framework.errors import InputError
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
    parser.add_argument("--seed_everything")
    try:
        ours, flags = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise InputError(f"{error.argument_name} needs a value after it.") from error
    for module in ours.modules:
        import_users_module(module)

    # Presets go last, or a recipe's own list of callbacks would drop them.
    files = sorted(map(find_config, ours.config), key=lambda path: path in presets().values())
    arranged, configs = Arguments([], ours.modules), [read_config(path) for path in files]
    if ours.seed_everything is not None:
        flags.append(f"--seed_everything={ours.seed_everything}")
    if ours.ckpt_path is not None:
        file = checkpoint_file(ours.ckpt_path)
        checkpoint = read_checkpoint(file)
        header = checkpoint[HEADER]
        if ours.seed_everything not in (None, header["global_seed"]):
            raise InputError("A checkpoint brings its own random streams, so leave out --seed_everything.")
        arranged = Arguments([], ours.modules, header["method"], checkpoint["hyper_parameters"])
        if not any(map(_names_a_method, configs)):
            configs = [*map(read_config, _run_config(file)), *configs]
        if class_path := _find_method(header["method"]):
            configs.insert(0, json.dumps({"model": {"class_path": class_path, "init_args": arranged.saved_arguments}}))
        flags.append(f"--ckpt_path={file}")
    arranged.for_lightning = [f"--config={text}" for text in configs] + flags
    return arranged


def _names_a_method(config: str) -> bool:
    """Whether this is a recipe, and not an overlay for one."""
    model = yaml.load(config, yaml.BaseLoader).get("model", {})
    return isinstance(model, str) or "class_path" in model


def _run_config(checkpoint: Path) -> list[Path]:
    folder = checkpoint.absolute().parent
    config = (folder.parent if folder.name == "checkpoints" else folder) / "config.yaml"
    if not config.is_file():
        return []
    announce(f"Using {config}.")
    return [config]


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
