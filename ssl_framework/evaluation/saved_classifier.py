"""Saved classifiers. `evaluate` and `learn` save an export with head.safetensors, and a run has its checkpoint."""

import json
import os
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from ssl_framework.backbones import Backbone
from ssl_framework.data.holding_out import BY_NAME, HELD, holds_out_by_name
from ssl_framework.encoders.export import CLASSIFIER, CONFIG, HEAD, Head, newest, write_export
from ssl_framework.encoders.load import encoder_in, load_encoder
from ssl_framework.errors import InputError, require_format, setting
from ssl_framework.evaluation.familiar import Familiar
from ssl_framework.evaluation.logistic import Logistic
from ssl_framework.evaluation.tasks import DEFAULT, Task, other_tasks
from ssl_framework.storage.checkpoint import DATA, HEADER, RUN, checkpoint_file, read_checkpoint
from ssl_framework.storage.locations import Place

FORMAT = 2


class Fitted(NamedTuple):
    """An encoder with heads, which are `Logistic` unless the task has its own kind.

    Attributes:
        heads: The chosen one comes first.
        data: The source that they were fitted to.
        by_name: Whether images of that source were held out by name, or else by position.
        held_out: The record of the images that were held out, if the source had no split.
        familiar: From `learn`: what the images that it was fitted on are like.
    """

    encoder: Backbone
    heads: list[Any]
    classes: list[str]
    data: object
    by_name: bool = True
    task: Task = DEFAULT
    held_out: Tensor | None = None
    familiar: Familiar | None = None


def save_classifier(folder: Path, fitted: Fitted, onnx: bool = False, program: bool | None = False) -> list[Path]:
    """Write the encoder and the chosen head as an export."""
    head, task = fitted.heads[0], fitted.task
    data = fitted.data if isinstance(fitted.data, str) else ""
    about = {
        "format": FORMAT,
        "classes": fitted.classes,
        "penalty": float(getattr(head, "penalty", 0) or 0),
        "data": data,
    }
    config = {"classes": fitted.classes} | ({task.flag: True} if task.flag else {})
    about |= {BY_NAME: fitted.by_name, "multi_label": False} | config
    metadata = {name: json.dumps(value) for name, value in about.items()}
    more = {} if fitted.held_out is None else {HELD: fitted.held_out}
    more |= fitted.familiar._asdict() if fitted.familiar else {}
    tensors = head.state_dict() if task.head else {"weight": head.weight, "bias": head.bias}
    graph = partial(_Whole, task, deepcopy(head).to("cpu", torch.float32) if task.head else _as_module(head))
    written = Head(tensors | more, config, metadata, graph, task.outputs, task.logits, is_linear=not task.head)
    return write_export(fitted.encoder, folder, onnx, program, written)


class _Whole(nn.Module):
    def __init__(self, task: Task, head: nn.Module, encoder: Backbone) -> None:
        super().__init__()
        self.task, self.encoder, self.head = task, encoder, head

    def forward(self, images: Tensor) -> Any:
        return self.task.apply(self.encoder, self.head, images)


def _as_module(head: Logistic) -> nn.Module:
    linear = nn.utils.skip_init(nn.Linear, head.weight.shape[1], len(head.bias))
    linear.load_state_dict({"weight": head.weight, "bias": head.bias})
    return linear


def read_classifier(given: Place) -> Fitted:
    out = Path(given).expanduser()
    if not out.exists():
        raise InputError(f"{os.fspath(given)} doesn't exist. {_fix()}")
    folder = newest([file for file in (out / CLASSIFIER / HEAD, out / HEAD) if file.is_file()]) or out / CLASSIFIER
    if not folder.exists() and (out.is_file() or (out / "last.ckpt").is_file()):
        return _read_run(checkpoint_file(out))
    try:
        with safe_open(folder / HEAD, "pt") as file:
            about = _in_newest_format(file.metadata(), folder)
            state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  # it isn't a dict
        task = next((task for task in other_tasks() if about.get(str(task.flag))), DEFAULT)
        more = {name: state.pop(name) for name in state.keys() & {HELD, *Familiar._fields}}
        head = (
            task.head.from_state(state)
            if task.head
            else Logistic(state["weight"], state["bias"], about["penalty"] or None)
        )
        held_out, familiar = more.pop(HELD, None), Familiar(**more) if more else None
        classes, data, by_name = about["classes"], about["data"], about[BY_NAME]
    except (OSError, SafetensorError, LookupError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"There is no whole classifier in {os.fspath(given)}. {_fix()}") from error
    return Fitted(load_encoder(folder / CONFIG), [head], classes, data, by_name, task, held_out, familiar)


def training_source(checkpoint: Mapping[str, Any]) -> str | None:
    """The source that a run learnt from. For a classifier, that is where its labels came from."""
    settings, is_classifier = checkpoint.get(RUN, {}).get("settings", {}), "heads" in checkpoint.get(HEADER, {})
    return (is_classifier and settings.get("data.labelled")) or settings.get("data.source")


def _in_newest_format(metadata: Mapping[str, str], folder: Path) -> dict[str, Any]:
    require_format(folder, int(metadata["format"]), FORMAT)
    about = {name: json.loads(value) for name, value in metadata.items()}
    # A file of format 1 may lack the rule for holding images out, which was then by position.
    return {BY_NAME: False} | about if about["format"] == 1 else about


def _read_run(file: Path) -> Fitted:
    checkpoint = read_checkpoint(file)
    about, state = checkpoint[HEADER].get("heads"), checkpoint["state_dict"]
    if about is None:
        raise InputError(f"{file} has an encoder but no classifier. {_fix()}")
    rates = enumerate(about["rates"])
    heads = [Logistic(state[f"heads.{i}.weight"], state[f"heads.{i}.bias"], None, lr) for i, lr in rates]
    heads.insert(0, heads.pop(about["chosen"]))
    by_name = holds_out_by_name(checkpoint.get(DATA))
    fitted = Fitted(encoder_in(checkpoint), heads, about["classes"], training_source(checkpoint), by_name)
    return fitted._replace(held_out=checkpoint.get(DATA, {}).get(HELD))


def _fix() -> str:
    return f"Give the {setting('out')} folder of `learn` or `evaluate`, or a run of a linear or finetune recipe."
