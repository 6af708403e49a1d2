"""From an image's name in a manifest to its file."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from ssl_framework.data.catalog import PARTS
from ssl_framework.data.files import EXTENSIONS
from ssl_framework.data.sources.label_studio import as_uploaded, upload_names
from ssl_framework.data.sources.masks import masks_among
from ssl_framework.data.sources.walking import has_image_name, image_files
from ssl_framework.errors import InputError, setting

_IMAGE_ENDINGS = tuple(EXTENSIONS)
_ADDRESS = re.compile(r"(?:.*/local-files/?\?d=|\w\w+://)([^?]+)")


def is_image_name(cell: str) -> bool:
    return cell.lower().endswith(_IMAGE_ENDINGS)


def is_address(cell: str) -> bool:
    """Whether a cell names a file on a labelling tool's server, or in a cloud."""
    return "://" in cell or cell.startswith(("/data/upload/", "/data/local-files"))


class Finder:
    """Finds images in `folder` or below it. It runs for millions of rows, for which pathlib would be too slow."""

    def __init__(self, folder: Path, manifest: Path) -> None:
        self.folder, self.manifest = str(folder), manifest

    def as_given(self, name: str) -> str:
        path = os.path.join(self.folder, os.path.expanduser(name))  # noqa: PTH111, PTH118
        if ("\\" in name or not name.isascii()) and not os.path.exists(path):  # noqa: PTH110
            path = path.replace("\\", "/")
            spellings = (unicodedata.normalize(form, path) for form in ("NFC", "NFD"))  # macOS and Windows differ
            path = next(filter(os.path.exists, spellings), path)
        return os.path.normpath(path) if ".." not in name else path

    def exists(self, name: str) -> bool:
        return "\0" not in name and os.path.isfile(self.as_given(name))  # noqa: PTH113

    def matches(self, name: str) -> list[str]:
        """The images whose paths end with `name`, with or without their extension, or else those that it serves."""
        return self._ending_with(name) or self._served_as(name)

    def search(self, name: str, part: str) -> str | None:
        """The one match. Among several, it is the one in a folder named after the row's split or the manifest."""
        if len(found := self.matches(name)) > 1:
            wanted = {part} if part else _words(self.manifest.stem)
            fitting = [path for path in found if wanted & _words(os.path.dirname(path.removeprefix(self.folder)))]  # noqa: PTH120
            if len(fitting) != 1:
                fix = f"Write the whole path, or name the folder with {setting('data.image_folder')}."
                raise InputError(f"{name!r} in {self.manifest} could be {found[0]} or {found[1]}. {fix}")
            return fitting[0]
        return found[0] if found else None

    def _ending_with(self, name: str) -> list[str]:
        ending = _plain(os.path.normpath(name))
        candidates = self._by_name.get(ending.rpartition("/")[2], ())
        return [path for path, plain in candidates if plain.endswith(f"/{ending.lstrip('/')}")]

    def _served_as(self, address: str) -> list[str]:
        """The local copies of a file that a labelling tool names by its address on a server."""
        if names := upload_names(_plain(unquote(address))):
            return self._ending_with(names[0]) or self._by_upload_name.get(names[1], [])
        if not (found := _ADDRESS.match(address)):
            return []
        remote, start = "/" + _plain(unquote(found[1])), len(self.folder)
        namesakes = self._ending_with(remote.rpartition("/")[2])
        # A namesake in dog/ isn't a copy of cat/1.jpg, so one of the two paths must end with the other.
        return self._ending_with(remote) or [path for path in namesakes if remote.endswith(_plain(path[start:]))]

    @cached_property
    def _files(self) -> list[str]:
        return image_files(Path(self.folder))

    @cached_property
    def _by_upload_name(self) -> dict[str, list[str]]:
        index = defaultdict(list)
        for path in self._files:
            index[as_uploaded(_plain(path).rpartition("/")[2])].append(path)
        return index

    @cached_property
    def _by_name(self) -> dict[str, list[tuple[str, str]]]:
        index, masks = defaultdict(list), masks_among(self._files)
        for path in self._files:
            plain = _plain(path)
            for spelling in (
                (plain, plain.rpartition(".")[0]) if has_image_name(path) and path not in masks else (plain,)
            ):
                index[spelling.rpartition("/")[2]].append((path, spelling))
        return index


def _plain(path: str) -> str:
    return unicodedata.normalize("NFC", path.replace("\\", "/"))


def _words(name: str) -> set[str]:
    return {PARTS.get(word, word) for word in re.findall("[a-z]+", name.lower())} - {"image", "images"}
