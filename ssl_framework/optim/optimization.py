"""Optimisers, and the settings that choose and schedule one."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from ssl_framework.errors import InputError, first_line, require_between, require_known, require_positive
from ssl_framework.optim.optimizers import LARS, SGD, Adam, AdamW, Muon, laid_out_like
from ssl_framework.optim.schedules import warmup_cosine, warmup_staircase


class _Kind(NamedTuple):
    build: Callable[..., torch.optim.Optimizer]
    lr: float
    weight_decay: float


OPTIMIZERS = {
    "adamw": _Kind(AdamW, lr=1e-3, weight_decay=0.05),
    "adam": _Kind(Adam, lr=1e-3, weight_decay=1e-5),
    "lars": _Kind(LARS, lr=0.3, weight_decay=1e-6),
    "muon": _Kind(Muon, lr=0.01, weight_decay=0.05),
    "sgd": _Kind(partial(SGD, momentum=0.9), lr=0.03, weight_decay=1e-4),
}

_KERNEL_CHOICES = ("fused", "foreach", "capturable")  # torch takes these, and our optimisers choose for themselves

LR_SCALINGS: dict[str, Callable[[int], float]] = {
    "linear": lambda batch: batch / 256,
    "sqrt": math.sqrt,
    "none": lambda batch: 1.0,
}


@dataclass(frozen=True)
class Optimization:
    """How a method is optimised. Each field with a description is also an argument of every `Method`.

    Attributes:
        exempt_biases: Whether biases and norm parameters go without weight decay and LARS's scaling.
        bias_lr_factor: Their learning rate, as a multiple of the weights'.
        clip_per_tensor: The largest norm of each parameter's gradient.
    """

    optimizer: Annotated[str, "adamw, adam, lars, muon or sgd."] = "adamw"
    lr: Annotated[float, "The peak learning rate before `lr_scaling`."] = OPTIMIZERS["adamw"].lr
    weight_decay: Annotated[float, "It spares biases and norm layers."] = OPTIMIZERS["adamw"].weight_decay
    optimizer_args: Annotated[dict[str, Any], "For the optimiser, such as `betas`."] = field(default_factory=dict)
    lr_scaling: Annotated[str, "A global batch B scales `lr` by B / 256 (linear), √B (sqrt) or 1 (none)."] = "linear"
    warmup_epochs: Annotated[float, "The length of the linear warm-up, which takes at most half of the run."] = 10
    warmup_steps: Annotated[int | None, "The warm-up's length in optimiser steps, in place of `warmup_epochs`."] = None
    milestones: Annotated[Sequence[float], "Fractions of the run at which the rate drops. [] gives a cosine."] = ()
    milestone_decay: Annotated[float, "The factor of each drop."] = 0.1
    final_lr_factor: Annotated[float, "The share of the peak rate at which the cosine ends."] = 0.0
    final_weight_decay: Annotated[float | None, "`weight_decay` moves to this along a cosine."] = None
    layer_decay: Annotated[float, "Each block of the backbone learns at this multiple of the next one's rate."] = 1.0
    exempt_biases: bool = True
    bias_lr_factor: float = 1.0
    clip_per_tensor: float | None = None

    def __post_init__(self) -> None:
        require_known("optimizer", self.optimizer, OPTIMIZERS)
        require_known("lr_scaling", self.lr_scaling, LR_SCALINGS)
        require_between(0, lr=self.lr, weight_decay=self.weight_decay)
        require_between(0, warmup_epochs=self.warmup_epochs, warmup_steps=self.warmup_steps)
        require_positive(milestone_decay=self.milestone_decay, layer_decay=self.layer_decay)
        require_between(0, 1, final_lr_factor=self.final_lr_factor, layer_decay=self.layer_decay)
        require_between(0, final_weight_decay=self.final_weight_decay)
        if not all(0 < milestone <= 1 for milestone in self.milestones):
            raise InputError(f"milestones are fractions of the run, such as [0.6, 0.8], but are {self.milestones}.")
        accepted = inspect.signature(OPTIMIZERS[self.optimizer].build).parameters.keys()
        for name in self.optimizer_args:
            require_known(f"{self.optimizer} argument", name, sorted(accepted - {"params", "lr", "weight_decay"}))

    def edit(self, **settings: Any) -> "Optimization":
        """A copy with those `settings` that aren't None."""
        given = {name: value for name, value in settings.items() if value is not None}
        optimizer = given.get("optimizer", self.optimizer)
        if optimizer != self.optimizer:
            # A paper's learning rate suits only its own optimiser: LARS's 0.3 would make AdamW diverge.
            require_known("optimizer", optimizer, OPTIMIZERS)
            kind = OPTIMIZERS[optimizer]
            given = {"lr": kind.lr, "weight_decay": kind.weight_decay, "optimizer_args": {}} | given
            given = {"exempt_biases": True, "bias_lr_factor": 1.0} | given
            if self.lr_scaling == "sqrt":  # the optimisers' own rates are for a batch of 256, not of 1
                given.setdefault("lr_scaling", "linear")
        elif "optimizer_args" in given:
            given["optimizer_args"] = {**self.optimizer_args, **given["optimizer_args"]}
        if "warmup_epochs" in given:
            given.setdefault("warmup_steps", None)
        if "weight_decay" in given:
            given.setdefault("final_weight_decay", None)
        return replace(self, **given)

    def build(
        self,
        module: nn.Module,
        lr_factors: Mapping[nn.Module, float] | None = None,
        constant_rate: Iterable[nn.Module] = (),
        depths: Mapping[Tensor, int] | None = None,
    ) -> torch.optim.Optimizer:
        """An optimiser for `module`, with biases and norm parameters exempt from decay and from LARS's scaling.

        A submodule in `lr_factors` trains at that multiple of the learning rate, and one in `constant_rate` always at
        the peak. A parameter's rate is multiplied by `layer_decay` to the power of its entry in `depths`.
        """
        factors = (lr_factors or {}).items()
        factor_of: dict[Tensor, float] = {p: factor for part, factor in factors for p in part.parameters()}
        if self.layer_decay != 1:
            factor_of |= {p: factor_of.get(p, 1) * self.layer_decay**depth for p, depth in (depths or {}).items()}
        constant = {parameter for part in constant_rate for parameter in part.parameters()}
        rate_of = {p: (factor_of.get(p, 1), p in constant) for p in (*factor_of, *module.parameters())}
        weights, biases = _split_parameters(module)
        exempt = {"weight_decay": 0.0, "adapt": False, "exempt": True} if self.exempt_biases else {}
        groups = [
            {"params": [p for p in kind if rate_of[p] == (factor, is_constant)], **own}
            | {"scheduled": True, "lr_factor": factor * own_factor, "constant": is_constant}
            for factor, is_constant in dict.fromkeys([(1, False), *rate_of.values()])
            for kind, own_factor, own in ((weights, 1, {}), (biases, self.bias_lr_factor, exempt))
        ]
        build = OPTIMIZERS[self.optimizer].build
        args = {name: value for name, value in self.optimizer_args.items() if name not in _KERNEL_CHOICES}
        try:
            optimizer = build(groups, lr=self.lr, weight_decay=self.weight_decay, **args)
        except (TypeError, ValueError) as error:
            raise InputError(f"{self.optimizer} refused optimizer_args: {first_line(error)}.") from error
        return follow_present_settings(optimizer)

    def rate(self, step: float, total_steps: float, steps_per_epoch: float, global_batch: int) -> float:
        """The learning rate of optimiser step `step`, counted from 0."""
        warmup = self.warmup_epochs * steps_per_epoch if self.warmup_steps is None else self.warmup_steps
        warmup = round(min(warmup, total_steps / 2))  # otherwise a short run would never reach its full rate
        if self.milestones:
            factor = warmup_staircase(step, total_steps, warmup, self.milestones, self.milestone_decay)
        else:
            factor = warmup_cosine(step, total_steps, warmup, self.final_lr_factor)
        return self.peak_rate(global_batch) * factor

    def peak_rate(self, global_batch: int) -> float:
        return self.lr * LR_SCALINGS[self.lr_scaling](global_batch)


PYCONTRAST = Optimization("sgd", lr=0.03, weight_decay=1e-4, warmup_epochs=0)
"""What PyContrast trains InsDis, CMC, PIRL and InfoMin with."""

DINO_OPTIMIZATION = Optimization("adamw", 5e-4, 0.04, final_lr_factor=0.001, final_weight_decay=0.4, clip_per_tensor=3)
# The paper's 4e-3 x sqrt(B / 1024).
DINOV2_OPTIMIZATION = replace(DINO_OPTIMIZATION, lr=1.25e-4, lr_scaling="sqrt", layer_decay=0.9)


def follow_present_settings(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Make `optimizer` load only its moments from a checkpoint, and keep its current hyperparameters."""
    optimizer.register_load_state_dict_pre_hook(_keep_present_settings)
    optimizer.register_load_state_dict_post_hook(_match_layouts)
    return optimizer


def _split_parameters(module: nn.Module) -> tuple[list[Tensor], list[Tensor]]:
    weights: list[Tensor] = []
    exempt: list[Tensor] = []
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            owner, _, role = name.rpartition(".")
            is_norm = isinstance(module.get_submodule(owner), nn.LayerNorm | nn.RMSNorm)
            (exempt if parameter.ndim <= 1 or role == "bias" or is_norm else weights).append(parameter)
    return weights, exempt


def _keep_present_settings(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Keep the current hyperparameters. torch would restore the saved weight decay even if the user has changed it."""
    pairs = zip(optimizer.param_groups, saved["param_groups"], strict=True)
    return saved | {"param_groups": [present | {"params": old["params"]} for present, old in pairs]}


def _match_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Give each loaded moment the memory layout of its weight, which a fused optimiser step assumes."""
    for weight, state in optimizer.state.items():
        for name, value in state.items():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                state[name] = laid_out_like(weight, value)
