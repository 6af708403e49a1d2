"""Opening an encoder from any source, for use as it is or as the start of a method."""

import os
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.checkpoint import HEADER, checkpoint_file, read_header
from ssl_framework.console import announce
from ssl_framework.encoders.export import export_folder, read_export
from ssl_framework.encoders.foreign import read_foreign
from ssl_framework.encoders.weights import Trained, read_plain_data
from ssl_framework.errors import InputError

REBUILDING = ("backbone", "backbone_args", "image_size", "init_from")


def load_encoder(
    source: str | os.PathLike[str], image_size: int | None = None, backbone: str | None = None
) -> Backbone:
    """A trained backbone in evaluation mode. It maps float images in [0, 1] to (B, dim) features.

    Args:
        source: One of our checkpoints, run folders or exports; a pretrained `timm/NAME`; or a checkpoint of another
            project. The method's class needn't exist any more.
        image_size: The side of its input images. By default the size that it was trained at.
        backbone: The architecture of another project's checkpoint, if it can't be recognised from the weights.
    """
    if is_timm_name(source):
        encoder = build_backbone(str(source), image_size, pretrained=True)
        del encoder.spec["args"]["pretrained"]
        return encoder.eval()
    trained = _read(source, backbone)
    return trained.build(image_size, f"It was read as {trained.name!r}, and none of its weights may be missing.")


def training_views(source: str | os.PathLike[str]) -> list[dict[str, Any]] | None:
    """The settings of the views that an encoder was pretrained with, if it is one of our checkpoints."""
    if is_timm_name(source) or export_folder(source):
        return None
    return read_plain_data(checkpoint_file(source)).get(HEADER, {}).get("views")


def is_timm_name(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, str) and source.startswith("timm/") and not Path(source).exists()


def _read(source: str | os.PathLike[str], backbone: str | None) -> Trained:
    if folder := export_folder(source):
        return read_export(folder)
    file = checkpoint_file(source)
    content = read_plain_data(file)
    if HEADER not in content:
        return read_foreign(content, str(file), backbone)
    header = read_header(content, str(file))
    state = {k.removeprefix("backbone."): v for k, v in content["state_dict"].items() if k.startswith("backbone.")}
    return _from_state(header["encoder"], state, header.get("value_range"))


def copy_encoder(encoder: Backbone, image_size: int | None = None) -> Backbone:
    """A copy in evaluation mode, on the CPU. At another `image_size` it is rebuilt, as `load_encoder` would."""
    if image_size in (None, encoder.image_size):
        return deepcopy(encoder).to("cpu", torch.float32).eval()
    trained = _from_state(encoder.spec, encoder.state_dict(), encoder.value_range)
    return trained.build(image_size, "Keep the image size that it was built for.")


def _from_state(spec: dict[str, Any], state: dict[str, Any], value_range: list[float] | None) -> Trained:
    args = {name: value for name, value in spec["args"].items() if name not in ("pretrained", "weights")}  # no download
    args |= {name: state[name].flatten().tolist() for name in ("mean", "std")}
    weights = {key.removeprefix("net."): value for key, value in state.items() if key.startswith("net.")}
    return Trained(spec["name"], spec["image_size"], args, weights, value_range)


def starting_backbone(
    name: str, size: int | None, args: dict[str, Any] | None, channels: int | None, source: str | None, measured: bool
) -> Backbone:
    """Build or load a method's backbone, as `Method` describes. With `measured`, `DataStatistics` sets mean and std."""
    if source is None:
        args = (args or {}) | ({"mean": [0.0], "std": [1.0]} if measured else {})
        return build_backbone(name, size, **(args if channels is None else {**args, "channels": channels}))
    try:
        backbone = load_encoder(source, size)
    except InputError as error:
        try:  # the recipe's backbone counts only if the weights don't reveal their network
            backbone = load_encoder(source, size, backbone=name)
        except InputError:
            raise error from None
    if channels not in (None, backbone.channels):
        raise InputError(f"{source} takes {backbone.channels} channels, not {channels}. Leave out channels.")
    announce(f"Starting from {source}: {backbone.spec['name']} at {backbone.image_size} px, with new heads.")
    if measured:
        backbone.mean.zero_()
        backbone.std.fill_(1)
    return backbone.train()


def rebuilding_arguments(backbone: Backbone) -> dict[str, Any]:
    """The arguments with which a method builds this network again, without the file that it came from."""
    return dict(zip(REBUILDING, (backbone.spec["name"], backbone.spec["args"], backbone.image_size, None), strict=True))
