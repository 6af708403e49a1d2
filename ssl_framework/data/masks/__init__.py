"""Finds and reads the segmentation masks of a source, in the forms that docs/reference/masks.md describes."""

import os
from collections.abc import Sequence
from pathlib import Path

from ssl_framework.console import announce
from ssl_framework.data.masks.base import IGNORED, Masks
from ssl_framework.data.masks.class_lists import ClassList, class_list_in, read_class_list
from ssl_framework.data.masks.painted import Painted
from ssl_framework.data.masks.pairing import Pairs, Surroundings, in_column
from ssl_framework.data.masks.polygons import from_coco, from_labelme, from_yolo, has_yolo_polygons
from ssl_framework.data.sources import Source, coco, manifests, path_of, yolo
from ssl_framework.data.sources.columns import listed
from ssl_framework.data.sources.metadata import metadata_in
from ssl_framework.data.sources.walking import has_image_name, holds_images
from ssl_framework.errors import InputError, setting
from ssl_framework.storage.locations import Table, mask_folder_of

__all__ = ["IGNORED", "Masks", "find_masks"]


def find_masks(source: Source, images: Sequence[str], table: Table) -> Masks | None:
    """The masks of `images`, which are all paths in the catalog of `source`. None if it has no masks."""
    if not (path := path_of(source)) or not images:
        return None
    masks, where = _find(path, images, table) if Path(images[0]).parent.is_dir() else (None, "")
    if masks is None:
        if folder := mask_folder_of(table):
            fix = "Give each mask its image's name and subfolders."
            raise InputError(f"No mask in {folder} belongs to an image, such as {images[0]}. {fix}")
        if (column := table.get("mask_column")) is not None:
            raise InputError(f"{path} has no mask files in the column {column!r}. Check {setting('data.mask_column')}.")
        return None
    without = [image for image in images if image not in masks]
    rest = f" {len(without):,} images, such as {without[0]}, have no mask and are unlabelled." if without else ""
    classes = f"{len(masks.classes)} classes ({listed(masks.classes)})"
    announce(f"Reading {len(masks):,} masks from {where} as {masks.how}. There are {classes}.{rest}")
    return masks


def _find(path: Path, images: Sequence[str], table: Table) -> tuple[Masks | None, str]:
    """The masks, and where they are from."""
    root, given = path if path.is_dir() else path.parent, mask_folder_of(table)
    is_yolo = path.is_file() and path.name.lower().endswith(yolo.SUFFIXES)

    def class_list(pairs: Pairs) -> ClassList | None:
        """The one that is nearest to the masks."""
        if is_yolo:
            return read_class_list(path)
        above = Path(next(iter(pairs.values()))[0]).parents
        top = given.parent if given else root
        return class_list_in(dict.fromkeys([*(folder for folder in above if folder.is_relative_to(top)), root]))

    if path.is_file() and coco.is_coco(path):
        if not given:
            return from_coco([path], images, table), str(path)
    elif (column := _in_columns(path, images, table))[0] or table.get("mask_column") is not None:
        return Painted(column[0], class_list(column[0])) if column[0] else None, column[1]

    if is_yolo:  # it may lie anywhere, and its labels/ is beside images/
        root = Path(os.path.commonpath([root, *{Path(image).parent for image in images}]))
    near = Surroundings(images, root, given)
    if pairs := near.parallel(has_image_name) or ({} if given else near.masks_beside()):
        return Painted(pairs, class_list(pairs)), _described(pairs)
    pairs = near.parallel(lambda file: file.endswith(".txt")) or ({} if given else near.beside(".txt"))
    if has_yolo_polygons(pairs) and (masks := from_yolo(pairs, class_list(pairs))):
        return masks, _described(pairs)
    pairs = near.parallel(lambda file: file.endswith(".json")) or ({} if given else near.beside(".json"))
    if masks := from_labelme(pairs):
        return masks, _described(pairs)
    files = list(filter(coco.is_coco, coco.json_files_in(given or root))) if given or path.is_dir() else []
    if masks := from_coco(files, images, table):
        return masks, f"{files[0]}{' and others' * (len(files) > 1)}"
    if not given and (folder := next((each for each in near.folders if holds_images(str(each))), None)):
        announce(f"Taking no masks from {folder}, as none has the name and the subfolders of an image.")
    return None, ""


def _in_columns(path: Path, images: Sequence[str], table: Table) -> tuple[Pairs, str]:
    """The masks that a manifest names, or the tables in a folder."""
    if not path.is_dir():
        return in_column(path, images, table) if path.name.lower().endswith(manifests.SUFFIXES) else ({}, "")
    found = [
        in_column(file, images, table)
        for file in metadata_in(path)
        if b"mask" in file.read_bytes().lower() or table.get("mask_column") is not None
    ]
    found = [each for each in found if each[0]]
    return {image: files for pairs, _ in found for image, files in pairs.items()}, found[0][1] if found else ""


def _described(pairs: Pairs) -> str:
    return f"files such as {next(iter(pairs.values()))[0]}"
