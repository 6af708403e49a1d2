"""The search indexes of large feature files, on disk. Several jobs can share them without locks.

Each is one file, named after its source. Its modification time is that of its last use.
"""

import hashlib
import os
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from ssl_framework.console import announce
from ssl_framework.errors import InputError
from ssl_framework.storage.atomic import replacing

FOLDER = "~/.cache/ssl-framework/search"
MAX_BYTES = 4 * 10**9
_FORMAT = 1


def stamp_of(source: Path) -> str:
    """What changes whenever an .npz file does. Its checksums tell even if a copy has kept the size and the time."""
    status = source.stat()
    with zipfile.ZipFile(source) as archive:
        return repr([_FORMAT, status.st_size, status.st_mtime_ns, [member.CRC for member in archive.infolist()]])


def load(name: str, stamp: str) -> dict[str, np.ndarray] | None:
    """The arrays that were saved with this `name` and `stamp`, memory-mapped."""
    with suppress(SafetensorError, OSError), safe_open(file := _file(name), "pt") as content:  # "np" would copy them
        if content.metadata() == {"stamp": stamp}:
            with suppress(OSError):  # the cache may be read-only
                os.utime(file)
            return {key: content.get_tensor(key).numpy() for key in content.keys()}  # noqa: SIM118
    return None


def save(name: str, stamp: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Replace the arrays with this `name`. A failure doesn't stop the job."""
    file = _file(name)
    _evict(file.parent, MAX_BYTES - sum(array.nbytes for array in arrays.values()))
    try:
        with replacing(file, shared=True) as partial:
            safetensors.numpy.save_file(dict(arrays), partial, {"stamp": stamp})
    except (InputError, SafetensorError):
        announce(f"Can't keep the index in {file.parent}, so the next job will build it again. Check the space there.")


def _file(name: str) -> Path:
    folder = Path(os.path.expanduser(FOLDER))  # noqa: PTH111  # pathlib raises for a user without a home
    return folder / f"{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}.safetensors"


def _evict(folder: Path, limit: int) -> None:
    """Keep the most recently used files that fit in `limit` bytes. Those that a killed job has left count too."""
    with suppress(OSError):  # another job may have been first
        for file in sorted(folder.iterdir(), key=lambda file: -file.stat().st_mtime_ns):
            if (limit := limit - file.stat().st_size) < 0:
                file.unlink()
