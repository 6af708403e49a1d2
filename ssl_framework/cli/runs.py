"""Where runs are kept: ROOT/NAME/version_N."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ssl_framework.errors import InputError

DEFAULT_ROOT_DIR = "runs"


def require_name(name: str) -> None:
    if not name.strip() or Path(name).anchor or ".." in Path(name).parts:
        raise InputError(
            f"--name is a folder inside --trainer.default_root_dir, such as relic-a, but is {name!r}. Choose another."
        )


def last_checkpoints(runs: Path) -> list[Path]:
    """The last.ckpt of each version in `runs` that has one, from the highest down."""
    files = runs.expanduser().glob("version_*/last.ckpt")
    numbered = {int(found[1]): file for file in files if (found := re.fullmatch(r"version_(\d+)", file.parent.name))}
    return [numbered[number] for number in sorted(numbered, reverse=True)]


def folder_of(checkpoint: Path) -> Path:
    folder = checkpoint.absolute().parent
    return folder.parent if folder.name == "checkpoints" else folder


@contextmanager
def occupying(folder: Path) -> Iterator[None]:
    """Refuse a folder in which another process is training. The system lets go of the lock however a process ends."""
    with (folder / ".lock").open("w") as lock:
        try:
            if hasattr(os, "lockf"):  # not `flock`, which a killed run's workers would inherit
                os.lockf(lock.fileno(), os.F_TLOCK, 0)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # anything else is a disk that has no locks
                raise InputError(f"Another job is training in {folder}. Stop it, or choose another --name.") from error
        yield
