from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_framework.callbacks.loss_scale import SkippedSteps


class OverflowRepair(Callback):
    """Under `16-mixed`, puts back the batch-norm statistics that an overflow has made infinite. Every method has one.

    The loss scaler protects the weights alone, and a running mean that is once NaN stays so.
    """

    def __init__(self) -> None:
        self._statistics: list[Tensor] = []
        self._earlier: list[Tensor] = []
        self._skips, self._step = SkippedSteps(), 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._skips, self._step = SkippedSteps(trainer), trainer.global_step
        norms = [module for module in pl_module.modules() if self._skips.scaler and isinstance(module, _BatchNorm)]
        self._statistics = [value for norm in norms for value in norm.buffers() if value.is_floating_point()]
        self._earlier = [value.clone() for value in self._statistics]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not self._statistics or trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        if self._skips.just_skipped():
            for value, earlier in zip(self._statistics, self._earlier, strict=True):
                value.copy_(value.where(value.isfinite(), earlier))
        torch._foreach_copy_(self._earlier, self._statistics)
