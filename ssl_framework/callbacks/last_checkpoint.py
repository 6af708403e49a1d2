import signal
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from ssl_framework.callbacks.cadence import is_due
from ssl_framework.callbacks.slurm import requeue, requeue_signal
from ssl_framework.console import announce
from ssl_framework.distributed import largest
from ssl_framework.errors import require_positive
from ssl_framework.loggers import DashboardLogger
from ssl_framework.signals import StopRequest


class Stopped(SystemExit):
    """A signal has stopped the run, and its checkpoint is saved."""


class LastCheckpoint(Checkpoint):
    """Keeps `last.ckpt` in the run's folder the newest state, whatever other callbacks monitor.

    It saves after each epoch, and where a run stops within one, at that very step. On SIGTERM or Ctrl-C to any rank,
    all finish the optimiser step, save, and raise `Stopped`.

    Args:
        every_n_steps: Also save after every so many optimiser steps.

    Attributes:
        resume_command: What to tell the user after a signal. The command line sets it.
    """

    def __init__(self, every_n_steps: int | None = None) -> None:
        require_positive(every_n_steps=every_n_steps)
        self.every_n_steps = every_n_steps
        self.path: Path | None = None
        self.resume_command: str | None = None
        self._request = StopRequest()
        self._seen_step = self._stopped_by = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.path = Path(trainer.log_dir or trainer.default_root_dir) / "last.ckpt"

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step, self._stopped_by = trainer.global_step, 0
        # In place of Lightning's handlers, which save nothing or save in the middle of a step.
        self._request.listen(filter(None, [signal.SIGINT, signal.SIGTERM, requeue_signal(trainer)]))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step = trainer.global_step
        stepped, self._seen_step = step != self._seen_step, step
        if trainer.is_last_batch:
            return
        if trainer.should_stop or step == trainer.max_steps:
            self._save(trainer)
        elif stepped:  # a checkpoint has no place for accumulated gradients
            self._save_or_stop(trainer, self.every_n_steps is not None and step % self.every_n_steps == 0)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and trainer.should_stop and not trainer.is_last_batch:  # early stopping
            self._save(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Lightning calls this for an unfinished epoch too, having counted it as done.
        if trainer.is_last_batch:
            self._save(trainer)
            if not is_due(trainer, every_n_epochs=None):
                self._save_or_stop(trainer, saved=True)

    # The stop itself waits for these two, by when Lightning has logged the step that was saved.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_asked(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._stop_if_asked(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._request.close()
        for logger in trainer.loggers:
            if isinstance(logger, DashboardLogger) and self.path:
                logger.log_checkpoint(self.path)

    def _save_or_stop(self, trainer: Trainer, due: bool = False, saved: bool = False) -> None:
        self._stopped_by = largest(self._request.received, trainer.strategy.root_device)
        if (due or self._stopped_by) and not saved:
            self._save(trainer)
        if self._stopped_by:
            how = self.resume_command or f"trainer.fit(..., ckpt_path={str(self.path)!r})"
            name = signal.Signals(self._stopped_by).name
            announce(f"Stopped by {name} after step {trainer.global_step:,}, which is saved. To resume:\n  {how}")

    def _stop_if_asked(self, trainer: Trainer) -> None:
        if not self._stopped_by:
            return
        if trainer.is_global_zero and self._stopped_by == requeue_signal(trainer):
            requeue()
        # Launchers kill all ranks when one fails, so only the first, which has the logs to close, reports it.
        raise Stopped(128 + self._stopped_by if trainer.is_global_zero else 0)

    def _save(self, trainer: Trainer) -> None:
        assert self.path is not None
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self.path)
