"""Folders of images, in the layouts that docs/data.md describes."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ssl_framework.console import announce, progress
from ssl_framework.data.catalog import PARTS, WHOLE, Catalog, number_labels
from ssl_framework.data.files import EXTENSIONS, is_image
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError

_UNREADABLE = {".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".svg"}
_LITTER = {"__macosx", "@eadir", "$recycle.bin", "#recycle", "lost+found", "system volume information", "thumbs.db"}
_SAMPLED = 5


def open_folder(root: Path, labels: bool | None, decoding: Decoding, known: Sequence[str] = ()) -> Catalog | None:
    """The images under `root`, if any. `catalog_of` describes the arguments."""
    listings = _parts(root)
    if not listings:
        return None
    train = next(listings[name] for name in ("train", "val", "test", *listings) if name in listings)
    flaw = train.why_not_classes(may_nest=train.root != root, insist=bool(labels))
    if set(known) & set(train.top_folders):
        flaw = None
    if flaw and labels:
        raise InputError(f"The subfolders of {train.root} aren't classes: {flaw}. Sort the images into class folders.")
    if flaw and labels is None and any(train.top_folders):
        announce(f"Reading {train.root} as unlabelled: {flaw}.")

    labelled = [] if flaw or labels is False else [train]
    for other in (listings[name] for name in ("val", "test") if labelled and listings.get(name, train) is not train):
        # A test folder often has no labels, or subfolders that aren't classes.
        if "" in other.top_folders:
            announce(f"Reading {other.root} as unlabelled: {other.why_not_classes(may_nest=True)}.")
        elif set(other.top_folders) & set(train.top_folders):
            labelled.append(other)
    names = {name for listing in labelled for name in listing.top_folders}
    classes = sorted(name for name in names if name and _part_named(name) != "unlabelled")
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
        return cls(root, paths, [path[start : max(start, path.find(os.sep, start))] for path in paths])

    def why_not_classes(self, may_nest: bool, insist: bool = False) -> str | None:
        names = set(self.top_folders)
        if "" in names:
            return f"{Path(self.paths[self.top_folders.index('')]).name} is in no subfolder"
        if len(names) < 2:
            return "it has only one subfolder of images"
        if insist:
            return None
        if 2 * len(names) > len(self.paths):
            return "its subfolders hold fewer than two images each"
        depth = os.fspath(self.root).rstrip(os.sep).count(os.sep) + 2
        if not may_nest and any(path.count(os.sep) > depth for path in self.paths):
            return "its subfolders have subfolders"
        return None


def _parts(root: Path) -> dict[str, _Listing]:
    """The split folders that hold images, or else the whole of `root`."""
    folders, files = children(root)
    named = [_part_named(Path(folder).name) for folder in folders]
    loose = [path for path in files if Path(path).suffix.lower() in EXTENSIONS] if any(named) else []
    if "train" in named or (named and all(named) and not loose):
        parts: dict[str, _Listing] = {}
        for part, listing in zip(named, map(_Listing.of, map(Path, folders)), strict=True):
            if listing.paths:
                parts[part if part and part not in parts else listing.root.name] = listing
        splits = parts.keys() & PARTS.values()
        # train/ may be a class and not a split, as in bus/, car/, train/.
        is_a_class = splits == {"train"} and len(parts) > 1 and not any(parts["train"].top_folders)
        if ("train" in parts or (parts and all(named))) and not is_a_class:
            return parts | ({"loose files": _Listing(root, loose, [""] * len(loose))} if loose else {})
    whole = _Listing.of(root)
    return {WHOLE: whole} if whole.paths else {}


def _part_named(folder: str) -> str | None:
    """The part that a folder's name stands for, as in Train, val2017 or test_images."""
    return PARTS.get(re.sub(r"[\W_]*(\d{4}|images?|imgs?|set|data)$", "", folder.lower()))


def image_files(root: Path) -> list[str]:
    """Every image under `root`, in a fixed order. A file with an unusual extension is judged by its content."""
    files = [path for batch in progress(walk(root), f"Listing {root.name}") for path in batch]
    others = defaultdict(list)
    for path in files:
        if (extension := os.path.splitext(path)[1].lower()) not in EXTENSIONS:  # noqa: PTH122
            others[extension].append(path)
    if unreadable := [path for extension in sorted(_UNREADABLE & others.keys()) for path in others[extension]]:
        announce(f"Leaving out {len(unreadable):,} images such as {unreadable[0]}. Convert them to JPEG or PNG.")
    left_out: set[str] = set()
    for extension, paths in others.items():
        # Check a sample first, to avoid opening every one of a million caption files.
        may_be_images = extension not in _UNREADABLE and any(map(is_image, paths[:: max(1, len(paths) // _SAMPLED)]))
        left_out.update(path for path in paths if not (may_be_images and is_image(path)))
    return [path for path in files if path not in left_out] if left_out else files


def walk(root: Path) -> Iterator[list[str]]:
    """Yield each visible folder's files, sorted. Links to a parent or to a visible folder in `root` are skipped."""
    top, visited, waiting = root.resolve(), set(), [root]
    while waiting:
        folder = waiting.pop()
        if folder != root and folder.is_symlink():
            target = folder.resolve()
            is_inside = target.is_relative_to(top) and not any(p.startswith(".") for p in target.relative_to(top).parts)
            if is_inside or top.is_relative_to(target):
                continue
        status = folder.stat()
        if (identity := (status.st_dev, status.st_ino)) not in visited:
            visited.add(identity)
            folders, files = children(folder)
            waiting += map(Path, reversed(folders))
            yield files


def children(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted paths of the visible (folders, files) in `folder`."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and entry.name.lower() not in _LITTER:
                    (folders if _is_folder(entry) else files).append(entry.path)
    except OSError as error:
        raise InputError(f"Can't list {folder}: {error.strerror}. Mend its permissions or move it away.") from error
    return sorted(folders), sorted(files)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False
