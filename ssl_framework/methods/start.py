"""The backbone that a method starts with: a new one, or a trained encoder's."""

from typing import Any

from pytorch_lightning import LightningModule

from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.console import announce
from ssl_framework.encoders import load_encoder
from ssl_framework.errors import InputError

REBUILDING = ("backbone", "backbone_args", "image_size", "init_from")


def new_backbone(
    name: str, image_size: int | None, args: dict[str, Any], channels: int | None, measured: bool
) -> Backbone:
    args = args | ({"mean": [0.0], "std": [1.0]} if measured else {})
    return build_backbone(name, image_size, **(args if channels is None else {**args, "channels": channels}))


def wrapped(wrapper: str, name: Any) -> Any:
    """A backbone's name behind the prefix that a method needs."""
    return f"{wrapper}/{name.removeprefix(wrapper + '/')}" if isinstance(name, str) else name


def trained_backbone(source: str, name: str, image_size: int | None, channels: int | None, measured: bool) -> Backbone:
    """`name` counts only where the weights don't tell their network."""
    try:
        backbone = load_encoder(source, image_size)
    except InputError as error:
        try:
            backbone = load_encoder(source, image_size, backbone=name)
        except InputError:
            raise error from None
    if channels not in (None, backbone.channels):
        raise InputError(
            f"{source} takes {backbone.channels} channels, not {channels}. Leave out channels; grey is read as RGB."
        )
    announce(f"Starting from {source}: {backbone.spec['name']} at {backbone.image_size} px, with new heads.")
    if measured:
        backbone.mean.zero_()
        backbone.std.fill_(1)
    return backbone.train()


def announce_if_untrained(method: LightningModule) -> None:
    """For a method that is meant to start from a trained encoder."""
    args = method.hparams["backbone_args"] or {}
    is_trained = method.hparams["init_from"] or args.get("pretrained") or args.get("weights")
    if not (is_trained or method.trainer.ckpt_path or method.global_step):
        announce("The encoder is untrained, as for a baseline. To use a trained one, add --model.init_from ENCODER.")


def rebuilding_arguments(backbone: Backbone) -> dict[str, Any]:
    """A method's arguments that give this network without the file that it came from."""
    return dict(zip(REBUILDING, (backbone.spec["name"], backbone.spec["args"], backbone.image_size, None), strict=True))
