"""The learning rate and weight decay of each step, and the checks that keep them on schedule when a run resumes."""

import math
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from ssl_framework.distributed.sharding import norms, own_shard
from ssl_framework.errors import InputError
from ssl_framework.lightning.internals import is_finding_rate
from ssl_framework.nn.adaptation import frozen_parameters
from ssl_framework.optim import Optimization
from ssl_framework.optim.schedules import Progress, cosine
from ssl_framework.storage.checkpoint import HEADER


def steps_per_epoch(trainer: Trainer) -> float:
    """The number of optimiser steps in an epoch. It is infinite if the loader has no length."""
    batches = trainer.num_training_batches
    return batches if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)


def progress_of(trainer: Trainer | None) -> Progress:
    """Outside `fit`, the run counts as ended."""
    if trainer is None or trainer.state.fn != "fit" or trainer.state.status != "running":
        return Progress()
    return Progress(trainer.global_step, max(1, trainer.estimated_stepping_batches), steps_per_epoch(trainer))


class RateSchedule(Callback):
    """Follows a method's `optimization`, and holds its `frozen_parts` still. Every method has one.

    During `Tuner.lr_find`, the finder decides the rate. Its suggestion then becomes the peak, without batch scaling.
    """

    def __init__(self) -> None:
        self._saved_steps = math.inf
        self._tuned: dict[str, Any] = {}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        saved, self._saved_steps = self._saved_steps, math.inf
        if saved not in (steps_per_epoch(trainer), math.inf):
            raise InputError(
                f"The checkpoint's epochs have {saved} steps and this run's {steps_per_epoch(trainer)}, which would "
                "put its schedules out of step. Keep the data and the global batch size, or start a new run."
            )
        self._tuned = tuned_arguments(pl_module)
        self._set_rates(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        self._set_rates(trainer, pl_module)  # `LearningRateMonitor` reads the next step's rate before it starts

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: torch.optim.Optimizer) -> None:
        if (rate := self._set_rates(trainer, pl_module)) is not None:
            pl_module.log("train/lr", torch.tensor(rate))  # a float would be copied to the device
        adaptation = pl_module.adaptation
        heads_only = adaptation and progress_of(trainer).share < adaptation.heads_first
        for part in (*pl_module.frozen_parts(), *([pl_module.backbone] if heads_only else [])):
            part.zero_grad()  # without a gradient, it gets no weight decay either
        if limit := pl_module.optimization.clip_per_tensor:
            _clip_each([p.grad for p in pl_module.parameters() if p.grad is not None], limit)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        own = {"steps_per_epoch": steps_per_epoch(trainer), "optimizer": pl_module.optimization.optimizer}
        own["grouping"] = _grouping(pl_module)
        checkpoint.setdefault(HEADER, {}).update(own, found_lr=tuned_arguments(pl_module).get("lr"))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        header, optimizer = checkpoint[HEADER], pl_module.optimization.optimizer
        if trainer.state.fn != "fit":
            return
        if header.get("optimizer", optimizer) != optimizer:
            raise InputError(
                f"The checkpoint holds the state of {header['optimizer']}, so the run can't resume with {optimizer}. "
                "Keep its optimizer, or start a new run."
            )
        if header.get("grouping", _grouping(pl_module)) != _grouping(pl_module):
            raise InputError(
                "The checkpoint's optimiser state fits only its own train_blocks, and layer_decay can't be switched on "
                "or off. Keep them, or start a new run from it with init_from."
            )
        self._saved_steps = header.get("steps_per_epoch", math.inf)
        if header.get("found_lr") and not tuned_arguments(pl_module):
            pl_module.hparams["lr"] = header["found_lr"]

    def _set_rates(self, trainer: Trainer, method: Any) -> float | None:
        # An optimiser that a subclass built itself has no scheduled groups, and keeps its own rates.
        groups = [g for optimizer in trainer.optimizers for g in optimizer.param_groups if g.get("scheduled")]
        if not groups:
            return None
        optimization = method.optimization.edit(**self._tuned) if self._tuned else method.optimization
        rate, peak = (groups[0]["lr"],) * 2 if is_finding_rate(trainer) else _rates(optimization, trainer)
        for group in groups:
            group["lr"] = (peak if group.get("constant") else rate) * group.get("lr_factor", 1)
            if (final := optimization.final_weight_decay) is not None and not group.get("exempt"):
                group["weight_decay"] = cosine(progress_of(trainer).share, optimization.weight_decay, final)
        return rate


def _grouping(method: Any) -> list[int]:
    """What decides which parameters the optimiser has, and in how many groups."""
    return [len(frozen_parameters(method.backbone)), method.optimization.layer_decay != 1]


def tuned_arguments(method: Any) -> dict[str, Any]:
    """If `Tuner.lr_find` has written a rate into the method's hyperparameters, the arguments that would give it."""
    lr = method.hparams.get("lr")
    return {} if lr == method.hparams_initial.get("lr") else {"lr": lr, "lr_scaling": "none"}


def _clip_each(gradients: list[torch.Tensor], limit: float) -> None:
    if not gradients:
        return
    factors = (limit / (norms(gradients) + 1e-6)).clamp(max=1)
    torch._foreach_mul_([*map(own_shard, gradients)], factors.unbind())


def _rates(optimization: Optimization, trainer: Trainer) -> tuple[float, float]:
    """This step's learning rate, and the peak."""
    if trainer.max_steps == -1 and (trainer.max_epochs == -1 or math.isinf(trainer.num_training_batches)):
        raise InputError("The schedules need to know the run's length. Set the trainer's max_epochs or max_steps.")
    loader = getattr(trainer.train_dataloader, "batch_sampler", None) or trainer.train_dataloader
    batch_size = getattr(loader, "batch_size", None)
    if batch_size is None and optimization.lr_scaling != "none":
        raise InputError("The loader has no batch_size to scale the learning rate by. Set lr_scaling to 'none'.")
    global_batch = (batch_size or 0) * trainer.world_size * trainer.accumulate_grad_batches
    step, total = trainer.global_step, trainer.estimated_stepping_batches
    return optimization.rate(step, total, steps_per_epoch(trainer), global_batch), optimization.peak_rate(global_batch)
