"""Test sets for robustness: ImageNet-C's folders, CIFAR-10-C's arrays, and folders of renditions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import numpy as np
import torch

from ssl_framework import corruptions
from ssl_framework.console import announce
from ssl_framework.corruptions import SEVERITIES, Cell
from ssl_framework.data.catalog import WHOLE, number_labels
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources import catalog_of
from ssl_framework.data.sources.walk import children
from ssl_framework.data.splits import Split
from ssl_framework.errors import InputError, first_line
from ssl_framework.types import UNLABELLED

Cells = dict[Cell, Callable[[], Split]]
"""A function that opens each test set."""


class _OtherLabels(InputError):
    """Unlike a damaged set, these spoil every result."""


def downloaded(path: str, classes: Sequence[str], decoding: Decoding) -> Cells:
    """Whichever of the 95 sets `path` has, with labels that count in `classes`."""
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"There is no folder {path}. Give that of ImageNet-C or CIFAR-10-C.")
    cells: Cells = {}
    folders = [root, *map(Path, children(root)[0])]  # the archives may have been unpacked into noise/, blur/, ...
    for name in corruptions.ALL:
        for severity in SEVERITIES:
            if found := next((f for folder in folders if (f := folder / name / str(severity)).is_dir()), None):
                cells[name, severity] = partial(by_class_name, found, classes, decoding)
            elif (root / f"{name}.npy").is_file():
                cells[name, severity] = partial(_from_arrays, root / f"{name}.npy", severity, classes, decoding)
    if not cells:
        raise InputError(f"{path} has no corruptions. It should hold fog/1/CLASS/..., or fog.npy and labels.npy.")
    if not any(map(if_whole, cells.values())):  # which also refuses other classes before the work
        raise InputError(f"None of the sets in {path} can be read. Download it again.")
    return cells


def if_whole(open_cell: Callable[[], Split]) -> Split | None:
    """The test set, or None for one that an interrupted download has left empty or cut off."""
    try:
        return open_cell()
    except _OtherLabels:
        raise
    except InputError as error:
        announce(f"Counting a set as missing: {error}")
        return None


def by_class_name(folder: str | Path, classes: Sequence[str], decoding: Decoding) -> Split:
    catalog = catalog_of(folder, decoding=decoding, known=classes)
    if not catalog.classes or (unknown := sorted(set(catalog.classes) - set(classes))):
        problem = (
            f"has the class {unknown[0]!r}, which the classifier lacks" if catalog.classes else "has no class folders"
        )
        raise _OtherLabels(f"{folder} {problem}. Its folders must be named as the classes are, such as {classes[0]!r}.")
    return reduce(Split.followed_by, catalog.with_classes(classes).parts.values())


def _from_arrays(file: Path, severity: int, classes: Sequence[str], decoding: Decoding) -> Split:
    split = catalog_of(file, decoding=decoding).parts[WHOLE]
    try:
        labels = torch.from_numpy(np.load(file.with_name("labels.npy")).astype(np.int64).ravel())
    except (OSError, ValueError, EOFError) as error:
        raise _OtherLabels(f"Can't read the labels.npy beside {file}: {first_line(error)}. Download it too.") from error
    if len(labels) != len(split) or len(split) % len(SEVERITIES):
        raise InputError(
            f"{file} has {len(split):,} images for {len(labels):,} labels in 5 severities. Download it again."
        )
    if (labels.min(), labels.max()) != (0, len(classes) - 1):  # numbers can't be matched with a longer list of names
        raise _OtherLabels(
            f"The labels beside {file} run from {labels.min()} to {labels.max()}, but the classifier has "
            f"{len(classes)} classes. Fit it on the dataset that was corrupted."
        )
    numbers = number_labels(map(str, range(len(classes))), classes)  # folders called 0 to 99 sort as text
    labels = labels if (numbers == UNLABELLED).any() else numbers[labels]
    return replace(split, labels=labels).subset(torch.arange(len(split)).chunk(len(SEVERITIES))[severity - 1])
