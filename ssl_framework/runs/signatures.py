"""Which settings exist and which values they take, read from the constructors of the classes that a config builds."""

import inspect
import pkgutil
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from jsonargparse import ArgumentParser, Namespace
from pytorch_lightning import Trainer
from torch.utils.data import Dataset

import ssl_framework.agents
import ssl_framework.methods  # noqa: F401  # both are imported so that their classes are found by name
from ssl_framework.data import ImageDataModule
from ssl_framework.errors import InputError, Spelling, did_you_mean, setting
from ssl_framework.runs.options import OWN_OPTIONS, TRAINER_DEFAULTS
from ssl_framework.storage.checkpoint import class_path
from ssl_framework.training.trainable import Trainable

T = TypeVar("T")

_Named = str | Dataset | None
_IN_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_LISTS_IN_WORDS: dict[object, str] = {int: "a list of whole numbers", float: "a list of numbers"}


class _DataSettings(ImageDataModule):
    # Only its signature is used. A config can't hold arrays, and an agent's has no source at all.
    def __init__(self, source: _Named = None, labelled: _Named = None, validation: _Named = None, **kwargs: Any):
        super().__init__(source, labelled=labelled, validation=validation, **kwargs)  # type: ignore[arg-type]


@dataclass
class Signature:
    """Options by name, and the parser that turns their text into values of their types."""

    parser: ArgumentParser
    parameters: dict[str, inspect.Parameter | None]
    """None stands for an option that a constructor hands on to something other than its parent."""

    def types(self, name: str) -> list[Any]:
        """The alternatives in an option's annotation."""
        parameter = self.parameters.get(name)
        return list(_alternatives(parameter.annotation)) if parameter else []

    def takes_text(self, name: str) -> bool:
        return any(kind is str or str in map(type, get_args(kind)) for kind in self.types(name))

    def classes(self, name: str) -> tuple[type, ...]:
        """The base classes, such as `Callback`, of the objects that an option takes."""
        kinds = (kind for each in self.types(name) for kind in get_args(each) or [each] if isinstance(kind, type))
        return tuple(kind for kind in kinds if kind.__module__.partition(".")[0] not in sys.stdlib_module_names)

    @property
    def required(self) -> list[str]:
        return [name for name, each in self.parameters.items() if each and each.default is each.empty]

    def accepts(self, name: str, value: object) -> bool:
        try:
            self.parser.validate(Namespace({name: value}), skip_unset=False, skip_required=True)
        except (TypeError, KeyError, RecursionError):
            return False
        return True

    def wrong_type(self, name: str, value: object, section: str = "") -> InputError:
        kinds = dict.fromkeys(_in_words(kind) for kind in self.types(name) if kind is not NoneType)
        expected = " or ".join(kinds) or "of another type"
        found = "null" if value is None else value if isinstance(value, str) else reprlib.repr(value)
        return InputError(f"{section}{name} must be {expected}, but is {found[:80]}.")


@cache
def config_signature() -> Signature:
    """A whole config, with names such as `minutes`, `model` and `trainer.max_epochs`."""
    parser = ArgumentParser(exit_on_error=False)
    for name, option in OWN_OPTIONS.items():
        parser.add_argument(f"--{name}", type=option.type, default=option.default)
    names = parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, instantiate=False)
    parser.set_defaults({f"trainer.{name}": value for name, value in TRAINER_DEFAULTS.items()})
    parser.add_subclass_arguments(Trainable, "model", fail_untyped=False)
    names += parser.add_class_arguments(_DataSettings, "data", fail_untyped=False, instantiate=False)

    types = {name: option.type for name, option in OWN_OPTIONS.items()} | {"model": Trainable}
    own = {name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=t) for name, t in types.items()}
    declared = _declared(Trainer, "trainer.") | _declared(_DataSettings, "data.")
    return Signature(parser, {name: (own | declared).get(name) for name in [*own, *names]})


@cache
def signature_of(kind: type) -> Signature:
    """A class's arguments, with those that it hands on to its parents."""
    parser, declared = ArgumentParser(exit_on_error=False), _declared(kind)
    names = parser.add_class_arguments(kind, fail_untyped=False, as_group=False)
    return Signature(parser, {name: declared.get(name) for name in names})


def _declared(kind: type, section: str = "") -> dict[str, inspect.Parameter]:
    """The parameters of the constructors of `kind` and its parents. A child's replace its parent's."""
    parameters: dict[str, inspect.Parameter] = {}
    for constructor in (vars(parent)["__init__"] for parent in kind.__mro__[-2::-1] if "__init__" in vars(parent)):
        hints = {}
        with suppress(NameError):  # an annotation may name what only a type checker imports
            hints = get_type_hints(constructor)
        for name, parameter in inspect.signature(constructor).parameters.items():
            parameters[section + name] = parameter.replace(annotation=hints.get(name, parameter.annotation))
    return parameters


def _alternatives(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) in (Union, UnionType):
        for each in get_args(annotation):
            yield from _alternatives(each)
    else:
        yield annotation


def _in_words(annotation: Any) -> str:
    kind = get_origin(annotation) or annotation
    if kind is Literal:
        return f"one of {', '.join(map(repr, get_args(annotation)))}"
    if kind in _IN_WORDS:
        return _IN_WORDS[kind]
    if isinstance(kind, type) and issubclass(kind, Iterable):
        items = next(iter(get_args(annotation)), None)
        return "a dict" if issubclass(kind, Mapping) else _LISTS_IN_WORDS.get(items, "a list")
    return f"a {getattr(kind, '__name__', kind)}"


def split_name(key: str, is_override: bool = False) -> tuple[str, str]:
    """The setting that a dotted name starts with, and the rest, as in ("model", ".views.blur")."""
    for name in config_signature().parameters:
        if key in (name, f"{name}+") or key.startswith(f"{name}."):
            return name, key.removeprefix(name)
    known = [*config_signature().parameters, "ckpt_path", "print_config"]
    known += [f"model.{name}" for method in subclasses(Trainable) for name in _declared(method)]
    # The right name in the wrong section, or in none, as in lr or epochs.
    last = key.rpartition(".")[2].replace("-", "_")
    elsewhere = [name for name in known if name.endswith((f".{last}", f"_{last}"))]
    # A config file's keys have no dashes, whoever reads it.
    given, *options = (setting(name).strip("`") if is_override else name for name in (key, *(elsewhere or known)))
    near = did_you_mean(given, options, cutoff=0 if elsewhere else 0.75)
    raise InputError(f"Unknown option {given!r}.{near} {Spelling.current.help}")


def require_argument(kind: type, name: str) -> None:
    if name not in (known := signature_of(kind).parameters):
        misplaced = f"data.{name}"
        near = did_you_mean(name, [misplaced] if misplaced in config_signature().parameters else known)
        raise InputError(f"{kind.__name__} has no option {name!r}.{near} {Spelling.current.help}")


def find_class(path: str, bases: tuple[type, ...]) -> type:
    """The class with that import path, or the imported class of that name. It must descend from one of `bases`."""
    known = {class_path(kind): kind for base in bases for kind in (base, *subclasses(base))}
    namesakes = [each for each, kind in known.items() if kind.__name__ == path and "<locals>" not in each]
    if len(namesakes) > 1:
        raise InputError(f"Several classes are called {path}. Give one of {', '.join(namesakes)}.")
    found = known[namesakes[0]] if namesakes else None
    if "." in path:
        with suppress(ImportError, AttributeError, ValueError):
            found = pkgutil.resolve_name(path)
    if found is None:
        near = did_you_mean(path.rpartition(".")[2], [kind.__name__ for kind in known.values()])
        raise InputError(f"Can't find the class {path!r}.{near} For one of your own, {Spelling.current.importing}.")
    if not (isinstance(found, type) and issubclass(found, bases)):
        raise InputError(f"{path} is no subclass of {bases[0].__name__}. Name a class that is one.")
    return found


def subclasses(parent: type[T]) -> Iterator[type[T]]:
    """Every descendant of `parent` that has been imported."""
    for child in parent.__subclasses__():
        yield child
        yield from subclasses(child)
