"""Folders of images, in the layouts that docs/reference/sources.md describes."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import torch

from ssl_framework.console import announce
from ssl_framework.data.catalog import PARTS, WHOLE, Catalog, by_part
from ssl_framework.data.labels import number_labels
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources.masks import masks_among
from ssl_framework.data.sources.walking import (
    IMAGES,
    annotations_among,
    children,
    has_image_name,
    holds_images,
    image_files,
    tell_of_annotations,
)
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError, setting
from ssl_framework.types import UNLABELLED

_SAMPLED = 2000
_NO_LABEL = "no_label"
_NESTED, _SINGLE = "its subfolders have subfolders", "its subfolders hold fewer than two images each"


class NoClasses(InputError):
    """A folder was said to have class folders, and has none."""


def open_folder(
    root: Path, labels: bool | None, decoding: Decoding, known: Sequence[str] = (), needs_labels: bool = False
) -> Catalog | None:
    """The images under `root`, if any. `catalog_of` describes the arguments."""
    if (inner := _unwrapped(root, lambda name: name not in known and not _part_named(name))) != root:
        announce(f"Reading {inner}, since {root} has no other images.")
    listings = _parts(root := inner)
    if not listings:
        return None
    train = next(listings[name] for name in ("train", "val", "test", *listings) if name in listings)
    flaw = train.why_not_classes(may_nest=train.root != root, insist=bool(labels))
    if set(known) & set(train.top_folders) or (needs_labels and train.has_one_class):
        flaw = None
    if flaw == _SINGLE and any(listings[name].has_classes_of(train) for name in listings.keys() & {"val", "test"}):
        flaw = None
    if flaw and labels:
        raise NoClasses(f"The subfolders of {train.root} aren't classes: {flaw}. Sort the images into class folders.")
    if flaw and labels is None and any(name and not IMAGES.fullmatch(name) for name in set(train.top_folders)):
        fix = f" If they are classes, set {setting('data.labels', 'True')}." * (flaw in (_NESTED, _SINGLE))
        fix += " If the subfolders are classes, move such images to one called unlabelled." * ("" in train.top_folders)
        announce(f"Reading {train.root} as unlabelled: {flaw}.{fix}")

    labelled = [] if flaw or labels is False else [train]
    for other in (listings[name] for name in ("val", "test") if labelled and listings.get(name, train) is not train):
        # A test folder often has no labels, or subfolders that aren't classes.
        if "" in other.top_folders:
            announce(f"Reading {other.root} as unlabelled: {other.why_not_classes(may_nest=True)}.")
        elif set(other.top_folders) & set(train.top_folders):
            labelled.append(other)
    names = {name for listing in labelled for name in listing.top_folders}
    classes = sorted(name for name in names if name and _part_named(name) != "unlabelled")
    if _NO_LABEL in classes and len(classes) > 2 and _NO_LABEL not in known:  # beside one class, it is the other
        classes.remove(_NO_LABEL)
        announce(f"The images in {_NO_LABEL}/ have no label, as in CVAT's exports. If that is a class, rename it.")
    parts = {}
    for name, listing in listings.items():
        numbers = number_labels(listing.top_folders, classes if listing in labelled else ())
        parts[name] = Split(Files.of(listing.paths, decoding), numbers)
    return Catalog(parts, classes)


@dataclass(frozen=True, eq=False)
class _Listing:
    root: Path
    paths: list[str]
    top_folders: list[str]  # each path's first folder under the root; "" for a file in the root itself

    @classmethod
    def of(cls, root: Path) -> "_Listing":
        paths, start = image_files(root), len(os.fspath(root).rstrip(os.sep)) + 1
        if masks := masks_among(paths):
            paths = [path for path in paths if path not in masks]
            announce(f"Leaving out {len(masks):,} masks that lie beside their images, such as {min(masks)}.")
        return cls(root, paths, [path[start : max(start, path.find(os.sep, start))] for path in paths])

    @property
    def has_one_class(self) -> bool:
        name, *others = set(self.top_folders)
        return bool(name) and not others and not IMAGES.fullmatch(name)

    def has_classes_of(self, other: "_Listing") -> bool:
        return not self.why_not_classes(may_nest=True) and set(self.top_folders) <= set(other.top_folders)

    def why_not_classes(self, may_nest: bool, insist: bool = False) -> str | None:
        names = set(self.top_folders)
        if "" in names:
            return f"{Path(self.paths[self.top_folders.index('')]).name} is in no subfolder"
        if len(names) < 2:
            return "it has only one subfolder of images"
        if insist:
            return None
        if 2 * len(names) > len(self.paths):
            return _SINGLE
        depth = os.fspath(self.root).rstrip(os.sep).count(os.sep) + 2
        if not may_nest and any(path.count(os.sep) > depth for path in self.paths):
            return _NESTED
        return None


def _unwrapped(folder: Path, is_wrapper: Callable[[str], object]) -> Path:
    """Descend through folders that hold only one other folder, as unzipping leaves them, to where the layout begins."""
    folders, files = children(folder)
    annotations = annotations_among(folders)
    holders = list(islice(filter(holds_images, (each for each in folders if each not in annotations)), 2))
    if len(holders) != 1 or any(map(has_image_name, files)) or not is_wrapper((only := Path(holders[0])).name):
        return folder
    inner_folders, inner_files = children(only)
    if only.is_symlink() or any(map(has_image_name, inner_files)) or not inner_folders:
        return folder
    tell_of_annotations(annotations)
    return _unwrapped(only, is_wrapper)


def _parts(root: Path) -> dict[str, _Listing]:
    """The split folders that hold images, or else the whole of `root`."""
    folders, files = children(root)
    annotations = annotations_among(folders)
    folders = [folder for folder in folders if folder not in annotations]
    named = parts_named([Path(folder).name for folder in folders])
    loose = list(filter(has_image_name, files)) if any(named) else []
    if "train" in named or (named and all(named) and not loose):
        parts: dict[str, _Listing] = {}
        for part, folder in zip(named, map(Path, folders), strict=True):
            inner = _unwrapped(folder, {folder.name, "images"}.__contains__) if part else folder
            if (listing := _Listing.of(inner)).paths:
                parts[part if part and part not in parts else folder.name] = listing
        splits = parts.keys() & PARTS.values()
        # train/ may be a class and not a split, as in bus/, car/, train/.
        is_a_class = splits == {"train"} and len(parts) > 1 and not any(parts["train"].top_folders)
        if ("train" in parts or (parts and all(named))) and not is_a_class:
            tell_of_annotations(annotations)
            return parts | ({"loose files": _Listing(root, loose, [""] * len(loose))} if loose else {})
    whole = _Listing.of(root)
    return {WHOLE: whole} if whole.paths else {}


def parts_named(folders: Sequence[str]) -> list[str | None]:
    """The part that each of some sibling folders stands for.

    Longer names count if they differ only in that word, as seg_train and seg_test do. A lone freight_train doesn't.
    """
    words = [re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()) for name in folders]
    patterns = [tuple("" if word in PARTS else word for word in found) for found in words]
    parts = [next((PARTS[word] for word in found if word in PARTS), None) for found in words]
    trained = {pattern for pattern, part in zip(patterns, parts, strict=True) if part == "train"}
    shared = {pattern for pattern, part in zip(patterns, parts, strict=True) if part in ("val", "test")} & trained
    longer = [part if pattern in shared else None for pattern, part in zip(patterns, parts, strict=True)]
    return [_part_named(name) or part for name, part in zip(folders, longer, strict=True)]


def _part_named(folder: str) -> str | None:
    """The part that a folder's name stands for, as in Train, val2017 or test_images."""
    name = re.sub(r"[\W_]*(\d{4}|images?|imgs?|set|data)$|(?<=^test)\d$", "", folder.lower())
    return "train" if name == "trainval" else PARTS.get(name)


def by_folder_names(catalog: Catalog, base: str) -> Catalog:
    """Split files that came without splits, if each lies in a folder such as train/ or test/ at any depth."""
    whole = catalog.parts.get(WHOLE)
    if whole is None or not isinstance(whole.images, Files):
        return catalog

    def parts_of(split: Split) -> list[str]:
        return [part_in_path(name.removeprefix(base)) for name in split.store.all_names()]

    if len(set(parts_of(whole.sample(_SAMPLED)))) < 2:
        return catalog
    parts = parts_of(whole)
    if not (tested := {"val", "test"} & set(parts)):
        return catalog
    if "" in parts or "train" not in parts:
        example = whole.store.name(parts.index(min(tested)))
        announce(f"Some images lie in folders for testing, such as {example}, but the source has no such split.")
        return catalog
    announce("Taking the splits from the names of the images' folders.")
    return by_part(whole, parts, catalog.classes, catalog.label_sets)


def without_folder(catalog: Catalog, folder: Path) -> Catalog:
    """Leave out a folder of masks. If it passed for a class, the folders beside it aren't classes either."""
    start, parts, classes = f"{folder}{os.sep}", {}, catalog.classes
    for name, split in catalog.parts.items():
        is_mask = torch.tensor([os.path.normpath(path).startswith(start) for path in split.store.all_names()])
        classes = [] if (split.labels[is_mask] != UNLABELLED).any() else classes
        if not is_mask.all():
            parts[name] = split.subset(~is_mask)
    return Catalog(parts, catalog.classes).with_classes(classes) if parts else catalog


def part_in_path(path: str) -> str:
    """The part that a file's nearest such folder is named after, or ""."""
    return _part_in(path.rpartition(os.sep)[0])


@lru_cache(4096)
def _part_in(folder: str) -> str:
    return next(filter(None, map(_part_named, reversed(folder.split(os.sep)))), "")  # noqa: PTH206
