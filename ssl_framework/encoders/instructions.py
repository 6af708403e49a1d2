"""An export's README: the few lines that load it without our package."""

from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision import models

from ssl_framework.backbones import Backbone

_PREPROCESSING = """\
import numpy as np
from PIL import Image, ImageOps
from torchvision.transforms.v2 import functional as F

def preprocess(path):
    image = ImageOps.exif_transpose(Image.open(path))
    if image.mode.startswith("I;16"):  # which convert() would clip
        image = Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert({mode!r})
    side = {image_size} if image.size == ({image_size}, {image_size}) else round(min(image.size) * {crop_share})
    top, left = (image.height - side) // 2, (image.width - side) // 2
    image = F.resized_crop(image, top, left, side, side, [{image_size}, {image_size}], F.InterpolationMode.BICUBIC)
    return F.pil_to_tensor(image) / 255"""

_FROM_WEIGHTS = """\
import torch
from safetensors.torch import load_file
{constructor}
model.load_state_dict(load_file("model.safetensors"))
model.eval()
mean = torch.tensor({mean})[:, None, None]
std = torch.tensor({std})[:, None, None]

def encode(images):
    return model((images - mean) / std){pooling}"""

_FROM_PROGRAM = """\
import torch

encode = torch.export.load("model.pt2").module()"""

_FROM_ONNX = """\
import onnxruntime

session = onnxruntime.InferenceSession("model.onnx")

def encode(images):
    return session.run(["features"], {"images": images.numpy()})[0]"""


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
        parts.append(_code(_PREPROCESSING.format(mode=mode, **config)))
    if constructor:
        pooling = ".mean((2, 3))" * ("global_pool=''" in constructor)
        parts += [
            "## From the weights",
            _code(_FROM_WEIGHTS.format(constructor=constructor, pooling=pooling, **config)),
        ]
    parts += ["## From the program", _code(_FROM_PROGRAM)] * program + ["## With ONNX", _code(_FROM_ONNX)] * onnx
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
    """The layers that were swapped: the classifier, and maybe the stem."""
    lines = []
    for name, layer in ours.named_children():
        original = stock.get_submodule(name)
        if isinstance(layer, _BatchNorm):  # a method may have put in one of ours, with the same weights
            continue
        if list(layer.children()):
            lines += _changes(original, layer, f"{prefix}{name}.")
        elif repr(layer) != repr(original):
            lines.append(f"model.set_submodule({prefix + name!r}, torch.nn.{layer!r})")
    return lines


def _code(text: str) -> str:
    return f"```python\n{text}\n```"
