"""The checkpoints of AMDIM's authors, whose encoder has our layers under other names."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ssl_framework.backbones.amdim import AMDIMEncoder
from ssl_framework.encoders.trained import Trained
from ssl_framework.errors import InputError

_SIZES = {"width": "ndf", "dim": "n_rkhs", "depth": "n_depth", "batch_norm": "use_bn"}
_STATISTICS = {  # of CIFAR, STL-10 and ImageNet, for which the three sizes are
    32: {"mean": [125.3 / 255, 123.0 / 255, 113.9 / 255], "std": [63.0 / 255, 62.1 / 255, 66.7 / 255]},
    64: {"mean": [0.43, 0.42, 0.39], "std": [0.27, 0.26, 0.27]},
    128: {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]},
}
_UNIT = {"residual.0": "conv1", "residual.1": "bn1.bn", "residual.3": "conv2"}


def read_amdim(theirs: dict[str, Tensor], sizes: Mapping[str, Any], title: str) -> Trained:
    if missing := {"encoder_size", *_SIZES.values()} - sizes.keys():
        raise InputError(f"The hyperparams of {title} lack {', '.join(sorted(missing))}. Add them to it.")
    side, args = sizes["encoder_size"], {ours: int(sizes[name]) for ours, name in _SIZES.items()}
    with torch.device("meta"):
        net = AMDIMEncoder(side, **args)  # type: ignore[arg-type]
    names = dict(_module_names(net))
    pairs = ((key, f"{names[key.rpartition('.')[0]]}.{key.rpartition('.')[2]}") for key in net.state_dict())
    return Trained("amdim", side, args | _STATISTICS[side], {ours: theirs[key] for ours, key in pairs if key in theirs})


def _module_names(net: AMDIMEncoder) -> Iterator[tuple[str, str]]:
    """(ours, theirs) for each module with weights."""
    layers = [
        *((f"to_7.{name}", layer) for name, layer in net.to_7.named_children() if not isinstance(layer, nn.ReLU)),
        ("to_5", net.to_5),
        *((f"to_1.{name}", layer) for name, layer in net.to_1.named_children()),
    ]
    for place, (ours, layer) in enumerate(layers):
        theirs = f"layer_list.{place}"
        yield ours, f"{theirs}.conv" if isinstance(layer, nn.Conv2d) else f"{theirs}.bn"
        is_block = isinstance(layer, nn.Sequential)
        units = (
            [(f"{ours}.{n}", f"{theirs}.layer_list.{n}") for n, _ in layer.named_children()]
            if is_block
            else [(ours, theirs)]
        )
        yield from ((f"{a}.{own}", f"{b}.{name}") for a, b in units for own, name in _UNIT.items())
