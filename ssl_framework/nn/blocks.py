"""A network's blocks, and activation checkpointing for them. It wraps no module, so a checkpoint's keys stay."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ssl_framework.errors import InputError
from ssl_framework.nn.modes import spare_buffers


def recompute_blocks(net: nn.Module) -> None:
    """Have each block keep only its input, and run again in the backward pass. The results stay the same.

    timm's `set_grad_checkpointing` covers only its own networks, and makes batch norm count every batch twice.
    """
    blocks = list(blocks_of(net))
    if not blocks:
        raise InputError(
            "Activation checkpointing needs a backbone with blocks of layers in an nn.Sequential or nn.ModuleList. "
            "Group its layers so, or leave out checkpoint_activations."
        )
    for block in blocks:
        block.forward = partial(_recomputed, block)


def _recomputed(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    forward = partial(type(block).forward, block)
    if not (torch.is_grad_enabled() and block.training):
        return forward(*args, **kwargs)
    return checkpoint(  # the second pass mustn't count the batch again
        forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), spare_buffers(block)), **kwargs
    )


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the innermost members of an nn.Sequential or nn.ModuleList that have several layers with parameters.

    A member of a class of its own stays whole if its parts are mere sequences, as in torchvision's mobile networks.
    """
    for child in module.children():
        inner = list(blocks_of(child))
        is_member = isinstance(module, nn.Sequential | nn.ModuleList) and _is_block(child)
        wraps_sequences = not isinstance(child, nn.Sequential) and any(isinstance(x, nn.Sequential) for x in inner)
        yield from [child] if is_member and (wraps_sequences or not inner) else inner


def _is_block(module: nn.Module) -> bool:
    layers = sum(any(True for _ in layer.parameters(recurse=False)) for layer in module.modules())
    return layers > 1 and not isinstance(module, nn.ModuleList)
