"""YOLO's data.yaml, and the photos that it lists."""

import os
from pathlib import Path
from typing import Any

import yaml

from ssl_framework.data.catalog import PARTS
from ssl_framework.data.sources.text import decode
from ssl_framework.data.sources.walking import image_files, with_wrapped
from ssl_framework.errors import InputError, first_line

SUFFIXES = (".yaml", ".yml")
NAMES = ("data.yaml", "data.yml", "dataset.yaml")


def settings_file_in(root: Path) -> Path | None:
    return next((file for folder in with_wrapped(root) for name in NAMES if (file := folder / name).is_file()), None)


def load(file: Path) -> dict[str, Any]:
    try:
        content = yaml.load(decode(file), yaml.BaseLoader)  # all is text, so a class may be called "no"
    except yaml.YAMLError as error:
        raise InputError(f"{file} isn't valid YAML: {first_line(error)}. Correct it.") from error
    return {key.lower(): value for key, value in content.items()} if isinstance(content, dict) else {}


def photos_in(file: Path) -> dict[str, str]:
    """Each photo and its split. One that several splits list belongs to the first."""
    settings, photos = load(file), dict[str, str]()
    for key, part in PARTS.items():
        entries = settings.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if entry not in ("null", "~"):
                place = _located(str(entry).replace("\\", "/"), file, str(settings.get("path", "")))
                if not place and part == "train":  # Roboflow names test/ even where there is none
                    raise InputError(f"{file} has its training images in {entry}, which doesn't exist. Correct it.")
                photos = dict.fromkeys(_listed_in(place) if place else (), part) | photos
    return dict(sorted(photos.items()))


def _located(entry: str, file: Path, base: str) -> Path | None:
    """Roboflow writes ../train/images for train/images, and `path` is often that of another machine."""
    places = (file.parent / base / entry.removeprefix("../"), file.parent / base / entry, file.parent / entry)
    return next((Path(os.path.normpath(place)) for place in places if place.exists()), None)


def _listed_in(place: Path) -> list[str]:
    if place.is_dir():
        return image_files(place)
    names = [line.strip().replace("\\", "/") for line in decode(place).splitlines() if line.strip()]
    has_data = (place.parent / "data").is_dir()  # CVAT starts its paths with that folder, but exports its content
    return [os.path.normpath(place.parent / (name if has_data else name.removeprefix("data/"))) for name in names]
