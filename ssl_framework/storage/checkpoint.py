"""Our checkpoints. docs/architecture.md describes the format."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ssl_framework.augment import View
from ssl_framework.backbones import Backbone
from ssl_framework.errors import InputError, require_format
from ssl_framework.storage.archives import require_intact
from ssl_framework.types import BY_TYPE

FORMAT = 3

HEADER = "ssl_framework"
RUN = "ssl_framework_run"  # what `pretrain` adds, to check a resumed run's settings
KEPT = "ssl_framework_kept"  # the best encoder of an adaptation
REPLAY = "ssl_framework_replay"  # an agent's newest experience, for each rank
DATA = "ImageDataModule"  # where Lightning puts that class's state
DAMAGED = (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError)  # what torch.load raises


def checkpoint_file(path: str | os.PathLike[str]) -> Path:
    """`path` itself, or the last.ckpt of a run's folder."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= "last.ckpt"
    if not file.is_file():
        raise InputError(f"There is no checkpoint {file}. Give a .ckpt file, or a run's folder with a last.ckpt.")
    return file


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Load one of our checkpoints onto the CPU, with `weights_only=True` so that the file can't run code."""
    require_intact(file := checkpoint_file(path), "Copy it again, or use an earlier checkpoint.")
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except DAMAGED as error:
        raise InputError(f"{file} is damaged, or isn't a checkpoint of plain data. Use a run's checkpoint.") from error
    read_header(checkpoint, str(file))
    return checkpoint


def write_header(
    checkpoint: dict[str, Any], kind: type, arguments: dict[str, Any], seed: int, encoder: Backbone, module: str
) -> None:
    """Record how to rebuild the method, and its encoder, whose tensors are under `module` in the state dict."""
    checkpoint["hyper_parameters"] = arguments
    checkpoint[HEADER] = {
        "format": FORMAT,
        "method": class_path(kind),
        "seed": seed,
        "global_seed": os.environ.get("PL_GLOBAL_SEED"),
        "encoder": encoder.spec,
        "encoder_module": module,
        "value_range": encoder.value_range,
        "chosen_range": encoder.chosen_range,
        "framing": encoder.framing._asdict(),
        "trained_on": encoder.trained_on,
    }


def encoder_state(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    prefix = checkpoint[HEADER].get("encoder_module", "backbone") + "."
    last = {
        key.removeprefix(prefix): value for key, value in checkpoint["state_dict"].items() if key.startswith(prefix)
    }
    return last | checkpoint.get(KEPT, {})


def class_path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def read_header(checkpoint: object, name: str = "The checkpoint") -> dict[str, Any]:
    """Check that the checkpoint is ours, bring it to the newest format in place, and return its header."""
    if not isinstance(checkpoint, dict) or HEADER not in checkpoint:
        raise InputError(f"{name} wasn't written by ssl-framework. Use one that `fit` wrote.")
    require_format(name, checkpoint[HEADER]["format"], FORMAT)
    if checkpoint[HEADER]["format"] == 1:
        _migrate_format_1(checkpoint)
    if checkpoint[HEADER]["format"] == 2:
        _migrate_format_2(checkpoint)
    return checkpoint[HEADER]


def _migrate_format_1(checkpoint: dict[str, Any]) -> None:
    """Format 1 may lack these entries. Its runs had the usual framing and held images out by position."""
    implied: dict[str, Any] = {"framing": {}, "grouping": [0, False], "found_lr": None}
    checkpoint[HEADER] = implied | checkpoint[HEADER] | {"format": 2}
    if DATA in checkpoint:
        checkpoint[DATA] = {"held_out_by_name": False, "record": {}} | checkpoint[DATA]


def _migrate_format_2(checkpoint: dict[str, Any]) -> None:
    """Its runs chose no range from their images."""
    checkpoint[HEADER] |= {"format": 3, "chosen_range": BY_TYPE}
    if DATA in checkpoint:
        checkpoint[DATA]["chosen_range"] = BY_TYPE


def require_fit(module: nn.Module, weights: Mapping[str, Tensor], fix: str) -> None:
    """Refuse weights that wouldn't load strictly, with a one-line message in place of torch's long list."""
    saved = {key: tuple(value.shape) for key, value in weights.items() if isinstance(value, Tensor)}
    wanted = {key: tuple(value.shape) for key, value in module.state_dict().items() if isinstance(value, Tensor)}
    if differing := [key for key in wanted | saved if saved.get(key) != wanted.get(key)]:
        key = differing[0]
        raise InputError(
            f"The checkpoint doesn't fit this model: {len(differing)} tensors differ, such as {key}, which is "
            f"{saved.get(key, 'absent')} in the checkpoint and {wanted.get(key, 'absent')} in the model. {fix}"
        )


def as_plain(value: Any, name: str = "") -> Any:
    """A copy of an argument as data that loads with `weights_only=True`. Other objects are refused."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, View):
        return as_plain(asdict(value), name)
    if isinstance(value, Mapping):
        return {as_plain(key, name): as_plain(item, name or key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(as_plain(item, name) for item in value)
    if type(value) not in (bool, int, float, str, type(None)):
        raise InputError(
            f"The argument {name} holds a {type(value).__name__}, but checkpoints keep only numbers, strings, lists "
            "and dicts. Pass those, and build objects inside __init__; a network goes through @register_backbone."
        )
    return value
