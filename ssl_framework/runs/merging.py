"""Merges settings as plain data, by the rules of Lightning's CLI, and checks each against its signature.

A value replaces the earlier one. A longer dotted name edits one key of a dict, or the last item of a list, and a name
that ends in + appends. An object, such as a method or a callback, is a dict with `class_path` and `init_args`. It keeps
its earlier arguments, as far as its class takes them. Text stays text until the parser reads it by its option's type.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from ssl_framework.augment.view import PRESETS
from ssl_framework.errors import InputError, setting
from ssl_framework.runs.recipes import load_yaml, read_config
from ssl_framework.runs.signatures import config_signature, find_class, require_argument, signature_of, split_name

Edit = tuple[str, Any]
"""A dotted name, such as model.views.blur, and its value."""

_SECTION_EXAMPLES = {"data": "data.source", "trainer": "trainer.max_epochs"}


def by_dotted_name(settings: Iterable[Edit]) -> Iterator[Edit]:
    """The same settings, with one edit for each key of a section such as `trainer`."""
    for key, given in settings:
        name = str(key)
        value = (_structured(given, from_file=True) or {}) if name in _SECTION_EXAMPLES else given
        if isinstance(value, Mapping) and "." not in name and name != "model":
            yield from ((f"{name}.{inner}", each) for inner, each in value.items())
        elif name in _SECTION_EXAMPLES:
            fix = f"Set one of its options, such as {setting(_SECTION_EXAMPLES[name])}."
            raise InputError(f"{name} is a section of settings, but is given as {str(given)[:80]}. {fix}")
        else:
            yield name, value


def merge(edits: Iterable[Edit]) -> dict[str, Any]:
    """The settings after each edit in turn, by their names in `config_signature`."""
    settings: dict[str, Any] = {}
    signature = config_signature()
    for key, value in edits:
        name, rest = split_name(key)
        if signature.classes(name):
            settings[name] = _edit_objects(name, settings.get(name), rest, copied(value))
        else:
            settings[name] = _checked(name, _edit_data(settings.get(name), rest, copied(value)))
    return settings


def as_list(value: Any) -> list[Any]:
    """The items of a setting that takes one item or several, or a switch in their place."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


def _edit_data(old: Any, rest: str, value: Any) -> Any:
    """Set the part of `old` that the `rest` of a dotted name leads to."""
    if not rest:
        return value
    old, value = _structured(old), _structured(value)
    if rest == "+":
        return [*as_list(old), *as_list(value)]
    if isinstance(old, list) and old:
        return [*old[:-1], _edit_data(old[-1], rest, value)]
    key, rest = _first_key(rest.removeprefix("."))
    old = old if isinstance(old, dict) else {}
    return old | {key: _edit_data(old.get(key), rest, value)}


def _edit_objects(name: str, old: Any, rest: str, value: Any) -> Any:
    """The same for a setting that takes objects, such as `model` or `trainer.callbacks`."""
    if rest == "+":
        added = [_edit_object(name, None, each) for each in as_list(_structured(value, from_file=True))]
        return _as_items(name, [*as_list(old), *added])
    if rest:
        *earlier, last = as_list(old) or [None]
        last = _edit_object(name, last, {rest.removeprefix("."): value})
        return [*earlier, last] if isinstance(old, list) else last
    takes_text = config_signature().takes_text(name)  # as in a strategy's name or a source's path
    new = _structured(value, from_file=not takes_text)
    if takes_text and not (isinstance(new, dict) and {"class_path", "init_args"} & new.keys()):
        return _checked(name, value)
    if isinstance(new, list):
        return _as_items(name, [_edit_object(name, None, each) for each in new])
    return _edit_object(name, old, new) if isinstance(new, str | dict) else _checked(name, new)


def _edit_object(name: str, old: Any, new: Any) -> dict[str, Any]:
    """One object after a change of its class, its arguments or both. Text stands for a class."""
    old, new = ({"class_path": each} if isinstance(each, str) else each for each in (old, new))
    if not isinstance(new, dict):
        raise config_signature().wrong_type(name, new)
    old = old if isinstance(old, dict) else {}
    path = new.pop("class_path", old.get("class_path"))
    if path is None:
        raise InputError(f"{name} has no class to take these options. First choose one with {setting(name, 'NAME')}.")
    kind = find_class(str(path), config_signature().classes(name))
    signature, arguments = signature_of(kind), old.get("init_args", {})
    unchecked = old.get("dict_kwargs", {})  # Lightning's way to pass what a signature doesn't show
    if path != old.get("class_path"):
        arguments, unchecked = {key: value for key, value in arguments.items() if signature.accepts(key, value)}, {}

    for dotted, value in _arguments_in(new):
        if dotted.startswith("dict_kwargs."):
            unchecked = _edit_data(unchecked, dotted.removeprefix("dict_kwargs"), value)
            continue
        key, rest = _first_key(dotted.removeprefix("init_args."))
        require_argument(kind, key)
        before = arguments.get(key)
        if key == "views" and isinstance(before, str) and before in PRESETS:
            before = {"preset": before}  # an edit keeps the rest of the preset
        arguments[key] = _edit_data(before, rest, value)
        if not signature.accepts(key, arguments[key]):
            raise signature.wrong_type(key, arguments[key], section=f"{name}.")
    return {"class_path": path, "init_args": arguments, "dict_kwargs": unchecked}


def _arguments_in(changes: dict[str, Any]) -> Iterator[Edit]:
    """Arguments may stand under `init_args`, as in a recipe, or beside it, as in a flag."""
    for key, value in changes.items():
        if key in ("init_args", "dict_kwargs") and isinstance(group := _structured(value) or {}, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in group.items())
        else:
            yield str(key), value


def _as_items(name: str, objects: list[Any]) -> list[Any]:
    if not config_signature().accepts(name, []):
        raise InputError(f"{name} takes one class, and no list. Choose it with {setting(name, 'NAME')}.")
    return objects


def _checked(name: str, value: Any) -> Any:
    if not config_signature().accepts(name, value):
        raise config_signature().wrong_type(name, value)
    return value


def _first_key(dotted: str) -> tuple[str, str]:
    """Split views.blur into ("views", ".blur"), and milestones+ into ("milestones", "+")."""
    key = dotted.partition(".")[0].removesuffix("+")
    return key, dotted.removeprefix(key)


def _structured(value: Any, from_file: bool = False) -> Any:
    """What a flag's text spells in YAML, such as a dict or null. With `from_file`, it may name a YAML file."""
    if not isinstance(value, str):
        return value
    if from_file and value.endswith((".yaml", ".yml", ".json")):
        return read_config(Path(value).expanduser())
    with suppress(yaml.YAMLError):
        loaded = int(value) if value.isdecimal() else load_yaml(value, "A setting")  # to YAML, 010 is 8
        return value if isinstance(loaded, str) or not value.strip() else loaded
    return value


def copied(value: Any) -> Any:
    """A deep copy with lists for tuples, as in YAML. The parser changes what it is given."""
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    return [copied(item) for item in value] if isinstance(value, list | tuple) else value
