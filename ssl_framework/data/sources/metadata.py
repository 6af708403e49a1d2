"""Labels that lie in a folder of images as a table, as in Hugging Face's ImageFolder layout and Roboflow's export."""

import os
import re
from dataclasses import replace
from pathlib import Path

import torch

from ssl_framework.console import announce
from ssl_framework.data.catalog import Catalog
from ssl_framework.data.groups import named_groups
from ssl_framework.data.sources.columns import column_options
from ssl_framework.data.sources.layouts import ROBOFLOW
from ssl_framework.data.sources.manifests import labels_of, read_entries
from ssl_framework.data.sources.walking import children, is_predicted, with_wrapped
from ssl_framework.data.splits import Split
from ssl_framework.errors import InputError
from ssl_framework.storage.locations import Table
from ssl_framework.types import UNLABELLED

_NAMES = ("metadata.jsonl", "metadata.csv", ROBOFLOW)


def metadata_in(root: Path) -> list[Path]:
    folders = with_wrapped(root)
    folders += map(Path, children(folders[-1])[0])
    folders += [Path(folder) for folder in children(root / "data")[0]] if (root / "data").is_dir() else []
    files = (folder / name for folder in dict.fromkeys(folders) for name in _NAMES)
    return [file for file in files if file.is_file() and not (file.name == ROBOFLOW and names_pixel_values(file))]


def names_pixel_values(file: Path) -> bool:
    """Roboflow gives the table of its masks' classes the same name as its table of labels."""
    return bool(re.search(rb"(?i)pixel.?value", file.read_bytes()[:200].replace(b"\0", b"")))


def with_metadata(catalog: Catalog, root: Path, table: Table, needs_labels: bool = False) -> Catalog:
    """Give a folder's images the labels and groups of its metadata. Class folders win, unless a column is named."""
    files, with_labels = metadata_in(root), not catalog.classes or table.get("label_column") is not None
    if files and not with_labels:
        announce(f"The classes are the subfolders of {root}. To use {files[0].name}, name its label column.")
    tables = (file for file in children(root)[1] if file.lower().endswith((".csv", ".tsv")))
    tables = (file for file in tables if not any(is_predicted(f"{file[:-4]}_{kind}") for kind in ("masks", "maps")))
    if with_labels and not files and (other := next(tables, None)):
        announce(f"If {other} has the labels of these images, give that file as the data.")
    cells: dict[str, dict[str, str]] = {}
    groups: dict[str, str] = {}
    parts_of: dict[str, str] = {}
    for file in files:
        try:
            entries, found = read_entries(file, table, with_labels, with_groups=True, needs_labels=needs_labels)
        except InputError as error:
            if column_options(table):
                raise
            announce(f"Taking no {'labels' if with_labels else 'groups'} from {file}: {error}")
            continue
        groups |= {os.path.normpath(path): group for path, (*_, group) in entries.items() if group}
        if found:
            cells |= {os.path.normpath(path): dict(zip(found, row[1], strict=True)) for path, row in entries.items()}
            parts_of |= dict.fromkeys(map(os.path.normpath, entries), str(file))  # each split has its own file
            announce(f"Reading the labels of {len(entries):,} images from {file}.")
    if groups:
        catalog = replace(catalog, parts={name: _grouped(split, groups) for name, split in catalog.parts.items()})
    if not cells:
        return catalog
    numbers, classes, label_sets = labels_of(*_aligned(list(cells.values())), files[0], table, list(parts_of.values()))
    number_of, parts = dict(zip(cells, numbers.tolist(), strict=True)), {}
    for name, split in catalog.parts.items():
        paths = map(os.path.normpath, split.store.all_names())
        parts[name] = replace(split, labels=torch.tensor([number_of.get(path, UNLABELLED) for path in paths]))
    return Catalog(parts, classes, label_sets)


def _grouped(images: Split, groups: dict[str, str]) -> Split:
    return replace(images, groups=named_groups(groups.get(os.path.normpath(path)) for path in images.store.all_names()))


def _aligned(rows: list[dict[str, str]]) -> tuple[list[list[str]], list[str]]:
    """The cells, and their titles. With a column for each class, each file may have other classes in another order."""
    if max(map(len, rows)) == 1:
        return [list(row.values()) for row in rows], list(rows[0])
    titles = list({title: None for row in rows for title in row})
    return [[row.get(title, "") for title in titles] for row in rows], titles
