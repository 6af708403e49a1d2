"""From an arranged command line to a checked config and its objects: Lightning's CLI, with short errors."""

import argparse
import os
from typing import Any

from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from ssl_framework.agents.player import Player
from ssl_framework.cli.arguments import Arguments
from ssl_framework.cli.parse_errors import explain
from ssl_framework.cli.runs import DEFAULT_ROOT_DIR, require_name
from ssl_framework.data import ImageDataModule
from ssl_framework.data.sources import anchored
from ssl_framework.errors import InputError, require_between, require_positive
from ssl_framework.methods import Method

_TRAINER_DEFAULTS = {
    "default_root_dir": DEFAULT_ROOT_DIR,
    "devices": 1,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,  # loggers get the whole config
}
_UNCHECKED_BY_LIGHTNING = ("trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch")


class RecipeCLI(LightningCLI):
    """Builds the model, the data and the trainer, and runs nothing."""

    def __init__(self, command: str, arguments: Arguments) -> None:
        self.command, self.arguments = command, arguments
        super().__init__(
            Player if arguments.for_agent else Method,
            None if arguments.for_agent else ImageDataModule,
            subclass_mode_model=True,
            save_config_callback=None,
            trainer_defaults=_TRAINER_DEFAULTS,
            seed_everything_default=0,
            parser_kwargs={"prog": f"ssl-framework {command}", "exit_on_error": False, "allow_abbrev": False},
            run=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # a method records its own arguments, as it does in a notebook
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        if not self.arguments.for_agent:
            super().add_core_arguments_to_parser(parser)
            return
        parser.add_lightning_class_args(self.trainer_class, "trainer")  # Lightning's would offer any data module
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})
        parser.add_lightning_class_args(Player, "model", subclass_mode=True)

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
