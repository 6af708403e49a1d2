"""Compilation and activation checkpointing. Neither wraps a module, so the keys of a checkpoint never change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ssl_framework.console import announce
from ssl_framework.errors import InputError, first_line

P = ParamSpec("P")
T = TypeVar("T")

_IS_ON = ContextVar("compiling", default=False)


def prepare(net: nn.Module, compile: bool, checkpoint_activations: bool) -> None:
    """Check a method's two speed options, and set up its network for them."""
    if checkpoint_activations and compile:  # a break in the graph would have batch norm count each batch twice
        raise InputError("compile and checkpoint_activations don't work together. Leave out one of them.")
    if checkpoint_activations:
        recompute_blocks(net)


@contextmanager
def compiling(device: torch.device, enabled: bool = True) -> Iterator[None]:
    """Within this block, `compilable` functions run compiled if `device` has a compiler."""
    token = _IS_ON.set(enabled and has_compiler(device))
    try:
        yield
    finally:
        _IS_ON.reset(token)


def compilable(any_shape: bool = False) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Let `compiling` compile a function: once for each shape of its arguments, or with `any_shape` once for all.

    `nn.Module.compile` covers only `forward`, not feature maps or views, and a `Target`'s copy would be uncompiled.
    """

    def mark(function: Callable[P, T]) -> Callable[P, T]:
        compiled = cache(lambda: torch.compile(function, dynamic=None if any_shape else False))

        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            return (compiled() if _IS_ON.get() else function)(*args, **kwargs)

        return call

    return mark


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64. Apple's GPUs have none."""
    return device if device.type == "cuda" else torch.device("cpu")


@cache
def has_compiler(device: torch.device) -> bool:
    advice = " Leave it out on a CPU, where training has been slower with it in our runs." * (device.type == "cpu")
    announce(f"Compiling. The first steps can take minutes.{advice}")
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(2, device=device))
    except Exception as error:  # each backend reports a missing tool with a type of its own
        cause = first_line(getattr(error, "inner_exception", error))
        announce(f"Going on without compilation, which needs a C++ compiler, and Triton on a GPU: {cause}.")
        return False
    return True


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


@contextmanager
def spare_buffers(block: nn.Module) -> Iterator[None]:
    """Within this block, a forward pass doesn't update batch norm's running statistics."""
    buffers = [(module, *named) for module in block.modules() for named in module.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, buffer.clone())
    try:
        yield
    finally:
        for module, name, buffer in buffers:
            setattr(module, name, buffer)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in network.modules()]
    network.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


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
