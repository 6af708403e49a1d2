"""Folders of images, in the layouts that docs/data.md describes."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ssl_framework.console import announce, progress
from ssl_framework.data.files import read_image
from ssl_framework.data.splits import Split, Splits
from ssl_framework.errors import InputError
from ssl_framework.types import UNLABELLED

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")
TRAINING_NAMES = ("train", "training")
VALIDATION_NAMES = ("val", "valid", "validation", "test", "testing")
MAX_CACHED_SIDE = 128
MAX_CACHED_BYTES = 2 * 1024**3
UNLABELLED_VALIDATION_IMAGES = 2000
_UNREADABLE = (".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".svg")
_LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def open_folder(root: Path, labels: bool | None = None) -> Splits:
    """The images under `root`. `labels` says whether subfolders are classes; None decides from the layout."""
    train_root, *other_roots = _split_folders(root)
    train, others = _Listing.of(train_root), [_Listing.of(other) for other in other_roots]
    if not train.paths:
        raise InputError(
            f"There are no images in {train.root}. Point --data.source at a folder of JPEG, PNG or such files."
        )

    flaw = train.why_not_classes(may_nest=train_root != root or bool(labels))
    if flaw and labels:
        raise InputError(f"The subfolders of {train.root} aren't classes: {flaw}. Mend that, or set labels to false.")
    if flaw or labels is False:
        if flaw and any(train.top_folders):
            announce(f"Reading {train.root} as unlabelled: {flaw}.")
        return _unlabelled(train, next((other for other in others if other.paths), None))
    for other in others:
        # A test folder often has no labels, or subfolders that aren't classes.
        if "" in other.top_folders:
            announce(f"Not validating on {other.root}: {other.why_not_classes(may_nest=True)}.")
        elif not set(other.top_folders) & set(train.top_folders):
            announce(f"Not validating on {other.root}: it has none of the training classes.")
        else:
            return _labelled(train, other)
    return _labelled(train, None)


def _split_folders(root: Path) -> list[Path]:
    """The training folder, then the candidates for validation. Without split folders, just `root`."""
    children = {entry.name.lower(): Path(entry.path) for entry in _entries(root) if entry.is_dir()}
    train = next((children[name] for name in TRAINING_NAMES if name in children), None)
    if train is None:
        return [root]
    splits = [train, *(children[name] for name in VALIDATION_NAMES if name in children)]
    strays = [
        child for child in children.values() if child not in splits and any(map(_is_image, _walk(str(child), set())))
    ]
    if strays and len(splits) == 1 and not any(entry.is_dir() for entry in _entries(train)):
        return [root]  # bus/, car/ and train/
    if strays:
        announce(f"Leaving out {', '.join(child.name for child in strays)}: only {train.name}/ is trained on.")
    return splits


@dataclass(frozen=True)
class _Listing:
    root: Path
    paths: list[str]
    top_folders: list[str]  # of each path; "" for a file in the root itself

    @classmethod
    def of(cls, root: Path) -> "_Listing":
        files = list(progress(_walk(str(root), set()), f"Listing {root.name}"))
        paths = [path for path in files if _is_image(path)]
        if unreadable := [path for path in files if path.lower().endswith(_UNREADABLE)]:
            announce(f"Leaving out {len(unreadable):,} images such as {unreadable[0]}. Convert them to JPEG or PNG.")
        start = len(os.fspath(root).rstrip(os.sep)) + 1
        return cls(root, paths, [path[start:].partition(os.sep)[0] if os.sep in path[start:] else "" for path in paths])

    def why_not_classes(self, may_nest: bool) -> str | None:
        names = set(self.top_folders)
        if "" in names:
            return f"{Path(self.paths[self.top_folders.index('')]).name} is in no subfolder"
        if len(names) < 2:
            return "it has only one subfolder of images"
        if 2 * len(names) > len(self.paths):
            return "its subfolders hold fewer than two images each"
        depth = os.fspath(self.root).rstrip(os.sep).count(os.sep) + 2
        if not may_nest and any(path.count(os.sep) > depth for path in self.paths):
            return "its subfolders have subfolders"
        return None

    def read(self, classes: Sequence[str] = ()) -> Split:
        number = {name: label for label, name in enumerate(classes)}
        labels = torch.tensor([number.get(name, UNLABELLED) for name in self.top_folders])
        cached = _cache(self.paths, f"Reading {self.root.name}")
        return Split(self.paths if cached is None else cached, labels)


def _labelled(train: _Listing, val: _Listing | None) -> Splits:
    classes = sorted({*train.top_folders, *(val.top_folders if val else ())})
    if val:
        if unseen := sorted(set(val.top_folders) - set(train.top_folders)):
            announce(f"{len(unseen):,} classes of {val.root}, such as {unseen[0]!r}, have no training images.")
        return Splits(train.read(classes), val.read(classes), classes)
    rest, held = train.read(classes).hold_out(one_in=10)
    announce(
        f"Reading the {len(classes):,} subfolders of {train.root} as classes, and holding out {len(held):,} images "
        "for validation. If they aren't classes, pass --data.labels false."
    )
    return Splits(rest, held, classes)


def _unlabelled(train: _Listing, val: _Listing | None) -> Splits:
    images = train.read()
    if val:
        return Splits(images, val.read(), [])
    sample = images.sample(UNLABELLED_VALIDATION_IMAGES)
    announce(f"There is no validation folder, so val/loss and val/rank use {len(sample):,} of the training images.")
    return Splits(images, sample, [])


def _is_image(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS)


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name not in _LITTER]
    except OSError as error:
        raise InputError(f"Can't list {folder}: {error.strerror}. Mend its permissions or move it away.") from error
    return sorted(visible, key=lambda entry: entry.name)


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real not in visited:  # a link may lead back up
        visited.add(real)
        for entry in _entries(folder):
            if entry.is_dir():
                yield from _walk(entry.path, visited)
            else:
                yield entry.path


def _cache(paths: Sequence[str], description: str) -> Tensor | None:
    """All the images as one tensor, if they are small and of one size."""
    first = read_image(paths[0])
    if max(first.shape) > MAX_CACHED_SIDE or first.numel() * len(paths) > MAX_CACHED_BYTES:
        return None
    images = first.new_empty(len(paths), *first.shape)
    for index, path in enumerate(progress(paths, description)):
        image = read_image(path)
        if image.shape != first.shape:
            return None
        images[index] = image
    return images
