"""Photos and splits that the files of a segmentation dataset list: COCO's, YOLO's and Pascal VOC's."""

import os
from contextlib import suppress
from pathlib import Path

import torch

from ssl_framework.console import announce
from ssl_framework.data.catalog import PARTS, WHOLE, Catalog, by_part
from ssl_framework.data.pixels import Decoding
from ssl_framework.data.sources import coco, yolo
from ssl_framework.data.sources.text import decode
from ssl_framework.data.sources.walking import with_wrapped
from ssl_framework.data.splits import Split
from ssl_framework.data.stores import Files
from ssl_framework.errors import InputError
from ssl_framework.storage.locations import Table
from ssl_framework.types import UNLABELLED


def open_listed(photos: dict[str, str], file: Path, decoding: Decoding) -> Catalog:
    """The `photos` of `file`, each with its split, and without labels."""
    present = {path: part for path, part in photos.items() if Path(path).is_file()}
    missing = [path for path in photos if path not in present]
    if not present:
        cause = f"One is {missing[0]}: No such file" if missing else "It lists none"
        raise InputError(f"No image of {file} can be found. {cause}. Correct the paths, or give the images' folder.")
    if missing:
        announce(f"Leaving out {len(missing):,} images of {file.name} that aren't there, such as {missing[0]}.")
    images = Split(Files.of(list(present), decoding), torch.full((len(present),), UNLABELLED))
    return by_part(images, list(present.values()), [])


def by_lists(catalog: Catalog, root: Path, table: Table) -> Catalog:
    """Split a folder that has no folders for its splits, if it has lists of them. Unlisted images are for training."""
    whole = catalog.parts.get(WHOLE)
    if whole is None or catalog.classes or not isinstance(whole.images, Files):
        return catalog
    where, listed = _lists_in(root, table)
    if not listed:
        return catalog
    paths = map(os.path.normpath, whole.store.all_names())
    parts = [listed.get(path) or listed.get(Path(path).stem, "train") for path in paths]
    if "train" not in parts or len(set(parts)) < 2:
        return catalog
    announce(f"Taking the splits from {where}.")
    return by_part(whole, parts, [])


def _lists_in(root: Path, table: Table) -> tuple[Path, dict[str, str]]:
    """Where the lists are, and the split of each path or bare name."""
    for folder in (each / "ImageSets" / "Segmentation" for each in with_wrapped(root)):
        if files := [file for file in sorted(folder.glob("*.txt")) if file.stem.lower() in PARTS]:
            lines = ((line.strip(), file) for file in files for line in decode(file).splitlines())
            return folder, {name: PARTS[file.stem.lower()] for name, file in lines}
    if file := yolo.settings_file_in(root):
        with suppress(InputError):  # its paths may be those of another machine, and the folder can do without them
            return file, yolo.photos_in(file)
    files = [file for file in coco.json_files_in(root) if coco.part_of(file) and coco.is_coco(file)]
    listed = {os.path.normpath(path): coco.part_of(file) for file in files for path in coco.photos_in(file, table)}
    return files[0].parent if files else root, listed
