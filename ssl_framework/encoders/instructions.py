"""An export's README: the Python that loads the model and prepares its images without this package."""

import json
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision import models

from ssl_framework.backbones import Backbone
from ssl_framework.types import BY_TYPE, shape_of

if TYPE_CHECKING:
    from ssl_framework.encoders.export import Head

_SNIPPETS = tomllib.loads(Path(__file__).with_name("snippets.toml").read_text())


def instructions(
    config: dict[str, Any], head: "Head | None", constructor: str | None, program: bool, onnx: bool
) -> str:
    shape = "(B, {}, {}, {})".format(
        config["channels"], *("HW" if "step" in config else shape_of(config["image_size"]))
    )
    outputs, result = head.outputs if head else ["features"], f"(B, {config['dim']}) features."
    if head and head.is_linear:
        result = f"(B, {len(config['classes'])}) logits. The logits are in the order of `classes` in config.json."
    elif head:
        result = f"{' and '.join(outputs)}."
    reading = f" {head.reading}" if head and head.reading else ""
    parts = [
        f"# {config['backbone']}",
        f"Each `encode` below normalises {shape} floats in [0, 1], and maps them to {result}{reading}",
        "[`preprocess`](#preprocessing) makes one such image from a file.",
    ]
    if config["backbone"].startswith("readout/"):
        parts.append("The model makes its own views of that image, at half of its size.")
    if constructor:
        pooling = ".mean((2, 3))" * ("global_pool=''" in constructor)
        snippet = _SNIPPETS["from_weights"].format(constructor=constructor, pooling=pooling, **config)
        parts += ["## From the weights", _code(snippet + (_SNIPPETS["with_head"] if head else ""))]
    if program:
        parts += ["## From the program", _code(_SNIPPETS["from_program"])]
    if onnx:
        parts += [
            "## With ONNX",
            _code(_SNIPPETS["from_onnx"].replace("OUTPUTS", json.dumps(outputs)) + "[0]" * (len(outputs) == 1)),
        ]
    parts += ["## Preprocessing", _SNIPPETS[_framing_of(config)].format_map(config), *_preprocessing(config)]
    return "\n\n".join(parts) + "\n"


def _framing_of(config: dict[str, Any]) -> str:
    if "step" in config:
        return "proportional"
    return "cropped" if not config["whole_image"] else "whole" if config["crop_share"] == 1 else "stretched"


def _preprocessing(config: dict[str, Any]) -> list[str]:
    is_by_type = config["chosen_range"] == BY_TYPE
    ends = config["value_range"] or (None if is_by_type else config["chosen_range"])
    settings = _SNIPPETS["settings"].format(
        ends=ends and tuple(ends),
        windows=not config["value_range"],
        keeps_bytes=not is_by_type,
        shape=shape_of(config["image_size"]),
        kernel=config["interpolation"].upper(),
        **config,
    )
    code = _SNIPPETS["preprocessing"].replace(
        "    # SHAPE\n", _SNIPPETS["own_shape"].format_map(config) if "step" in config else ""
    )
    depth = _SNIPPETS["with_range"].format(*ends) if ends else _SNIPPETS["without_range"]
    return [f"{depth} {_SNIPPETS['takes']}", _code(settings + code)]


def plain_constructor(encoder: Backbone) -> str | None:
    """Python that builds `encoder.net` as `model` with timm or torchvision alone, if either can."""
    call = getattr(encoder.net, "built_by", None)
    if call is None:
        return None
    library, name, args = call
    arguments = ", ".join([repr(name), *(f"{key}={value!r}" for key, value in args.items())])
    if library == "timm":
        eps = encoder.spec["args"].get("norm_eps")
        return f"import timm\n\nmodel = timm.create_model({arguments})" + _SNIPPETS["norm_eps"].format(eps) * bool(eps)
    with torch.device("meta"):
        changes = _changes(models.get_model(name, **args), encoder.net)
    return "\n".join(["import torchvision\n", f"model = torchvision.models.get_model({arguments})", *changes])


def _changes(stock: nn.Module, ours: nn.Module, prefix: str = "") -> list[str]:
    """Lines of Python that swap the layers in which `ours` differs from `stock`: the classifier, and maybe the stem."""
    lines = []
    for name, layer in ours.named_children():
        original = stock.get_submodule(name)
        if isinstance(layer, _BatchNorm):  # a method may have swapped in our batch norm, with the same weights
            continue
        if list(layer.children()):
            lines += _changes(original, layer, f"{prefix}{name}.")
        elif repr(layer) != repr(original):
            lines.append(f"model.set_submodule({prefix + name!r}, torch.nn.{layer!r})")
    return lines


def _code(text: str) -> str:
    return f"```python\n{text}\n```"
