"""The bundled YAML files, and the `recipes` command. A file's first comment line is its description."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ssl_framework.errors import require_known

_PACKAGE = Path(__file__).parents[1]
_OVERLAYS = ("ddp", "wandb")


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


def find_config(name: str) -> Path:
    """The file that `-c name` means: a file of the user's, or else a bundled one."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    bundled = recipes() | overlays() | presets()
    if name not in bundled and (path / "config.yaml").is_file():
        return path / "config.yaml"
    known = name.removesuffix(".yaml") if name.removesuffix(".yaml") in bundled else name
    require_known("recipe", known, bundled, "No file has that path either. `ssl-framework recipes` lists the recipes.")
    return bundled[known]


def run(command: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        f"ssl-framework {command}", description="List the recipes and presets, or print one."
    )
    parser.add_argument("name", nargs="?", help="a recipe or preset to print, as a start for your own")
    name = parser.parse_args(args).name
    if name:
        print(find_config(name).read_text(encoding="utf-8"), end="")
        return
    sections = {
        "Recipes (ssl-framework fit -c NAME)": recipes(),
        "Overlays (add with another -c)": overlays(),
        "Callback presets (the same)": presets(),
    }
    width = max(len(name) for files in sections.values() for name in files)
    for title, files in sections.items():
        print(f"{title}:")
        for name, path in files.items():
            print(f"  {name:{width}}  {path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
        print()
