"""The host's part of a step: the numbers and the phase that follow the run's progress."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from pytorch_lightning import Trainer
from torch import nn

from ssl_framework.errors import InputError
from ssl_framework.lightning.internals import attached_trainer, is_finding_rate
from ssl_framework.nn.shortcuts import Shortcuts
from ssl_framework.optim import Optimization
from ssl_framework.optim.optimizers import Capturable
from ssl_framework.optim.scalars import Scalars
from ssl_framework.optim.schedules import Progress, cosine
from ssl_framework.training.trainable import Trainable

if TYPE_CHECKING:
    from ssl_framework.methods import Method


class Phase(NamedTuple):
    """All that may decide a step's branches and shapes. A run has few phases, and each needs a graph of its own."""

    frozen: tuple[nn.Module, ...]
    switches: Mapping[str, Any]
    shortcuts: Shortcuts


class Scheduled(Scalars):
    """The values of a method's `schedules` in the present step, as tensors.

    Attributes:
        progress: The position that they were written for.
        phase: The phase at that position.
        rate: The learning rate, or None if the method's optimiser keeps rates of its own.
    """

    def __init__(self, method: "Method") -> None:
        super().__init__()
        self.rate: float | None = None
        self.follow(method)

    def follow(self, method: "Method") -> None:
        """Bring the phase, the tensors and the optimiser's rates up to date. A second call writes nothing."""
        self.progress = method.progress
        is_heads_only = method.adaptation and self.progress.share < method.adaptation.heads_first
        frozen = *method.frozen_parts(), *([method.backbone] if is_heads_only else [])
        self.phase = Phase(frozen, method.switches(), method._shortcuts.at(self.progress.share))
        self.write(method.schedules(), method.device)
        if (trainer := attached_trainer(method)) and trainer.training:
            tuned = tuned_arguments(method)
            optimization = method.optimization.edit(**tuned) if tuned else method.optimization
            self.rate = _set_rates(trainer, optimization, self.progress)


def tuned_arguments(method: Trainable) -> dict[str, Any]:
    """If `Tuner.lr_find` has written a rate into the method's hyperparameters, the arguments that would give it."""
    lr = method.hparams.get("lr")
    return {} if lr == method.hparams_initial.get("lr") else {"lr": lr, "lr_scaling": "none"}


def _set_rates(trainer: Trainer, optimization: Optimization, progress: Progress) -> float | None:
    """Set each group's rate and weight decay, and return the rate. A subclass's own optimiser keeps its own rates."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups if group.get("scheduled")]
    if not groups:
        return None
    if is_finding_rate(trainer):  # the finder decides, and its suggestion later becomes the peak
        rate = peak = groups[0]["lr"]
    else:
        if trainer.max_steps == -1 and (trainer.max_epochs == -1 or math.isinf(trainer.num_training_batches)):
            raise InputError("The schedules need to know the run's length. Set the trainer's max_epochs or max_steps.")
        batch = _global_batch(trainer, is_needed=optimization.lr_scaling != "none")
        rate, peak = optimization.rate(*progress, batch), optimization.peak_rate(batch)
    for group in groups:
        group["lr"] = (peak if group["constant"] else rate) * group["lr_factor"]
        if optimization.final_weight_decay is not None and not group.get("exempt"):
            group["weight_decay"] = cosine(progress.share, optimization.weight_decay, optimization.final_weight_decay)
    for optimizer in trainer.optimizers:
        if isinstance(optimizer, Capturable):
            optimizer.write_rates()
    return rate


def _global_batch(trainer: Trainer, is_needed: bool) -> int:
    loader = getattr(trainer.train_dataloader, "batch_sampler", None) or trainer.train_dataloader
    if (batch_size := getattr(loader, "batch_size", None)) is None and is_needed:
        raise InputError("The loader has no batch_size to scale the learning rate by. Set lr_scaling to 'none'.")
    return (batch_size or 0) * trainer.world_size * trainer.accumulate_grad_batches
