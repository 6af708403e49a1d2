"""From labels as sources give them, one or several for each image, to classes and numbers."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.errors import InputError, setting
from ssl_framework.storage.plain_files import Verbatim
from ssl_framework.types import UNLABELLED

PRESENT, _ABSENT, _MISSING = {"1", "true", "yes"}, {"0", "-1", "false", "no"}, {"", "nan", "na", "n/a", "null"}
_NO_NAME = {"nan", "NaN", "NA", "N/A", "n/a", "#N/A", "null", "NULL"}


class Labels(NamedTuple):
    """A number for each image, and what the numbers mean.

    Attributes:
        numbers: (N,) indices into `classes`, or into `label_sets` if there are any.
        label_sets: If an image can have several classes: a boolean row over `classes` for each combination in use.
    """

    numbers: Tensor
    classes: list[str]
    label_sets: Tensor | None = None


def numbered(
    labels: Sequence[Any], title: str, minus_one_is_class: bool | None = None, parts: Sequence[str] = ()
) -> Labels:
    """Each label is a name or number, None, a list of names or numbers, or a vector of 0 and 1 for the classes.

    Unless `minus_one_is_class` is given, the labels and their images' `parts` decide it, and a note says how.
    """
    if not any(isinstance(label, list | tuple) for label in labels):
        names = class_names(labels, minus_one_is_class=True)
        if minus_one_is_class is None and (count := sum(map(_is_minus_one, names))):
            minus_one_is_class = is_minus_one_a_class(names, parts)
            fix = setting("data.minus_one_is_class", str(not minus_one_is_class))
            meaning = "are a class. If they have no label" if minus_one_is_class else "have no label. If -1 is a class"
            announce(f"The {count:,} images of {title} that are marked -1 {meaning}, set {fix}.")
        names = ["" if _is_minus_one(name) and not minus_one_is_class else str(name) for name in names]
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
    return of_sets([label and class_names(label, bool(minus_one_is_class)) for label in given])


def is_minus_one_a_class(names: Sequence[str], parts: Sequence[str] = ()) -> bool:
    """Whether -1 belongs to a scale such as -1, 0, 1. Otherwise it marks the unlabelled images, as in scikit-learn."""
    counts = Counter(filter(None, names))
    if not (others := counts.keys() - {"-1"}):
        return False
    if others == {"1"} or any(re.fullmatch(r"-\d+|-\d*[.,]\d+", name) for name in others):
        return True
    if not others <= {"0", "1"}:
        return False
    found = set(zip(parts or [""] * len(names), names, strict=True))
    labelled = {part for part, name in found if name in others}
    # A class is in every part that has labels. Within one part, the unlabelled images are usually most.
    return all((part, "-1") in found for part in labelled) and (len(labelled) > 1 or 2 * counts["-1"] <= counts.total())


def of_flags(rows: Sequence[Sequence[object]], classes: list[str], title: str) -> Labels:
    """Each row says, for each of `classes`, whether the image has it."""
    flags = [[whole(value).lower() for value in row] for row in rows]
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


def of_cells(cells: Sequence[str | None], separator: str, minus_one_is_class: bool | None = None) -> Labels:
    """Each cell lists an image's classes. One that says NA or the like has no label."""

    def names(cell: str | None) -> list[str] | None:
        if isinstance(cell, Verbatim):
            return [str(cell)]
        has_label = cell is not None and cell.lower() not in _MISSING - {""}
        return class_names(str(cell).split(separator), bool(minus_one_is_class)) if has_label else None

    return of_sets(list(map(names, cells)))


def sort_classes(names: Iterable[str]) -> list[str]:
    """Sort the distinct, non-empty names. Whole numbers sort by value, so that the class "10" keeps the label 10."""
    distinct = sorted(set(names) - {""})
    return sorted(distinct, key=int) if all(re.fullmatch(r"-?\d{1,18}", name) for name in distinct) else distinct


def number_labels(names: Iterable[str], classes: Sequence[str]) -> Tensor:
    numbers = {name: number for number, name in enumerate(classes)}
    return torch.tensor([numbers.get(name, UNLABELLED) for name in names], dtype=torch.long)


def class_names(labels: Iterable[object], minus_one_is_class: bool = False) -> list[str]:
    """Labels as names, with "" for a missing one. A `Verbatim` label stays as it is."""
    missing = _NO_NAME if minus_one_is_class else _NO_NAME | {"-1"}
    return [each if isinstance(each, Verbatim) else "" if (name := whole(each)) in missing else name for each in labels]


def _is_minus_one(name: str) -> bool:
    return name == "-1" and not isinstance(name, Verbatim)


def whole(label: object) -> str:
    """A label as text, with 2.0 as 2."""
    text = "" if label is None else str(label).strip()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text) if "." in text else text


def _no_labels() -> str:
    return setting("data.labels", "False")
