"""Callbacks that keep NaN and infinity from spoiling a run."""

from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from ssl_framework.distributed import gather
from ssl_framework.distributed.sharding import whole
from ssl_framework.errors import DivergenceError, require_positive
from ssl_framework.types import StepOutputs

_FIX = "Earlier checkpoints are untouched. Lower the learning rate, or use bf16-mixed or 32-true precision."


class DivergenceGuard(Callback):
    """Stops a run whose loss stays NaN or infinite, and keeps such weights out of checkpoints. Every method has one.

    Args:
        patience: How many bad steps in a row end the run at its next logging step. A few are normal in float16.
    """

    def __init__(self, patience: int = 20) -> None:
        require_positive(patience=patience)
        self.patience = patience
        self._streak, self._step = torch.zeros(1, dtype=torch.long), 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._streak, self._step = torch.zeros(1, dtype=torch.long, device=pl_module.device), trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: StepOutputs, *_: object
    ) -> None:
        self._streak.add_(1).mul_(~outputs["loss"].isfinite())
        has_stepped, self._step = trainer.global_step != self._step, trainer.global_step
        # Reading the count waits for the device, so only logging steps do.
        is_logging = has_stepped and self._step % (trainer.log_every_n_steps or self.patience) == 0  # type: ignore[attr-defined]
        if is_logging and gather(self._streak).max() >= self.patience:
            raise DivergenceError(f"The loss has been NaN or infinite for {self.patience} steps or more. {_FIX}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_finite(pl_module.state_dict())

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        _require_finite(checkpoint["state_dict"])


def _require_finite(weights: dict[str, Any]) -> None:
    for name, value in weights.items():
        # Not `isfinite`: some networks keep masks of -inf. An infinite weight makes NaN a step later anyway.
        if torch.is_tensor(value) and whole(value.isnan().sum()):
            raise DivergenceError(f"Training has diverged: {name} holds NaN. {_FIX}")


class SkippedSteps:
    """Tells when the loss scaler of `16-mixed` has skipped an optimiser step, which Lightning counts like any other."""

    def __init__(self, trainer: Trainer | None = None) -> None:
        self.scaler = getattr(trainer.precision_plugin, "scaler", None) if trainer else None
        self._scale = self.scaler.get_scale() if self.scaler else 1.0

    def just_skipped(self) -> bool:
        """Call this once after each optimiser step. The scaler lowers its scale exactly when it skips."""
        if self.scaler is None:
            return False
        before, self._scale = self._scale, self.scaler.get_scale()
        return self._scale < before


class OverflowRepair(Callback):
    """Under `16-mixed`, puts back the batch-norm statistics that an overflow has made infinite. Every method has one.

    The loss scaler protects only the weights, and a running mean that has become NaN never recovers.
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

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if not self._statistics or trainer.global_step == self._step:
            return
        self._step = trainer.global_step
        if self._skips.just_skipped():
            for value, earlier in zip(self._statistics, self._earlier, strict=True):
                value.copy_(value.where(value.isfinite(), earlier))
        torch._foreach_copy_(self._earlier, self._statistics)
