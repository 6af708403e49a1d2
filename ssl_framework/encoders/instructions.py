"""An export's README: the few lines that load it without our package."""

import tomllib
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision import models

from ssl_framework.backbones import Backbone

_SNIPPETS = tomllib.loads(Path(__file__).with_name("snippets.toml").read_text())


def instructions(config: dict[str, Any], constructor: str | None, program: bool, onnx: bool) -> str:
    shape = "(B, {channels}, {image_size}, {image_size})".format_map(config)
    parts = [
        f"# {config['backbone']}",
        f"Each `encode` below maps {shape} floats in [0, 1] to (B, {config['dim']}) features, and normalises them.",
        "## Preprocessing",
        f"Take the central square with {config['crop_share']:.1%} of the shorter side, and resize it bicubically. "
        "An image that has the size already is taken whole.",
    ]
    if config["value_range"]:
        parts.append("In images of more than 8 bits, {:g} becomes 0 and {:g} becomes 1.".format(*config["value_range"]))
    elif mode := {1: "L", 3: "RGB"}.get(config["channels"]):
        parts.append(_code(_SNIPPETS["preprocessing"].format(mode=mode, **config)))
    if constructor:
        pooling = ".mean((2, 3))" * ("global_pool=''" in constructor)
        snippet = _SNIPPETS["from_weights"].format(constructor=constructor, pooling=pooling, **config)
        parts += ["## From the weights", _code(snippet)]
    if program:
        parts += ["## From the program", _code(_SNIPPETS["from_program"])]
    if onnx:
        parts += ["## With ONNX", _code(_SNIPPETS["from_onnx"])]
    return "\n\n".join(parts) + "\n"


def plain_constructor(encoder: Backbone) -> str | None:
    """Python that builds `encoder.net` as `model` with timm or torchvision alone, if either can."""
    call = getattr(encoder.net, "built_by", None)
    if call is None:
        return None
    library, name, args = call
    arguments = ", ".join([repr(name), *(f"{key}={value!r}" for key, value in args.items())])
    if library == "timm":
        return f"import timm\n\nmodel = timm.create_model({arguments})"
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
