"""Which file holds an image's mask: one in a table's column, in a parallel folder, or beside the image."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from ssl_framework.data.catalog import PARTS
from ssl_framework.data.sources.finding import Finder
from ssl_framework.data.sources.folders import part_in_path
from ssl_framework.data.sources.layouts import layout_of
from ssl_framework.data.sources.masks import MARK, masks_among
from ssl_framework.data.sources.tables import row_name
from ssl_framework.data.sources.walking import ANNOTATIONS, annotations_among, children, has_image_name, walk
from ssl_framework.errors import InputError, setting
from ssl_framework.storage.locations import Table, mask_folder_of

Pairs = dict[str, list[str]]
"""The files of each image that has any. Several are the masks of its objects."""


def in_column(manifest: Path, images: Sequence[str], table: Table) -> tuple[Pairs, str]:
    """The masks that a table names, and their column in words."""
    folder = Path(table.get("image_folder") or manifest.parent).expanduser().absolute()
    layout = layout_of(manifest, table, photos := Finder(folder, manifest))
    if not (places := layout.masks(table)):
        return {}, ""
    given, known, pairs = mask_folder_of(table), by_plain_path(images), defaultdict(list)
    finders = [Finder(each, manifest) for each in (given, manifest.parent, folder) if each]
    for line, cells in layout.data_rows():
        name, mask = cells[layout.path], cells[places[0]]
        if mask.lower() in ("", "na", "nan", "null", "none"):
            continue
        split = next((PARTS[cell.lower()] for cell in cells if cell.lower() in PARTS), "")
        path = photos.as_given(name) if photos.exists(name) else photos.search(name, split)
        if image := path and known.get(os.path.normpath(path)):
            file = next((each.as_given(mask) for each in finders if each.exists(mask)), None)
            if not (file := file or (finders[0].search(mask, split) if given else None)):
                where = f"{manifest}, {row_name(manifest, line)}: there is no mask {finders[0].as_given(mask[:200])}"
                fix = f"Correct the cell, empty it, or name the masks' folder with {setting('data.mask_folder')}."
                raise InputError(f"{where}. {fix}")
            pairs[image].append(file)
    return dict(pairs), f"the column {layout.header[places[0]]!r} of {manifest}"


def by_plain_path(images: Sequence[str]) -> dict[str, str]:
    return {os.path.normpath(image): image for image in images}


class Surroundings:
    """The files around some images. Nothing above `root` is looked at, except a `given` folder of masks."""

    def __init__(self, images: Sequence[str], root: Path, given: Path | None) -> None:
        self.images, self.root, self.given = images, root, given
        self._own = {os.path.dirname(image) for image in images}  # noqa: PTH120
        above = {str(each) for folder in self._own for each in Path(folder).parents if each.is_relative_to(root)}
        self._children = {folder: children(folder) for folder in self._own | above if Path(folder).is_dir()}

    @cached_property
    def folders(self) -> list[Path]:
        """The folders of annotations, with those called masks first. VOC's SegmentationObject numbers instances."""
        found = (Path(each) for folders, _ in self._children.values() for each in annotations_among(folders))
        found = (folder for folder in found if folder.name.lower() != "segmentationobject")
        return [self.given] if self.given else sorted(found, key=lambda each: ("mask" not in each.name.lower(), each))

    def masks_beside(self) -> Pairs:
        pairs, images = defaultdict(list), set(self.images)
        files = [file for file in self._neighbours if file in images or has_image_name(file)]
        for mask, photo in masks_among(files).items() if len(files) > len(images) else ():
            if photo in images and mask not in images:
                pairs[photo].append(mask)
        return dict(pairs)

    def beside(self, suffix: str) -> Pairs:
        """The files such as 1.json beside 1.jpg."""
        files = {file for file in self._neighbours if file.endswith(suffix)}
        return {image: [file] for image in self.images if files and (file := _bare(image) + suffix) in files}

    def parallel(self, accepts: Callable[[str], bool]) -> Pairs:
        """The files in `folders` that are named like an image, and lie in no subfolder that the image doesn't."""
        index: dict[str, dict[tuple[str, frozenset[str]], list[str]]] = defaultdict(lambda: defaultdict(list))
        for place, file in (each for each in self._annotations if accepts(each[1])):
            stem = _bare(Path(file).name)
            for name in {stem, MARK.sub("", stem), stem.removesuffix("_L")}:
                index[name][place].append(file)
        pairs, owners = {}, dict[str, str]()
        for image in self.images if index else ():
            folder, name = os.path.split(image)
            found, own = index.get(_bare(name)) or index.get(name, {}), _steps(folder, self.root)
            if fitting := [place for place in found if place[1] <= own]:
                pairs[image] = files = found[max(fitting, key=lambda place: len(place[1]))]
                if (other := owners.setdefault(files[0], image)) != image:
                    fix = "Give the masks the same subfolders as the images."
                    raise InputError(f"{files[0]} could be the mask of {other} or of {image}. {fix}")
        return pairs

    @cached_property
    def _neighbours(self) -> list[str]:
        return [file for folder in sorted(self._own & self._children.keys()) for file in self._children[folder][1]]

    @cached_property
    def _annotations(self) -> list[tuple[tuple[str, frozenset[str]], str]]:
        """Each file in `folders`, after its own folder and the steps that lead there."""
        images, found = by_plain_path(self.images), []
        for files in (files for top in self.folders for files in walk(top) if files):
            place = (folder := str(Path(files[0]).parent)), _steps(folder, self.given or self.root)
            found += [(place, file) for file in files if file not in images]
        return found


def _steps(folder: str, root: Path) -> frozenset[str]:
    """The folders from `root` down, except masks/ and the like. train_images and train_masks are both train."""
    names = folder.removeprefix(str(root)).lower().split(os.sep)  # noqa: PTH206
    names = [found[1] or "" if (found := ANNOTATIONS.fullmatch(name)) else name for name in names]
    return frozenset(part_in_path(name + os.sep) or name for name in names if name)


def _bare(path: str) -> str:
    return os.path.splitext(path)[0]  # noqa: PTH122
