"""Test sets for robustness: ImageNet-C and CIFAR-10-C as downloaded, renditions, and corruptions made on the fly."""

import os
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssl_framework.console import announce
from ssl_framework.data.catalog import WHOLE
from ssl_framework.data.files import UnreadableImage
from ssl_framework.data.labels import number_labels
from ssl_framework.data.pixels import Decoding, Picture, center_crop, in_8_bits
from ssl_framework.data.sources import catalog_of
from ssl_framework.data.sources.walking import children
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Reader, Store
from ssl_framework.errors import InputError, first_line, import_extra
from ssl_framework.seeding import derive_seed
from ssl_framework.types import UNLABELLED, USUAL_FRAMING, Framing

# The corruptions of ImageNet-C (Hendrycks and Dietterich, 2019), with AlexNet's mean error on each.
_TABLE = tomllib.loads(Path(__file__).with_name("corruptions.toml").read_text())
TEST, VALIDATION = _TABLE["test"], _TABLE["validation"]
ALL = TEST | VALIDATION
SEVERITIES = (1, 2, 3, 4, 5)
ALEXNET_CLEAN = 0.435

Cell = tuple[str, int]
"""A corruption and a severity."""

Cells = dict[Cell, Callable[[], Split]]
"""For each corruption and severity, a function that opens its test set."""


class _OtherLabels(InputError):
    """The labels don't match the classifier's. This would spoil every result, so it stops the evaluation."""


def downloaded(path: str | os.PathLike[str], classes: Sequence[str], decoding: Decoding) -> Cells:
    """Find which of the 95 test sets are under `path`. Their labels will index `classes`."""
    root = Path(path).expanduser()
    if not root.is_dir():
        raise InputError(f"There is no folder {path}. Give that of ImageNet-C or CIFAR-10-C.")
    cells: Cells = {}
    folders = [root, *map(Path, children(root)[0])]  # the archives may have been unpacked into noise/, blur/, ...
    for name in ALL:
        for severity in SEVERITIES:
            if found := next((f for folder in folders if (f := folder / name / str(severity)).is_dir()), None):
                cells[name, severity] = partial(by_class_name, found, classes, decoding)
            elif (root / f"{name}.npy").is_file():
                cells[name, severity] = partial(_from_arrays, root / f"{name}.npy", severity, classes, decoding)
    if not cells:
        raise InputError(f"{path} has no corruptions. It should hold fog/1/CLASS/..., or fog.npy and labels.npy.")
    if not any(map(if_whole, cells.values())):  # this also refuses mismatched classes before any encoding
        raise InputError(f"None of the sets in {path} can be read. Download it again.")
    return cells


def if_whole(open_cell: Callable[[], Split]) -> Split | None:
    """Open a test set, or return None if an interrupted download has left it empty or truncated."""
    try:
        return open_cell()
    except _OtherLabels:
        raise
    except InputError as error:
        announce(f"Counting a set as missing: {error}")
        return None


def by_class_name(folder: str | os.PathLike[str], classes: Sequence[str], decoding: Decoding) -> Split:
    catalog = catalog_of(folder, decoding=decoding, known=classes)
    unknown = sorted(set(catalog.classes) - set(classes))
    if unknown or not catalog.classes:
        problem = f"has the class {unknown[0]!r}, which the classifier lacks" if unknown else "has no class folders"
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
    if (labels.min(), labels.max()) != (0, len(classes) - 1):
        raise _OtherLabels(
            f"The labels beside {file} run from {labels.min()} to {labels.max()}, but the classifier has "
            f"{len(classes)} classes. Fit it on the dataset that was corrupted."
        )
    numbers = number_labels(map(str, range(len(classes))), classes)  # folders called 0 to 99 sort as text
    labels = labels if (numbers == UNLABELLED).any() else numbers[labels]
    return replace(split, labels=labels).subset(torch.arange(len(split)).chunk(len(SEVERITIES))[severity - 1])


_MIN_SIDE = 32  # the smallest image that the imagecorruptions package accepts


def generated(clean: Split, size: int, seed: int, framing: Framing = USUAL_FRAMING) -> Cells:
    """All 95 corruptions of `clean`, each applied to the `size` px view that evaluation would see."""
    _library()
    if clean.store.decoding.channels not in (1, 3):
        raise InputError("Corruptions can only be generated for grey and RGB images. Give a downloaded set instead.")

    def corrupted(name: str, severity: int) -> Split:
        rows, cell = torch.arange(len(clean)), (name, severity)
        images = Corrupted(clean=clean.store, cell=cell, size=size, seed=seed, framing=framing, rows=rows)
        return replace(clean, images=images)

    return {(name, severity): partial(corrupted, name, severity) for name in ALL for severity in SEVERITIES}


@dataclass(frozen=True, eq=False, kw_only=True)
class Corrupted(Store):
    clean: Store
    cell: Cell
    size: int
    seed: int
    framing: Framing

    def name_of(self, row: int) -> str:
        return self.clean.name(row)

    def reader(self, positions: Tensor) -> Reader:
        read_clean = self.clean.reader(self.rows[positions])

        def read(position: int) -> Picture | UnreadableImage:
            picture = read_clean(row := int(self.rows[position]))
            return picture if isinstance(picture, UnreadableImage) else [self._corrupt(in_8_bits(picture), row)]

        return read

    def _corrupt(self, image: Image.Image, row: int) -> Image.Image:
        (view,) = center_crop([image], self.size, self.framing, side=max(self.size, _MIN_SIDE))
        name, severity = self.cell
        seed, state = derive_seed(self.seed, row, list(ALL).index(name), severity), np.random.get_state()
        np.random.seed(seed)  # most corruptions use NumPy's global generator, but the two below take a seed
        try:
            own = {"seed": seed} if name in ("impulse_noise", "glass_blur") else {}
            return Image.fromarray(_library().corrupt(np.asarray(view), severity, name, **own)).convert(image.mode)
        finally:
            np.random.set_state(state)


def _library() -> ModuleType:
    return import_extra("imagecorruptions", "Generating corruptions", package="imagecorruptions-imaug")
