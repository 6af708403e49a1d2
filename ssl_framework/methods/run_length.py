"""What a method's schedules need to know from the trainer."""

import math

from pytorch_lightning import Trainer

from ssl_framework.errors import InputError
from ssl_framework.optim import Optimization


def steps_per_epoch(trainer: Trainer) -> float:
    """Optimiser steps; infinite if the loader has no length."""
    batches = trainer.num_training_batches
    return batches if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)


def learning_rate(optimization: Optimization, trainer: Trainer) -> float:
    if trainer.max_steps == -1 and (trainer.max_epochs == -1 or math.isinf(trainer.num_training_batches)):
        raise InputError("The schedules need to know the run's length. Set the trainer's max_epochs or max_steps.")
    loader = getattr(trainer.train_dataloader, "batch_sampler", None) or trainer.train_dataloader
    batch_size = getattr(loader, "batch_size", None)
    if batch_size is None and optimization.lr_scaling != "none":
        raise InputError("The loader has no batch_size to scale the learning rate by. Set lr_scaling to 'none'.")
    global_batch = (batch_size or 0) * trainer.world_size * trainer.accumulate_grad_batches
    return optimization.rate(
        trainer.global_step, trainer.estimated_stepping_batches, steps_per_epoch(trainer), global_batch
    )


def require_same_epochs(saved_steps: float, trainer: Trainer) -> None:
    """Refuse to resume where the checkpoint's step count would mean another point of the schedules."""
    if saved_steps not in (steps_per_epoch(trainer), math.inf):
        raise InputError(
            f"The checkpoint's epochs have {saved_steps} steps and this run's {steps_per_epoch(trainer)}, which would "
            "put its schedules out of step. Keep the data and the global batch size, or start a new run."
        )
