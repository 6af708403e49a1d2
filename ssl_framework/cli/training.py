"""`fit` and `validate`: Lightning's CLI, with a run folder, a quiet console and short errors."""

import argparse
import json
import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from jsonargparse import Namespace
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar as AnyProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from ssl_framework.callbacks import LastCheckpoint, Pictures, Throughput
from ssl_framework.cli.arguments import Arguments, arrange
from ssl_framework.cli.hardware import settings_for_here
from ssl_framework.cli.job import running
from ssl_framework.cli.parse_errors import explain
from ssl_framework.cli.progress import ProgressBar
from ssl_framework.cli.quiet import quiet_console
from ssl_framework.cli.resuming import Start, plan_start, resume_command
from ssl_framework.cli.run_record import RunRecord
from ssl_framework.cli.runs import DEFAULT_ROOT_DIR, require_name
from ssl_framework.cli.substance import substance
from ssl_framework.cli.summary import print_audit, print_files, print_scores
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule
from ssl_framework.data.sources import anchored
from ssl_framework.errors import InputError, first_line, require_between, require_positive
from ssl_framework.loggers import FolderLogger
from ssl_framework.methods import Classifier, Method

_TRAINER_DEFAULTS = {
    "default_root_dir": DEFAULT_ROOT_DIR,
    "devices": 1,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,  # loggers get the whole config
}
_UNCHECKED_BY_LIGHTNING = ("trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch")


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


class TrainingCLI(LightningCLI):
    def __init__(self, command: str, arguments: Arguments) -> None:
        self.command, self.arguments, self.record = command, arguments, RunRecord()
        super().__init__(
            Method,
            ImageDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": f"ssl-framework {command}", "exit_on_error": False, "allow_abbrev": False},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # a method records its own arguments, as it does in a notebook
        )
        self.config_text = self.parser.dump(self.config, skip_none=False)
        self.datamodule.read_for(self.model.backbone)
        getattr(self, command)()

    @property
    def ckpt_path(self) -> str | None:
        return str(self.arguments.saved.file) if self.arguments.saved else None

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--name", type=str | None, help="The run's folder is ROOT/NAME/version_N. By default the method's."
        )
        # `arrange` acts on these two; they are here for --help.
        parser.add_argument(
            "--import", metavar="MODULE", help="A module or .py file with your own methods or backbones."
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint or a run's folder, to resume or measure. 'last' is the newest of --name, if any.",
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(self.arguments.for_lightning)
        except argparse.ArgumentError as error:
            raise InputError(explain(error, self.arguments)) from error
        require_between(0, 2**32 - 1, seed_everything=self.config.seed_everything)
        require_positive(**{key: self.config[key] for key in _UNCHECKED_BY_LIGHTNING})
        if self.config.name is not None:
            require_name(self.config.name)
        if self.config.pop("ckpt_path") is not None:  # config.yaml describes a run from its start
            raise InputError("ckpt_path can't be set in a config file. Give it as --ckpt_path on the command line.")
        self.config.pop("import")
        for key in ("trainer.callbacks", "trainer.logger"):
            if isinstance(self.config[key], list):
                self.config[key] = _one_of_each_kind(self.config[key])
        for key in ("data.source", "data.labelled", "data.validation", "model.init_args.init_from"):
            if isinstance(source := self.config.get(key), str | os.PathLike):
                self.config[key] = anchored(os.fspath(source))  # so that config.yaml works from anywhere

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise InputError(explain(error, self.arguments)) from error

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        root = Path(given.default_root_dir or ".").expanduser()
        name = self.config.name or type(self.model).__name__.lower()
        self.folder = FolderLogger(root, name if self.command == "fit" else f"{name}-{self.command}")
        callbacks = _as_list(given.callbacks)
        for kind, default, wanted in (
            (Pictures, Pictures, True),
            (Throughput, Throughput, True),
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
        if self.trainer.is_global_zero:  # before a folder is made or another process started
            self.datamodule.training_images(self.model, self.trainer.world_size)
        with running(self.trainer, start, self.config_text) as folder:
            if folder:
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
            untrained = "head" if self.model.hparams.get("init_from") else "encoder"
            announce(f"There is no --ckpt_path, so these scores come from an untrained {untrained}.")
        for name, before in saved.arguments.items() if saved else ():
            if (now := json.dumps(self.model._arguments.get(name, before))) != json.dumps(before):
                announce(f"model.{name} is {now}, where the checkpoint had {json.dumps(before)}.")
        if self.trainer.is_global_zero:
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
        if "--trainer.sync_batchnorm" in flags and self.model.sync_batchnorm > self.config.trainer.sync_batchnorm:
            raise InputError(
                "This method synchronises batch norm itself. To stop it, set --model.sync_batchnorm false."
            )

    def _report(self, folder: Path) -> None:
        print_scores(self.trainer, {name: float(value) for name, value in self.trainer.callback_metrics.items()})
        print_audit(self.trainer)
        imports = [f"--import={module}" for module in self.arguments.modules]
        print_files(folder, imports, has_classifier=isinstance(self.model, Classifier))


def _as_list(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]


def _one_of_each_kind(entries: list[Any]) -> list[Any]:
    """A preset replaces a recipe's callback of the same class. Other packages' classes may well come in pairs."""
    kept: dict[Any, Any] = {}
    for entry in entries:
        kind = entry.class_path if entry.class_path.startswith("ssl_framework.") else id(entry)
        is_logger = entry.class_path.startswith("ssl_framework.loggers.")
        if is_logger and kind in kept:  # a second -c wandb keeps the project
            unset = {name: value for name, value in kept[kind].init_args.items() if not entry.init_args[name]}
            entry.init_args.update(Namespace(**unset))
        kept[kind] = entry
    return list(kept.values())
