"""Reading a tar shard with `webdataset`, and the index that says what is in it."""

import hashlib
import json
import tarfile
from collections.abc import Generator, Iterator
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from ssl_framework.atomic import write_atomically
from ssl_framework.console import announce
from ssl_framework.data.files import EXTENSIONS
from ssl_framework.data.stores import SourceError
from ssl_framework.errors import first_line

STREAM_ERRORS = (OSError, EOFError, tarfile.TarError)


def require_webdataset() -> Any:
    try:
        import webdataset
    except ImportError as error:
        raise SourceError("Tar shards need the webdataset library. Run: pip install webdataset") from error
    return webdataset


def members(url: str) -> Generator[tuple[str, bytes], None, None]:
    """The (name, content) of a shard's images and .cls files, in order. Nothing is decoded, so nothing is unpickled."""
    webdataset = require_webdataset()
    with Path(url).open("rb") if Path(url).is_absolute() else webdataset.gopen(url) as stream:
        for file in webdataset.tariterators.tar_file_iterator(stream, select_files=_is_wanted):
            yield file["fname"], file["data"]


def is_label(name: str) -> bool:
    return name.lower().endswith(".cls")


def _is_wanted(name: str) -> bool:
    path = Path(name)
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return not is_hidden and (is_label(name) or path.suffix.lower() in EXTENSIONS)


def index_of(url: str, root: Path) -> tuple[list[str], list[str | None]]:
    """The names of a shard's images, and their labels as `_labels` gives them. The result is cached under `root`."""
    status = Path(url).stat() if Path(url).is_absolute() else None
    version = f"{url} {status.st_size} {status.st_mtime_ns}" if status else url
    file = root / "shards" / f"{hashlib.sha256(version.encode(errors='replace')).hexdigest()}.json"
    with suppress(OSError, ValueError, KeyError):
        saved = json.loads(file.read_bytes())
        return saved["names"], saved["labels"]
    names: list[str] = []
    files, is_whole = [], True
    try:
        for name, content in members(url):
            files.append((name, content.decode(errors="replace") if is_label(name) else None))
            names += [] if is_label(name) else [name]
        if status and url.lower().endswith(".tar") and not _has_an_end(url):
            raise EOFError("it ends early")
    except STREAM_ERRORS as error:
        if not (status and names):  # a broken connection might cut each rank's index somewhere else
            cause = first_line(error.__context__ or error).partition(" @ ")[0]
            raise SourceError(f"Can't read the shard {url}: {cause}. Check its address, or replace it.") from error
        announce(f"The shard {url} is damaged after {len(names):,} images. Skipping the rest of it.")
        is_whole = False
    labels = list(_labels(files))
    if is_whole:
        write_atomically(file, json.dumps({"names": names, "labels": labels}), shared=True)
    return names, labels


def _has_an_end(path: str) -> bool:
    """Whether a tar file ends with two empty blocks. tarfile mistakes a cut inside a header for a normal end."""
    with Path(path).open("rb") as file:
        file.seek(max(0, Path(path).stat().st_size - 2 * tarfile.BLOCKSIZE))
        return not any(file.read())


def _labels(files: list[tuple[str, str | None]]) -> Iterator[str | None]:
    """Yield each image's label: "" if it has none, or None for a companion image, such as 1.mask.png beside 1.jpg."""
    for key, group in groupby(files, lambda file: _key(file[0])):
        stems = [(name.rpartition(".")[0], text) for name, text in group]
        label_of = {stem: text for stem, text in stems if text is not None}
        has_own_image = (key, None) in stems
        for stem in (stem for stem, text in stems if text is None):
            is_companion = has_own_image and stem != key and stem not in label_of
            yield None if is_companion else label_of.get(stem, label_of.get(key, ""))


def _key(name: str) -> str:
    """What a sample's files have in common: their name up to its first dot."""
    folder, slash, file = name.rpartition("/")
    return folder + slash + file.partition(".")[0]
