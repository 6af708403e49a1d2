"""`fit` and `validate`: a recipe's run, with its folder and a quiet console."""

import json
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar as AnyProgressBar
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from ssl_framework.callbacks import LastCheckpoint, Pictures, Throughput
from ssl_framework.cli.arguments import Arguments, arrange
from ssl_framework.cli.hardware import settings_for_here
from ssl_framework.cli.job import running
from ssl_framework.cli.parsing import RecipeCLI
from ssl_framework.cli.progress import ProgressBar
from ssl_framework.cli.quiet import quiet_console
from ssl_framework.cli.resuming import Start, plan_start, resume_command
from ssl_framework.cli.run_record import RunRecord
from ssl_framework.cli.substance import substance
from ssl_framework.cli.summary import print_audit, print_files, print_scores
from ssl_framework.console import announce
from ssl_framework.errors import InputError, first_line
from ssl_framework.loggers import FolderLogger


def run(command: str, args: Sequence[str]) -> None:
    with quiet_console():
        try:
            TrainingCLI(command, arrange(args, may_start_afresh=command == "fit"))
        except (MisconfigurationException, RuntimeError, ValueError) as error:
            if not _is_about_the_trainer(error):
                raise
            raise InputError(f"Check the --trainer settings: {first_line(error)}.") from error
        except OSError as error:
            if error.filename is None:
                raise
            fix = "Check the path and its permissions; runs are written under --trainer.default_root_dir."
            raise InputError(f"Can't use {error.filename}: {error.strerror}. {fix}") from error


def _is_about_the_trainer(error: Exception) -> bool:
    """Lightning's own checks of its settings. An error in someone's code keeps its traceback."""
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    return bool({"pytorch_lightning", "lightning_fabric"} & set(Path(raised_in).parts))


class TrainingCLI(RecipeCLI):
    def __init__(self, command: str, arguments: Arguments) -> None:
        self.record = RunRecord()
        super().__init__(command, arguments)
        self.config_text = self.parser.dump(self.config, skip_none=False)
        if self.datamodule:
            self.datamodule.read_for(self.model.backbone)
        getattr(self, command)()

    @property
    def ckpt_path(self) -> str | None:
        return str(self.arguments.saved.file) if self.arguments.saved else None

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        root = Path(given.default_root_dir or ".").expanduser()
        name = self.config.name or type(self.model).__name__.lower()
        self.folder = FolderLogger(root, name if self.command == "fit" else f"{name}-{self.command}")
        callbacks = _as_list(given.callbacks)
        for kind, default, wanted in (
            (Pictures, Pictures, not self.arguments.for_agent),
            (Throughput, Throughput, not self.arguments.for_agent),
            (LastCheckpoint, LastCheckpoint, given.enable_checkpointing),
            (AnyProgressBar, ProgressBar, given.enable_progress_bar),
        ):
            if wanted is not False and not any(isinstance(callback, kind) for callback in callbacks):
                callbacks.append(default())
        loggers = [self.folder, *_as_list(given.logger)]  # the first logger names the run's folder
        return super().instantiate_trainer(
            logger=loggers, callbacks=[self.record, *callbacks], **settings_for_here(given)
        )

    def fit(self) -> None:
        self._warn_of_idle_flags()
        config = json.loads(json.dumps(yaml.safe_load(self.config_text), default=str))
        self.record.settings = substance(config, type(self.model), self.trainer.world_size)
        start = plan_start(self.arguments, self.record.settings, Path(self.folder.root_dir))
        self.record.wandb_id = start.wandb_id
        # Refusals come before a folder is made or another process started.
        if self.arguments.for_agent:
            self.model.require_room(self.trainer.num_devices)
        elif self.trainer.is_global_zero:
            self.datamodule.training_images(self.model, self.trainer.world_size)
        with running(self.trainer, start, self.config_text) as folder:
            if folder and self.datamodule:
                self.datamodule.splits.train.skipped.list_in(folder / "skipped.txt")
            for saver in self.trainer.checkpoint_callbacks:
                if isinstance(saver, LastCheckpoint) and folder:
                    saver.resume_command = resume_command(self.arguments.given, folder / "last.ckpt")
                    saver.requeue |= self.arguments.wants_last or start.version is not None
            self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=self.ckpt_path)
        if self.ckpt_path and not self.record.has_trained:
            limit = "max_steps" if 0 <= self.trainer.max_steps <= self.trainer.global_step else "max_epochs"
            announce(f"That run had already reached its end. To go on, give its path and raise --trainer.{limit}.")
        elif folder:
            self._report(folder)

    def validate(self) -> None:
        saved = self.arguments.saved
        if saved is None:
            untrained = (
                "agent" if self.arguments.for_agent else "head" if self.model.hparams.get("init_from") else "encoder"
            )
            announce(f"There is no --ckpt_path, so these scores come from an untrained {untrained}.")
        for name, before in saved.arguments.items() if saved else ():
            if (now := json.dumps(self.model._arguments.get(name, before))) != json.dumps(before):
                announce(f"model.{name} is {now}, where the checkpoint had {json.dumps(before)}.")
        if self.trainer.is_global_zero and self.datamodule:
            _ = self.datamodule.splits
        with running(self.trainer, Start(), self.config_text) as folder:
            self.trainer.validate(self.model, datamodule=self.datamodule, ckpt_path=self.ckpt_path, verbose=False)
        if folder:
            self._report(folder)

    def _warn_of_idle_flags(self) -> None:
        flags = {flag.partition("=")[0].replace(".init_args", "") for flag in self.arguments.for_lightning}
        if "--model.optimizer" in flags and "--model.lr" not in flags and (lr := self.model.hparams.get("lr")):
            announce(
                f"The recipe's lr ({lr}) was chosen for its own optimizer. Set --model.lr, or null for the default."
            )
        is_own = getattr(self.model, "sync_batchnorm", False)
        if "--trainer.sync_batchnorm" in flags and is_own > self.config.trainer.sync_batchnorm:
            raise InputError(
                "This method synchronises batch norm itself. To stop it, set --model.sync_batchnorm false."
            )

    def _report(self, folder: Path) -> None:
        print_scores(self.trainer, {name: float(value) for name, value in self.trainer.callback_metrics.items()})
        print_audit(self.trainer)
        imports = [f"--import={module}" for module in self.arguments.modules]
        print_files(folder, imports, self.model)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]
