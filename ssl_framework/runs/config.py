"""A request's settings, checked by the parser of Lightning's CLI, and the objects that they describe."""

import argparse
import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
import yaml
from jsonargparse import Namespace
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.cli import LightningArgumentParser
from torch.utils.data import Dataset

import ssl_framework.agents  # noqa: F401  # so that the parser finds R2D2 by its name
from ssl_framework.callbacks.pace import UNSIZED
from ssl_framework.callbacks.schedule import tuned_arguments
from ssl_framework.data import ImageDataModule
from ssl_framework.data.sources import anchored
from ssl_framework.encoders.hub import is_pretrained_backbone
from ssl_framework.errors import (
    InputError,
    Spelling,
    did_you_mean,
    first_line,
    require_between,
    require_positive,
    setting,
)
from ssl_framework.methods import Method
from ssl_framework.runs.folder import require_name
from ssl_framework.runs.options import CONFIG_HELP, DESCRIPTION, OWN_OPTIONS, TRAINER_DEFAULTS
from ssl_framework.runs.request import IN_MEMORY, SOURCES, Request, is_local, subclasses
from ssl_framework.storage.checkpoint import as_plain, class_path
from ssl_framework.training.trainable import Trainable

_UNCHECKED_BY_LIGHTNING = ("trainer.accumulate_grad_batches", "trainer.check_val_every_n_epoch")
_Named = str | Dataset | None
_KINDS = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text", "dict": "a dict"}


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
        except RecursionError:
            raise InputError("A setting is nested too deeply to read. Check its brackets.") from None
        except (argparse.ArgumentError, ValueError) as error:  # jsonargparse wraps what a constructor raises
            raise InputError(explain(error, request)) from None  # its traceback would fill a notebook's page
        self.model: Trainable = request.method or self.built.model
        self._sets_data = settings.data != parser.get_defaults().data
        if not isinstance(self.model, Method):
            settings.pop("data")
            if settings.minutes is not None:
                fix = f"Limit its time with {setting('trainer.max_time')}."
                raise InputError(f"An agent's steps vary in speed, so {setting('minutes')} can't size its run. {fix}")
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
    parser.description = DESCRIPTION
    parser.add_argument("-c", "--config", action="config", help=CONFIG_HELP)
    for name, option in OWN_OPTIONS.items():
        parser.add_argument(f"--{name}", **option._asdict())
    parser.add_lightning_class_args(pl.Trainer, "trainer")
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    if needs_model:
        parser.add_lightning_class_args(Trainable, "model", subclass_mode=True)
    # With sub_configs, a source that is a text file, such as a manifest, would be read as a config.
    parser.add_class_arguments(_DataSettings, "data", fail_untyped=False, instantiate=False, sub_configs=False)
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
    if settings.minutes is not None:
        require_positive(minutes=settings.minutes)
        settings.trainer.max_epochs, settings.trainer.max_steps = -1, UNSIZED
    for name, value in list(settings.get("model.init_args", {}).items()):
        if isinstance(value, dict):
            settings[f"model.init_args.{name}"] = _with_nulls(value)
    if isinstance(preset := settings.get(key := "model.init_args.views"), str):
        settings[key] = {"preset": preset}  # so that a flag can edit it in config.yaml
    for key in ("trainer.callbacks", "trainer.logger"):
        if isinstance(settings[key], list):
            settings[key] = _one_of_each_kind(settings[key])
    for key in (*SOURCES, "data.image_folder", "model.init_args.init_from", "model.init_args.teacher"):
        if isinstance(source := settings.get(key), str):
            settings[key] = anchored(source)  # so that config.yaml works from any directory
    if is_pretrained_backbone(settings.get(key := "model.init_args.backbone")):
        settings[key] = anchored(settings[key])


def _with_nulls(value: Any) -> Any:
    """The parser turns the null of an override such as model.views.crop_scale into the text "None"."""
    if isinstance(value, dict):
        return {key: _with_nulls(inner) for key, inner in value.items()}
    return None if value == "None" else value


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


def explain(error: Exception, request: Request) -> str:
    """A short message for an error in parsing or building `request`. jsonargparse's lists every type that it tried."""
    for cause in _causes(error):
        if isinstance(cause, InputError):
            return str(cause)
    text, see_help = str(error), Spelling.current.help
    keys = re.findall(r'Parser key "(.+?)"', text)
    if found := re.search(r"arguments are required: (.*)", text):
        return _missing(found[1], request)
    if found := re.search(r"class_path '(.+?)':\s+Option '(.+?)' is not accepted", text):
        owner = found[1].rpartition(".")[2]
        options = [f"data.{found[2]}"] if found[2] in _arguments(ImageDataModule) else _options_of(owner)
        return f"{owner} has no option {found[2]!r}.{did_you_mean(found[2], options)} {see_help}"
    if found := re.search(r"[Uu]nrecognized arguments: ([^\s=]+)|Option '(.+?)' is not accepted", text):
        return _unknown_option(found[1] or found[2])
    if found := re.search(r"Group '(.+?)' does not accept option '(.+?)'", text):
        return _unknown_option(f"{found[1]}.{found[2]}")
    if found := re.search(
        r"import path string: (\S+)|class_path '(.+?)':\s+(?:No module|module .* no attribute)", text
    ):
        return _unknown_class(found[1] or found[2], Trainable if keys[:1] == ["model"] else Callback)
    if keys and (kinds := _expected_kinds(text)):
        value = re.search(r"(?:Got|Given) value: (.*)", text)
        return f"{'.'.join(keys)} must be {' or '.join(kinds)}" + (f", but is {value[1][:80]}." if value else ".")
    reasons = re.findall(r"^\s*- (?!Expected a path|Does not validate)(.+)", text, re.MULTILINE)
    return f"{': '.join([*keys, *reasons[:1]]) if reasons else first_line(error)}. {see_help}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _missing(names: str, request: Request) -> str:
    if "model" in names.split(", ") and request.saved:
        return f"The checkpoint's method, {request.saved.method}, is unknown. First {Spelling.current.importing}."
    if "model" in names.split(", "):
        example = setting("recipe", "quickstart")
        return f"No method was chosen. Give a recipe, as in {example}. {Spelling.current.recipes}"
    return f"These have no default, so set them: {names}."


def _unknown_option(flag: str) -> str:
    known = ["config", *OWN_OPTIONS, "print_config", "model", "data", "trainer"]
    known += [f"trainer.{name}" for name in _arguments(Trainer)] + [
        f"data.{name}" for name in _arguments(ImageDataModule)
    ]
    known += [f"model.{name}" for method in subclasses(Trainable) for name in _arguments(method)]
    name = flag.lstrip("-")
    # The right name in the wrong section, or in none, as in lr or epochs.
    last = name.rpartition(".")[2].replace("-", "_")
    elsewhere = [option for option in known if option.endswith((f".{last}", f"_{last}"))]
    # A config file's keys have no dashes, whoever reads it.
    given, *options = (n if flag == name else setting(n).strip("`") for n in (name, *(elsewhere or known)))
    near = did_you_mean(given, options, cutoff=0 if elsewhere else 0.75)
    return f"Unknown option {given!r}.{near} {Spelling.current.help}"


def _unknown_class(path: str, base: type) -> str:
    near = did_you_mean(path.rpartition(".")[2], [cls.__name__ for cls in subclasses(base)])
    return f"Can't find the class {path!r}.{near} For one of your own, {Spelling.current.importing}."


def _expected_kinds(text: str) -> list[str]:
    kinds = [_KINDS.get(name, f"a {name}") for name in re.findall(r"Expected a <class '(?!NoneType)(\w+)'>", text)]
    kinds += ["a list"] * ("Sequence'>" in text)
    kinds += [f"one of {values}" for values in re.findall(r"Expected a typing.Literal\[(.*)\]", text)]
    return list(dict.fromkeys(kinds))


def _options_of(class_name: str) -> list[str]:
    classes = (cls for base in (Trainable, Callback) for cls in subclasses(base) if cls.__name__ == class_name)
    return [name for cls in classes for name in _arguments(cls)]


def _arguments(cls: type) -> list[str]:
    constructors = [vars(parent)["__init__"] for parent in cls.__mro__[:-1] if "__init__" in vars(parent)]
    names = [name for constructor in constructors for name in inspect.signature(constructor).parameters]
    return [name for name in names if name not in ("self", "args", "kwargs")]
