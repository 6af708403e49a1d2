"""Orders what was asked for, so that the more explicit wins: the checkpoint, each recipe in turn, the overrides."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ssl_framework.augment.view import PRESETS
from ssl_framework.console import announce
from ssl_framework.encoders.load import REBUILDING, is_published
from ssl_framework.errors import InputError, setting
from ssl_framework.methods import Method
from ssl_framework.runs.folder import folder_of, last_checkpoints, require_name
from ssl_framework.runs.options import DEFAULT_ROOT_DIR
from ssl_framework.runs.recipes import find_config, overlays, presets, read_config
from ssl_framework.storage.checkpoint import DATA, HEADER, RUN, as_plain, checkpoint_file, class_path, read_checkpoint
from ssl_framework.training.trainable import Trainable

Overrides = Mapping[str, Any] | Sequence[str]
"""Settings by their dotted names: a dict, or a list of "NAME=VALUE" in which a name may come more than once."""

Pairs = list[tuple[str, Any]]

IN_MEMORY = "<in memory>"  # what config.yaml says for arrays and datasets
SOURCES = ("data.source", "data.labelled", "data.validation")
LENGTH = {"trainer.max_epochs", "trainer.max_steps"}
DEFAULT_RECIPE = "distill/folder"
ROOT = "trainer.default_root_dir"
_OWN = ("name", "ckpt_path", "seed_everything", ROOT)  # these are needed before parsing, to find the checkpoint


@dataclass
class Saved:
    """What a run needs to know of its checkpoint. A checkpoint that a bare `Trainer` wrote has no `settings`."""

    file: Path
    step: int
    method: str
    arguments: dict[str, Any]
    global_seed: str | None
    settings: dict[str, Any] = field(default_factory=dict)
    wandb_id: str | None = None
    sized: dict[str, Any] | None = None
    """If the run was started with `minutes`, the settings that have been chosen to suit them."""
    data: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> "Saved":
        checkpoint = read_checkpoint(file)
        header, run = checkpoint[HEADER], checkpoint.get(RUN, {})
        arguments = checkpoint["hyper_parameters"]
        known = {name: run[name] for name in ("settings", "wandb_id", "sized") if name in run}
        known["data"] = checkpoint.get(DATA, {})
        return cls(file, checkpoint["global_step"], header["method"], arguments, header["global_seed"], **known)

    def forget_start(self) -> None:
        """Don't compare how the backbone was first built, as it is being rebuilt from `arguments`."""
        self.settings = {k: v for k, v in self.settings.items() if k.removeprefix("model.") not in REBUILDING}


@dataclass
class Request:
    """What is to be run.

    Attributes:
        words: The settings, as Lightning's parser takes them.
        method: A method that is built already, in place of the config's.
        sources: Images in memory, which no config can name, by their settings' names.
        saved: The checkpoint to start from.
        wants_last: Whether that checkpoint was asked for as "last".
    """

    words: list[str]
    method: Trainable | None
    sources: dict[str, Any]
    saved: Saved | None
    wants_last: bool


def in_order(defaults: Mapping[str, Any], overrides: Overrides, arguments: Mapping[str, Any]) -> Pairs:
    """Settings from the weakest to the strongest. Arguments that are None are left out."""
    if isinstance(overrides, Mapping):
        edits = list(overrides.items())
    else:  # a switch such as print_config has no value, which `...` marks
        split = (text.lstrip("-").partition("=") for text in ([overrides] if isinstance(overrides, str) else overrides))
        edits = [(name, value if equals else ...) for name, equals, value in split]
    return [*defaults.items(), *edits, *((name, value) for name, value in arguments.items() if value is not None)]


def arrange(
    recipes: Sequence[Any], pairs: Pairs, method: Trainable | None = None, may_start_afresh: bool = True
) -> Request:
    sources = {key: value for key, value in dict(pairs).items() if _is_in_memory(key, value)}
    own = {key: _text(key, value) for key, value in pairs if key in _OWN and value is not None}
    words = [_word(key, IN_MEMORY if _is_in_memory(key, value) else value) for key, value in pairs if key not in _OWN]
    # As a config, or a name such as 2024 or 1e-3 would be read as a number.
    words += [_word("config", {key: own[key]}) for key in ("name", ROOT) if key in own]
    words += [_word(key, own[key]) for key in own.keys() & {"seed_everything"}]
    # Overlays and presets go last, or a recipe's own devices and callbacks would undo them.
    files = sorted(map(find_config, recipes), key=lambda path: path in (overlays() | presets()).values())
    configs = [read_config(path) for path in files]
    has_recipe = any(_setting(configs, key) for key in ("model", "model.class_path"))  # an overlay names no model
    has_model = has_recipe or method is not None or "model" in dict(pairs)
    edits_model = any(key.startswith("model") for key, _ in pairs)
    if method is not None and edits_model:
        raise InputError("A method that is built already can't be overridden. Pass those settings to its constructor.")

    saved, wants_last = _find_checkpoint(own, configs, may_start_afresh), own.get("ckpt_path") == "last"
    if not has_model and saved is None and may_start_afresh and "data.source" in dict(pairs):
        configs.insert(0, read_config(find_config(DEFAULT_RECIPE)))
    # A job that finds its last checkpoint must use the same settings as a job that finds none.
    if saved is not None and not (wants_last and has_model and may_start_afresh):
        if own.get("seed_everything") not in (None, saved.global_seed):
            raise InputError(f"A checkpoint brings its own random streams, so leave out {setting('seed_everything')}.")
        configs = [*_own_configs(saved, with_folders=not has_recipe), *configs]
        if not (has_model or edits_model) and (kind := _find_class(saved.method)) and is_local(kind):
            method = kind(**saved.arguments)
            saved.forget_start()
    elif isinstance(method, Method) and not has_recipe:
        configs.insert(0, read_config(find_config("simclr/folder")))
    if method is not None:
        sections = ({key: value for key, value in yaml.safe_load(text).items() if key != "model"} for text in configs)
        configs = [json.dumps(rest, default=str) for rest in sections]
    elif saved is not None and _has_lost_its_start(saved):
        words.append(_word("config", {"model": {"init_args": {key: saved.arguments.get(key) for key in REBUILDING}}}))
        saved.forget_start()
    views = dict(pairs).get("model.views")
    if isinstance(views, str) and views in PRESETS and any(key.startswith("model.views.") for key, _ in pairs):
        words.append(_word("model.views.preset", dict(pairs).get("model.views.preset", views)))  # an edit drops a name
    words = _with_length(words, configs, saved, dict(pairs))
    return Request([*(_word("config", text) for text in configs), *words], method, sources, saved, wants_last)


def _with_length(words: list[str], configs: list[str], saved: Saved | None, given: Mapping[str, Any]) -> list[str]:
    """Settle who decides the run's length: `minutes`, an override, or what `minutes` chose for the checkpoint."""
    has_minutes, length = given.get("minutes") not in (None, "null"), given.keys() & LENGTH
    if has_minutes and length:
        raise InputError(f"{setting('minutes')} and {setting(min(length))} both set the length. Leave out one of them.")
    if has_minutes and saved and saved.sized is None:
        fix = f"Leave out {setting('minutes')}, or limit this job's time with {setting('trainer.max_time')}."
        raise InputError(f"A resumed run keeps its length. {fix}")
    sized = dict(saved.sized or {}) if saved else {}
    if "trainer.max_steps" in sized:  # choosing again would change the schedules
        sized |= {"trainer.max_epochs": -1, "minutes": None}
        if has_minutes:
            announce(f"The run keeps the {sized['trainer.max_steps']:,} steps that were chosen when it started.")
    elif not has_minutes and (length or _ends_with_length(configs) or (saved and saved.sized is None)):
        sized["minutes"] = None  # in case a recipe has set them
    chosen = [_word(name, value) for name, value in sized.items()]
    return [*words, *chosen] if has_minutes else [*chosen, *words]


def _ends_with_length(configs: list[str]) -> bool:
    """Whether a config sets a number of epochs or steps after the last one that sets `minutes`."""
    timed = [place for place, config in enumerate(configs) if _setting([config], "minutes")]
    return bool(timed) and any(_setting(configs[timed[-1] + 1 :], key) for key in LENGTH)


def _is_in_memory(name: str, value: Any) -> bool:
    return name in SOURCES and not isinstance(value, str | os.PathLike | None) and value is not ...


def _text(name: str, value: Any) -> str:
    if value is ...:
        raise InputError(f"{setting(name)} needs a value after it.")
    try:
        return plain if isinstance(plain := as_plain(value), str) else json.dumps(plain)
    except InputError as error:
        fix = f"Give callback objects as {setting('callbacks')}, an encoder as its run or path, and a class by name."
        raise InputError(f"The override {name} isn't plain data, so config.yaml can't record it. {fix}") from error


def _word(name: str, value: Any) -> str:
    return f"--{name}" if value is ... else f"--{name}={_text(name, value)}"


def _find_checkpoint(own: Mapping[str, str], configs: list[str], may_start_afresh: bool) -> Saved | None:
    if own.get("ckpt_path") != "last":
        return Saved.read(checkpoint_file(own["ckpt_path"])) if "ckpt_path" in own else None
    name, root = (own.get(key) or _setting(configs, key) for key in ("name", ROOT))
    if not name:
        raise InputError(f"{setting('ckpt_path', 'last')} needs {setting('name', 'NAME')}, to know which run is meant.")
    require_name(name)
    runs = Path(root or DEFAULT_ROOT_DIR, name)
    file = next(iter(last_checkpoints(runs)), None)
    if file is None and not may_start_afresh:
        raise InputError(f"There is no checkpoint in {runs}. Check {setting('name')} and {setting(ROOT)}.")
    announce(f"Using {file}." if file else f"There is no checkpoint in {runs} yet, so the run starts afresh.")
    return Saved.read(file) if file else None


def _setting(configs: list[str], key: str) -> str | None:
    """The text of a setting, from the last config that has it."""
    section, _, name = key.rpartition(".")
    for config in reversed(configs):
        top = yaml.load(config, yaml.BaseLoader)
        inner = top.get(section)
        value = inner.get(name) if isinstance(inner, dict) else top.get(key)
        if isinstance(value, str):
            return None if value in ("null", "~", "") else value
    return None


def _has_lost_its_start(saved: Saved) -> bool:
    """Whether the encoder that a run started from is gone. The run's checkpoint can rebuild the network without it."""
    backbone = saved.settings.get("model.backbone") or ""
    start = saved.settings.get("model.init_from") or (backbone if Path(backbone).is_absolute() else "")
    return bool(start) and not is_published(start) and not Path(start).expanduser().exists()


def _own_configs(saved: Saved, with_folders: bool) -> Iterator[str]:
    """The checkpoint's method and seed, then the config.yaml of its folder."""
    if kind := _find_class(saved.method):
        yield json.dumps({"model": {"class_path": class_path(kind), "init_args": saved.arguments}})
    if saved.global_seed is not None:
        yield json.dumps({"seed_everything": int(saved.global_seed)})
    config = folder_of(saved.file) / "config.yaml"
    if with_folders and config.is_file():
        announce(f"Using {config}.")
        yield read_config(config)


def subclasses(parent: type[Any]) -> Iterator[type[Any]]:
    """Every descendant of `parent` that has been imported."""
    for child in parent.__subclasses__():
        yield child
        yield from subclasses(child)


def is_local(kind: type) -> bool:
    """Whether a class was defined in a notebook, a script or a function, where another process can't import it."""
    return kind.__module__ == "__main__" or "<locals>" in kind.__qualname__


def _find_class(path: str) -> type[Trainable] | None:
    """The imported class of that path, or else of that name. A checkpoint must never cause an import."""
    namesakes = [kind for kind in subclasses(Trainable) if kind.__name__ == path.rpartition(".")[2]]
    return next(reversed([kind for kind in namesakes if class_path(kind) == path] or namesakes), None)
