"""Finds the image files under a folder."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

from ssl_framework.console import announce, progress
from ssl_framework.data.catalog import PARTS
from ssl_framework.data.files import EXTENSIONS, LIBRARIES, is_image
from ssl_framework.errors import InputError

_UNREADABLE = {".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".svg"}
_LITTER = {"__macosx", "@eadir", "$recycle.bin", "#recycle", "lost+found", "system volume information", "thumbs.db"}
_LITTER |= {"dicomdir"}
_SAMPLED = 5
PREDICTED = ".predicted"
"""The empty file that marks a folder of predicted masks or maps. They are neither photos nor true masks."""
IMAGES = re.compile(r"(jpeg)?(images?|imgs?)|leftimg8bit", re.IGNORECASE)
ANNOTATIONS = re.compile(
    rf"(?:({'|'.join(PARTS)})[-_ ]?)?"
    r"(?:masks?|labels?|annot(?:ations?)?|gt(?:fine|coarse)?|ground.?truths?|segmentation(?:s|class(?:aug)?|object)?)",
    re.IGNORECASE,
)
"""A folder's name, such as masks or train_masks. The group is the split."""


def image_files(root: Path) -> list[str]:
    """Every image under `root`, in a fixed order. A file with an unusual extension is judged by its content."""
    annotations: list[str] = []
    files = [path for batch in progress(walk(root, annotations), f"Listing {root.name}") for path in batch]
    tell_of_annotations(annotations)
    fixes = {ending: f"Run: pip install {library}" for ending, library in LIBRARIES.items() if not find_spec(library)}
    fixes |= dict.fromkeys(_UNREADABLE, "Convert them to JPEG or PNG.")
    others, readable = defaultdict(list), EXTENSIONS - fixes.keys()
    for path in files:
        if (extension := os.path.splitext(path)[1].lower()) not in readable:  # noqa: PTH122
            others[extension].append(path)
    for fix in dict.fromkeys(fixes[extension] for extension in others if extension in fixes):
        unreadable = [path for extension, paths in others.items() if fixes.get(extension) == fix for path in paths]
        announce(f"Leaving out {len(unreadable):,} images such as {unreadable[0]}. {fix}")
    left_out: set[str] = set()
    for extension, paths in others.items():
        # Check a sample first, to avoid opening every one of a million caption files.
        may_be_images = extension not in fixes and any(map(is_image, paths[:: max(1, len(paths) // _SAMPLED)]))
        left_out.update(path for path in paths if not (may_be_images and is_image(path)))
    return [path for path in files if path not in left_out] if left_out else files


def walk(root: Path, annotations: list[str] | None = None) -> Iterator[list[str]]:
    """Yield each visible folder's files, sorted. Links to a parent or to a visible folder in `root` are skipped.

    Given a list of `annotations`, it skips such folders too, and adds them to the list.
    """
    top, visited, waiting = root.resolve(), set(), [root]
    while waiting:
        folder = waiting.pop()
        if folder != root and folder.is_symlink():
            target = folder.resolve()
            is_inside = target.is_relative_to(top) and not any(p.startswith(".") for p in target.relative_to(top).parts)
            if is_inside or top.is_relative_to(target):
                continue
        status = folder.stat()
        identity = status.st_dev, status.st_ino or folder.resolve()  # some drives have no inodes
        if identity not in visited:
            visited.add(identity)
            folders, files = children(folder)
            if annotations is not None and (found := annotations_among(folders)):
                annotations += found
                folders = [folder for folder in folders if folder not in found]
            waiting += map(Path, reversed(folders))
            yield files


def files_ending(root: Path, suffixes: str | tuple[str, ...]) -> list[str]:
    return [path for files in walk(root) for path in files if path.lower().endswith(suffixes)]


def with_wrapped(folder: Path) -> list[Path]:
    """`folder`, and each folder below it that is the only one in its parent, as unzipping leaves them."""
    folders = children(folder)[0]
    is_wrapper = len(folders) == 1 and not Path(folders[0]).is_symlink()
    return [folder, *(with_wrapped(Path(folders[0])) if is_wrapper else ())]


def children(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted paths of the visible (folders, files) in `folder`."""
    folders: list[str] = []
    files: list[str] = []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if (
                    not entry.name.startswith(".")
                    and entry.name.lower() not in _LITTER
                    and not is_predicted(entry.path)
                ):
                    (folders if _is_folder(entry) else files).append(entry.path)
    except OSError as error:
        raise InputError(f"Can't list {folder}: {error.strerror}. Change its permissions or move it away.") from error
    return sorted(folders), sorted(files)


def is_predicted(folder: str) -> bool:
    return folder.endswith(("_masks", "_maps")) and os.path.lexists(Path(folder, PREDICTED))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def annotations_among(folders: Sequence[str]) -> list[str]:
    """The folders such as masks/ beside images/, or beside the splits. Elsewhere, mask/ may be a class."""
    names = [os.path.basename(folder) for folder in folders]  # noqa: PTH119
    has_images = any(map(IMAGES.fullmatch, names)) or len({PARTS.get(name.lower()) for name in names} - {None}) > 1
    found = zip(folders, map(ANNOTATIONS.fullmatch, names), strict=True)
    return [folder for folder, match in found if match and (has_images or match[1])]


def tell_of_annotations(folders: Sequence[str]) -> None:
    if example := next(filter(holds_images, folders), None):
        announce(f"Leaving out {example}{' and others like it' * (len(folders) > 1)}, as annotations of the images.")


def holds_images(folder: str) -> bool:
    return any(map(has_image_name, (path for files in walk(Path(folder)) for path in files)))


def has_image_name(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in EXTENSIONS  # noqa: PTH122
