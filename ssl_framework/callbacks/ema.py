from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from ssl_framework.callbacks.loss_scale import SkippedSteps
from ssl_framework.nn import Target
from ssl_framework.schedules import cosine, decay_ends


class EMAUpdate(Callback):
    """Moves every `Target` of the method towards its online modules, once after each optimiser step.

    A step that the loss scaler skipped moves nothing.

    Args:
        decay: A constant, or [start, end] along a cosine. By default each target follows its own.
    """

    def __init__(self, decay: float | Sequence[float] | None = None) -> None:
        self.decay = None if decay is None else decay_ends(decay)
        self._targets: list[Target] = []
        self._skips, self._step = SkippedSteps(), 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        updaters = [callback for callback in trainer.callbacks if isinstance(callback, EMAUpdate)]  # type: ignore[attr-defined]
        in_charge = updaters[-1] is self  # Lightning would run a subclass as well as the class
        self._targets = [module for module in pl_module.modules() if isinstance(module, Target) and in_charge]
        self._skips, self._step = SkippedSteps(trainer), trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == self._step:  # still accumulating gradients
            return
        progress, self._step = self._step / trainer.estimated_stepping_batches, trainer.global_step
        if self._skips.just_skipped():
            return
        for target in self._targets:
            decay = cosine(progress, *(self.decay or target.decay))
            target.update(decay)
            pl_module.log("train/ema_decay", torch.tensor(decay))  # a float would be copied to the device
