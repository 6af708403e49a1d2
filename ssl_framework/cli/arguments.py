"""Orders a command line so that the more explicit wins: the checkpoint, then each -c in turn, then the flags."""

import argparse
import json
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from ssl_framework.agents.player import Player
from ssl_framework.checkpoint import HEADER, RUN, checkpoint_file, read_checkpoint
from ssl_framework.cli.config_files import read_config
from ssl_framework.cli.imports import import_users_module
from ssl_framework.cli.recipes import find_config, overlays, presets
from ssl_framework.cli.runs import DEFAULT_ROOT_DIR, folder_of, last_checkpoints, require_name
from ssl_framework.console import announce
from ssl_framework.encoders.load import is_timm_name
from ssl_framework.errors import InputError
from ssl_framework.methods.start import REBUILDING
from ssl_framework.trainable import Trainable


@dataclass
class Saved:
    """What the command line needs to know of a checkpoint. One from Python has no `settings`."""

    file: Path
    step: int
    method: str
    arguments: dict[str, Any]
    global_seed: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    wandb_id: str | None = None

    @classmethod
    def read(cls, file: Path) -> "Saved":
        checkpoint = read_checkpoint(file)
        header, run = checkpoint[HEADER], checkpoint.get(RUN, {})
        arguments = checkpoint["hyper_parameters"]
        known = {name: run[name] for name in ("settings", "wandb_id") if name in run}
        return cls(file, checkpoint["global_step"], header["method"], arguments, header["global_seed"], **known)


@dataclass
class Arguments:
    """A command line as `given` and as ready for Lightning's parser, and its checkpoint."""

    given: Sequence[str]
    for_lightning: list[str]
    modules: list[str]
    saved: Saved | None
    wants_last: bool
    for_agent: bool


def arrange(args: Sequence[str], may_start_afresh: bool = True) -> Arguments:
    ours, flags = _take(args, "--ckpt_path", "--seed_everything", "--name", "--trainer.default_root_dir")
    for module in ours["modules"]:
        import_users_module(module)
    # Overlays and presets go last, or a recipe's own devices and callbacks would undo them.
    files = sorted(map(find_config, ours["config"]), key=lambda path: path in (overlays() | presets()).values())
    configs = [read_config(path) for path in files]
    # As JSON, or a name such as 2024 or 1e-3 would be read as a number.
    texts = {key: ours[key] for key in ("name", "trainer.default_root_dir") if ours[key] is not None}
    flags = [f"--config={json.dumps(texts)}", *flags] if texts else flags
    if ours["seed_everything"] is not None:
        flags.append(f"--seed_everything={ours['seed_everything']}")

    wants_last, saved = ours["ckpt_path"] == "last", None
    if wants_last:
        file = _last_checkpoint(ours, configs, may_start_afresh)
    else:
        file = None if ours["ckpt_path"] is None else checkpoint_file(ours["ckpt_path"])
    if file is not None:
        saved = Saved.read(file)
        is_complete = any(map(_model_named, configs)) or "--model" in {flag.partition("=")[0] for flag in flags}
        # A job that finds a checkpoint must mean what it would have meant without one.
        if not (wants_last and is_complete and may_start_afresh):
            if ours["seed_everything"] not in (None, saved.global_seed):
                raise InputError("A checkpoint brings its own random streams, so leave out --seed_everything.")
            configs = [*_own_configs(saved, with_folders=not any(map(_model_named, configs))), *configs]
        if _has_lost_its_start(saved):
            flags.append(
                f"--config={json.dumps({'model': {'init_args': {k: saved.arguments[k] for k in REBUILDING}}})}"
            )
            saved.settings = {k: v for k, v in saved.settings.items() if k.removeprefix("model.") not in REBUILDING}
    for_lightning = [f"--config={text}" for text in configs] + flags
    return Arguments(args, for_lightning, ours["modules"], saved, wants_last, _is_for_an_agent(configs, flags))


def _take(args: Sequence[str], *options: str) -> tuple[dict[str, Any], list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    parser.add_argument("--import", dest="modules", action="append", default=[])
    for option in options:
        parser.add_argument(option)
    try:
        taken, rest = parser.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise InputError(f"{error.argument_name} needs a value after it.") from error
    return vars(taken), rest


def _last_checkpoint(flags: dict[str, Any], configs: list[str], may_start_afresh: bool) -> Path | None:
    name, root = (flags[key] or _setting(configs, key) for key in ("name", "trainer.default_root_dir"))
    if not name:
        raise InputError("--ckpt_path last needs --name NAME, to know which run is meant.")
    require_name(name)
    root = root or DEFAULT_ROOT_DIR
    file = next(iter(last_checkpoints(Path(root, name))), None)
    if file is None and not may_start_afresh:
        raise InputError(f"There is no checkpoint in {Path(root, name)}. Check --name and --trainer.default_root_dir.")
    announce(
        f"Using {file}." if file else f"There is no checkpoint in {Path(root, name)} yet, so the run starts afresh."
    )
    return file


def _setting(configs: list[str], key: str) -> str | None:
    """A setting as the last config that has it spells it."""
    section, _, name = key.rpartition(".")
    for config in reversed(configs):
        top = yaml.load(config, yaml.BaseLoader)
        inner = top.get(section)
        value = inner.get(name) if isinstance(inner, dict) else top.get(key)
        if isinstance(value, str):
            return None if value in ("null", "~", "") else value
    return None


def _has_lost_its_start(saved: Saved) -> bool:
    """Whether the encoder that a run started from is gone. Its own checkpoint says enough without it."""
    start = saved.settings.get("model.init_from") or ""
    return bool(start) and not is_timm_name(start) and not Path(start).expanduser().exists()


def _model_named(config: str) -> str | None:
    """The class of a recipe. An overlay has none."""
    model = yaml.load(config, yaml.BaseLoader).get("model", {})
    return model if isinstance(model, str) else model.get("class_path") if isinstance(model, dict) else None


def _is_for_an_agent(configs: list[str], flags: list[str]) -> bool:
    """An agent has no `data` section, and the parser must know that beforehand."""
    words = [word for flag in flags for word in flag.split("=", 1)]
    by_flag = [name for flag, name in pairwise(words) if flag in ("--model", "--model.class_path", "--model.help")]
    name = str(next(filter(None, reversed([*map(_model_named, configs), *by_flag])), ""))
    with suppress(ImportError, AttributeError, ValueError):  # the parser explains these
        pkgutil.resolve_name(name.rpartition(".")[0])
    return name.rpartition(".")[2] in {agent.__name__ for agent in subclasses(Player)}


def _own_configs(saved: Saved, with_folders: bool) -> Iterator[str]:
    """The checkpoint's method and seed, then the config.yaml of its folder."""
    if class_path := _find_method(saved.method):
        yield json.dumps({"model": {"class_path": class_path, "init_args": saved.arguments}})
    if saved.global_seed is not None:
        yield json.dumps({"seed_everything": int(saved.global_seed)})
    config = folder_of(saved.file) / "config.yaml"
    if with_folders and config.is_file():
        announce(f"Using {config}.")
        yield read_config(config)


def subclasses(parent: type[Any]) -> Iterator[type[Any]]:
    """Every descendant of `parent` that has been imported."""
    for child in parent.__subclasses__():
        yield child
        yield from subclasses(child)


def _find_method(class_path: str) -> str | None:
    """A checkpoint never causes an import. A class from a notebook is found by its name in an imported module."""
    paths = [f"{method.__module__}.{method.__qualname__}" for method in subclasses(Trainable)]
    namesakes = (path for path in paths if path.rpartition(".")[2] == class_path.rpartition(".")[2])
    return class_path if class_path in paths else next(namesakes, None)
