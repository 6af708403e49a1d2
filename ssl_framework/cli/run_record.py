from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.loggers import WandbLogger

from ssl_framework.callbacks.cadence import is_due
from ssl_framework.checkpoint import RUN
from ssl_framework.console import announce
from ssl_framework.distributed import largest
from ssl_framework.errors import InputError
from ssl_framework.methods.run_length import steps_per_epoch


class RunRecord(Callback):
    """Notes in each checkpoint what resuming needs, and sees that even a very short run has its scores logged.

    Attributes:
        settings: The run's substance.
        wandb_id: The W&B run, which outlasts a stretch without W&B.
    """

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self.wandb_id: str | None = None
        self.has_trained = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        resumes, device = trainer.ckpt_path is not None, trainer.strategy.root_device
        if largest(resumes, device) and largest(not resumes, device):
            raise InputError("Only some nodes see the checkpoint. Put --trainer.default_root_dir on a shared disk.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = min(steps_per_epoch(trainer), trainer.estimated_stepping_batches)
        trainer.log_every_n_steps = int(min(trainer.log_every_n_steps, steps))  # type: ignore[attr-defined]
        if trainer.world_size > 1 and (data := trainer.datamodule):  # type: ignore[attr-defined]
            batch = data.batch_size * trainer.world_size
            norm = "spans them all" if pl_module.sync_batchnorm else "is each one's own"
            announce(f"{trainer.world_size} processes make a global batch of {batch:,}. Batch norm {norm}.")

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.has_trained = True
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # Lightning validates before this kind of stop, but not before max_steps
        if trainer.check_val_every_n_epoch and is_due(trainer, every_n_epochs=None):
            trainer.check_val_every_n_epoch = 1

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        # max_time is for each job, or a resumed one would do nothing.
        checkpoint.get("callbacks", {}).pop("Timer", None)
        ids = (logger.version for logger in trainer.loggers if isinstance(logger, WandbLogger))
        checkpoint[RUN] = {"settings": self.settings, "wandb_id": next(ids, self.wandb_id)}
