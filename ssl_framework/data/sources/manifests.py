"""A CSV or TSV file that lists images, with optional labels and splits."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

from ssl_framework.console import announce, progress
from ssl_framework.data.catalog import PARTS, Catalog, by_part, class_names, number_labels, sort_classes
from ssl_framework.data.files import EXTENSIONS
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources.spreadsheets import Row, read_table
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError

# By preference, in lower case and without separators.
_COLUMNS = {
    "path": ("path", "filepath", "imagepath", "imgpath", "filename", "file", "imagefile", "imagename", "image", "img"),
    "label": ("label", "class", "classname", "category", "target"),
    "split": ("split", "set", "subset", "partition"),
}
_IMAGE_ENDINGS = tuple(EXTENSIONS)


def open_manifest(manifest: Path, decoding: Decoding) -> Catalog:
    entries: dict[str, tuple[int, str, str]] = {}
    repeats = 0
    for line, path, label, part in progress(_entries(manifest), f"Reading {manifest.name}"):
        earlier, *same = entries.setdefault(path, (line, label, part))
        if same != [label, part]:
            raise InputError(
                f"{manifest}, line {line} lists the image of line {earlier} with another label or split. Keep one."
            )
        repeats += earlier != line
    if not entries:
        raise InputError(f"{manifest} lists no images. Add a row for each.")
    if repeats:
        announce(f"{manifest} repeats {repeats:,} rows. Each image counts once.")
    _, labels, parts = zip(*entries.values(), strict=True)
    names = class_names(labels)
    classes = sort_classes(names)
    _point_out_twins(classes, manifest)
    return by_part(Split(Files.of(list(entries), decoding), number_labels(names, classes)), parts, classes)


def _entries(manifest: Path) -> Iterator[tuple[int, str, str, str]]:
    """(line, absolute path, label, part) for each row."""
    rows = read_table(manifest, _count_titles, is_data=lambda cells: _is_image_name(cells[0]))
    if (first := next(rows, None)) is None:
        raise InputError(
            f"{manifest} has no column of images. Give it a header line with path, and optionally label and split."
        )
    header, rows = (first[1], rows) if _count_titles(first[1]) else _without_header(first, rows, manifest)
    columns, folder = _find_columns(header), str(manifest.parent)
    width = max(place for place, title in enumerate(header, start=1) if title)
    if "label" not in columns and (
        others := [t for place, t in enumerate(header) if t and place not in columns.values()]
    ):
        announce(f"{manifest} has no column called label, so it is unlabelled. If {others[0]!r} is one, rename it.")
    for line, cells in rows:
        if cells == header or (cells[0].startswith("#") and not any(map(_is_image_name, cells))):
            continue
        if any(cells[width:]):
            raise InputError(
                f"{manifest}, line {line} has more cells than the header. Put names with separators in quotes."
            )
        name, label, part = (cells[columns[c]] if columns.get(c, len(cells)) < len(cells) else "" for c in _COLUMNS)
        path = _locate(name, folder)
        if not _is_image_name(name) and not os.path.isfile(path):  # noqa: PTH113
            raise InputError(
                f"{manifest}, line {line}: {name[:80]!r} isn't the path of an image. Mend or remove the row."
            )
        if "\n" in label:
            raise InputError(
                f"{manifest}, line {line} has a line break in its label. Check for a quote that is never closed."
            )
        if part and part.lower() not in PARTS:
            raise InputError(
                f"{manifest}, line {line} has the split {part[:80]!r}. Use train, val or test, or leave it empty."
            )
        yield line, path, unicodedata.normalize("NFC", " ".join(label.split())), PARTS.get(part.lower(), "")


def _find_columns(header: Sequence[str]) -> dict[str, int]:
    titles = [re.sub(r"[\W_]", "", title.lower()).removesuffix("s") for title in header]
    found = {
        column: [titles.index(n.removesuffix("s")) for n in names if n.removesuffix("s") in titles]
        for column, names in _COLUMNS.items()
    }
    return {column: places[0] for column, places in found.items() if places}


def _count_titles(cells: Sequence[str]) -> int:
    columns = _find_columns(cells)
    return len(columns) if "path" in columns and not any(map(_is_image_name, cells)) else 0


def _without_header(first: Row, rest: Iterator[Row], manifest: Path) -> tuple[list[str], Iterator[Row]]:
    if any(first[1][1:]):
        announce(f"{manifest} has no header that names a path, so its columns are taken as path, label and split.")
    return list(_COLUMNS), chain([first], rest)


def _is_image_name(cell: str) -> bool:
    return cell.lower().endswith(_IMAGE_ENDINGS)


def _locate(name: str, folder: str) -> str:
    """Paths count from the manifest's folder. This runs for each of millions of rows, hence no pathlib."""
    path = os.path.join(folder, os.path.expanduser(name))  # noqa: PTH111, PTH118
    if ("\\" in name or not name.isascii()) and not os.path.exists(path):  # noqa: PTH110
        path = path.replace("\\", "/")
        spellings = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))  # macOS and Windows differ
        path = next(filter(os.path.exists, spellings), path)
    return os.path.normpath(path) if ".." not in name else path


def _point_out_twins(classes: Sequence[str], manifest: Path) -> None:
    seen: dict[str, str] = {}
    for name in classes:
        if (twin := seen.setdefault(name.casefold(), name)) != name:
            announce(f"{manifest} has the classes {twin!r} and {name!r}. If they are one, spell them alike.")
            return
