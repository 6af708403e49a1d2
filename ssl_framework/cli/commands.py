"""Each command calls its function of `api/`, and prints the result and what to do next."""

import argparse
import gc
import os
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

import ssl_framework
from ssl_framework.cli.flags import arguments_for, import_users_module
from ssl_framework.cli.launched import joined
from ssl_framework.runs.recipes import description, find_config, overlays, presets, recipes
from ssl_framework.storage.atomic import writing
from ssl_framework.storage.locations import require_source


def learn(command: str, args: Sequence[str]) -> None:
    result, out, modules = _call("learn", command, args, needs_out=False)
    print(f"{result}\nWrote the model to {out}. {out / 'learning.html'} describes it.")
    if result.label_next:
        print(f"{out / 'label_next.csv'} lists the {len(result.label_next)} images that are most worth labelling next.")
    export = command_line(["export", "--classifier", out, "--onnx", "--out", "exported"], modules)
    print(f"To label new images, or to export it:\n  {labelling_command(out, modules)}\n  {export}")


def evaluate(command: str, args: Sequence[str]) -> None:
    result, out, modules = _call("evaluate", command, args, needs_out=False)
    labelling = f" To label new images:\n  {labelling_command(out, modules)}"
    advice = labelling if result.image_size else " For a classifier that labels new images, evaluate an encoder."
    print(f"{result}\nWrote {out / 'evaluation.json'} and {out / 'evaluation.html'}.{advice}")
    _point_to_diagnose(result.findings)


def compare(command: str, args: Sequence[str]) -> None:
    result, out, _ = _call("compare", command, args, needs_out=False)
    print(f"{result}\nWrote {out / 'comparison.json'} and {out / 'comparison.html'}")


def predict(command: str, args: Sequence[str]) -> None:
    result, out, _ = _call("predict", command, args)
    what = (
        "masks"
        if result.masks
        else "scores and heat maps"
        if result.maps
        else "classes"
        if result.classes
        else "amounts"
    )
    beside = (
        ""
        if not out.suffix or not (result.masks or result.maps)
        else f" and {out.stem}_{'masks' if result.masks else 'maps'}/"
    )
    print(f"{result}\nWrote the {what} of {len(result.paths):,} images to {out}{beside}.")


def search(command: str, args: Sequence[str]) -> None:
    result, out, _ = _call("search", command, args, needs_out=False)
    print(f"{result}\nWrote {out / 'search.html'}, {out / 'neighbours.csv'} and {out / 'search.json'}")


def robustness(command: str, args: Sequence[str]) -> None:
    result, out, _ = _call("robustness", command, args, needs_out=False)
    print(f"{result}\nWrote {out / 'robustness.json'} and {out / 'robustness.html'}")


def audit(command: str, args: Sequence[str]) -> None:
    result, out, _ = _call("audit", command, args, needs_out=False)
    print(f"{result}\nWrote {out / 'rrm.json'} and {out / 'report.html'}")
    _point_to_diagnose(name for each in result.by_name.values() for name in each.findings)


def diagnose(command: str, args: Sequence[str]) -> None:
    result, out, _ = _call("diagnose", command, args, needs_out=False)
    print(f"{result}\nWrote {out / 'diagnosis.html'}, which shows the images, with diagnosis.json and suspects.csv.")
    if result.has_manifest:
        print(f"{out / 'cleaned.csv'} lists the images without copies. Any command takes it as its data.")


def embed(command: str, args: Sequence[str]) -> None:
    result, out, _ = _call("embed", command, args)
    (images, dim), skipped = result.features.shape, f", and skipped {result.skipped:,}" if result.skipped else ""
    patches = "" if result.patches is None else ", with those of {} x {} patches,".format(*result.patches.shape[1:])
    print(f"Wrote {dim:,} features{patches} of {images:,} images to {out}{skipped}.")


def export(command: str, args: Sequence[str]) -> None:
    print(_call("export", command, args)[0])


def list_recipes(command: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"ssl-framework {command}", description="List the recipes, or print one.")
    parser.add_argument("name", nargs="?", help="A recipe or preset to print, as a start for your own.")
    if name := parser.parse_args(args).name:
        print(find_config(name).read_text(encoding="utf-8"), end="")
        return
    titles = "Recipes (ssl-framework fit -c NAME)", "Overlays (add with another -c)", "Callback presets (the same)"
    sections = dict(zip(titles, (recipes(), overlays(), presets()), strict=True))
    width = max(len(name) for files in sections.values() for name in files)
    for title, files in sections.items():
        print(f"{title}:", *(f"  {name:{width}}  {description(path)}" for name, path in files.items()), "", sep="\n")


def _call(function: str, command: str, args: Sequence[str], needs_out: bool = True) -> tuple[Any, Path, list[str]]:
    """The function's result, where it has written it, and the modules after --import."""
    arguments, modules = arguments_for(function, command, args, needs_out)
    for name in arguments.keys() & {"data", "unlabelled"}:
        require_source(arguments[name])
    for source in arguments.get("queries", ()):
        require_source(source)
    with importing():
        call = getattr(ssl_framework, function)
    for module in modules:
        import_users_module(module)
    given = arguments.pop("out", None)
    with nullcontext(True) if command == "export" else joined(args) as is_first:
        if is_first:
            with nullcontext(Path(given).expanduser()) if given else _claimed(Path("runs", command)) as out:
                return call(**arguments, out=out), out, modules
        # `embed` writes from the first rank alone. Given `out`, the others also keep no features.
        call(**arguments, out=given if command == "embed" else None)
    raise SystemExit(0)


@contextmanager
def importing() -> Iterator[None]:
    """The libraries make millions of lasting objects. Searching those for garbage would add seconds to a command."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _claimed(parent: Path) -> Iterator[Path]:
    """A new version_N, made at once so that no other job takes it. It is removed again if it stays empty."""
    for folder in (parent / f"version_{number}" for number in count()):
        with writing(folder), suppress(FileExistsError):
            folder.mkdir()
            break
    try:
        yield folder
    finally:
        with suppress(OSError):
            os.removedirs(folder)


def _point_to_diagnose(findings: Iterable[str]) -> None:
    if {"leak", "shift", "labels", "copies", "blank"} & set(findings):
        print("`ssl-framework diagnose`, with the same encoder and data, shows the images behind these findings.")


def command_line(words: Sequence[object], modules: Sequence[str]) -> str:
    return shlex.join(["ssl-framework", *map(str, words), *(f"--import={module}" for module in modules)])


def labelling_command(classifier: Path, modules: Sequence[str]) -> str:
    return command_line(["predict", "--classifier", classifier, "--data", "FOLDER", "--out", "labels.csv"], modules)
