"""Opening an encoder from any source, for use as it is or as the start of a method."""

import os
import re
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.backbones.libraries import without_download
from ssl_framework.backbones.registry import change_channels
from ssl_framework.console import announce
from ssl_framework.encoders.export import read_export, saved_export
from ssl_framework.encoders.foreign import UndeterminedError, read_foreign
from ssl_framework.encoders.hub import is_hub_name, is_pretrained_backbone, model_folder, read_model
from ssl_framework.encoders.weights import Trained, read_plain_data
from ssl_framework.errors import InputError
from ssl_framework.nn.adaptation import merge_adapters, merged
from ssl_framework.storage.checkpoint import HEADER, checkpoint_file, encoder_state, read_header
from ssl_framework.types import Framing, Size, in_pixels, shape_of

REBUILDING = ("backbone", "backbone_args", "image_size", "init_from", "init_from_args")
_FILE_ENDINGS = (".ckpt", ".pt", ".pth", ".tar", ".bin", ".safetensors")


def load_encoder(
    source: str | os.PathLike[str],
    image_size: Size | None = None,
    backbone: str | None = None,
    crop_share: float | None = None,
    whole_image: bool | None = None,
    **backbone_args: Any,
) -> Backbone:
    """A trained backbone in evaluation mode. It maps float images in [0, 1] to (B, dim) features.

    Args:
        source: One of our checkpoints, run folders or exports; `hf/OWNER/NAME[@REVISION]`, or a folder with the
            files of such a model or of a PEFT adapter; a pretrained `timm/NAME`; or a checkpoint of another project.
            The method's class needn't exist any more.
        image_size: The side of its input images, or their height and width. By default the size that it was trained at.
        backbone: The architecture of another project's checkpoint, if it can't be recognised from the weights.
        crop_share: The share of an image's shorter side that its central crop keeps. By default the encoder's own.
        whole_image: Stretch whole images to its size, unless `crop_share` is given. By default as the encoder does.
        backbone_args: Arguments of the network, such as `num_heads`. `mean` and `std` replace its normalisation.
    """
    return read_encoder(source, image_size, backbone, crop_share, whole_image, **backbone_args)[0]


def read_encoder(
    source: str | os.PathLike[str],
    image_size: Size | None = None,
    backbone: str | None = None,
    crop_share: float | None = None,
    whole_image: bool | None = None,
    **backbone_args: Any,
) -> tuple[Backbone, dict[str, Any]]:
    """As `load_encoder`, with the content of the file if it is one of our checkpoints, and otherwise an empty dict."""
    checkpoint: dict[str, Any] = {}
    if is_timm_name(source):
        backbone_args["pretrained"] = True
        encoder = build_backbone(str(source), image_size, **backbone_args).eval()
        del encoder.spec["args"]["pretrained"]
    else:
        trained, checkpoint = _read(source, backbone, backbone_args)
        trained.args |= backbone_args
        encoder = _build(trained, image_size)
    encoder.framing = encoder.framing.with_share(crop_share, whole_image)
    return encoder, checkpoint


def encoder_in(checkpoint: dict[str, Any]) -> Backbone:
    """The encoder of one of our checkpoints that has been read already."""
    return _build(_from_checkpoint(checkpoint), None)


def training_views(source: str | os.PathLike[str]) -> list[dict[str, Any]] | None:
    """The settings of the views that an encoder was pretrained with, if it is one of our checkpoints."""
    if is_published(source) or saved_export(source) or model_folder(source):
        return None
    return read_plain_data(_file_of(source)).get(HEADER, {}).get("views")


def is_timm_name(source: str | os.PathLike[str]) -> bool:
    return isinstance(source, str) and source.startswith("timm/") and not Path(source).exists()


def is_published(source: str | os.PathLike[str]) -> bool:
    """Whether `source` names weights to download, and so is no path."""
    return is_timm_name(source) or is_hub_name(source)


def _read(source: str | os.PathLike[str], backbone: str | None, args: dict[str, Any]) -> tuple[Trained, dict[str, Any]]:
    if folder := saved_export(source):
        return read_export(folder), {}
    if folder := model_folder(source):
        return read_model(folder, os.fspath(source)), {}
    content = read_plain_data(file := _file_of(source))
    if HEADER not in content:
        return read_foreign(content, str(file), backbone, args), {}
    return _from_checkpoint(content, str(file)), content


def _file_of(source: str | os.PathLike[str]) -> Path:
    found = re.fullmatch(r"(https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+(@[\w./-]+)?)/?", text := os.fspath(source))
    if found and not Path(text).parent.exists() and not text.endswith(_FILE_ENDINGS):
        raise InputError(f"There is no checkpoint {text}. For the Hugging Face model, write hf/{found[2]}.")
    return checkpoint_file(source)


def _from_checkpoint(checkpoint: dict[str, Any], name: str = "The checkpoint") -> Trained:
    header = read_header(checkpoint, name)
    framing = Framing(**header["framing"])
    trained = _from_state(header["encoder"], encoder_state(checkpoint), header["value_range"], framing)
    return replace(trained, trained_on=header.get("trained_on"), chosen_range=header["chosen_range"])


def _build(trained: Trained, image_size: Size | None) -> Backbone:
    return trained.build(image_size, f"It was read as {trained.name!r}, and none of its weights may be missing.")


def copy_encoder(
    encoder: Backbone,
    image_size: Size | None = None,
    crop_share: float | None = None,
    whole_image: bool | None = None,
    **backbone_args: Any,
) -> Backbone:
    """A copy in evaluation mode, on the CPU. With another size or arguments it is rebuilt, as `load_encoder` would."""
    if (image_size is None or shape_of(image_size) == encoder.shape) and not backbone_args:
        copy = merge_adapters(deepcopy(encoder)).to("cpu", torch.float32).eval()
    else:
        trained = _from_state(encoder.spec, encoder.state_dict(), encoder.value_range, encoder.framing)
        trained.args, trained.trained_on = trained.args | backbone_args, encoder.trained_on
        trained.chosen_range = encoder.chosen_range
        copy = trained.build(image_size, "Keep the image size and the arguments that it was built with.")
    copy.framing = copy.framing.with_share(crop_share, whole_image)
    return copy


def _from_state(
    spec: dict[str, Any], state: dict[str, Any], value_range: list[float] | None, framing: Framing
) -> Trained:
    args = without_download(spec["name"], spec["args"])
    args |= {name: state[name].flatten().tolist() for name in ("mean", "std")}
    weights = {key.removeprefix("net."): value for key, value in merged(state).items() if key.startswith("net.")}
    return Trained(spec["name"], spec["image_size"], args, weights, value_range, framing)


def starting_backbone(
    name: str,
    size: Size | None,
    args: dict[str, Any] | None,
    channels: int | None,
    source: str | None,
    source_args: dict[str, Any] | None,
    measured: bool | None,
) -> Backbone:
    """Build or load a method's backbone, as `Method` describes. With `measured`, `DataStatistics` sets mean and std."""
    options: dict[str, Any] = {"image_size": size, **(source_args or {})}
    if source is None and is_pretrained_backbone(name):
        source, options = name, options | (args or {})
    if source is None:
        if source_args:
            raise InputError("init_from_args goes with init_from. For a new network, use backbone_args.")
        args = (args or {}) | ({"mean": [0.0], "std": [1.0]} if measured else {})
        return build_backbone(name, size, **(args if channels is None else {**args, "channels": channels}))
    try:
        backbone = load_encoder(source, **options)
    except InputError as error:
        if is_published(source) or isinstance(error, UndeterminedError):
            raise
        try:  # the recipe's backbone counts only if the weights don't reveal their network
            backbone = load_encoder(source, **options | {"backbone": options.get("backbone", name)})
        except InputError:
            raise error from None
    announce(f"Starting from {source}: {backbone.spec['name']} at {in_pixels(backbone.size)}, with new heads.")
    if channels is not None and channels != backbone.channels:
        announce(f"Its first layer took {backbone.channels} channels. Their filters are shared out among {channels}.")
        backbone, measured = change_channels(backbone, channels), measured is not False
    if measured:
        backbone.mean.zero_()
        backbone.std.fill_(1)
    return backbone.train()


def rebuilding_arguments(backbone: Backbone) -> dict[str, Any]:
    """The arguments with which a method builds this network again, without the file that it came from."""
    values = backbone.spec["name"], backbone.spec["args"], backbone.size, None, None
    return dict(zip(REBUILDING, values, strict=True))
