"""Reading a tar shard with `webdataset`, and the index that says what is in it."""

import hashlib
import json
import tarfile
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ssl_framework.atomic import write_atomically
from ssl_framework.console import announce
from ssl_framework.data.files import EXTENSIONS
from ssl_framework.data.stores import SourceError
from ssl_framework.errors import first_line

STREAM_ERRORS = (OSError, EOFError, tarfile.TarError)


class Member(NamedTuple):
    name: str
    content: bytes


def require_webdataset() -> Any:
    try:
        import webdataset
    except ImportError as error:
        raise SourceError("Tar shards need the webdataset library. Run: pip install webdataset") from error
    return webdataset


def members(url: str) -> Generator[Member, None, None]:
    """The images and .cls files of a shard, in order. Nothing is decoded here, so nothing is unpickled."""
    webdataset = require_webdataset()
    with Path(url).open("rb") if Path(url).is_absolute() else webdataset.gopen(url) as stream:
        for file in webdataset.tariterators.tar_file_iterator(stream, select_files=_is_wanted):
            yield Member(file["fname"], file["data"])


def is_label(name: str) -> bool:
    return name.lower().endswith(".cls")


def _is_wanted(name: str) -> bool:
    path = Path(name)
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in path.parts)
    return not is_hidden and (is_label(name) or path.suffix.lower() in EXTENSIONS)


def index_of(url: str, root: Path) -> tuple[list[str], list[str]]:
    """The names of a shard's images, and their labels. It takes one pass, and is kept under `root`."""
    status = Path(url).stat() if Path(url).is_absolute() else None
    version = f"{url} {status.st_size} {status.st_mtime_ns}" if status else url
    file = root / "shards" / f"{hashlib.sha256(version.encode(errors='replace')).hexdigest()}.json"
    with suppress(OSError, ValueError, KeyError):
        saved = json.loads(file.read_bytes())
        return saved["names"], saved["labels"]
    names, label_of, is_whole = [], {}, True
    try:
        for name, content in members(url):
            if is_label(name):
                label_of[_key(name)] = content.decode(errors="replace")
            else:
                names.append(name)
    except STREAM_ERRORS as error:
        if not (status and names):  # a broken connection might cut each rank's index somewhere else
            cause = first_line(error.__context__ or error).partition(" @ ")[0]
            raise SourceError(f"Can't read the shard {url}: {cause}. Check its address, or replace it.") from error
        announce(f"The shard {url} is damaged after {len(names):,} images. Skipping the rest of it.")
        is_whole = False
    labels = [label_of.get(_key(name), "") for name in names]
    if is_whole:
        write_atomically(file, json.dumps({"names": names, "labels": labels}))
    return names, labels


def _key(name: str) -> str:
    """What a sample's files have in common: their name up to its first dot."""
    folder, _, file = name.rpartition("/")
    return f"{folder}/{file.partition('.')[0]}"
