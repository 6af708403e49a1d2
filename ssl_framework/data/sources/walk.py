"""Finding the image files under a folder."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ssl_framework.console import announce, progress
from ssl_framework.data.files import EXTENSIONS, is_image
from ssl_framework.errors import InputError

_UNREADABLE = {".heic", ".heif", ".jxl", ".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".svg"}
_LITTER = {"__macosx", "@eadir", "$recycle.bin", "#recycle", "lost+found", "system volume information", "thumbs.db"}
_SAMPLED = 5


def image_files(root: Path) -> list[str]:
    """Every image under `root`, in a fixed order. A file with an unusual extension counts if it holds one."""
    files = [path for batch in progress(walk(root), f"Listing {root.name}") for path in batch]
    others = defaultdict(list)
    for path in files:
        if (extension := _extension(path)) not in EXTENSIONS:
            others[extension].append(path)
    if unreadable := [path for extension in sorted(_UNREADABLE & others.keys()) for path in others[extension]]:
        announce(f"Leaving out {len(unreadable):,} images such as {unreadable[0]}. Convert them to JPEG or PNG.")
    left_out: set[str] = set()
    for extension, paths in others.items():
        # A sample first, or a million captions would each be opened.
        may_be_images = extension not in _UNREADABLE and any(map(is_image, paths[:: max(1, len(paths) // _SAMPLED)]))
        left_out.update(path for path in paths if not (may_be_images and is_image(path)))
    return [path for path in files if path not in left_out] if left_out else files


def walk(root: Path) -> Iterator[list[str]]:
    """The files of each visible folder, by name. A link that leads up, or across to another of them, isn't followed."""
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
    """The paths of its visible (folders, files)."""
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


def _extension(path: str) -> str:
    dot = path.rfind(".")
    return path[dot:].lower() if dot > path.rfind(os.sep) else ""
