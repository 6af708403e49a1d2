"""Recipes: the bundled YAML files and the user's own. A file's first comment line is its description."""

import codecs
import os
from itertools import accumulate
from pathlib import Path
from typing import Any

import yaml

from ssl_framework.errors import InputError, Spelling, first_line, require_known, setting

MAX_DEPTH = 30
MAX_BYTES = 1024**2
_PACKAGE = Path(__file__).parents[1]
_OVERLAYS = ("ddp", "fsdp", "gpu", "wandb")


def _bundled(in_wheel: str, in_checkout: str) -> dict[str, Path]:
    folder = _PACKAGE / in_wheel if (_PACKAGE / in_wheel).is_dir() else _PACKAGE.parent / in_checkout
    files = {path.relative_to(folder).with_suffix("").as_posix(): path for path in folder.rglob("*.yaml")}
    return dict(sorted(files.items(), key=lambda item: ("/" in item[0], item[0])))


def recipes() -> dict[str, Path]:
    return {name: path for name, path in _bundled("_configs", "configs").items() if name not in _OVERLAYS}


def overlays() -> dict[str, Path]:
    return {name: path for name, path in _bundled("_configs", "configs").items() if name in _OVERLAYS}


def presets() -> dict[str, Path]:
    return _bundled("_presets", "callbacks")


def description(file: Path) -> str:
    return file.read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")


def list_recipes() -> dict[str, str]:
    """The description of each bundled recipe, overlay and callback preset, by the name that `pretrain` takes."""
    return {name: description(file) for name, file in (recipes() | overlays() | presets()).items()}


def find_config(given: str | os.PathLike[str]) -> Path:
    """The user's file of that name, or else the bundled one, or else the config.yaml of a run's folder."""
    name, path = os.fspath(given), Path(given).expanduser()
    if path.exists() and not path.is_dir():
        return path
    bundled = recipes() | overlays() | presets()
    if name not in bundled and (path / "config.yaml").is_file():
        return path / "config.yaml"
    known = name.removesuffix(".yaml") if name.removesuffix(".yaml") in bundled else name
    siblings = [other for other in bundled if other.startswith(f"{name.rpartition('/')[0]}/")]
    hint = f"That method has {', '.join(siblings)}." if siblings else Spelling.current.recipes
    require_known("recipe", known, siblings or bundled, f"No file has that path either. {hint}")
    return bundled[known]


def load_yaml(text: str, origin: str) -> Any:
    """YAML as Lightning's CLI reads it, in which 1e-3 is a number and a date is text."""
    from jsonargparse import get_loader  # here, because --help and the list of recipes don't need it

    steps = (
        isinstance(e, yaml.CollectionStartEvent) - isinstance(e, yaml.CollectionEndEvent) for e in yaml.parse(text)
    )
    if any(depth > MAX_DEPTH for depth in accumulate(steps)):
        raise InputError(f"{origin} is nested over {MAX_DEPTH} levels deep. Check its brackets.")
    return get_loader("yaml")(text)


def read_config(path: Path) -> dict[str, Any]:
    """The file's settings. Refuses anything but a YAML mapping, and a setting that is given twice."""
    text = _decode(path)
    try:
        settings, root = load_yaml(text, str(path)), yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or first_line(error)
        fix = "Indent with spaces, not tabs." if "\\t" in problem else "Check the indentation, colons and quotes."
        line = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{path}{line} isn't valid YAML: {problem}. {fix}") from error
    if root is None or not isinstance(settings, dict):
        raise InputError(f"{path} holds no settings. A recipe has the sections model, data and trainer.")
    _refuse_repeats(root, path, set())
    return settings


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}. Check its path and permissions.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, so it is no config file. Give a checkpoint as {setting('ckpt_path')}.")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} isn't UTF-8 text. Save the file as UTF-8.") from error
    return text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page


def _refuse_repeats(node: yaml.Node, path: Path, visited: set[int]) -> None:
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    seen = set()
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            if str(key.value) in seen:
                raise InputError(f"{path}, line {key.start_mark.line + 1} sets {key.value!r} again. Merge the two.")
            seen.add(str(key.value))
        _refuse_repeats(child, path, visited)
