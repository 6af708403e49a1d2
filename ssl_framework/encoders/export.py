"""An encoder as files that need nothing of ours, with a README that loads them. docs/encoders.md has the format."""

import json
import logging
import os
import tempfile
import tomllib
import warnings
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torchvision import models

from ssl_framework.atomic import writing
from ssl_framework.augment.spatial import center_share
from ssl_framework.backbones import Backbone
from ssl_framework.encoders.weights import Trained, read_plain_data
from ssl_framework.errors import InputError, first_line, require_format

FORMAT = 1
FILES = ("config.json", "model.safetensors", "model.pt2", "model.onnx", "README.md")
CONFIG, WEIGHTS, PROGRAM, ONNX, README = FILES
_MARK = "ssl_framework_export"
_SNIPPETS = tomllib.loads(Path(__file__).with_name("snippets.toml").read_text())


def export_encoder(
    encoder: Backbone, folder: str | os.PathLike[str], onnx: bool = False, program: bool | None = None
) -> list[Path]:
    """Write `encoder` to `folder`, in place of any earlier export there, and return the files.

    Args:
        onnx: Also write it as ONNX.
        program: Also write a `torch.export` file. By default only if neither timm nor torchvision has the network.
    """
    folder = Path(folder).expanduser()
    if onnx and not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("ONNX needs two more packages. Run: pip install onnx onnxscript")
    if (taken := [name for name in FILES if (folder / name).exists()]) and not export_folder(folder):
        raise InputError(f"{folder} has a {taken[0]} that isn't from an export. Choose another folder.")
    encoder = deepcopy(encoder).to("cpu", torch.float32).eval()
    constructor, config = plain_constructor(encoder), _config(encoder)
    program = constructor is None if program is None else program
    with writing(folder / WEIGHTS), tempfile.TemporaryDirectory(dir=folder, prefix=".partial") as staging:
        new = Path(staging)
        weights = {k: v.clone(memory_format=torch.contiguous_format) for k, v in encoder.net.state_dict().items()}
        (new / WEIGHTS).write_bytes(save(weights, metadata={"format": "pt"}))
        if onnx or program:
            _write_graphs(encoder, new, onnx, program)
        (new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        (new / README).write_text(instructions(config, constructor, program, onnx), encoding="utf-8")
        for name in FILES:
            if (new / name).exists():
                (new / name).replace(folder / name)
            else:
                (folder / name).unlink(missing_ok=True)
    return [folder / name for name in FILES if (folder / name).exists()]


def export_folder(source: str | os.PathLike[str]) -> Path | None:
    """The export's folder, if `source` is an export or one of its files. Otherwise None."""
    path = Path(source).expanduser()
    folder = path.parent if path.name in FILES and path.is_file() else path
    try:
        return folder if _MARK in json.loads((folder / CONFIG).read_bytes()) else None
    except (OSError, ValueError, TypeError):
        return None


def read_export(folder: Path) -> Trained:
    config = json.loads((folder / CONFIG).read_bytes())
    require_format(folder, config[_MARK], FORMAT)
    args = config["backbone_args"] | {name: config[name] for name in ("mean", "std")}
    weights = read_plain_data(folder / WEIGHTS)
    return Trained(config["backbone"], config["image_size"], args, weights, config["value_range"])


def _config(encoder: Backbone) -> dict[str, Any]:
    ignored = ("mean", "std", "pretrained", "weights")
    return {
        _MARK: FORMAT,
        "backbone": encoder.spec["name"],
        "backbone_args": {name: value for name, value in encoder.spec["args"].items() if name not in ignored},
        "dim": encoder.dim,
        "channels": encoder.channels,
        "value_range": encoder.value_range,
        "crop_share": center_share(encoder.image_size),
        "image_size": encoder.image_size,
        "interpolation": "bicubic",
        **{name: [float(str(value)) for value in getattr(encoder, name).flatten().numpy()] for name in ("mean", "std")},
    }


def _write_graphs(encoder: Backbone, folder: Path, onnx: bool, program: bool) -> None:
    images = torch.rand(2, encoder.channels, encoder.image_size, encoder.image_size, generator=torch.Generator())
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = torch.export.export(encoder, (images,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
            if program:
                torch.export.save(graph, folder / PROGRAM)
            if onnx:
                names: dict[str, Any] = {"input_names": ["images"], "output_names": ["features"]}
                torch.onnx.export(
                    graph, (), folder / ONNX, dynamic_shapes=[{0: "batch"}], external_data=False, verbose=False, **names
                )
    except OSError:
        raise
    except Exception as error:  # tracing fails with many unrelated exception types
        problem = f"torch can't export {encoder.spec['name']!r} as a graph: {first_line(error)}"
        raise InputError(f"{problem}. Use it through load_encoder.") from error
    finally:
        logging.disable(level)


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
