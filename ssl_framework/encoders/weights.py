"""Reading the tensors of anyone's checkpoint without running its code, and building an encoder from them."""

import math
import pickle
import re
import warnings
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional as F

from ssl_framework.backbones import Backbone, build_backbone
from ssl_framework.backbones.renaming import with_present_names
from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.storage.archives import require_intact
from ssl_framework.storage.checkpoint import DAMAGED, require_fit
from ssl_framework.types import USUAL_FRAMING, ChosenRange, Framing, Size, shape_of

FEATURES_FILE = "To audit any other model, save its features in an .npz file and audit that."
_MAX_KINDS = 50
_FOR_TRAINING_ONLY = re.compile(
    r"(mask_token|masked_embed|logit_scale|center|queue\w*|fc|(\w+_)?heads?\d*|head_dist|(\w+_)?classifier|last_linear"
    r"|aux\d|AuxLogits|(momentum_)?project(or|ion)\w*|predict(or|ion)\w*|prototypes|decoder\w*)(\.|$)"
)


@dataclass
class Trained:
    """What rebuilds an encoder: the arguments of `build_backbone`, and the weights by the bare network's keys.

    Attributes:
        is_foreign: Whether the weights may include another project's heads and tokens, which are then dropped.
    """

    name: str
    image_size: Size | None
    args: dict[str, Any]
    weights: dict[str, Tensor]
    value_range: list[float] | None = None
    framing: Framing = USUAL_FRAMING
    is_foreign: bool = False
    trained_on: Tensor | None = None
    chosen_range: ChosenRange = None

    def build(self, image_size: Size | None, fix: str) -> Backbone:
        encoder = build_backbone(self.name, image_size or self.image_size, **self.args)
        own = encoder.net.state_dict()
        # Old checkpoints lack batch norm's step counters.
        weights = {key: value for key, value in own.items() if key.endswith("num_batches_tracked")}
        weights |= with_present_names(self.weights, encoder.net)
        spare = [key for key in weights if self.is_foreign and key not in own and _FOR_TRAINING_ONLY.match(key)]
        for key in spare:
            del weights[key]
        for key in own.keys() & weights.keys():
            if weights[key].shape != own[key].shape or key.endswith("pos_embed"):  # 2 x 8 patches are as many as 4 x 4
                weights[key] = self._resized(key, weights[key], encoder.net)
        require_fit(encoder.net, weights, fix)
        if spare:
            parts = ", ".join(sorted({key.partition(".")[0] for key in spare}))
            announce(f"Leaving out {parts}, which the encoder doesn't use.")
        encoder.net.load_state_dict(weights)
        encoder.value_range, encoder.framing = self.value_range, self.framing
        encoder.chosen_range = self.chosen_range
        encoder.trained_on = encoder.trained_on if self.trained_on is None else self.trained_on
        return encoder.eval()

    def _resized(self, key: str, saved: Tensor, net: Any) -> Tensor:
        """Resample a timm transformer's table of positions for another image size. Other tensors stay as they are."""
        from timm.layers import resize_rel_pos_bias_table

        owner, _, name = key.rpartition(".")
        module = net.get_submodule(owner)
        if name == "relative_position_bias_table" and hasattr(module, "window_size") and saved.ndim == 2:
            if saved.shape[1] == (wanted := getattr(module, name).shape)[1]:  # the number of heads
                return resize_rel_pos_bias_table(saved, module.window_size, wanted)
        elif name == "pos_embed" and hasattr(net := module, "num_prefix_tokens") and saved.ndim == 3:
            prefix = 0 if getattr(net, "no_embed_class", False) else net.num_prefix_tokens
            if (old := self._saved_grid(saved.shape[1] - prefix, net)) and old != tuple(net.patch_embed.grid_size):
                way, positions = getattr(net, "resampling", "antialiased"), saved[:, prefix:].unflatten(1, old)
                return torch.cat([saved[:, :prefix], _resampled(positions, net.patch_embed.grid_size, way)], 1)
        return saved

    def _saved_grid(self, patches: int, net: Any) -> tuple[int, int] | None:
        """The rows and columns of a saved table of positions: those of the saved size, or else a square."""
        side, (height, width) = math.isqrt(max(0, patches)), shape_of(self.image_size or 1)
        own = height // net.patch_embed.patch_size[0], width // net.patch_embed.patch_size[1]
        return next((grid for grid in (own, (side, side)) if math.prod(grid) == patches > 0), None)


def _resampled(positions: Tensor, grid: tuple[int, int], way: str) -> Tensor:
    """(1, rows, columns, width) positions as (1, patches, width), for another grid. `way` is one of `RESAMPLINGS`."""
    maps = positions.float().movedim(3, 1)
    if way == "dino":  # it asks for a tenth of a patch more, which shifts every sample
        factors = [(count + 0.1) / side for count, side in zip(grid, maps.shape[2:], strict=True)]
        resized = F.interpolate(maps, scale_factor=factors, mode="bicubic")
    else:
        resized = F.interpolate(maps, grid, mode="bicubic", antialias=way == "antialiased")
    return resized.flatten(2).mT.to(positions.dtype)


class _Inert:
    """Stands in for an object that isn't plain data, such as the parsed arguments that many projects save."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _Dict:
    """Stands in for a subclass of dict, whose items may be needed."""

    def __new__(cls, *args: Any) -> Any:
        return OrderedDict()


class _List:
    def __new__(cls, *args: Any) -> Any:
        return []


def read_plain_data(file: Path) -> dict[str, Any]:
    require_intact(file, "Copy it again, or use an earlier checkpoint.")
    try:
        content = load_file(file) if file.suffix == ".safetensors" else _unpickle_safely(file)
    except (*DAMAGED, SafetensorError, TypeError) as error:
        raise InputError(f"Can't read {file}: it is damaged, or isn't plain data. {FEATURES_FILE}") from error
    if not isinstance(content, dict):
        raise InputError(f"{file} holds a whole object, which isn't safe to load. Save its state_dict() instead.")
    return content


def _unpickle_safely(file: Path) -> Any:
    stand_ins: list[Any] = []
    while True:
        try:
            with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
        except pickle.UnpicklingError as error:
            refused = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not refused or len(stand_ins) > _MAX_KINDS:
                raise
            name = refused[1] if "." in refused[1] else f"builtins.{refused[1]}"
            kinds = {"dict": _Dict, "list": _List, "deque": _List}
            kind = next((kind for ending, kind in kinds.items() if name.lower().endswith(ending)), _Inert)
            stand_ins.append((type("StandIn", (kind,), {}), name))
