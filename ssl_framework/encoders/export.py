"""An encoder as files that load without this package, with a README that shows how."""

import json
import logging
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn

from ssl_framework.augment.spatial import center_share
from ssl_framework.backbones import Backbone
from ssl_framework.backbones.libraries import without_download
from ssl_framework.backbones.patch_maps import step_of
from ssl_framework.console import announce
from ssl_framework.encoders.instructions import instructions, plain_constructor
from ssl_framework.encoders.weights import Trained, read_plain_data
from ssl_framework.errors import InputError, first_line, require_format
from ssl_framework.nn.adaptation import merge_adapters
from ssl_framework.storage.atomic import writing
from ssl_framework.storage.user_files import discard, put
from ssl_framework.types import BY_TYPE, Framing

FORMAT = 2
FILES = (
    "config.json",
    "model.safetensors",
    "model.pt2",
    "model.onnx",
    "README.md",
    "trained_on.npy",
    "head.safetensors",
)
CONFIG, WEIGHTS, PROGRAM, ONNX, README, RECORD, HEAD = FILES
CLASSIFIER = "classifier"  # its folder among the results of `evaluate` and `learn`
_STAGING = ".partial"
_MARK = "ssl_framework_export"


def export_encoder(
    encoder: Backbone, folder: str | os.PathLike[str], onnx: bool = False, program: bool | None = None
) -> list[Path]:
    """Write `encoder` to `folder`, in place of any earlier export there, and return the files.

    Args:
        onnx: Also write it as ONNX.
        program: Also write a `torch.export` file. By default only if neither timm nor torchvision has the network.
    """
    return write_export(encoder, folder_for_export(folder), onnx, program)


def folder_for_export(given: str | os.PathLike[str]) -> Path:
    """Refuse a folder in which an export would displace another project's files."""
    folder = Path(given).expanduser()
    if (taken := [name for name in FILES if (folder / name).exists()]) and not export_folder(folder):
        raise InputError(f"{folder} has a {taken[0]} that isn't from an export. Choose another folder.")
    return folder


class Head(NamedTuple):
    """A fitted head on an encoder's features.

    Attributes:
        tensors: The content of its file.
        config: What it adds to config.json, which includes its `classes`.
        about: The metadata of its file.
        after: Joins it to an encoder, as one module that gives the `outputs`.
        reading: Sentences for the README on how to read those.
        is_linear: Whether it is only a `weight` and a `bias`.
    """

    tensors: dict[str, Tensor]
    config: dict[str, Any]
    about: dict[str, str]
    after: Callable[[Backbone], nn.Module]
    outputs: Sequence[str]
    reading: str
    is_linear: bool


def write_export(
    encoder: Backbone, folder: Path, onnx: bool, program: bool | None, head: Head | None = None
) -> list[Path]:
    """As `export_encoder`. With a `head`, the graphs give its outputs, and the folder is a classifier for `predict`."""
    if onnx and not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("ONNX needs two more packages. Run: pip install onnx onnxscript")
    encoder = merge_adapters(deepcopy(encoder)).to("cpu", torch.float32).eval()
    constructor, config = plain_constructor(encoder), _config(encoder) | (head.config if head else {})
    constructor = constructor if head is None or head.is_linear else None
    program = constructor is None if program is None else program
    for leftover in folder.glob(f"{_STAGING}{'[a-z0-9_]' * 8}"):  # of an export that was killed
        shutil.rmtree(leftover, ignore_errors=True)
    with writing(folder / WEIGHTS), tempfile.TemporaryDirectory(dir=folder, prefix=_STAGING) as staging:
        new = Path(staging)
        weights = {k: v.clone(memory_format=torch.contiguous_format) for k, v in encoder.net.state_dict().items()}
        (new / WEIGHTS).write_bytes(save(weights, metadata={"format": "pt"}))
        if len(encoder.trained_on):
            np.save(new / RECORD, encoder.trained_on.numpy())
        if head:
            tensors = {
                name: each.cpu().clone(memory_format=torch.contiguous_format) for name, each in head.tensors.items()
            }
            (new / HEAD).write_bytes(save(tensors, head.about))
        if onnx or program:
            _write_graphs(encoder, head, new, onnx, program)
        (new / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        (new / README).write_text(instructions(config, head, constructor, program, onnx), encoding="utf-8")
        discard(folder / HEAD)  # so that a failure can't pair an old head with the new encoder
        for name in FILES:
            if (new / name).exists():
                put(new / name, folder / name)
            else:
                discard(folder / name)
    return [folder / name for name in FILES if (folder / name).exists()]


def export_folder(source: str | os.PathLike[str]) -> Path | None:
    """The export's folder, if `source` is an export or one of its files. Otherwise None."""
    path = Path(source).expanduser()
    folder = path.parent if path.name in FILES and path.is_file() else path
    try:
        return folder if _MARK in json.loads((folder / CONFIG).read_bytes()) else None
    except (OSError, ValueError, TypeError):
        return None


def saved_export(source: str | os.PathLike[str]) -> Path | None:
    """As `export_folder`, or the classifier in a folder of results."""
    is_run = Path(source, "last.ckpt").expanduser().exists()
    found = None if is_run else export_folder(Path(source, CLASSIFIER)), export_folder(source)
    return newest([folder / CONFIG for folder in found if folder])


def newest(files: Sequence[Path]) -> Path | None:
    """The folder of the last of these files to be written. Results and an export may have been given the same one."""
    last = max(files, key=lambda file: file.stat().st_mtime_ns, default=None)
    if last and len(files) > 1:
        announce(f"There are models in {files[0].parent} and in {files[1].parent}. Using the newer, in {last.parent}.")
    return last and last.parent


def read_export(folder: Path) -> Trained:
    config = json.loads((folder / CONFIG).read_bytes())
    require_format(folder, config[_MARK], FORMAT)
    config = _migrated(config)
    args = config["backbone_args"] | {name: config[name] for name in ("mean", "std")}
    weights = read_plain_data(folder / WEIGHTS)
    framing = Framing(config["crop_share"] if config["own_crop_share"] else None, config["interpolation"])
    framing = framing._replace(whole=config["whole_image"])
    trained = Trained(config["backbone"], config["image_size"], args, weights, config["value_range"], framing)
    trained.chosen_range = config["chosen_range"]
    if (file := folder / RECORD).is_file():
        try:
            trained.trained_on = torch.from_numpy(np.load(file))
        except (ValueError, EOFError) as error:
            raise InputError(f"{file} is damaged. Export again, or delete it.") from error
    return trained


def _migrated(config: dict[str, Any]) -> dict[str, Any]:
    """An export's config as this release writes it. Format 1 chose no range, and at first had the usual crop share."""
    implied = {"own_crop_share": False, "whole_image": False, "chosen_range": BY_TYPE}
    return implied | config if config[_MARK] == 1 else config


def _config(encoder: Backbone) -> dict[str, Any]:
    args = without_download(encoder.spec["name"], encoder.spec["args"])
    return {
        _MARK: FORMAT,
        "backbone": encoder.spec["name"],
        "backbone_args": {name: value for name, value in args.items() if name not in ("mean", "std")},
        "dim": encoder.dim,
        "channels": encoder.channels,
        "value_range": encoder.value_range,
        "chosen_range": encoder.chosen_range,
        "crop_share": encoder.framing.crop_share or center_share(encoder.image_size),
        "own_crop_share": encoder.framing.crop_share is not None,
        "whole_image": encoder.framing.whole,
        "image_size": encoder.size,
        **({"step": step} if (step := step_of(encoder)) else {}),
        "interpolation": encoder.framing.interpolation,
        **{name: [float(str(value)) for value in getattr(encoder, name).flatten().numpy()] for name in ("mean", "std")},
    }


def _write_graphs(encoder: Backbone, head: Head | None, folder: Path, onnx: bool, program: bool) -> None:
    network, outputs = (head.after(encoder).eval(), list(head.outputs)) if head else (encoder, ["features"])
    images = torch.rand(2, encoder.channels, *encoder.shape, generator=torch.Generator())
    free = {0: "batch"} | ({2: "height", 3: "width"} if step_of(encoder) else {})
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = torch.export.export(
                network, (images,), dynamic_shapes=[dict.fromkeys(free, torch.export.Dim.DYNAMIC)]
            )
            if program:
                torch.export.save(graph, folder / PROGRAM)
            if onnx:
                names: dict[str, Any] = {"input_names": ["images"], "output_names": outputs}
                torch.onnx.export(
                    graph, (), folder / ONNX, dynamic_shapes=[free], external_data=False, verbose=False, **names
                )
    except OSError:
        raise
    except Exception as error:  # tracing fails with many unrelated exception types
        problem = f"torch can't export {encoder.spec['name']!r} as a graph: {first_line(error)}"
        raise InputError(f"{problem}. Use it through load_encoder.") from error
    finally:
        logging.disable(level)
