import signal
from pathlib import Path
from typing import Any

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint

from ssl_framework.callbacks.cadence import is_due, is_stopping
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
        requeue: Under SLURM, requeue the job after its warning signal. Set it only if starting again would resume.

    Attributes:
        resume_command: What to tell the user after a signal. The command line sets it.
    """

    def __init__(self, every_n_steps: int | None = None, requeue: bool = False) -> None:
        require_positive(every_n_steps=every_n_steps)
        self.every_n_steps, self.requeue = every_n_steps, requeue
        self.path: Path | None = None
        self.resume_command: str | None = None
        self._request = StopRequest()
        self._seen_step = self._stopped_by = 0
        self._holds_a_stop = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.path = Path(trainer.log_dir or trainer.default_root_dir) / "last.ckpt"
        # Lightning's handlers save nothing, or save in the middle of a step to a file that other jobs then load.
        trainer._signal_connector.register_signal_handlers = _do_nothing  # type: ignore[method-assign]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step, self._stopped_by = trainer.global_step, 0
        self._request.listen(filter(None, [signal.SIGINT, signal.SIGTERM, requeue_signal(trainer)]))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        step = trainer.global_step
        stepped, self._seen_step = step != self._seen_step, step
        # A checkpoint has no place for accumulated gradients, so a stop waits for the optimiser step.
        wants_stop = trainer.should_stop or self._holds_a_stop
        self._holds_a_stop = wants_stop and not stepped and not trainer.is_last_batch
        trainer.should_stop = wants_stop and not self._holds_a_stop
        if trainer.is_last_batch or not stepped:
            return
        if is_stopping(trainer):
            self._save(trainer)
        else:
            self._save_or_stop(trainer, self.every_n_steps is not None and step % self.every_n_steps == 0)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and is_stopping(trainer) and not trainer.is_last_batch:  # early stopping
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
        if pl_module.automatic_optimization:  # after some stops Lightning would log each later step one too low
            trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._request.close()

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
            if self.requeue:
                requeue()
            else:
                announce("The job isn't requeued, as it would start afresh. Add --name NAME --ckpt_path last.")
        # Launchers kill all ranks when one fails, so only the first, which has the logs to close, reports it.
        raise Stopped(128 + self._stopped_by if trainer.is_global_zero else 0)

    def _save(self, trainer: Trainer) -> None:
        assert self.path is not None
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(self.path)


def _do_nothing() -> None:
    pass
