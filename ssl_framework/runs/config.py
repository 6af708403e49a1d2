"""A request's settings, checked by the parser of Lightning's CLI, and the objects that they describe."""

import argparse
import json
from typing import Any

import pytorch_lightning as pl
import yaml
from jsonargparse import Namespace
from pytorch_lightning.cli import LightningArgumentParser
from torch.utils.data import Dataset

import ssl_framework.agents  # noqa: F401  # so that the parser finds R2D2 by its name
from ssl_framework.callbacks.schedule import tuned_arguments
from ssl_framework.checkpoint import as_plain, class_path
from ssl_framework.data import ImageDataModule
from ssl_framework.data.sources import anchored
from ssl_framework.errors import InputError, require_between, require_positive, setting
from ssl_framework.methods import Method
from ssl_framework.runs.config_errors import explain
from ssl_framework.runs.folder import DEFAULT_ROOT_DIR, require_name
from ssl_framework.runs.request import IN_MEMORY, SOURCES, Request, is_local
from ssl_framework.trainable import Trainable

_TRAINER_DEFAULTS = {
    "default_root_dir": DEFAULT_ROOT_DIR,
    "devices": 1,
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "enable_autolog_hparams": False,  # loggers get the whole config
}
_UNCHECKED_BY_LIGHTNING = ("trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch")
_OWN_OPTIONS = {
    "name": "The run's folder is ROOT/NAME/version_N. By default it is the method's name.",
    # These two have been acted on before parsing. They are here for the help, and for configs that list them as null.
    "import": "A module or .py file with your own methods or backbones.",
    "ckpt_path": "A checkpoint or a run's folder, to resume or measure. 'last' is the newest of that name, if any.",
}
_Named = str | Dataset | None


class _DataSettings(ImageDataModule):
    # Only its signature is used. A config can't hold arrays, and an agent's has no source at all.
    def __init__(self, source: _Named = None, labelled: _Named = None, validation: _Named = None, **kwargs: Any):
        super().__init__(source, labelled=labelled, validation=validation, **kwargs)  # type: ignore[arg-type]


class Config:
    """Parses a request, seeds the random generators, and builds the model and the trainer's arguments.

    Attributes:
        settings: The parsed settings.
        built: The same, with an object in place of each class's description.
        text: What config.yaml holds.
    """

    def __init__(self, command: str, request: Request) -> None:
        self.request, parser = request, _parser(command, needs_model=request.method is None)
        try:
            self.settings = settings = parser.parse_args(request.words)
            _check(settings)
            if settings.seed_everything is not False:
                seed = None if settings.seed_everything is True else settings.seed_everything
                settings.seed_everything = pl.seed_everything(seed, workers=True)
            self.built = parser.instantiate_classes(settings)
        except (argparse.ArgumentError, ValueError) as error:  # jsonargparse wraps what a constructor raises
            raise InputError(explain(error, request)) from None  # its traceback would fill a notebook's page
        self.model: Trainable = request.method or self.built.model
        self._sets_data = settings.data != parser.get_defaults().data
        if not isinstance(self.model, Method):
            settings.pop("data")
        self.text = parser.dump(settings, skip_none=False) + (_describe(self.model) if request.method else "")

    def plain(self) -> dict[str, Any]:
        """The settings as JSON data. A built method's include its parents' arguments, as a parsed one's do."""
        settings = yaml.safe_load(self.text)
        if self.request.method:
            settings["model"]["init_args"] = as_plain(dict(self.model.hparams_initial) | tuned_arguments(self.model))
        return json.loads(json.dumps(settings, default=str))

    def data(self) -> ImageDataModule | None:
        """The images to train on, or None for an agent."""
        if not isinstance(self.model, Method):
            if self._sets_data:
                fix = f"Use {setting('model.game')} and {setting('model.batch_size')}."
                raise InputError(f"An agent plays for its data, so it has no data settings. {fix}")
            return None
        arguments = dict(vars(self.built.data)) | {k.removeprefix("data."): v for k, v in self.request.sources.items()}
        if arguments["source"] is None:
            raise InputError(f"No images were named. Add {setting('data', 'FOLDER')}, or a file or a dataset's name.")
        if lost := next((key for key, v in arguments.items() if isinstance(v, str) and v == IN_MEMORY), None):
            raise InputError(f"The run's {setting(f'data.{lost}')} was in memory, so it wasn't saved. Give it again.")
        data = ImageDataModule(**arguments)
        data.read_for(self.model.input_spec)
        return data


def _parser(command: str, needs_model: bool) -> LightningArgumentParser:
    parser = LightningArgumentParser(prog=f"ssl-framework {command}", exit_on_error=False, allow_abbrev=False)
    parser.dump_header = [f"pytorch_lightning=={pl.__version__}"]
    parser.description = "Settings come from the checkpoint, then from each recipe in turn, then from the flags."
    parser.add_argument("-c", "--config", action="config", help="A recipe, overlay or preset, by name or as a file.")
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="The seed, or true for a random one.")
    for name, description in _OWN_OPTIONS.items():
        parser.add_argument(f"--{name}", type=str | None, help=description)
    parser.add_lightning_class_args(pl.Trainer, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in _TRAINER_DEFAULTS.items()})
    if needs_model:
        parser.add_lightning_class_args(Trainable, "model", subclass_mode=True)
    parser.add_class_arguments(_DataSettings, "data", fail_untyped=False, instantiate=False, sub_configs=True)
    return parser


def _check(settings: Namespace) -> None:
    """Refuse what the parser lets through, and tidy the rest for config.yaml."""
    require_between(0, 2**32 - 1, seed_everything=settings.seed_everything)
    require_positive(**{key: settings[key] for key in _UNCHECKED_BY_LIGHTNING})
    if settings.name is not None:
        require_name(settings.name)
    if settings.pop("ckpt_path") is not None:  # config.yaml describes a run from its start
        raise InputError("ckpt_path can't be set in a config file. Give it on the command line, or to pretrain.")
    settings.pop("import")
    for key in ("trainer.callbacks", "trainer.logger"):
        if isinstance(settings[key], list):
            settings[key] = _one_of_each_kind(settings[key])
    for key in (*SOURCES, "model.init_args.init_from"):
        if isinstance(source := settings.get(key), str):
            settings[key] = anchored(source)  # so that config.yaml works from any directory


def _one_of_each_kind(entries: list[Any]) -> list[Any]:
    """A preset replaces a recipe's callback of the same class. Classes of other packages may appear twice."""
    kept: dict[Any, Any] = {}
    for entry in entries:
        kind = entry.class_path if entry.class_path.startswith("ssl_framework.") else id(entry)
        is_logger = entry.class_path.startswith("ssl_framework.loggers.")
        if is_logger and kind in kept:  # giving the wandb overlay again keeps the project
            unset = {name: value for name, value in kept[kind].init_args.items() if not entry.init_args[name]}
            entry.init_args.update(Namespace(**unset))
        kept[kind] = entry
    return list(kept.values())


def _describe(method: Trainable) -> str:
    """The `model` section for a method that was built in Python."""
    kind = type(method)
    arguments = {name: method.hparams_initial.get(name, value) for name, value in method._arguments.items()}
    path, arguments = kind.__name__ if is_local(kind) else class_path(kind), arguments | tuned_arguments(method)
    return yaml.safe_dump({"model": {"class_path": path, "init_args": as_plain(arguments)}}, sort_keys=False)
