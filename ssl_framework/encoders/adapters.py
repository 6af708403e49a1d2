"""A PEFT adapter, merged into its base model's weights."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.backbones.renaming import common_name, with_gates_as_in
from ssl_framework.console import announce
from ssl_framework.encoders.download import ADAPTER_WEIGHTS
from ssl_framework.encoders.vits import Weights
from ssl_framework.encoders.weights import read_plain_data
from ssl_framework.errors import InputError, first_line, import_extra

_WRAPPER = "base_model.model."
_NOT_THE_ENCODER = re.compile(r"(\w*classifier|(\w+_)?head|fc|decoder|text_\w+|visual_projection|logit_\w+)(\.|$)")
_MERGE_IT = "Merge it with peft's merge_and_unload(), save the result with save_pretrained(), and give that folder."


def with_adapter(base: Weights, folder: Path, title: str) -> Weights:
    """The weights of a base model with the adapter in `folder`.

    The adapter may have been trained with a task's head, or under a version of transformers that names the layers
    differently. peft would then skip them with a warning. So it gets just the adapted layers, by the adapter's names.
    """
    peft = import_extra("peft", f"The adapter of {title}")
    if not (file := next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)):
        raise InputError(f"The adapter of {title} has no {ADAPTER_WEIGHTS[0]}. Copy the adapter's whole folder.")
    saved = {re.sub(rf"^{_WRAPPER}|\.base_layer", "", key): value for key, value in read_plain_data(file).items()}
    saved = {key: value for key, value in saved.items() if not _NOT_THE_ENCODER.match(key)}
    weights = with_gates_as_in(saved, base)
    places = _places(saved, weights, title)
    # Some tensors, such as trained biases and `modules_to_save`, simply replace the base model's.
    weights |= {places[key]: saved.pop(key) for key in list(saved) if key in places}
    layers = _layers({key: weights[place] for key, place in places.items()}, saved)
    try:
        with warnings.catch_warnings(action="ignore"):
            config = _merge(peft, folder, layers, saved)
    except Exception as error:  # each of peft's methods fails in its own way
        raise InputError(f"Can't apply the adapter of {title}: {first_line(error)}. {_MERGE_IT}") from error
    announce(f"Merged the {config.peft_type.value} adapter of {title} into its base model.")
    return weights | {places[key]: value for key, value in layers.state_dict().items()}


def _places(saved: Weights, weights: Weights, title: str) -> dict[str, str]:
    """The base model's key for each tensor that the adapter changes, by the adapter's name for that tensor."""

    def common(key: str, depth: int) -> str:
        return common_name(key.split(".", depth)[-1])

    def changed_by(key: str, known: Mapping[str, str], depth: int) -> dict[str, str]:
        layers = (key.rsplit(".", n)[0] for n in (1, 2))  # as in LAYER.lora_A.weight
        for names in ([key], *([f"{layer}.weight", f"{layer}.bias"] for layer in layers)):
            if common(names[0], depth) in known:
                return {name: known[common(name, depth)] for name in names if common(name, depth) in known}
        return {}

    tries = []
    for depth, base_depth in ((0, 0), (1, 0), (0, 1), (1, 1)):  # a model with a head has a prefix, such as "vit."
        known = {common(key, base_depth): key for key in weights}
        tries.append({key: changed_by(key, known, depth) for key in saved})
    best = max(tries, key=lambda found: sum(map(bool, found.values())))
    # A base model that was saved with a head has no pooler.
    strays = [key for key, found in best.items() if not found and "pooler." not in key]
    if strays or not any(best.values()):
        problem = f"has no layer for {strays[0]}" if strays else "has none of its layers in the encoder"
        raise InputError(f"The adapter of {title} doesn't fit its base model, which {problem}. Check the base model.")
    for key in [key for key, found in best.items() if not found]:
        del saved[key]
    return {name: place for found in best.values() for name, place in found.items()}


def _layers(weights: Mapping[str, Tensor], adapter: Weights) -> nn.Module:
    """A module that has only the layers of `weights` that `adapter` has tensors for."""
    root = nn.Module()
    for name in {key.rsplit(".", n)[0] for key in adapter for n in (1, 2)}:
        if (weight := weights.get(f"{name}.weight")) is None or weight.ndim not in (2, 4):
            continue
        outputs, inputs, *kernel = weight.shape
        layer = nn.Conv2d(inputs, outputs, (kernel[0], kernel[1])) if kernel else nn.Linear(inputs, outputs)
        for role in ("weight", "bias"):
            value = weights.get(f"{name}.{role}")
            layer.register_parameter(role, None if value is None else nn.Parameter(value.to(torch.float32, copy=True)))
        *path, last = name.split(".")
        owner = root
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, nn.Module())
            owner = owner.get_submodule(part)
        owner.add_module(last, layer)
    return root


def _merge(peft: Any, folder: Path, layers: nn.Module, adapter: Weights) -> Any:
    """Merge `adapter` into `layers` in place, and return its configuration."""
    config = peft.PeftConfig.from_pretrained(str(folder))
    config.task_type, config.modules_to_save, config.bias, config.base_model_name_or_path = None, None, "none", None
    model = peft.get_peft_model(layers, config)
    wrapped = {_WRAPPER + key: value for key, value in adapter.items()}
    if differing := wrapped.keys() ^ peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys():
        raise ValueError(f"its tensors and its settings disagree about {min(differing).removeprefix(_WRAPPER)}")
    peft.set_peft_model_state_dict(model, wrapped)
    model.merge_and_unload()
    return config
