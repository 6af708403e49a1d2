import os
from pathlib import Path
from typing import Any

from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.checkpoint import HEADER, checkpoint_file, read_header
from ssl_framework.encoders.export import export_folder, read_export
from ssl_framework.encoders.foreign import read_foreign
from ssl_framework.encoders.plain_data import read_plain_data
from ssl_framework.encoders.trained import Trained


def load_encoder(
    source: str | os.PathLike[str], image_size: int | None = None, backbone: str | None = None
) -> Backbone:
    """A trained backbone in evaluation mode. It maps float images in [0, 1] to (B, dim) features.

    Args:
        source: One of our checkpoints, run folders or exports; a pretrained `timm/NAME`; or a checkpoint of another
            project. The method's class needn't exist any more.
        image_size: The side of its images. By default the one that it was trained at.
        backbone: The network of another project's checkpoint, where its weights don't tell.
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
    header, state = read_header(content, str(file)), content["state_dict"]
    spec, prefix = header["encoder"], "backbone.net."
    args = {name: value for name, value in spec["args"].items() if name not in ("pretrained", "weights")}  # no download
    args |= {name: state[f"backbone.{name}"].flatten().tolist() for name in ("mean", "std")}
    weights = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    return Trained(spec["name"], spec["image_size"], args, weights, header.get("value_range"))
