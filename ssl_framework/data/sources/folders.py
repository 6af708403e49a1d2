"""Folders of images, in the layouts that docs/data.md describes."""

import os
from dataclasses import dataclass
from pathlib import Path

from ssl_framework.console import announce
from ssl_framework.data.catalog import PARTS, WHOLE, Catalog, number_labels
from ssl_framework.data.files import EXTENSIONS
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources.walk import children, image_files
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError


def open_folder(root: Path, labels: bool | None, decoding: Decoding) -> Catalog | None:
    """The images under `root`, if any. `labels` says whether subfolders are classes; None decides from the layout."""
    listings = _parts(root)
    if not listings:
        return None
    train = listings.get("train") or listings[WHOLE]
    flaw = train.why_not_classes(may_nest=train.root != root or bool(labels))
    if flaw and labels:
        raise InputError(f"The subfolders of {train.root} aren't classes: {flaw}. Sort the images into class folders.")
    if flaw and labels is None and any(train.top_folders):
        announce(f"Reading {train.root} as unlabelled: {flaw}.")

    labelled = [] if flaw or labels is False else [train]
    for other in (listings[name] for name in ("val", "test") if labelled and name in listings):
        # A test folder often has no labels, or subfolders that aren't classes.
        if "" in other.top_folders:
            announce(f"Reading {other.root} as unlabelled: {other.why_not_classes(may_nest=True)}.")
        elif set(other.top_folders) & set(train.top_folders):
            labelled.append(other)
    classes = sorted({name for listing in labelled for name in listing.top_folders})
    return Catalog(
        {
            name: Split(
                Files.of(part.paths, decoding), number_labels(part.top_folders, classes if part in labelled else ())
            )
            for name, part in listings.items()
        },
        classes,
    )


@dataclass(frozen=True, eq=False)
class _Listing:
    root: Path
    paths: list[str]
    top_folders: list[str]  # of each path; "" for a file in the root itself

    @classmethod
    def of(cls, root: Path) -> "_Listing":
        paths, start = image_files(root), len(os.fspath(root).rstrip(os.sep)) + 1
        return cls(root, paths, [path[start : max(start, path.find(os.sep, start))] for path in paths])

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


def _parts(root: Path) -> dict[str, _Listing]:
    """The split folders that hold images, or else the whole of `root`."""
    folders, files = children(root)
    if any(PARTS.get(Path(folder).name.lower()) == "train" for folder in folders):
        parts: dict[str, _Listing] = {}
        for listing in map(_Listing.of, map(Path, folders)):
            part = PARTS.get(listing.root.name.lower(), listing.root.name)
            if listing.paths:
                parts[listing.root.name if part in parts else part] = listing
        is_a_class = parts.keys() & PARTS.values() == {"train"} and len(parts) > 1  # bus/, car/ and train/
        if "train" in parts and not (is_a_class and not any(parts["train"].top_folders)):
            loose = [path for path in files if Path(path).suffix.lower() in EXTENSIONS]
            return parts | ({"loose files": _Listing(root, loose, [""] * len(loose))} if loose else {})
    whole = _Listing.of(root)
    return {WHOLE: whole} if whole.paths else {}
