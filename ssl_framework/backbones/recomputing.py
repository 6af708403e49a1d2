"""Activation checkpointing: a network's blocks keep their inputs alone, and run again in the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ssl_framework.errors import InputError


def recompute_blocks(net: nn.Module) -> None:
    """The results, the gradients and the state dict's keys stay as they were."""
    blocks = list(_blocks(net))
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


@contextmanager
def spare_buffers(block: nn.Module) -> Iterator[None]:
    """Inside, a pass leaves no trace in batch norm's running statistics."""
    buffers = [(module, *named) for module in block.modules() for named in module.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost members of a container that have several layers."""
    for child in module.children():
        if inner := list(_blocks(child)):
            yield from inner
        elif isinstance(module, nn.Sequential | nn.ModuleList) and _is_block(child):
            yield child


def _is_block(module: nn.Module) -> bool:
    layers = sum(any(True for _ in layer.parameters(recurse=False)) for layer in module.modules())
    return layers > 1 and not isinstance(module, nn.ModuleList)
