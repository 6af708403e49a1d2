from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ssl_framework.distributed import gather
from ssl_framework.errors import DivergenceError, require_positive

_FIX = "Earlier checkpoints are untouched. Lower the learning rate, or use bf16-mixed or 32-true precision."


class DivergenceGuard(Callback):
    """Stops a run whose loss stays NaN or infinite, and keeps such weights out of checkpoints. Every method has one.

    Args:
        patience: How many bad steps in a row end the run. A few are normal under 16-bit precision.
    """

    def __init__(self, patience: int = 20) -> None:
        require_positive(patience=patience)
        self.patience = patience
        self._streak: Tensor | int = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._streak = 0

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        streak = self._streak = ~outputs["loss"].isfinite() * (self._streak + 1)
        # Reading the count waits for the device, so it is read only now and then.
        if (trainer.fit_loop.total_batch_idx + 1) % self.patience == 0 and gather(streak[None]).max() >= self.patience:
            raise DivergenceError(f"The loss has been NaN or infinite for {self.patience} steps or more. {_FIX}")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_finite(pl_module.state_dict())

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        _require_finite(checkpoint["state_dict"])


def _require_finite(weights: dict[str, Any]) -> None:
    for name, value in weights.items():
        # Not `isfinite`: some networks keep masks of -inf. An infinite weight makes NaN a step later anyway.
        if torch.is_tensor(value) and value.isnan().any():
            raise DivergenceError(f"Training has diverged: {name} holds NaN. {_FIX}")
