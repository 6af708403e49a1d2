"""Training only part of a pretrained backbone: frozen blocks, low-rank adapters and frozen batch statistics.

An adapter is two more parameters and a hook on an unchanged layer. peft would wrap the layer and rename its keys,
which checkpoints, targets and exports rely on.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_framework.errors import InputError, require_between, require_known
from ssl_framework.nn.batch_norms import FrozenBatchNorm, replace_batch_norms

if TYPE_CHECKING:
    from ssl_framework.backbones import Backbone

M = TypeVar("M", bound=nn.Module)
Layer = nn.Linear | nn.Conv2d

_DOWN, _UP = "adapter_down", "adapter_up"


@dataclass(frozen=True)
class Adaptation:
    """How a method protects its pretrained backbone.

    Attributes:
        train_blocks: Only this many of the last blocks learn, with the layers after them. None trains everything.
        adapter_rank: The rank of an adapter (Hu et al., 2022) on each linear layer and convolution of the other
            blocks. 0 adds none.
        heads_first: The share of the run in which only the new heads learn.
        frozen_statistics: Whether batch norm keeps its statistics in the blocks that learn, as it does in the others.
        anchor_weight: The weight of 1 - cos between the first view's features and the starting encoder's.
        checks: How often in the run `KeepBest` compares the encoder with the best so far. 0 keeps the last.
    """

    train_blocks: int | None = 2
    adapter_rank: int = 0
    heads_first: float = 0.05
    frozen_statistics: bool = True
    anchor_weight: float = 0.0
    checks: int = 5

    def __post_init__(self) -> None:
        counts = {"train_blocks": self.train_blocks, "adapter_rank": self.adapter_rank, "checks": self.checks}
        if not all(type(count) is int for count in (self.train_blocks or 0, self.adapter_rank, self.checks)):
            raise InputError(f"{', '.join(counts)} are whole numbers, but are {list(counts.values())}.")
        if not isinstance(self.frozen_statistics, bool):
            raise InputError(f"frozen_statistics is true or false, but is {self.frozen_statistics!r}.")
        require_between(0, **counts, anchor_weight=self.anchor_weight or 0)
        require_between(0, 1, heads_first=-1 if self.heads_first is None else self.heads_first)
        if self.adapter_rank and self.train_blocks is None:
            raise InputError("Adapters go on frozen blocks, and all blocks learn. Set train_blocks, or adapter_rank 0.")

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Adaptation":
        if not isinstance(settings, Mapping):
            raise InputError(f"adaptation is a dict such as {{'train_blocks': 2}}, but is {settings!r}.")
        for name in settings:
            require_known("adaptation setting", name, [field.name for field in fields(cls)])
        return cls(**settings)

    def apply(self, backbone: "Backbone", new_channels: bool = False) -> None:
        """Freeze a `Backbone` and add its adapters. With `new_channels`, or other than 3, its first layer learns."""
        net, blocks = backbone.net, backbone.blocks()
        if self.train_blocks is not None:
            if not blocks:
                fix = "Set train_blocks to null to train everything, or choose another encoder."
                raise InputError(f"The backbone has no blocks in an nn.Sequential or nn.ModuleList to freeze. {fix}")
            if self.train_blocks > len(blocks):
                fix = "Lower it, or set it to null to train everything."
                raise InputError(f"train_blocks is {self.train_blocks}, and the backbone has {len(blocks)}. {fix}")
            layers, depths = _layers_that_run(backbone), backbone.layer_depths()
            for parameter, depth in depths.items():
                parameter.requires_grad_(parameter.requires_grad and depth <= self.train_blocks)
            fixed = {layer for block in blocks[: len(blocks) - self.train_blocks] for layer in block.modules()}
            if new_channels or backbone.channels != 3:
                layers.pop(0).requires_grad_(True)
            for layer in layers if self.adapter_rank else ():
                if layer in fixed and getattr(layer, "groups", 1) == 1:
                    _add_adapter(layer, self.adapter_rank)
            backbone.frozen_names = [name for name, p in backbone.named_parameters() if not p.requires_grad]
            if not any(parameter.requires_grad for parameter in net.parameters()):
                raise InputError("No weight of the backbone would learn. Raise train_blocks or adapter_rank.")

        def settled(norm: _BatchNorm) -> nn.Module:
            learns = any(parameter.requires_grad for parameter in norm.parameters())
            return norm if learns and not self.frozen_statistics else FrozenBatchNorm(norm)

        replace_batch_norms(net, settled)


def frozen_parameters(backbone: nn.Module) -> dict[str, Tensor]:
    """What an `Adaptation` has frozen, by name."""
    return {name: backbone.get_parameter(name) for name in getattr(backbone, "frozen_names", ())}


def _layers_that_run(backbone: "Backbone") -> list[Layer]:
    """The linear layers and convolutions in the order of their calls. Some attention reads a layer without a call."""
    called: dict[Layer, None] = {}
    with ExitStack() as hooks:
        for layer in backbone.modules():
            if isinstance(layer, Layer):
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: called.setdefault(layer)))
        backbone.require_size(backbone.image_size)
    return list(called)


def _add_adapter(layer: Layer, rank: int) -> None:
    # The hook repeats the plain layer's arithmetic, which a subclass may have changed.
    if type(layer).forward not in (nn.Linear.forward, nn.Conv2d.forward):
        return
    outputs, *inputs = layer.weight.shape
    down = nn.init.kaiming_uniform_(layer.weight.new_empty(rank, *inputs), nonlinearity="linear")
    layer.register_parameter(_DOWN, nn.Parameter(down))
    layer.register_parameter(_UP, nn.Parameter(layer.weight.new_zeros(outputs, rank)))
    layer.register_forward_hook(_adapted)


def _adapted(layer: Layer, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    if not hasattr(layer, _UP):  # it has been merged
        return output
    down, up = getattr(layer, _DOWN), getattr(layer, _UP)
    if isinstance(layer, nn.Linear):
        return output + F.linear(F.linear(inputs[0], down), up)
    return output + F.conv2d(layer._conv_forward(inputs[0], down, None), up[..., None, None])


def merged(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A state dict with each adapter added to its layer's weight, so that it has the plain network's keys."""
    plain = dict(state)
    for layer in [key.removesuffix(_UP) for key in state if key.endswith(_UP)]:
        update = torch.tensordot(plain.pop(layer + _UP), plain.pop(layer + _DOWN), 1)
        plain[layer + "weight"] = plain[layer + "weight"] + update
    return plain


def merge_adapters(network: M) -> M:
    """The same for a network, in place."""
    for layer in network.modules():
        if hasattr(layer, _UP):
            layer.get_parameter("weight").data = merged(layer.state_dict())["weight"]
            delattr(layer, _UP)
            delattr(layer, _DOWN)
    return network
