"""The backbone that a method starts with: a new one, or a trained encoder's."""

from typing import Any

from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.console import announce
from ssl_framework.encoders.load import load_encoder
from ssl_framework.errors import InputError

REBUILDING = ("backbone", "backbone_args", "image_size", "init_from")


def starting_backbone(
    name: str, size: int | None, args: dict[str, Any] | None, channels: int | None, source: str | None, measured: bool
) -> Backbone:
    """`Method` describes the arguments. With `measured`, the normalisation is left for `DataStatistics` to set."""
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
        raise InputError(
            f"{source} takes {backbone.channels} channels, not {channels}. Leave out channels; grey is read as RGB."
        )
    announce(f"Starting from {source}: {backbone.spec['name']} at {backbone.image_size} px, with new heads.")
    if measured:
        backbone.mean.zero_()
        backbone.std.fill_(1)
    return backbone.train()


def rebuilding_arguments(backbone: Backbone) -> dict[str, Any]:
    """The arguments with which a method builds this network again, without the file that it came from."""
    return dict(zip(REBUILDING, (backbone.spec["name"], backbone.spec["args"], backbone.image_size, None), strict=True))
