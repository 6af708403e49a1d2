"""Carries out a request: builds a trainer that suits the machine, and fits or validates in the run's folder."""

import atexit
import json
import logging
import os
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import EarlyStopping, Timer
from pytorch_lightning.callbacks import ProgressBar as AnyProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from ssl_framework.callbacks import LastCheckpoint, Pictures, RRMGaps, Throughput, VerdictCheck
from ssl_framework.callbacks.checkpoints import usual_interruptions
from ssl_framework.callbacks.pace import Pace
from ssl_framework.callbacks.progress import ProgressBar
from ssl_framework.console import announce
from ssl_framework.data import summary
from ssl_framework.distributed import disconnect, slurm_tasks, waiting_patiently
from ssl_framework.errors import InputError, Spelling, first_line, setting
from ssl_framework.evaluation import Audit
from ssl_framework.lightning.internals import callbacks_of, find_callback
from ssl_framework.loggers import FolderLogger
from ssl_framework.runs.config import Config
from ssl_framework.runs.folder import Start, folder_of, running
from ssl_framework.runs.hardware import settings_for_here
from ssl_framework.runs.merging import as_list
from ssl_framework.runs.request import ROOT, Request
from ssl_framework.runs.resuming import RunRecord, defining_settings, plan_start
from ssl_framework.types import UNLABELLED

_IDLE_WARNINGS = (
    "The number of training batches",  # `RunRecord` lowers the interval
    "[GT]PU available but not used",  # the CPU recipes ask for the CPU
    r".*isinstance\(treespec, LeafSpec\)",  # between Lightning and torch
)


class Job:
    """A fit or a validation. `callbacks` replace the config's of the same class, and are added to the others."""

    def __init__(
        self, command: str, request: Request, callbacks: Sequence[Callback] = (), keeps_files: bool = True
    ) -> None:
        self.request, self.config, self.record = request, Config(request), RunRecord()
        self.model, self.data = self.config.model, self.config.data()
        settings, given = self.config.settings, self.config.trainer
        name = settings.name or re.sub("^distillation$", "distill", type(self.model).__name__.lower())
        root = Path(given.default_root_dir or ".").expanduser()
        self.logger = FolderLogger(root, name if command == "fit" else f"{name}-{command}")
        loggers = [self.logger, *as_list(given.logger)] if keeps_files else False  # the first names the run's folder

        callbacks = self._all_callbacks(callbacks, keeps_files)
        is_automatic = given.check_val_every_n_epoch is None and given.val_check_interval is None
        needs_every_epoch = any(isinstance(callback, EarlyStopping) for callback in callbacks)
        pace = Pace(settings.minutes, spaces_validation=is_automatic and not needs_every_epoch)
        arguments: dict[str, Any] = vars(given) | {"logger": loggers, "callbacks": [pace, self.record, *callbacks]}
        if is_automatic:
            arguments["check_val_every_n_epoch"] = 1
        self.trainer = Trainer(**arguments | settings_for_here(given, settings.cpu_bfloat16))
        if self.trainer.world_size > 1:
            atexit.register(disconnect)
        # The others must know of a stop by max_time in the same step, to validate before it.
        callbacks_of(self.trainer).sort(key=lambda callback: not isinstance(callback, Timer))

    def _all_callbacks(self, own: Sequence[Callback], keeps_files: bool) -> list[Callback]:
        """The config's callbacks, then the caller's `own`, then the default ones of each kind that is missing."""
        given, replaced = self.config.trainer, {type(callback) for callback in own}
        callbacks = [*(callback for callback in as_list(given.callbacks) if type(callback) not in replaced), *own]
        for kind, default, wanted in (
            (Pictures, Pictures, self.data is not None and keeps_files),
            (VerdictCheck, VerdictCheck, self.data is not None),
            (Throughput, Throughput, self.data is not None),
            (LastCheckpoint, LastCheckpoint, given.enable_checkpointing),
            (AnyProgressBar, ProgressBar, given.enable_progress_bar),
        ):
            if wanted is not False and not any(isinstance(callback, kind) for callback in callbacks):
                callbacks.append(default())
        return callbacks

    @property
    def ckpt_path(self) -> str | None:
        return str(self.request.saved.file) if self.request.saved else None

    @property
    def labelled_images(self) -> int:
        """How many validation images have a label."""
        return int((self.data.splits.val.labels != UNLABELLED).sum()) if self.data and self.data.classes else 0

    @property
    def baseline(self) -> float:
        """The accuracy of ignoring those images, or 0 if there are none."""
        return self.data.splits.val.commonest_share() if self.data and self.data.classes else 0

    @property
    def audit(self) -> Audit | None:
        gaps = find_callback(self.trainer, RRMGaps)
        return gaps.audit if gaps else None

    def fit(self) -> Path:
        """Train, and return the run's folder. With `fast_dev_run`, that folder doesn't exist."""
        self._warn_of_idle_settings()
        self.record.settings = defining_settings(self.config.plain(), type(self.model), self.trainer.world_size)
        start = plan_start(self.request, self.record.settings, Path(self.logger.root_dir))
        self.record.planned = self.config.planned
        self.record.wandb_id, saved = start.wandb_id, self.request.saved
        if saved:
            self.record.sized = saved.sized
        elif self.config.settings.minutes is not None:
            self.record.sized = {}
        self._open_data()
        if (planned := self.config.planned) and self.trainer.is_global_zero and not saved:
            chosen = (f"{name} {json.dumps(value)}" for name, value in planned.items())
            announce(f"Chosen for this device and these images: {', '.join(chosen)}.")
        if self.data and self.trainer.is_global_zero:  # refuse bad data before a folder is made or a process started
            self.data.training_images(self.model, self.trainer.world_size)
        savers = [saver for saver in self.trainer.checkpoint_callbacks if isinstance(saver, LastCheckpoint)]
        with running(self.trainer, start, self.config.text) as folder, usual_interruptions():
            if folder and self.data:
                self.data.splits.train.skipped.list_in(folder / "skipped.txt")
            for saver in savers if folder else ():
                saver.resume_command = Spelling.current.resuming(Path(self.logger.log_dir, "last.ckpt"))
                saver.requeue |= self.request.wants_last or start.version is not None
            self.trainer.fit(self.model, datamodule=self.data, ckpt_path=self.ckpt_path)
        if self.request.saved and not self.record.has_trained:
            limit = "max_steps" if 0 <= self.trainer.max_steps <= self.trainer.global_step else "max_epochs"
            fix = f"To go on, give its path and raise {setting(f'trainer.{limit}')}."
            announce(f"That run had already reached its end. {fix}")
            return folder_of(self.request.saved.file)
        return self.record.folder if self.trainer.logger is self.logger else Path(self.logger.root_dir, "none")

    def validate(self) -> Path | None:
        """Measure the model, and return the folder of the results, if this process has written one."""
        if (saved := self.request.saved) is None:
            announce(f"There is no {setting('ckpt_path')}, so these scores come from an untrained model.")
        for name, before in saved.arguments.items() if saved else ():
            if (now := json.dumps(self.model._arguments.get(name, before))) != json.dumps(before):
                announce(f"model.{name} is {now}, where the checkpoint had {json.dumps(before)}.")
        self._open_data()
        with running(self.trainer, Start(), self.config.text) as folder, usual_interruptions():
            self.trainer.validate(self.model, datamodule=self.data, ckpt_path=self.ckpt_path, verbose=False)
        return folder

    def _open_data(self) -> None:
        if self.data and self.request.saved:
            self.data.hold_out_as(self.request.saved.data)
        # A launcher starts all ranks at once. They connect now, or the others would give up while the first unpacks.
        is_launched = self.trainer.world_size > 1 and ("TORCHELASTIC_RUN_ID" in os.environ or slurm_tasks() > 1)
        if is_launched:
            self.trainer.strategy.setup_environment()
        with waiting_patiently() if is_launched else nullcontext():
            if self.data and self.trainer.is_global_zero:
                announce(summary.of_splits(self.data.title, self.data.splits))

    def _warn_of_idle_settings(self) -> None:
        given = self.request.overridden
        if "model.optimizer" in given and "model.lr" not in given and (lr := self.model.hparams.get("lr")):
            fix = f"Set {setting('model.lr')}, or null for the default."
            announce(f"The recipe's lr ({lr}) was chosen for its own optimizer. {fix}")
        is_turned_off = "trainer.sync_batchnorm" in given and not self.config.trainer.sync_batchnorm
        if is_turned_off and getattr(self.model, "sync_batchnorm", False):
            fix = f"To stop it, set {setting('model.sync_batchnorm', 'False')}."
            raise InputError(f"This method synchronises batch norm itself. {fix}")


@contextmanager
def short_errors() -> Iterator[None]:
    """Keep the console quiet, and turn Lightning's complaints and unusable paths into `InputError`s."""
    try:
        with quiet_console():
            yield
    except (MisconfigurationException, RuntimeError, ValueError) as error:
        raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if not {"pytorch_lightning", "lightning_fabric"} & set(raised_in.parts):
            raise  # an error in someone's code keeps its traceback
        raise InputError(f"Check the {setting('trainer')} settings: {first_line(error)}.") from error
    except OSError as error:
        if error.filename is None:
            raise
        fix = f"Check the path and its permissions; runs are written under {setting(ROOT)}."
        raise InputError(f"Can't use {error.filename}: {error.strerror}. {fix}") from error


@contextmanager
def quiet_console() -> Iterator[None]:
    """No banners or advertisements from Lightning, and each warning on one line."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        for pattern in _IDLE_WARNINGS:
            warnings.filterwarnings("ignore", pattern)
        warnings.showwarning = lambda message, *_, **__: announce(f"warning: {message}")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
