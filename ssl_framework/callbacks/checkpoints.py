"""When and how checkpoints are written, and how a signal stops a run once it has saved."""

import io
import os
import select
import signal
import stat
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import TorchCheckpointIO
from pytorch_lightning.plugins.environments import SLURMEnvironment
from pytorch_lightning.utilities.exceptions import SIGTERMException

from ssl_framework.console import announce
from ssl_framework.distributed import largest
from ssl_framework.errors import require_positive, setting
from ssl_framework.lightning.internals import (
    cluster_environment,
    disable_signal_handlers,
    is_dev_run,
    is_stopping,
    number_logs_from,
)
from ssl_framework.lightning.position import is_due
from ssl_framework.loggers import DashboardLogger
from ssl_framework.storage.atomic import write_atomically
from ssl_framework.storage.checkpoint import read_checkpoint

_ECHO_SECONDS = 1.0  # a launcher may pass on a Ctrl-C that the terminal has sent already
_DYING_MILLISECONDS = 500


class StopRequest:
    """While it listens, `received` is the first signal that came, or 0. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.received = 0
        self._when = 0.0
        self._earlier: dict[int, Any] = {}

    def listen(self, signals: Iterable[int]) -> None:
        self.received = 0
        if threading.current_thread() is threading.main_thread():
            self._earlier = {number: signal.signal(number, self._note) for number in signals}

    def close(self) -> None:
        earlier, self._earlier = self._earlier, {}
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: object) -> None:
        if not self.received:
            self.received, self._when = number, time.monotonic()
            _outlive_readers()
            if number == signal.SIGINT:  # not `print`, which this handler may have interrupted
                os.write(2, b"\nSaving after this step. Press Ctrl-C again to stop without saving.\n")
        elif number == signal.SIGINT and time.monotonic() - self._when > _ECHO_SECONDS:
            raise KeyboardInterrupt


def _hang_up() -> int | None:
    """The signal of a closed terminal, unless the system has none or `nohup` has set it aside."""
    return signal.SIGHUP if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else None


def _outlive_readers() -> None:
    """Redirect output whose reader, such as `tee` or a terminal, has gone. Writing to it would end the run unsaved."""
    kinds = {fd: stat.S_IFMT(os.fstat(fd).st_mode) for fd in (1, 2)}
    if hasattr(select, "poll") and (
        outputs := [fd for fd, kind in kinds.items() if kind in (stat.S_IFIFO, stat.S_IFCHR)]
    ):
        poll = select.poll()
        for fd in outputs:
            poll.register(fd, select.POLLERR)
        for fd, _ in poll.poll(_DYING_MILLISECONDS * (stat.S_IFIFO in kinds.values())):
            try:
                os.dup2(os.open("/dev/tty", os.O_WRONLY), fd)
            except OSError:
                os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal that warns of the time limit: SIGUSR1, unless the trainer's `SLURMEnvironment` says otherwise."""
    cluster = cluster_environment(trainer)
    return cluster.requeue_signal if isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue else None


def requeue() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # the last task's job ID would requeue the whole array
        job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        announce(f"Couldn't requeue the job ({error}). Submit it again.")


@contextmanager
def usual_interruptions() -> Iterator[None]:
    """Lightning exits with status 0 on SIGTERM. On Ctrl-C it exits with 1, and ignores Ctrl-C from then on."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SIGTERMException:
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise KeyboardInterrupt from None


class Stopped(SystemExit):
    """A signal has stopped the run, and its checkpoint is saved."""


class LastCheckpoint(Checkpoint):
    """Saves the newest state as `last.ckpt` in the run's folder, whatever other callbacks monitor.

    It saves after each epoch, and at the step where a run stops early. If any rank gets SIGTERM, SIGHUP or Ctrl-C, all
    ranks finish the optimiser step, save, and raise `Stopped`.

    Args:
        every_n_steps: Also save after every so many optimiser steps.
        requeue: Under SLURM, requeue the job after its warning signal. Set it only if starting again would resume.

    Attributes:
        resume_command: The advice on how to resume that is printed after a signal.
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
        disable_signal_handlers(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen_step, self._stopped_by = trainer.global_step, 0
        self._request.listen(filter(None, [signal.SIGINT, signal.SIGTERM, _hang_up(), requeue_signal(trainer)]))

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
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

    # The run stops in one of the next two hooks, because by then Lightning has logged the saved step.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_if_asked(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        self._stop_if_asked(trainer)
        if pl_module.automatic_optimization:
            number_logs_from(trainer, trainer.global_step)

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
                fix = f"Add {setting('name', 'NAME')} {setting('ckpt_path', 'last')}."
                announce(f"The job isn't requeued, as it would start afresh. {fix}")
        # Launchers kill all ranks when one fails, so only rank 0, which has logs to close, exits with an error.
        raise Stopped(128 + self._stopped_by if trainer.is_global_zero else 0)

    def _save(self, trainer: Trainer) -> None:
        assert self.path is not None
        if not is_dev_run(trainer):
            trainer.save_checkpoint(self.path)


class SafeCheckpoints(Callback):
    """Has the trainer write local checkpoints atomically, and read them as plain data only. Every method has one.

    Lightning writes to the system's temporary folder first. If that is on another disk, its move isn't atomic.
    """

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:  # a user's own plugin stays
            trainer.strategy.checkpoint_io = _SafeIO()


class _SafeIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: object = None) -> None:
        if _is_remote(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        content = io.BytesIO()  # torch would report a full disk as a failed assertion
        torch.save(checkpoint, content)
        write_atomically(path, content.getbuffer())

    def load_checkpoint(
        self, path: str | Path, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        if _is_remote(path) or weights_only is False:
            return super().load_checkpoint(path, map_location, weights_only is not False)
        return read_checkpoint(path)


def _is_remote(path: str | Path) -> bool:
    return "://" in str(path)
