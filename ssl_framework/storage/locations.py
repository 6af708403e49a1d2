"""Where a source's images are: what its name can mean, and which columns of a table to read.

It imports no torch, so that the command line prints its help, or refuses a mistyped path, at once.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypedDict

from ssl_framework.errors import InputError, did_you_mean, setting

DATASET_NAMES = ("cifar10", "cifar100", "stl10", "fashion-mnist", "fashion-mnist-sample", "imagenette", "imagenet")

Place = str | os.PathLike[str]
Column = str | int
"""A column's title, or its number, counted from 1."""


class TableOfImages(TypedDict, total=False):
    """How to find the images of a table, and their splits."""

    path_column: Annotated[
        Column | None, "A table's column of images, by title or number. By default its content decides."
    ]
    split_column: Annotated[Column | None, "A table's column that says train, val or test."]
    image_folder: Annotated[Place | None, "The folder that has a table's images. By default the table's own."]


class Table(TableOfImages, total=False):
    """How to find the images of a table, their splits, their labels, their groups and their masks."""

    label_column: Annotated[
        Column | Sequence[Column] | None,
        "A table's column of labels, or a column of 0 and 1 for each class. By default the one called label, class, "
        "category or target.",
    ]
    group_column: Annotated[
        Column | None,
        "A table's column of groups, such as patients, whose images stay on one side of every split. By default the "
        "one called group, patient, video or the like. 0 takes none.",
    ]
    mask_column: Annotated[Column | None, "A table's column of segmentation masks. By default the one called mask."]
    mask_folder: Annotated[
        Place | None,
        "The folder of the segmentation masks, which are named like their images. By default one such as masks/ beside "
        "images/.",
    ]
    label_separator: Annotated[
        str | None, "What separates an image's several labels in one cell, such as | or a space."
    ]
    minus_one_is_class: Annotated[
        bool | None, "Whether the label -1 is a class or means no label, in any source. By default the labels decide."
    ]


def mask_folder_of(table: Table) -> Path | None:
    if not (given := table.get("mask_folder")):
        return None
    if not (folder := Path(os.path.normpath(Path(given).expanduser().absolute()))).is_dir():
        raise InputError(f"There is no folder {folder}. Check {setting('data.mask_folder')}.")
    return folder


def is_url(text: str) -> bool:
    return bool(re.match(r"\w\w+://|pipe:", text))


def require_source(text: str) -> None:
    """Refuse what is no dataset's name, URL, pattern or existing path."""
    is_path = not (text in DATASET_NAMES or is_url(text) or re.search(r"[{*?[]", text))
    if is_path and not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111  # pathlib raises on odd names
        raise missing_source(text)


def missing_source(text: str) -> InputError:
    path = Path(text).expanduser()
    near = did_you_mean(text, DATASET_NAMES) if path.name == text else ""
    near = near or did_you_mean(str(path), map(str, path.parent.glob("*")), cutoff=0.9)
    return InputError(f"There is no folder or file {text!r}.{near} Give a path, or one of: {', '.join(DATASET_NAMES)}.")
