"""From labels as sources give them, one or several for each image, to classes and numbers."""

import re
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.errors import InputError, setting
from ssl_framework.types import UNLABELLED

PRESENT, _ABSENT, _MISSING = {"1", "true", "yes"}, {"0", "-1", "false", "no"}, {"", "nan", "na", "n/a", "null"}


class Labels(NamedTuple):
    """A number for each image, and what the numbers mean.

    Attributes:
        numbers: (N,) indices into `classes`, or into `label_sets` if there are any.
        label_sets: If an image can have several classes: a boolean row over `classes` for each combination in use.
    """

    numbers: Tensor
    classes: list[str]
    label_sets: Tensor | None = None


def numbered(labels: Sequence[Any], title: str) -> Labels:
    """Each label is a name or number, None, a list of names or numbers, or a vector of 0 and 1 for the classes."""
    if not any(isinstance(label, list | tuple) for label in labels):
        names = class_names(labels)
        return Labels(number_labels(names, classes := sort_classes(names)), classes)
    given = [label if label is None or isinstance(label, list | tuple) else [label] for label in labels]
    lists = [label for label in given if label is not None]
    if not all(np.isscalar(value) for values in lists for value in values):
        raise InputError(f"The labels of {title} aren't class names or numbers. To ignore them, set {_no_labels()}.")
    values, (width, *other_widths) = {value for values in lists for value in values}, set(map(len, lists))
    if width > 1 and not other_widths and not any(isinstance(value, str) for value in values):
        if values <= {-1, 0, 1}:
            return of_flags([label or [None] * width for label in given], list(map(str, range(width))), title)
        if len(set(map(type, values)) - {int}) or any(len(set(values)) < width for values in lists):
            raise InputError(f"The labels of {title} aren't rows of 0 and 1. Take their argmax, or set {_no_labels()}.")
    return of_sets([label and class_names(label) for label in given])


def of_flags(rows: Sequence[Sequence[object]], classes: list[str], title: str) -> Labels:
    """Each row says, for each of `classes`, whether the image has it."""
    flags = [[_whole(value).lower() for value in row] for row in rows]
    found = {flag for row in flags for flag in row}
    if odd := found - PRESENT - _ABSENT - _MISSING:
        raise InputError(f"{title} has the label {min(odd)[:40]!r}. With a column for each class, labels are 0 or 1.")
    if {"0", "-1"} <= found:
        announce(f"{title} has labels of -1 beside 0 and 1. They count as 0.")
    missing = _MISSING if found & _ABSENT else _MISSING - {""}  # some tables leave the absent classes empty
    lists = (None if set(row) <= missing else compress(classes, map(PRESENT.__contains__, row)) for row in flags)
    return of_sets(list(lists), classes)


def of_sets(lists: Sequence[Iterable[str] | None], classes: list[str] | None = None) -> Labels:
    """None is an image without a label. If all others have one class, as in one-hot rows, there are no sets."""
    sets = [frozenset(names) - {""} for names in lists if names is not None]
    places, numbers = [n for n, names in enumerate(lists) if names is not None], torch.full((len(lists),), UNLABELLED)
    classes = classes or sort_classes(frozenset().union(*sets))
    if not classes or all(len(names) == 1 for names in sets):
        numbers[places] = number_labels((min(names, default="") for names in sets), classes)
        return Labels(numbers, classes)
    if empty := sets.count(frozenset()):
        announce(f"{empty:,} images count as having none of the classes. If they have no label yet, write NA or null.")
    rows = {names: row for row, names in enumerate(dict.fromkeys(sets))}
    numbers[places] = torch.tensor([rows[names] for names in sets])
    return Labels(numbers, classes, torch.tensor([[name in names for name in classes] for names in rows]))


def of_cells(cells: Sequence[str | None], separator: str) -> Labels:
    """Each cell lists an image's classes. One that says NA or the like has no label."""
    has_label = (cell is not None and cell.lower() not in _MISSING - {""} for cell in cells)
    pairs = zip(cells, has_label, strict=True)
    return of_sets([class_names(str(cell).split(separator)) if has else None for cell, has in pairs])


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sort the distinct, non-empty names. Whole numbers sort by value, so that the class "10" keeps the label 10."""
    distinct = sorted(set(names) - {""})
    return sorted(distinct, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in distinct) else distinct


def number_labels(names: Iterable[str], classes: Sequence[str]) -> Tensor:
    numbers = {name: number for number, name in enumerate(classes)}
    return torch.tensor([numbers.get(name, UNLABELLED) for name in names], dtype=torch.long)


def class_names(labels: Iterable[object]) -> list[str]:
    """Labels as names, with "" for a missing one. -1 is missing too, unless the labels are -1 and 1."""
    names = list(map(_whole, labels))
    missing = {"nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL"}
    if set(names) - missing - {""} != {"-1", "1"}:
        missing.add("-1")
    return ["" if name in missing else name for name in names]


def _whole(label: object) -> str:
    """A label as text, with 2.0 as 2."""
    text = "" if label is None else str(label).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) if "." in text else text


def _no_labels() -> str:
    return setting("data.labels", "False")
