"""A request's settings, parsed and completed with their defaults, and the objects that they describe."""

from typing import Any

import pytorch_lightning as pl
import yaml
from jsonargparse import ArgumentError, Namespace

from ssl_framework.callbacks.pace import UNSIZED
from ssl_framework.data import ImageDataModule
from ssl_framework.data.sources import anchored
from ssl_framework.encoders.hub import is_pretrained_backbone
from ssl_framework.errors import InputError, Spelling, first_line, require_between, require_positive, setting
from ssl_framework.methods import Method
from ssl_framework.runs.folder import require_name
from ssl_framework.runs.merging import as_list, copied
from ssl_framework.runs.planning import Machine, plan
from ssl_framework.runs.request import IN_MEMORY, SOURCES, Request, is_local
from ssl_framework.runs.signatures import config_signature, find_class, signature_of
from ssl_framework.storage.checkpoint import as_plain, class_path
from ssl_framework.training.schedule import tuned_arguments
from ssl_framework.training.trainable import Trainable

_UNCHECKED_BY_LIGHTNING = ("trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch")


def parse(request: Request) -> Namespace:
    """Every setting, as a value of its option's type."""
    signature = config_signature()
    for name, value in request.settings.items():
        for each in as_list(value) if signature.classes(name) else ():
            if isinstance(each, dict):
                _require_arguments(name, each)
    try:
        return signature.parser.parse_object(request.settings)
    except ArgumentError as error:
        raise InputError(f"These settings can't be read: {' '.join(str(error).split())[:300]}") from None


def as_yaml(settings: Namespace) -> str:
    """Parsed settings as a recipe."""
    return f"# pytorch_lightning=={pl.__version__}\n{config_signature().parser.dump(settings, skip_unset=False)}"


class Config:
    """Parses a request, seeds the random generators, and builds the model and the trainer's arguments.

    Attributes:
        settings: The parsed settings.
        trainer: The `trainer` section, with an object in place of each class's description.
        planned: The settings that were chosen because the recipe has `plan`.
        text: What config.yaml holds.
    """

    def __init__(self, request: Request) -> None:
        self.request, self.settings = request, parse(request)
        settings = self.settings
        if request.method is None and settings.model is None:
            raise _no_method(request)
        _check(settings)
        _tidy(settings)
        self._data: ImageDataModule | None = None
        self.planned = self._plan() if settings.plan else {}
        if settings.seed_everything is not False:
            seed = None if settings.seed_everything is True else settings.seed_everything
            settings.seed_everything = pl.seed_everything(seed, workers=True)
        self.trainer = Namespace(**_built_section(settings, "trainer"))
        self.model: Trainable = request.method or _built("model", settings.model)
        if request.method:
            settings.pop("model")
        if not isinstance(self.model, Method):
            _check_agent(settings)
            settings.pop("data")
        self.text = as_yaml(settings) + (_describe(self.model) if request.method else "")

    def plain(self) -> dict[str, Any]:
        """The settings as plain data. A built method's include its parents' arguments, as a parsed one's do."""
        settings = yaml.safe_load(self.text)
        if self.request.method:
            settings["model"]["init_args"] = as_plain(dict(self.model.hparams_initial) | tuned_arguments(self.model))
        return copied(settings)

    def data(self) -> ImageDataModule | None:
        """The images to train on, or None for an agent."""
        if not isinstance(self.model, Method):
            return None
        data = self._data or self._unopened_data()
        data.read_for(self.model.input_spec)
        return data

    def _plan(self) -> dict[str, Any]:
        """Fill in what nobody has set. A resumed run keeps the plan that it started with."""
        settings, request = self.settings, self.request
        model = {} if request.method else vars(settings.model.init_args)
        if request.saved:
            chosen = request.saved.planned
        elif "whole_image" not in model:  # an agent, or a method that is built already
            chosen = {}
        else:
            self._data = self._unopened_data()
            chosen = plan(model, self._data, Machine.of(settings.trainer, settings.cpu_bfloat16), settings.minutes)
        unset = {f"model.{name}" for name, value in model.items() if value is None}
        for name in chosen.keys() & (unset | {"data.batch_size"} - request.settings.keys()):
            settings[name.replace("model.", "model.init_args.")] = chosen[name]
        if self._data:
            self._data.batch_size = settings.data.batch_size
        return {name: v for name, v in chosen.items() if settings.get(name.replace("model.", "model.init_args.")) == v}

    def _unopened_data(self) -> ImageDataModule:
        arguments = _built_section(self.settings, "data")
        arguments |= {name.removeprefix("data."): images for name, images in self.request.sources.items()}
        if arguments["source"] is None:
            raise InputError(f"No images were named. Add {setting('data', 'FOLDER')}, or a file or a dataset's name.")
        if lost := next((key for key, v in arguments.items() if isinstance(v, str) and v == IN_MEMORY), None):
            raise InputError(f"The run's {setting(f'data.{lost}')} was in memory, so it wasn't saved. Give it again.")
        return ImageDataModule(**arguments)


def _require_arguments(name: str, description: dict[str, Any]) -> None:
    kind = find_class(description["class_path"], config_signature().classes(name))
    given = description["init_args"] | description["dict_kwargs"]
    if missing := [setting(f"{name}.{key}") for key in signature_of(kind).required if key not in given]:
        raise InputError(f"{kind.__name__} has options without a default. Set {', '.join(missing)}.")


def _no_method(request: Request) -> InputError:
    if saved := request.saved:
        return InputError(f"The checkpoint's method, {saved.method}, is unknown. First {Spelling.current.importing}.")
    example = setting("recipe", "quickstart")
    return InputError(f"No method was chosen. Give a recipe, as in {example}. {Spelling.current.recipes}")


def _check(settings: Namespace) -> None:
    """Refuse values that have the right type and still can't work."""
    require_between(0, 2**32 - 1, seed_everything=settings.seed_everything)
    require_positive(**{key: settings[key] for key in ("minutes", *_UNCHECKED_BY_LIGHTNING)})
    if settings.name is not None:
        require_name(settings.name)


def _check_agent(settings: Namespace) -> None:
    if settings.minutes is not None:
        fix = f"Limit its time with {setting('trainer.max_time')}."
        raise InputError(f"An agent's steps vary in speed, so {setting('minutes')} can't size its run. {fix}")
    if settings.data != config_signature().parser.get_defaults().data:
        fix = f"Use {setting('model.game')} and {setting('model.batch_size')}."
        raise InputError(f"An agent plays for its data, so it has no data settings. {fix}")


def _tidy(settings: Namespace) -> None:
    """Put the settings into the form that config.yaml records."""
    if settings.minutes is not None:
        settings.trainer.max_epochs, settings.trainer.max_steps = -1, UNSIZED
    if isinstance(preset := settings.get(key := "model.init_args.views"), str):
        settings[key] = {"preset": preset}
    for key in ("trainer.callbacks", "trainer.logger"):
        if isinstance(settings[key], list):
            settings[key] = _one_of_each_kind(settings[key])
    for key in (*SOURCES, "data.image_folder", "model.init_args.init_from", "model.init_args.teacher"):
        if isinstance(source := settings.get(key), str):
            settings[key] = anchored(source)  # so that config.yaml works from any directory
    if is_pretrained_backbone(settings.get(key := "model.init_args.backbone")):
        settings[key] = anchored(settings[key])


def _one_of_each_kind(entries: list[Namespace]) -> list[Namespace]:
    """A preset replaces a recipe's callback of the same class. Classes of other packages may appear twice."""
    kept: dict[str | int, Namespace] = {}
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


def _built_section(settings: Namespace, section: str) -> dict[str, Any]:
    return {name: _built(f"{section}.{name}", value) for name, value in vars(settings[section]).items()}


def _built(name: str, value: Any) -> Any:
    """A setting's value, with an object in place of each class's description.

    The parser could build them all, but it would turn a constructor's error into a list of the types that it tried.
    """
    if isinstance(value, list):
        return [_built(name, each) for each in value]
    if not isinstance(value, Namespace):
        return value
    kind = find_class(value.class_path, config_signature().classes(name))
    try:
        arguments = signature_of(kind).parser.instantiate(value.get("init_args", Namespace()))
        return kind(**dict(arguments.items(branches=True, nested=False)), **value.get("dict_kwargs", {}))
    except InputError:
        raise
    except (ValueError, ImportError, AssertionError) as error:
        raise InputError(f"Can't build {kind.__name__}: {first_line(error)}. {Spelling.current.help}") from error
