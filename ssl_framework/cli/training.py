"""`fit` and `validate`: Lightning's CLI, with a run folder, a quiet console and short errors."""

import argparse
import json
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ProgressBar as AnyProgressBar
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from ssl_framework.callbacks import LastCheckpoint
from ssl_framework.cli.arguments import Arguments, arrange
from ssl_framework.cli.parse_errors import explain
from ssl_framework.cli.progress import ProgressBar
from ssl_framework.cli.quiet import quiet_console
from ssl_framework.cli.run_folder import RunFolder
from ssl_framework.cli.summary import print_audit, print_files, print_scores
from ssl_framework.console import announce
from ssl_framework.data import ImageDataModule
from ssl_framework.data.datasets import DATASETS
from ssl_framework.errors import InputError, first_line, require_between, require_positive
from ssl_framework.methods import Method

_TRAINER_DEFAULTS = {
    "default_root_dir": "runs",
    "devices": 1,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
}
_UNCHECKED_BY_LIGHTNING = ("trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch")


def run(command: str, args: Sequence[str]) -> None:
    with quiet_console():
        try:
            TrainingCLI(command, arrange(args))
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
        self.command, self.arguments = command, arguments
        super().__init__(
            Method,
            ImageDataModule,
            subclass_mode_model=True,
            save_config_callback=RunFolder,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": f"ssl-framework {command}", "exit_on_error": False, "allow_abbrev": False},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # a method records its own arguments, as it does in a notebook
        )
        getattr(self, command)()

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        # `arrange` acts on these; they are here for --help.
        parser.add_argument(
            "--import", metavar="MODULE", help="A module or .py file with your own methods or backbones."
        )
        parser.add_argument(
            "--ckpt_path", type=str | None, help="A checkpoint, or a run's folder, to resume or measure."
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = parser.parse_args(self.arguments.for_lightning)
        except argparse.ArgumentError as error:
            raise InputError(explain(error, self.arguments)) from error
        require_between(0, 2**32 - 1, seed_everything=self.config.seed_everything)
        require_positive(**{key: self.config[key] for key in _UNCHECKED_BY_LIGHTNING})
        self.config.pop("import")
        if (source := str(self.config.data.source)) not in DATASETS and source and Path(source).is_dir():
            self.config.data.source = str(Path(source).absolute())  # so that config.yaml works from anywhere
        self.ckpt_path = self.config.pop("ckpt_path")  # so that config.yaml describes the run from its start

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except ValueError as error:  # jsonargparse wraps what a constructor raises
            raise InputError(explain(error, self.arguments)) from error

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        given = self.config_init.trainer
        name = type(self.model).__name__.lower() + ("" if self.command == "fit" else f"-{self.command}")
        # The CSV logger comes first, because the first logger names the run's folder.
        loggers = _as_list(given.logger)
        if not (loggers and isinstance(loggers[0], CSVLogger)):
            loggers.insert(
                0, CSVLogger(Path(given.default_root_dir or ".").expanduser(), name, flush_logs_every_n_steps=50)
            )
        callbacks = _last_of_each_kind(_as_list(given.callbacks))
        if given.enable_checkpointing is not False and not any(isinstance(c, LastCheckpoint) for c in callbacks):
            callbacks.append(LastCheckpoint())
        if given.enable_progress_bar is not False and not any(isinstance(c, AnyProgressBar) for c in callbacks):
            callbacks.append(ProgressBar())
        return super().instantiate_trainer(logger=loggers, callbacks=callbacks)

    def fit(self) -> None:
        self._announce_changes()
        self.trainer.fit(self.model, datamodule=self.datamodule, ckpt_path=self.ckpt_path)
        if self.ckpt_path and not self.trainer.callback_metrics:
            limit = "max_steps" if 0 <= self.trainer.max_steps <= self.trainer.global_step else "max_epochs"
            announce(f"That run had already reached its end. Raise --trainer.{limit} to go on.")
        else:
            self._report()

    def validate(self) -> None:
        self._announce_changes()
        if self.ckpt_path is None:
            announce("There is no --ckpt_path, so these are the scores of an untrained encoder.")
        self.trainer.validate(self.model, datamodule=self.datamodule, ckpt_path=self.ckpt_path, verbose=False)
        self._report()

    def _announce_changes(self) -> None:
        flags = {flag.partition("=")[0].replace(".init_args", "") for flag in self.arguments.for_lightning}
        if "--model.optimizer" in flags and "--model.lr" not in flags and (lr := self.model.hparams.get("lr")):
            announce(
                f"The recipe's lr ({lr}) was chosen for its own optimizer. Set --model.lr, or null for the default."
            )
        for name, saved in self.arguments.saved_arguments.items():
            before, now = json.dumps(saved), json.dumps(self.model.hparams.get(name, saved))
            if before != now:
                announce(f"model.{name} is {now}, where the checkpoint had {before}.")

    def _report(self) -> None:
        if self.trainer.is_global_zero and not self.trainer.fast_dev_run:  # type: ignore[attr-defined]
            print_scores(self.trainer, {name: float(value) for name, value in self.trainer.callback_metrics.items()})
            print_audit(self.trainer)
            print_files(Path(self.trainer.loggers[0].log_dir or "."), [f"--import={m}" for m in self.arguments.modules])


def _as_list(value: Any) -> list[Any]:
    return [] if value is None or isinstance(value, bool) else list(value) if isinstance(value, list) else [value]


def _last_of_each_kind(callbacks: list[Callback]) -> list[Callback]:
    """A preset replaces a recipe's callback of the same class. Others' callbacks may well come in pairs."""
    return list({type(c) if type(c).__module__.startswith("ssl_framework.") else id(c): c for c in callbacks}.values())
