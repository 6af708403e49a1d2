"""Where a trainer is in its run."""

import math

from pytorch_lightning import Trainer

from ssl_framework.lightning.internals import is_stopping
from ssl_framework.optim.schedules import Progress


def steps_per_epoch(trainer: Trainer) -> float:
    """The number of optimiser steps in an epoch. It is infinite if the loader has no length."""
    batches = trainer.num_training_batches
    return batches if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)


def progress_of(trainer: Trainer | None) -> Progress:
    """Outside `fit`, the run counts as ended."""
    if trainer is None or trainer.state.fn != "fit" or trainer.state.status != "running":
        return Progress()
    return Progress(trainer.global_step, max(1, trainer.estimated_stepping_batches), steps_per_epoch(trainer))


def is_due(trainer: Trainer, every_n_epochs: int | None) -> bool:
    """Whether to make a costly measurement now: every so many epochs, at the end of `fit`, and in `validate`."""
    epochs = trainer.current_epoch + 1
    is_end = epochs == trainer.max_epochs or is_stopping(trainer)
    # If validation skips some epochs, a measurement that fell on one of those is made at the next validation.
    has_come = every_n_epochs is not None and epochs % every_n_epochs < (trainer.check_val_every_n_epoch or 1)
    return trainer.state.fn != "fit" or is_end or has_come
