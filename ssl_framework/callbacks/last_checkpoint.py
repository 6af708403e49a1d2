from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from ssl_framework.errors import require_positive


class LastCheckpoint(Checkpoint):
    """Keeps `last.ckpt` in the run's folder the newest state, whatever other callbacks monitor.

    It saves after each epoch, and where a run stops within one, at that very step.

    Args:
        every_n_steps: Also save after every so many optimiser steps.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        require_positive(every_n_steps=every_n_steps)
        self.every_n_steps = every_n_steps
        self.path: Path | None = None
        self._seen_step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.path = Path(trainer.log_dir or trainer.default_root_dir) / "last.ckpt"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step = trainer.global_step
        stepped, self._seen_step = step != self._seen_step, step
        is_due = stepped and self.every_n_steps is not None and step % self.every_n_steps == 0
        if not trainer.is_last_batch and (is_due or trainer.should_stop or step == trainer.max_steps):
            self._save(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and trainer.should_stop and not trainer.is_last_batch:  # early stopping
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning calls this for an unfinished epoch too, having counted it as done.
        if trainer.is_last_batch:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        assert self.path is not None
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self.path)
