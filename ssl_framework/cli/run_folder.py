from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.cli import SaveConfigCallback

from ssl_framework.callbacks.cadence import is_due
from ssl_framework.methods.run_length import steps_per_epoch


class RunFolder(SaveConfigCallback):
    """Writes config.yaml, and sees that even a very short run has its loss and scores in metrics.csv."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = min(steps_per_epoch(trainer), trainer.estimated_stepping_batches)
        trainer.log_every_n_steps = int(min(trainer.log_every_n_steps, steps))  # type: ignore[attr-defined]

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Lightning validates before this kind of stop, but not before max_steps
        if trainer.check_val_every_n_epoch and is_due(trainer, every_n_epochs=None):
            trainer.check_val_every_n_epoch = 1
