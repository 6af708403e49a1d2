"""Orders what was asked for, so that the more explicit wins: the checkpoint, each recipe in turn, the overrides."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ssl_framework.console import announce
from ssl_framework.encoders.load import REBUILDING, is_published
from ssl_framework.errors import InputError, setting
from ssl_framework.methods import Method
from ssl_framework.runs.folder import folder_of, last_checkpoints, require_name
from ssl_framework.runs.merging import Edit, by_dotted_name, merge
from ssl_framework.runs.options import DEFAULT_ROOT_DIR
from ssl_framework.runs.recipes import find_config, overlays, presets, read_config
from ssl_framework.runs.signatures import config_signature, split_name, subclasses
from ssl_framework.storage.checkpoint import DATA, HEADER, RUN, as_plain, checkpoint_file, class_path, read_checkpoint
from ssl_framework.training.trainable import Trainable

Overrides = Mapping[str, Any] | Sequence[str]
"""Settings by their dotted names: a dict, or a list of "NAME=VALUE" in which a name may come more than once."""

Layer = dict[str, Any]
"""The settings of one recipe, or of a checkpoint, by their dotted names."""

IN_MEMORY = "<in memory>"  # what config.yaml says for arrays and datasets
SOURCES = ("data.source", "data.labelled", "data.validation")
LENGTH = {"trainer.max_epochs", "trainer.max_steps"}
DEFAULT_RECIPE = "distill/folder"
ROOT = "trainer.default_root_dir"
_LEFT_AS_IS_BY_NONE = ("name", "ckpt_path", "seed_everything", ROOT)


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
    planned: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> "Saved":
        checkpoint = read_checkpoint(file)
        header, run = checkpoint[HEADER], checkpoint.get(RUN, {})
        arguments = checkpoint["hyper_parameters"]
        known = {name: run[name] for name in ("settings", "wandb_id", "sized", "planned") if name in run}
        known["data"] = checkpoint.get(DATA, {})
        return cls(file, checkpoint["global_step"], header["method"], arguments, header["global_seed"], **known)

    def forget_start(self) -> None:
        """Don't compare how the backbone was first built, as it is being rebuilt from `arguments`."""
        self.settings = {k: v for k, v in self.settings.items() if k.removeprefix("model.") not in REBUILDING}


@dataclass
class Request:
    """What is to be run.

    Attributes:
        settings: The merged settings, without the defaults.
        overridden: The names of the overrides.
        method: A method that is built already, in place of the config's.
        sources: Images in memory, which no config can name, by their settings' names.
        saved: The checkpoint to start from.
        wants_last: Whether that checkpoint was asked for as "last".
    """

    settings: dict[str, Any]
    overridden: set[str]
    method: Trainable | None
    sources: dict[str, Any]
    saved: Saved | None
    wants_last: bool


def in_order(defaults: Mapping[str, Any], overrides: Overrides, arguments: Mapping[str, Any]) -> list[Edit]:
    """Settings from the weakest to the strongest. Arguments that are None are left out."""
    if isinstance(overrides, Mapping):
        edits = list(overrides.items())
    else:
        edits = [_from_text(text) for text in ([overrides] if isinstance(overrides, str) else overrides)]
    return [*defaults.items(), *edits, *((name, value) for name, value in arguments.items() if value is not None)]


def _from_text(override: str) -> Edit:
    name, equals, value = override.lstrip("-").partition("=")
    if not equals:
        _require_known(name)
        raise InputError(f"{setting(name)} expected one argument. Give its value after it.")
    return name, value


def arrange(
    recipes: Sequence[str | os.PathLike[str]],
    overrides: Sequence[Edit],
    method: Trainable | None = None,
    may_start_afresh: bool = True,
) -> Request:
    """Find the checkpoint, and merge its settings with the recipes and the overrides."""
    sources = {name: value for name, value in dict(overrides).items() if _is_in_memory(name, value)}
    edits = list(_plain_edits(overrides))
    given = dict(edits)
    # Overlays and presets go last, or a recipe's own devices and callbacks would undo them.
    files = sorted(map(find_config, recipes), key=lambda path: path in (overlays() | presets()).values())
    layers = [_read_layer(path) for path in files]
    has_recipe = any(map(_names_model, layers))
    has_model = has_recipe or method is not None or "model" in given
    edits_model = any(map(_is_of_model, given))
    if method is not None and edits_model:
        raise InputError("A method that is built already can't be overridden. Pass those settings to its constructor.")

    saved, wants_last = _find_checkpoint(given, layers, may_start_afresh), given.get("ckpt_path") == "last"
    if not has_model and saved is None and may_start_afresh and "data.source" in given:
        layers.insert(0, _read_layer(find_config(DEFAULT_RECIPE)))
    # A job that finds its last checkpoint must use the same settings as a job that finds none.
    if saved is not None and not (wants_last and has_model and may_start_afresh):
        if str(given.get("seed_everything", saved.global_seed)) != str(saved.global_seed):
            raise InputError(f"A checkpoint brings its own random streams, so leave out {setting('seed_everything')}.")
        layers = [*_saved_layers(saved, with_folders=not has_recipe), *layers]
        if not (has_model or edits_model) and (kind := _imported_class(saved.method)) and is_local(kind):
            method = kind(**saved.arguments)
            saved.forget_start()
    elif isinstance(method, Method) and not has_recipe:
        layers.insert(0, _read_layer(find_config("simclr/folder")))
    if method is None and saved is not None and _has_lost_its_start(saved):
        edits += [(f"model.{name}", saved.arguments.get(name)) for name in REBUILDING]
        saved.forget_start()

    edits = [*(edit for layer in layers for edit in layer.items()), *_with_length(edits, layers, saved)]
    settings = merge(edit for edit in edits if edit[0] != "ckpt_path" and not (method and _is_of_model(edit[0])))
    overridden = {name.replace(".init_args", "") for name in given}
    return Request(settings, overridden, method, sources, saved, wants_last)


def _plain_edits(overrides: Sequence[Edit]) -> Iterator[Edit]:
    """The overrides as plain data, each under a known name."""
    for name, value in by_dotted_name((name, _plain(name, value)) for name, value in overrides):
        _require_known(name)
        if value is None and name in _LEFT_AS_IS_BY_NONE:
            continue
        # A number from Python means what it does in a flag, where it is text if its option takes text.
        is_text = type(value) in (int, float) and config_signature().takes_text(name)
        yield name, str(value) if is_text else value


def _plain(name: str, value: object) -> object:
    try:
        return IN_MEMORY if _is_in_memory(name, value) else as_plain(value)
    except InputError as error:
        fix = f"Give callback objects as {setting('callbacks')}, an encoder as its run or path, and a class by name."
        raise InputError(f"The override {name} isn't plain data, so config.yaml can't record it. {fix}") from error


def _require_known(name: str) -> None:
    if name != "ckpt_path":
        split_name(name, is_override=True)


def _is_in_memory(name: str, value: object) -> bool:
    return name in SOURCES and not isinstance(value, str | os.PathLike | None)


def _is_of_model(name: str) -> bool:
    return name.partition(".")[0] == "model"


def _read_layer(file: Path) -> Layer:
    layer = dict(by_dotted_name(read_config(file).items()))
    for name in ("ckpt_path", "import"):  # Lightning's CLI prints its own options as null
        if layer.pop(name, None) is not None:
            raise InputError(f"{name} can't be set in a config file. Give it on the command line, or in Python.")
    return layer


def _names_model(layer: Layer) -> bool:
    """A recipe names a model, and an overlay doesn't."""
    model = layer.get("model")
    return isinstance(model, str) or "model.class_path" in layer or (isinstance(model, dict) and "class_path" in model)


def _with_length(edits: list[Edit], layers: list[Layer], saved: Saved | None) -> list[Edit]:
    """Settle who decides the run's length: `minutes`, an override, or what `minutes` chose for the checkpoint."""
    given = dict(edits)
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
    elif not has_minutes and (length or _ends_with_length(layers) or (saved and saved.sized is None)):
        sized["minutes"] = None  # in case a recipe has set them
    return [*edits, *sized.items()] if has_minutes else [*sized.items(), *edits]


def _ends_with_length(layers: list[Layer]) -> bool:
    """Whether a config sets a number of epochs or steps after the last one that sets `minutes`."""
    timed = [place for place, layer in enumerate(layers) if layer.get("minutes") is not None]
    return bool(timed) and any(layer.get(name) is not None for layer in layers[timed[-1] + 1 :] for name in LENGTH)


def _find_checkpoint(given: Layer, layers: list[Layer], may_start_afresh: bool) -> Saved | None:
    if given.get("ckpt_path") != "last":
        return Saved.read(checkpoint_file(str(given["ckpt_path"]))) if "ckpt_path" in given else None
    place = merge(edit for layer in (*layers, given) for edit in layer.items() if edit[0] in ("name", ROOT))
    if not (name := place.get("name")):
        raise InputError(f"{setting('ckpt_path', 'last')} needs {setting('name', 'NAME')}, to know which run is meant.")
    require_name(name)
    runs = Path(place.get(ROOT) or DEFAULT_ROOT_DIR, name)
    file = next(iter(last_checkpoints(runs)), None)
    if file is None and not may_start_afresh:
        raise InputError(f"There is no checkpoint in {runs}. Check {setting('name')} and {setting(ROOT)}.")
    announce(f"Using {file}." if file else f"There is no checkpoint in {runs} yet, so the run starts afresh.")
    return Saved.read(file) if file else None


def _has_lost_its_start(saved: Saved) -> bool:
    """Whether the encoder that a run started from is gone. The run's checkpoint can rebuild the network without it."""
    backbone = saved.settings.get("model.backbone") or ""
    start = saved.settings.get("model.init_from") or (backbone if Path(backbone).is_absolute() else "")
    return bool(start) and not is_published(start) and not Path(start).expanduser().exists()


def _saved_layers(saved: Saved, with_folders: bool) -> Iterator[Layer]:
    """The checkpoint's method and seed, then the config.yaml of its folder."""
    if kind := _imported_class(saved.method):
        yield {"model": {"class_path": class_path(kind), "init_args": saved.arguments}}
    if saved.global_seed is not None:
        yield {"seed_everything": int(saved.global_seed)}
    config = folder_of(saved.file) / "config.yaml"
    if with_folders and config.is_file():
        announce(f"Using {config}.")
        yield _read_layer(config)


def is_local(kind: type) -> bool:
    """Whether a class was defined in a notebook, a script or a function, where another process can't import it."""
    return kind.__module__ == "__main__" or "<locals>" in kind.__qualname__


def _imported_class(path: str) -> type[Trainable] | None:
    """The imported class of that path, or else of that name. A checkpoint must never cause an import."""
    namesakes = [kind for kind in subclasses(Trainable) if kind.__name__ == path.rpartition(".")[2]]
    return next(reversed([kind for kind in namesakes if class_path(kind) == path] or namesakes), None)
